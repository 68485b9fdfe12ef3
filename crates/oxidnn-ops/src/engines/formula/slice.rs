//! A tensor, or half of one, as an input or an output of a formula.

use oxidnn_core::tensor::{MAX_RANK, TensorDesc};
use oxidnn_core::{Result, require};

use crate::engines::map::{Port, require_float, require_like};
use crate::registration::Tensors;

/// A named tensor, or a range of one of its axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slice {
    pub(super) name: &'static str,
    /// The whole of it.
    pub(super) tensor: TensorDesc,
    range: Option<AxisRange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct AxisRange {
    axis: usize,
    start: usize,
    length: usize,
}

impl Slice {
    /// A tensor that must be given, in fp32, fp16 or bf16.
    pub fn required(tensors: &Tensors, name: &'static str) -> Result<Self> {
        let tensor = tensors.required(name)?;
        require_float(name, &tensor)?;
        Ok(Self { name, tensor, range: None })
    }

    /// A tensor of this slice's type and shape, which is packed in the same layout unless it is given. The description
    /// of `y` serves for `dy` too.
    pub fn alike(&self, tensors: &Tensors, name: &'static str) -> Result<Self> {
        let shape = self.shape();
        let tensor = tensors.or_packed(if name == "dy" { "y" } else { name }, &self.tensor, &shape)?;
        require_like(name, &tensor, self.tensor.dtype(), &shape)?;
        Ok(Self { name, tensor, range: None })
    }

    /// The first and the second half of the tensor along `axis`.
    pub fn halves(&self, axis: usize) -> Result<[Self; 2]> {
        let rank = self.tensor.rank();
        require(axis < rank, "the axis to split", format_args!("below the rank, {rank}"), axis)?;
        let whole = self.tensor.shape()[axis];
        require(whole.is_multiple_of(2), format_args!("the length of axis {axis}"), "even", whole)?;
        let length = whole / 2;
        Ok([0, length].map(|start| Self { range: Some(AxisRange { axis, start, length }), ..*self }))
    }

    pub(super) fn shape(&self) -> Vec<usize> {
        let mut shape = self.tensor.shape().to_vec();
        if let Some(AxisRange { axis, length, .. }) = self.range {
            shape[axis] = length;
        }
        shape
    }

    /// The offset of its first element in the tensor.
    fn origin(&self) -> usize {
        self.range.map_or(0, |range| range.start * self.tensor.strides()[range.axis])
    }

    pub(super) fn port(&self) -> Port {
        Port::new(self.name, &self.tensor).skip(self.origin())
    }

    /// The offset in the tensor of the slice's element `at`.
    pub(super) fn offset(&self, at: &[usize]) -> usize {
        self.origin() + self.tensor.offset(at)
    }

    /// The coordinates within this slice of the element `at` of the tensor `name`, if it holds that element.
    pub(super) fn locate(&self, name: &str, at: &[usize]) -> Option<[usize; MAX_RANK]> {
        let mut inside = [0; MAX_RANK];
        inside[..at.len()].copy_from_slice(at);
        if let Some(AxisRange { axis, start, length }) = self.range {
            inside[axis] = inside[axis].checked_sub(start).filter(|&index| index < length)?;
        }
        (name == self.name).then_some(inside)
    }
}
