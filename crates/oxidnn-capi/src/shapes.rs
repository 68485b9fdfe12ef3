//! Matching MIOpen's ways to describe a tensor with those of the ops.

use oxidnn::{DType, TensorDesc};

use crate::enums::DataType;
use crate::failure::{Result, not_implemented, require};

const TYPES: [(DataType, DType); 7] = [
    (DataType::Half, DType::F16),
    (DataType::Float, DType::F32),
    (DataType::Int32, DType::I32),
    (DataType::Int8, DType::I8),
    (DataType::BFloat16, DType::BF16),
    (DataType::Double, DType::F64),
    (DataType::Int64, DType::I64),
];

impl DataType {
    pub fn dtype(self) -> Result<DType> {
        TYPES.iter().find(|pair| pair.0 == self).map(|pair| pair.1).ok_or_else(|| not_implemented("fp8"))
    }

    /// The type of a tensor that C described.
    pub fn of(desc: &TensorDesc) -> Self {
        TYPES.iter().find(|pair| pair.1 == desc.dtype()).map_or(Self::Float, |pair| pair.0)
    }
}

/// The length and the stride of each axis that has more than one element.
fn long_axes(desc: &TensorDesc) -> impl DoubleEndedIterator<Item = (&usize, &usize)> {
    desc.shape().iter().zip(desc.strides()).filter(|(length, _)| **length != 1)
}

pub trait Shapes {
    /// Whether both put the same elements at the same offsets, whatever axes of length 1 they have.
    fn lies_like(&self, other: &Self) -> bool;

    fn is_row_major(&self) -> bool;

    /// The same memory with another shape: any of as many elements if it is row-major, and otherwise one that differs
    /// only in axes of length 1.
    fn reshaped(&self, name: &str, shape: &[usize]) -> Result<TensorDesc>;

    /// The same offsets for another type.
    fn retyped(&self, dtype: DType) -> Result<TensorDesc>;

    /// A bias of the shape `[1, channels, 1...]` as a vector, and any other as it is.
    fn as_bias(&self, channels: usize) -> Result<TensorDesc>;
}

impl Shapes for TensorDesc {
    fn lies_like(&self, other: &Self) -> bool {
        self.dtype() == other.dtype() && long_axes(self).eq(long_axes(other))
    }

    fn is_row_major(&self) -> bool {
        let next = |expected, (length, &stride)| (stride == expected).then(|| expected * length);
        self.is_empty() || long_axes(self).rev().try_fold(1, next).is_some()
    }

    fn reshaped(&self, name: &str, shape: &[usize]) -> Result<Self> {
        let packed = Self::new(self.dtype(), shape)?.aligned_to(self.alignment());
        if self.is_row_major() && self.len() == packed.len() {
            return Ok(packed);
        }
        let fits = long_axes(self).map(|axis| axis.0).eq(long_axes(&packed).map(|axis| axis.0));
        require(fits, format_args!("the shape of {name}"), format_args!("{shape:?}"), self)?;
        let mut long = long_axes(self);
        let stride = |&length| if length == 1 { 1 } else { long.next().map_or(1, |axis| *axis.1) };
        Ok(Self::strided(self.dtype(), shape, &Vec::from_iter(shape.iter().map(stride)))?.aligned_to(self.alignment()))
    }

    fn retyped(&self, dtype: DType) -> Result<Self> {
        Ok(Self::strided(dtype, self.shape(), self.strides())?)
    }

    fn as_bias(&self, channels: usize) -> Result<Self> {
        let is_per_channel = self.len() == channels && self.shape().get(1) == Some(&channels);
        if is_per_channel { self.reshaped("the bias", &[channels]) } else { Ok(*self) }
    }
}

/// An axis of `x`, which counts from the end if it is negative.
pub fn axis_of(x: &TensorDesc, axis: i32) -> Result<usize> {
    let rank = x.rank() as i32;
    require((-rank..rank).contains(&axis), "the axis", format_args!("from -{rank} to {}", rank - 1), axis)?;
    Ok(axis.rem_euclid(rank) as usize)
}
