//! The classic interface, in which each step of x and y has a descriptor `[batch, width]`.

use oxidnn::{SequenceLayout, Sequences};

use super::descriptor::RnnDescriptor;
use super::{Network, Pass};
use crate::functions::prelude::*;

/// Each step's batch size, and the width that they share.
fn read_steps<const M: bool>(
    rnn: &RnnDescriptor,
    name: &str,
    descs: &Array<Tensor, M>,
    steps: usize,
) -> Result<(Vec<usize>, usize)> {
    let settings = rnn.settings()?;
    let mut batches = Vec::new();
    let mut shared_width = None;
    for desc in descs.each(steps) {
        let desc = desc?;
        settings.require_type(name, desc.dtype())?;
        let &[batch, width, ..] = desc.shape() else { return Err(bad(name, "[batch, width] in each step", desc)) };
        let fits = desc.is_row_major() && desc.len() == batch * width && *shared_width.get_or_insert(width) == width;
        require(fits, name, "packed [batch, width] in each step, with one width", desc)?;
        batches.push(batch);
    }
    Ok((batches, shared_width.ok_or_else(|| bad("steps", "at least 1", steps))?))
}

impl Network {
    fn from_batches(rnn: &RnnDescriptor, (batches, width): &(Vec<usize>, usize)) -> Result<Self> {
        let layout = [SequenceLayout::Packed, SequenceLayout::TimeMajor][rnn.padding as usize];
        Self::new(rnn, *width, Sequences::from_batch_sizes(layout, batches)?)
    }

    fn reading<const M: bool>(rnn: &RnnDescriptor, steps: usize, x: &Array<Tensor, M>) -> Result<Self> {
        Self::from_batches(rnn, &read_steps(rnn, "x", x, steps)?)
    }

    fn between(rnn: &RnnDescriptor, steps: usize, x: &Array<Tensor>, y: &Array<Tensor>) -> Result<Self> {
        let x = read_steps(rnn, "x", x, steps)?;
        let y = read_steps(rnn, "y", y, steps)?;
        let width = rnn.settings()?.output_width();
        require(y.1 == width, "the width of y", width, y.1)?;
        require(y.0 == x.0, "the batch sizes of y", format_args!("those of x, {:?}", x.0), format_args!("{:?}", y.0))?;
        Self::from_batches(rnn, &x)
    }
}

fn bytes_of(dtype: DType, shape: &[usize]) -> Result<usize> {
    Ok(TensorDesc::new(dtype, shape)?.span_bytes())
}

