//! Recurrent layers. Both interfaces describe a [`Network`], and run its passes.
//!
//! The reserve space holds a header, the op's `reserve`, and its `deltas`. So the workspace carries nothing from one
//! call to the next.

pub mod by_sequences;
pub mod by_steps;
pub mod descriptor;
pub mod weights;

use std::sync::Arc;

use oxidnn::{Operation, Rnn, Sequences};

use self::descriptor::{RnnDescriptor, Settings};
use super::prelude::*;

const ALIGNMENT: usize = 256;
/// Starts the header, which is written only if there is dropout. Its rate and its seed follow.
const HAS_DROPOUT: u64 = u64::from_le_bytes(*b"dropout1");

/// A network over one batch.
#[derive(Hash)]
struct Network {
    settings: Settings,
    input_width: usize,
    sequences: Sequences,
    has_dropout: bool,
}

/// In bytes.
struct Sizes {
    inference_workspace: usize,
    /// Enough for every pass.
    workspace: usize,
    deltas_start: usize,
    reserve: usize,
    weights: usize,
    /// The weights without the biases, which come last.
    matrices: usize,
}

impl crate::run::Cached for Sizes {}

impl Network {
    fn new(desc: &RnnDescriptor, input_width: usize, sequences: Sequences) -> Result<Self> {
        let settings = desc.settings()?;
        Ok(Self { settings, input_width, sequences, has_dropout: settings.layers > 1 && desc.dropout().0 > 0.0 })
    }

    /// With the states that `has` names: the initial pair, and the final one.
    fn layers(&self, bias: bool, has: [bool; 4]) -> Result<Rnn> {
        let options = self.settings.options(self.input_width).bias(bias && self.settings.has_bias());
        let rnn = Rnn::new(self.settings.dtype, &self.sequences, &options)?;
        let rnn = rnn.initial_state(has[0], has[1]).final_state(has[2], has[3]);
        Ok(if self.has_dropout { rnn.dropout(0.0)? } else { rnn })
    }

    fn sizes(&self, handle: &Handle) -> Result<Arc<Sizes>> {
        handle.cache.get(&("the sizes of an RNN", self), || {
            let rnn = self.layers(true, [true; 4])?;
            let unbiased = self.layers(false, [true; 4])?;
            let workspace = |pass: oxidnn::Result<Operation>| {
                Ok::<_, Failure>(pass?.choose(&handle.device, &Default::default())?.workspace_bytes())
            };
            let inference_workspace = workspace(rnn.inference())?;
            let training = [rnn.training(), unbiased.backward_data(), rnn.backward_weights()];
            let most =
                training.into_iter().try_fold(inference_workspace, |most, it| workspace(it).map(|it| it.max(most)));
            let deltas_start = ALIGNMENT + rnn.desc("reserve")?.span_bytes().next_multiple_of(ALIGNMENT);
            Ok(Sizes {
                inference_workspace,
                workspace: most?,
                deltas_start,
                reserve: deltas_start + rnn.desc("deltas")?.span_bytes(),
                weights: rnn.desc("w")?.span_bytes(),
                matrices: unbiased.desc("w")?.span_bytes(),
            })
        })
    }
}

/// A buffer and its size in bytes.
type Buffer<const MUTABLE: bool = true> = (Data<MUTABLE>, usize);
/// `h` and `c`, each of which is absent if its data is null.
type States<const MUTABLE: bool> = [(Option<TensorDesc>, Data<MUTABLE>); 2];

fn require_buffer<const MUTABLE: bool>(name: &str, (data, bytes): Buffer<MUTABLE>, needed: usize) -> Result {
    require_room(name, if data.is_null() { 0 } else { bytes }, needed)
}

/// One call of one pass.
struct Pass<'a> {
    handle: &'a Handle,
    network: Network,
    sizes: Arc<Sizes>,
    dropout: (f32, u64),
    workspace: Buffer,
}

impl<'a> Pass<'a> {
    fn new(handle: &'a Handle, desc: &RnnDescriptor, network: Network, workspace: Buffer) -> Result<Self> {
        Ok(Self { handle, sizes: network.sizes(handle)?, network, dropout: desc.dropout(), workspace })
    }

