//! The offsets of each gate's matrix and bias in the weights.

use oxidnn::{Rnn, RnnParameter, SequenceLayout, Sequences};

use super::descriptor::{RnnDescriptor, Settings};
use crate::functions::prelude::*;

/// The weights of a network for some input width.
struct Weights(Settings, Rnn);

/// One gate's matrix or bias, and its offset in elements.
struct Gate(TensorDesc, usize);

impl Weights {
    fn new(desc: &RnnDescriptor, x: &TensorDesc) -> Result<Self> {
        let settings = desc.settings()?;
        let one_step = Sequences::uniform(SequenceLayout::Packed, 1, 1)?;
        let &[_, width, ..] = x.shape() else { return Err(bad("the rank of x", "at least 2", x.rank())) };
        Ok(Self(settings, Rnn::new(settings.dtype, &one_step, &settings.options(width))?))
    }

    fn all(&self, data_type: DataType) -> Result<TensorDesc> {
        self.0.require_type("the weights", data_type.dtype()?)?;
        Ok(self.1.desc("w")?)
    }

    /// `layer` counts each direction, and `id` the gates of the first of `kinds` and then those of the second.
    fn gate(&self, layer: usize, id: usize, kinds: [RnnParameter; 2]) -> Result<Option<Gate>> {
        let directions = self.0.directions();
        let gates = self.0.gates();
        check_position(&self.0, layer, id)?;
        let Some((_, all, offset)) = self.1.parameter(layer / directions, layer % directions, kinds[id / gates]) else {
            return Ok(None);
        };
        let desc = TensorDesc::new(all.dtype(), &[&[self.0.hidden], &all.shape()[1..]].concat())?;
        Ok(Some(Gate(desc, offset + id % gates * desc.len())))
    }

    fn find_matrix(&self, layer: usize, id: usize) -> Result<Option<Gate>> {
        self.gate(layer, id, [RnnParameter::InputMatrix, RnnParameter::HiddenMatrix])
    }

    fn matrix(&self, layer: usize, id: usize) -> Result<Gate> {
        self.find_matrix(layer, id)?.ok_or_else(|| bad("id", "that of a matrix which skip mode keeps", id))
    }

    fn bias(&self, layer: usize, id: usize) -> Result<Option<Gate>> {
        self.gate(layer, id, [RnnParameter::InputBias, RnnParameter::HiddenBias])
    }
}

fn check_position(settings: &Settings, layer: usize, id: usize) -> Result {
    let layers = settings.layers * settings.directions();
    let ids = 2 * settings.gates();
    require(layer < layers, "layer", format_args!("below {layers}"), layer)?;
    require(id < ids, "id", format_args!("below {ids}"), id)
}

impl Gate {
    fn describe(self, desc: &mut TensorDescriptor, offset: Option<Out<usize>>) -> Result {
        desc.set(Ok(self.0))?;
        offset.set(self.1)
    }

    /// Its part of `w`.
    fn within<const MUTABLE: bool>(&self, w_desc: &TensorDesc, w: Data<MUTABLE>) -> Result<Data<MUTABLE>> {
        let start = self.1 * self.0.dtype().size();
        require_room("w", w_desc.span_bytes(), start + self.0.span_bytes()).map(|()| w.plus(start))
    }

    fn get(self, handle: &Handle, w: (TensorDesc, Data), desc: &mut TensorDescriptor, to: DataMut) -> Result {
        if !to.is_null() {
            handle.copy(("the copy", to), ("w", self.within(&w.0, w.1)?), self.0.span_bytes())?;
        }
        self.describe(desc, None)
    }

    fn set(self, handle: &Handle, w: (TensorDesc, DataMut), desc: TensorDesc, from: Data) -> Result {
        require(desc.lies_like(&self.0), "desc", self.0, desc)?;
        handle.copy(("w", self.within(&w.0, w.1)?), ("the values", from), self.0.span_bytes())
    }
}