exported! {
    /// A workspace size that is enough for every pass.
    fn miopenGetRNNWorkspaceSize(
        handle: &Handle, rnn: &RnnDescriptor, steps: Count, x_descs: Array<Tensor>, bytes: Out<usize>,
    ) {
        bytes.set(Network::reading(rnn, steps, &x_descs)?.sizes(handle)?.workspace)
    }

    /// The size of the reserve space, which passes from one call of training to the next.
    fn miopenGetRNNTrainingReserveSize(
        handle: &Handle, rnn: &RnnDescriptor, steps: Count, x_descs: Array<Tensor>, bytes: Out<usize>,
    ) {
        bytes.set(Network::reading(rnn, steps, &x_descs)?.sizes(handle)?.reserve)
    }

    /// The size of all steps of x, or of any tensor with such descriptors.
    fn miopenGetRNNInputTensorSize(
        handle: &Handle, rnn: &RnnDescriptor, steps: Count, x_descs: ArrayMut<Tensor>, bytes: Out<usize>,
    ) {
        let Network { settings, input_width, sequences, .. } = Network::reading(rnn, steps, &x_descs)?;
        bytes.set(bytes_of(settings.dtype, &sequences.shape(input_width))?)
    }

    /// The size of one state, which is [layers * directions, batch, hidden].
    fn miopenGetRNNHiddenTensorSize(
        handle: &Handle, rnn: &RnnDescriptor, steps: Count, x_descs: ArrayMut<Tensor>, bytes: Out<usize>,
    ) {
        let Network { settings, sequences, .. } = Network::reading(rnn, steps, &x_descs)?;
        bytes.set(bytes_of(settings.dtype, &[settings.layers, sequences.batch(), settings.output_width()])?)
    }

    /// Runs the network. Batch sizes must not rise. A null state is zeros, or is not written.
    fn miopenRNNForwardInference(
        handle: &Handle, rnn: &RnnDescriptor, steps: Count, x_descs: Array<Tensor>, x: Data, hx_desc: MaybeTensor,
        hx: Data, cx_desc: MaybeTensor, cx: Data, w_desc: Tensor, w: Data, y_descs: Array<Tensor>, y: DataMut,
        hy_desc: MaybeTensor, hy: DataMut, cy_desc: MaybeTensor, cy: DataMut, workspace: DataMut,
        workspace_bytes: usize,
    ) {
        let states = ([(hx_desc, hx), (cx_desc, cx)], [(hy_desc, hy), (cy_desc, cy)]);
        Pass::new(handle, rnn, Network::between(rnn, steps, &x_descs, &y_descs)?, (workspace, workspace_bytes))?
            .forward((x, y), (w, w_desc.span_bytes()), states, None)
    }

    /// Likewise with dropout, and fills the reserve space.
    fn miopenRNNForwardTraining(
        handle: &Handle, rnn: &RnnDescriptor, steps: Count, x_descs: Array<Tensor>, x: Data, hx_desc: MaybeTensor,
        hx: Data, cx_desc: MaybeTensor, cx: Data, w_desc: Tensor, w: Data, y_descs: Array<Tensor>, y: DataMut,
        hy_desc: MaybeTensor, hy: DataMut, cy_desc: MaybeTensor, cy: DataMut, workspace: DataMut,
        workspace_bytes: usize, reserve: DataMut, reserve_bytes: usize,
    ) {
        let states = ([(hx_desc, hx), (cx_desc, cx)], [(hy_desc, hy), (cy_desc, cy)]);
        Pass::new(handle, rnn, Network::between(rnn, steps, &x_descs, &y_descs)?, (workspace, workspace_bytes))?
            .forward((x, y), (w, w_desc.span_bytes()), states, Some((reserve, reserve_bytes)))
    }

    /// The gradients of x and of the initial states. It takes y, hx and cx from the reserve space, and adds to that.
    fn miopenRNNBackwardData(
        handle: &Handle, rnn: &RnnDescriptor, steps: Count, y_descs: Array<Tensor>, y: Data, dy_descs: Array<Tensor>,
        dy: Data, dhy_desc: MaybeTensor, dhy: Data, dcy_desc: MaybeTensor, dcy: Data, w_desc: Tensor, w: Data,
        hx_desc: MaybeTensor, hx: Data, cx_desc: MaybeTensor, cx: Data, dx_descs: Array<Tensor>, dx: DataMut,
        dhx_desc: MaybeTensor, dhx: DataMut, dcx_desc: MaybeTensor, dcx: DataMut, workspace: DataMut,
        workspace_bytes: usize, reserve: DataMut, reserve_bytes: usize,
    ) {
        let states = ([(dhy_desc, dhy), (dcy_desc, dcy)], [(dhx_desc, dhx), (dcx_desc, dcx)]);
        Pass::new(handle, rnn, Network::between(rnn, steps, &dx_descs, &dy_descs)?, (workspace, workspace_bytes))?
            .backward_data((dy, dx), (w, w_desc.span_bytes()), states, (reserve, reserve_bytes))
    }

    /// Overwrites dw. It must follow miopenRNNBackwardData.
    fn miopenRNNBackwardWeights(
        handle: &Handle, rnn: &RnnDescriptor, steps: Count, x_descs: Array<Tensor>, x: Data, hx_desc: MaybeTensor,
        hx: Data, y_descs: Array<Tensor>, y: Data, dw_desc: Tensor, dw: DataMut, workspace: DataMut,
        workspace_bytes: usize, reserve: Data, reserve_bytes: usize,
    ) {
        Pass::new(handle, rnn, Network::between(rnn, steps, &x_descs, &y_descs)?, (workspace, workspace_bytes))?
            .backward_weights(x, (dw, dw_desc.span_bytes()), (reserve, reserve_bytes))
    }
}