    fn with_states(&self, names: [&'static str; 4], read: States<false>, written: States<true>) -> Call<'a> {
        let mut call = self.handle.call();
        for (index, ((read_desc, read), (written_desc, written))) in read.into_iter().zip(written).enumerate() {
            call = call.when(!read.is_null(), |call| call.input(names[index], read_desc, read));
            call = call.when(!written.is_null(), |call| call.output(names[2 + index], written_desc, written));
        }
        call
    }

    fn check_training<const MUTABLE: bool>(&self, reserve: Buffer<MUTABLE>) -> Result {
        require_buffer("the workspace", self.workspace, self.sizes.workspace)?;
        require_buffer("the reserve space", reserve, self.sizes.reserve)
    }

    fn launch(&self, ready: Ready) -> Result {
        ready.launch_with(self.workspace.0, self.workspace.1)
    }

    /// Trains if there is a reserve space.
    fn forward(
        &self,
        (x, y): (Data, DataMut),
        w: Buffer<false>,
        (initial, last): (States<false>, States<true>),
        reserve: Option<Buffer>,
    ) -> Result {
        const NAMES: [&str; 4] = ["hx", "cx", "hy", "cy"];
        fn layers(t: &Tensors, network: &Network) -> Result<Rnn> {
            network.layers(true, NAMES.map(|name| t.has(name)))
        }
        require_buffer("w", w, self.sizes.weights)?;
        let call =
            self.with_states(NAMES, initial, last).input("x", None, x).input("w", None, w.0).output("y", None, y);
        let Some(reserve) = reserve else {
            require_buffer("the workspace", self.workspace, self.sizes.inference_workspace)?;
            return self.launch(call.plan(&self.network, |t, it| Ok(layers(t, it)?.inference()?))?);
        };
        self.check_training(reserve)?;
        let call = call.output("reserve", None, reserve.0.plus(ALIGNMENT));
        let ready = call.plan(&self.network, |t, it| Ok(layers(t, it)?.training()?))?;
        if !self.network.has_dropout {
            return self.launch(ready);
        }
        let (rate, seed) = self.dropout;
        self.launch(ready.scalar("dropout", rate).integer("seed", seed))?;
        self.handle.upload("the reserve space", reserve.0, &[HAS_DROPOUT, f64::from(rate).to_bits(), seed])
    }

    fn backward_data(
        &self,
        (dy, dx): (Data, DataMut),
        w: Buffer<false>,
        (last, initial): (States<false>, States<true>),
        reserve: Buffer,
    ) -> Result {
        // This pass reads no bias, and PyTorch may claim one that its buffer lacks.
        require_buffer("w", w, self.sizes.matrices)?;
        self.check_training(reserve)?;
        let call = self.with_states(["dhy", "dcy", "dhx", "dcx"], last, initial).input("w", None, w.0);
        let call = call.input("dy", None, dy).output("dx", None, dx).input("reserve", None, reserve.0.plus(ALIGNMENT));
        let ready =
            call.output("deltas", None, reserve.0.plus(self.sizes.deltas_start)).plan(&self.network, |t, it| {
                Ok(it.layers(false, ["dhx", "dcx", "dhy", "dcy"].map(|name| t.has(name)))?.backward_data()?)
            })?;
        if !self.network.has_dropout {
            return self.launch(ready);
        }
        // As with MIOpen's stored masks, it does not matter if the descriptor has been seeded again since.
        let header: Vec<u64> = self.handle.download("the reserve space", reserve.0.read_only(), 3)?;
        require(header[0] == HAS_DROPOUT, "the reserve space", "from training with dropout", "another")?;
        self.launch(ready.scalar("dropout", f64::from_bits(header[1])).integer("seed", header[2]))
    }

    fn backward_weights(&self, x: Data, dw: Buffer, reserve: Buffer<false>) -> Result {
        require_buffer("dw", dw, self.sizes.weights)?;
        self.check_training(reserve)?;
        let call = self.handle.call().input("x", None, x).output("dw", None, dw.0);
        let call = call.input("reserve", None, reserve.0.plus(ALIGNMENT));
        let call = call.input("deltas", None, reserve.0.plus(self.sizes.deltas_start));
        self.launch(call.plan(&self.network, |_, it| Ok(it.layers(true, [false; 4])?.backward_weights()?))?)
    }
}
