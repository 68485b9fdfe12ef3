//! The newer interface, in which one descriptor holds the layout and the lengths of a batch.

use oxidnn::{SequenceLayout, Sequences, bf16, f16};

use super::descriptor::RnnDescriptor;
use super::{Network, Pass};
use crate::functions::prelude::*;
use crate::functions::tensor_ops::fill;

/// `None` until it is set.
struct SequenceDescriptor(Option<Batch>);

objects! { SequenceDescriptor: "miopenSeqTensorDescriptor" }

struct Batch {
    data_type: DataType,
    layout: RNNBaseLayout,
    sequences: Sequences,
    width: usize,
    /// The bytes of the element that pads results.
    marker: Option<Vec<u8>>,
}

impl SequenceDescriptor {
    fn batch(&self, name: &str) -> Result<&Batch> {
        self.0.as_ref().ok_or_else(|| bad(name, "set", "a new descriptor"))
    }

    fn network(&self, rnn: &RnnDescriptor) -> Result<Network> {
        let x = self.batch("x_desc")?;
        rnn.settings()?.require_type("x", x.data_type.dtype()?)?;
        Network::new(rnn, x.width, x.sequences.clone())
    }

    /// The network from these sequences to `y`.
    fn network_into(&self, rnn: &RnnDescriptor, y: &Self) -> Result<Network> {
        let network = self.network(rnn)?;
        let y = y.batch("y_desc")?;
        network.settings.require_type("y", y.data_type.dtype()?)?;
        require(
            y.width == network.settings.output_width(),
            "the width of y",
            network.settings.output_width(),
            y.width,
        )?;
        require(y.sequences == network.sequences, "the layout and the lengths of y", "those of x", "others")?;
        Ok(network)
    }

    /// Replaces the zeros that the op pads a result with.
    fn mark_padding(&self, handle: &Handle, data: DataMut) -> Result {
        let Batch { data_type, sequences, width, marker, .. } = self.batch("the result's descriptor")?;
        let value = match (data_type, marker.as_deref().unwrap_or_default()) {
            (DataType::Float, &[a, b, c, d]) => f32::from_ne_bytes([a, b, c, d]),
            (DataType::Half, &[a, b]) => f16::from_ne_bytes([a, b]).into(),
            (DataType::BFloat16, &[a, b]) => bf16::from_ne_bytes([a, b]).into(),
            _ => 0.0,
        };
        let dtype = data_type.dtype()?;
        let steps = sequences.steps();
        let [step_stride, sample_stride] = match sequences.layout() {
            SequenceLayout::TimeMajor if value.to_bits() != 0 => [sequences.batch() * width, *width],
            SequenceLayout::BatchMajor if value.to_bits() != 0 => [*width, steps * width],
            _ => return Ok(()),
        };
        sequences.lengths().into_iter().enumerate().filter(|it| it.1 < steps).try_for_each(|(sample, length)| {
            let padding = TensorDesc::strided(dtype, &[steps - length, *width], &[step_stride, 1])?;
            fill(
                handle,
                padding,
                data.plus((length * step_stride + sample * sample_stride) * dtype.size()),
                value.into(),
            )
        })
    }
}

