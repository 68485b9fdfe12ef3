//! Dropout, with MIOpen's generator.

use std::sync::{Arc, Mutex};

use oxidnn::{Dropout, DropoutMask, Operation, View, xorwow_states};

use super::prelude::*;
use super::tensor_ops::is_in_place;
use crate::run::lock;

const STATES: usize = 16384;
const STATE_WORDS: usize = 6;
const STATE_BYTES: usize = STATE_WORDS * size_of::<u32>();

#[derive(Clone, Copy)]
pub struct DropoutSettings {
    pub rate: f32,
    pub seed: u64,
    states: DataMut,
    state_count: usize,
    use_mask: bool,
    evolve: bool,
}

/// Clones are one descriptor: an RNN sees later changes, and stays sound if it is destroyed.
#[derive(Clone)]
pub struct DropoutDescriptor(Arc<Mutex<DropoutSettings>>);

objects! { DropoutDescriptor: "miopenDropoutDescriptor" }

impl DropoutDescriptor {
    pub fn settings(&self) -> DropoutSettings {
        *lock(&self.0)
    }

    fn set(&self, settings: DropoutSettings) -> Result {
        *lock(&self.0) = settings;
        Ok(())
    }
}

impl DropoutSettings {
    fn new(
        rate: f32,
        (states, bytes): (DataMut, usize),
        Seed(seed): Seed,
        use_mask: bool,
        evolve: bool,
    ) -> Result<Self> {
        require((0.0..=1.0).contains(&rate), "the dropout rate", "from 0 to 1", rate)?;
        let state_count = if states.is_null() { 0 } else { STATES.min(bytes / STATE_BYTES) };
        Ok(Self { rate, seed, states, state_count, use_mask, evolve })
    }

    fn seed_states(&self, handle: &Handle) -> Result {
        let states = xorwow_states(&handle.device, self.seed, self.state_count)?;
        // SAFETY: the tensor outlives the copy, since we wait for it.
        let from = unsafe { Data::new(View::from(&states).as_raw()) };
        handle.copy(("states", self.states), ("the new states", from), self.state_count * STATE_BYTES)?;
        Ok(handle.state().stream.synchronize()?)
    }

    fn run(&self, handle: &Handle, pass: Pass, noise: TensorDesc, from: (TensorDesc, Data), to: Written) -> Result {
        let [from_name, to_name] = pass.names();
        let call = match is_in_place((&from.0, from.1), (&to.desc, to.data)) {
            true => handle.call().update(from_name, to.desc, to.data),
            false => handle.call().input(from_name, from.0, from.1).output(to_name, to.desc, to.data),
        };
        // MIOpen asks only for as many elements as x has.
        let noise = if noise.len() == from.0.len() { from.0.shape() } else { noise.shape() };
        let mask = match (self.use_mask, to.mask.is_null()) {
            (false, true) => DropoutMask::Regenerated,
            (false, false) if pass == Pass::Forward => DropoutMask::Stored,
            _ => DropoutMask::Given,
        };
        let call = match mask {
            DropoutMask::Regenerated => call,
            DropoutMask::Stored => call.output("mask", None, to.mask),
            _ => call.input("mask", None, to.mask),
        };
        if mask != DropoutMask::Regenerated {
            require_room("the reserve space", to.mask_bytes, noise.iter().product())?;
        }
        let states = TensorDesc::strided(DType::U32, &[self.state_count, STATE_WORDS], &[STATE_WORDS, 1])?;
        let call = call.when(mask != DropoutMask::Given, |call| call.input("states", states, self.states));
        call.scalar("rate", self.rate).run(&(pass, mask, noise.to_vec()), build)
    }
}

#[derive(Clone, Copy, PartialEq, Hash)]
enum Pass {
    Forward,
    Backward,
}

impl Pass {
    fn names(self) -> [&'static str; 2] {
        [["x", "y"], ["dy", "dx"]][self as usize]
    }
}

/// A pass's result, and the reserve space.
struct Written {
    desc: TensorDesc,
    data: DataMut,
    mask: DataMut,
    mask_bytes: usize,
}