exported! {
    /// The size of all weights, for steps like x.
    fn miopenGetRNNParamsSize(
        handle: &Handle, rnn: &RnnDescriptor, x_desc: Tensor, bytes: Out<usize>, data_type: DataType,
    ) {
        bytes.set(Weights::new(rnn, &x_desc)?.all(data_type)?.span_bytes())
    }

    /// Describes them as one matrix, whose rows are as long as the gates of all directions.
    fn miopenGetRNNParamsDescriptor(
        handle: &Handle, rnn: &RnnDescriptor, x_desc: Tensor, w_desc: &mut TensorDescriptor, data_type: DataType,
    ) {
        let weights = Weights::new(rnn, &x_desc)?;
        let all = weights.all(data_type)?;
        let row = weights.0.gates() * weights.0.output_width();
        w_desc.set(TensorDesc::new(all.dtype(), &[all.len() / row, row]))
    }

    /// The size of one gate's matrix. Layers count each direction. Ids count the gates of W, and then those of R.
    fn miopenGetRNNLayerParamSize(
        handle: &Handle, rnn: &RnnDescriptor, layer: Count, x_desc: Tensor, id: Count, bytes: Out<usize>,
    ) {
        bytes.set(Weights::new(rnn, &x_desc)?.find_matrix(layer, id)?.map_or(0, |gate| gate.0.span_bytes()))
    }

    /// The size of one gate's bias.
    fn miopenGetRNNLayerBiasSize(handle: &Handle, rnn: &RnnDescriptor, layer: Count, id: Count, bytes: Out<usize>) {
        let settings = rnn.settings()?;
        check_position(&settings, layer, id)?;
        bytes.set(settings.hidden * settings.dtype.size())
    }

    /// Describes a matrix, and gives its offset in elements.
    fn miopenGetRNNLayerParamOffset(
        rnn: &RnnDescriptor, layer: Count, x_desc: Tensor, id: Count, desc: &mut TensorDescriptor,
        offset: Option<Out<usize>>,
    ) {
        Weights::new(rnn, &x_desc)?.matrix(layer, id)?.describe(desc, offset)
    }

    /// Likewise for a bias. In a network without biases, this and the two calls for their data do nothing.
    fn miopenGetRNNLayerBiasOffset(
        rnn: &RnnDescriptor, layer: Count, x_desc: Tensor, id: Count, desc: &mut TensorDescriptor,
        offset: Option<Out<usize>>,
    ) {
        Weights::new(rnn, &x_desc)?.bias(layer, id)?.map_or(Ok(()), |gate| gate.describe(desc, offset))
    }

    /// Describes a matrix, and copies it out unless values is null.
    fn miopenGetRNNLayerParam(
        handle: &Handle, rnn: &RnnDescriptor, layer: Count, x_desc: Tensor, w_desc: Tensor, w: Data, id: Count,
        desc: &mut TensorDescriptor, values: DataMut,
    ) {
        Weights::new(rnn, &x_desc)?.matrix(layer, id)?.get(handle, (w_desc, w), desc, values)
    }

    /// Likewise for a bias.
    fn miopenGetRNNLayerBias(
        handle: &Handle, rnn: &RnnDescriptor, layer: Count, x_desc: Tensor, w_desc: Tensor, w: Data, id: Count,
        desc: &mut TensorDescriptor, values: DataMut,
    ) {
        Weights::new(rnn, &x_desc)?.bias(layer, id)?.map_or(Ok(()), |gate| gate.get(handle, (w_desc, w), desc, values))
    }

    /// Copies a row-major matrix in.
    fn miopenSetRNNLayerParam(
        handle: &Handle, rnn: &RnnDescriptor, layer: Count, x_desc: Tensor, w_desc: Tensor, w: DataMut, id: Count,
        desc: Tensor, values: Data,
    ) {
        Weights::new(rnn, &x_desc)?.matrix(layer, id)?.set(handle, (w_desc, w), desc, values)
    }

    /// Copies a bias in.
    fn miopenSetRNNLayerBias(
        handle: &Handle, rnn: &RnnDescriptor, layer: Count, x_desc: Tensor, w_desc: Tensor, w: DataMut, id: Count,
        desc: MaybeTensor, values: Data,
    ) {
        let Some(gate) = Weights::new(rnn, &x_desc)?.bias(layer, id)? else { return Ok(()) };
        gate.set(handle, (w_desc, w), desc.ok_or_else(|| bad("desc", "set", "none"))?, values)
    }
}