exported! {
    /// Makes a descriptor, which must be set before it is used.
    fn miopenCreateSeqTensorDescriptor(desc: Out<Ptr<SequenceDescriptor>>) {
        desc.create(SequenceDescriptor(None))
    }

    /// Frees it.
    fn miopenDestroySeqTensorDescriptor(desc: Option<Owned<SequenceDescriptor>>) {
        Ok(())
    }

    /// Describes a batch. Only without padding must the lengths not rise. The marker is one element on the host, with
    /// which results are padded; null means zero.
    fn miopenSetRNNDataSeqTensorDescriptor(
        desc: &mut SequenceDescriptor, data_type: DataType, layout: RNNBaseLayout, steps: Count, batch: Count,
        width: Count, lengths: Array<Count>, marker: DataMut,
    ) {
        let order = match layout {
            RNNBaseLayout::UnknownLayout => return Err(bad("layout", "a known one", "the unknown one")),
            RNNBaseLayout::SeqMajorNotPadded => SequenceLayout::Packed,
            RNNBaseLayout::SeqMajorPadded => SequenceLayout::TimeMajor,
            RNNBaseLayout::BatchMajorPadded => SequenceLayout::BatchMajor,
        };
        let sequences = Sequences::new(order, steps, &lengths.read(batch)?)?;
        let size = data_type.dtype()?.size();
        // SAFETY: a marker is one element on the host.
        let read = || unsafe { std::slice::from_raw_parts(marker.pointer().cast::<u8>(), size) }.to_vec();
        desc.0 = Some(Batch { data_type, layout, sequences, width, marker: (!marker.is_null()).then(read) });
        Ok(())
    }

    /// What was set, with up to so many lengths. Any pointer may be null.
    fn miopenGetRNNDataSeqTensorDescriptor(
        desc: &SequenceDescriptor, data_type: Option<Out<DataType>>, layout: Option<Out<RNNBaseLayout>>,
        steps: Option<Out<i32>>, batch: Option<Out<i32>>, width: Option<Out<i32>>, most_lengths: Count,
        lengths: Option<Out<i32>>, marker: DataMut,
    ) {
        let it = desc.batch("desc")?;
        data_type.set(it.data_type)?;
        layout.set(it.layout)?;
        steps.set(int(it.sequences.steps())?)?;
        batch.set(int(it.sequences.batch())?)?;
        width.set(int(it.width)?)?;
        if let Some(bytes) = it.marker.as_ref().filter(|_| !marker.is_null()) {
            // SAFETY: a marker is one element on the host.
            unsafe { marker.pointer().copy_from(bytes.as_ptr().cast(), bytes.len()) };
        }
        lengths.set_all(ints(&it.sequences.lengths())?.into_iter().take(most_lengths))
    }

    /// The sizes of the workspace and of the reserve space, for inference or for all of training. Either may be null.
    fn miopenGetRNNTempSpaceSizes(
        handle: &Handle, rnn: &RnnDescriptor, x_desc: &SequenceDescriptor, mode: RNNFWDMode,
        workspace_bytes: Option<Out<usize>>, reserve_bytes: Option<Out<usize>>,
    ) {
        let sizes = x_desc.network(rnn)?.sizes(handle)?;
        let trains = mode == RNNFWDMode::Training;
        workspace_bytes.set(if trains { sizes.workspace } else { sizes.inference_workspace })?;
        reserve_bytes.set(if trains { sizes.reserve } else { 0 })
    }

    /// Runs the network. A null state is zeros, or is not written.
    fn miopenRNNForward(
        handle: &Handle, rnn: &RnnDescriptor, mode: RNNFWDMode, x_desc: &SequenceDescriptor, x: Data,
        h_desc: MaybeTensor, hx: Data, hy: DataMut, c_desc: MaybeTensor, cx: Data, cy: DataMut,
        y_desc: &SequenceDescriptor, y: DataMut, w: Data, w_bytes: usize, workspace: DataMut, workspace_bytes: usize,
        reserve: DataMut, reserve_bytes: usize,
    ) {
        let states = ([(h_desc, hx), (c_desc, cx)], [(h_desc, hy), (c_desc, cy)]);
        Pass::new(handle, rnn, x_desc.network_into(rnn, y_desc)?, (workspace, workspace_bytes))?
            .forward((x, y), (w, w_bytes), states, (mode == RNNFWDMode::Training).then_some((reserve, reserve_bytes)))?;
        y_desc.mark_padding(handle, y)
    }

    /// The gradients of x and of the initial states.
    fn miopenRNNBackwardSeqData(
        handle: &Handle, rnn: &RnnDescriptor, y_desc: &SequenceDescriptor, y: Data, dy: Data, h_desc: MaybeTensor,
        hx: Data, dhy: Data, dhx: DataMut, c_desc: MaybeTensor, cx: Data, dcy: Data, dcx: DataMut,
        x_desc: &SequenceDescriptor, dx: DataMut, w: Data, w_bytes: usize, workspace: DataMut, workspace_bytes: usize,
        reserve: DataMut, reserve_bytes: usize,
    ) {
        let states = ([(h_desc, dhy), (c_desc, dcy)], [(h_desc, dhx), (c_desc, dcx)]);
        Pass::new(handle, rnn, x_desc.network_into(rnn, y_desc)?, (workspace, workspace_bytes))?
            .backward_data((dy, dx), (w, w_bytes), states, (reserve, reserve_bytes))?;
        x_desc.mark_padding(handle, dx)
    }

    /// Overwrites dw. It must follow miopenRNNBackwardSeqData.
    fn miopenRNNBackwardWeightsSeqTensor(
        handle: &Handle, rnn: &RnnDescriptor, x_desc: &SequenceDescriptor, x: Data, h_desc: MaybeTensor, hx: Data,
        y_desc: &SequenceDescriptor, y: Data, dw: DataMut, dw_bytes: usize, workspace: DataMut, workspace_bytes: usize,
        reserve: Data, reserve_bytes: usize,
    ) {
        Pass::new(handle, rnn, x_desc.network_into(rnn, y_desc)?, (workspace, workspace_bytes))?
            .backward_weights(x, (dw, dw_bytes), (reserve, reserve_bytes))
    }
}