fn build(t: &Tensors, (pass, mask, noise): &(Pass, DropoutMask, Vec<usize>)) -> Result<Operation> {
    let [from, to] = pass.names();
    let layer = match (pass, t.get(to)) {
        (_, None) => Dropout::new(&t[from], 0.0)?.in_place(),
        (Pass::Forward, Some(y)) => Dropout::new(&t[from], 0.0)?.output(y)?,
        (Pass::Backward, Some(dx)) => Dropout::new(dx, 0.0)?.output(&t[from])?,
    };
    let layer = layer.noise_shape(noise)?.mask(*mask);
    let layer = t.get("states").into_iter().try_fold(layer, |layer, states| layer.xorwow(states, false))?;
    Ok(if *pass == Pass::Forward { layer.forward() } else { layer.backward() }?)
}

exported! {
    /// Makes a descriptor with a rate of 0 and no states.
    fn miopenCreateDropoutDescriptor(desc: Out<Ptr<DropoutDescriptor>>) {
        let settings = DropoutSettings::new(0.0, (Data::NULL, 0), Seed(0), false, false)?;
        desc.create(DropoutDescriptor(Arc::new(Mutex::new(settings))))
    }

    /// Frees it, but not its states.
    fn miopenDestroyDropoutDescriptor(desc: Option<Owned<DropoutDescriptor>>) {
        Ok(())
    }

    /// The size of the generator's states.
    fn miopenDropoutGetStatesSize(handle: &Handle, bytes: Out<usize>) {
        bytes.set(STATES * STATE_BYTES)
    }

    /// The size of the mask: a byte for each element, in row-major order, which is 1 where it is kept.
    fn miopenDropoutGetReserveSpaceSize(x_desc: Tensor, bytes: Out<usize>) {
        bytes.set(x_desc.len())
    }

    /// Sets the descriptor, and seeds the states unless they are null. They never advance: seed again for a new mask.
    fn miopenSetDropoutDescriptor(
        desc: &DropoutDescriptor, handle: &Handle, rate: f32, states: DataMut, states_bytes: usize, seed: Seed,
        use_mask: bool, evolve: bool, generator: RNGType,
    ) {
        let settings = DropoutSettings::new(rate, (states, states_bytes), seed, use_mask, evolve)?;
        if !states.is_null() && states_bytes > 0 {
            settings.seed_states(handle)?;
        }
        desc.set(settings)
    }

    /// Likewise, with states that are seeded already.
    fn miopenRestoreDropoutDescriptor(
        desc: &DropoutDescriptor, handle: &Handle, rate: f32, states: DataMut, states_bytes: usize, seed: Seed,
        use_mask: bool, evolve: bool, generator: RNGType,
    ) {
        desc.set(DropoutSettings::new(rate, (states, states_bytes), seed, use_mask, evolve)?)
    }

    /// What was set. Any pointer may be null.
    fn miopenGetDropoutDescriptor(
        desc: &DropoutDescriptor, handle: &Handle, rate: Option<Out<f32>>, states: Option<Out<DataMut>>,
        seed: Option<Out<Seed>>, use_mask: Option<Out<bool>>, evolve: Option<Out<bool>>,
        generator: Option<Out<RNGType>>,
    ) {
        let settings = desc.settings();
        rate.set(settings.rate)?;
        states.set(settings.states)?;
        seed.set(Seed(settings.seed))?;
        use_mask.set(settings.use_mask)?;
        evolve.set(settings.evolve)?;
        generator.set(RNGType::XORWOW)
    }

    /// y = x / (1 - rate) where the mask keeps an element. With use_mask it reads the mask from the reserve space, and
    /// otherwise it draws one and stores it there, unless that is null.
    fn miopenDropoutForward(
        handle: &Handle, desc: &DropoutDescriptor, noise_shape: Tensor, x_desc: Tensor, x: Data, y_desc: Tensor,
        y: DataMut, reserve: DataMut, reserve_bytes: usize,
    ) {
        let to = Written { desc: y_desc, data: y, mask: reserve, mask_bytes: reserve_bytes };
        desc.settings().run(handle, Pass::Forward, noise_shape, (x_desc, x), to)
    }

    /// Its gradient. With a null reserve space it draws the same mask again.
    fn miopenDropoutBackward(
        handle: &Handle, desc: &DropoutDescriptor, noise_shape: Tensor, dy_desc: Tensor, dy: Data, dx_desc: Tensor,
        dx: DataMut, reserve: DataMut, reserve_bytes: usize,
    ) {
        let to = Written { desc: dx_desc, data: dx, mask: reserve, mask_bytes: reserve_bytes };
        desc.settings().run(handle, Pass::Backward, noise_shape, (dy_desc, dy), to)
    }
}
