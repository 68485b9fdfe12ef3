//! Reductions and selection.

pub use oxidnn_ops::reductions::reduce::{NanMode, ReduceOp};
use oxidnn_ops::reductions::{kthvalue, reduce as ops};

use crate::layer::one_call;
use crate::{DType, Operation, Result, TensorDesc};

/// A reduction over some axes of `x`, which has any strides and any float type, fp64 included.
///
/// The result keeps those axes, with the length 1. Sums are at least fp32, and their order is fixed.
#[derive(Clone, Debug)]
#[must_use]
pub struct Reduce {
    x: TensorDesc,
    y: TensorDesc,
    indices: Option<TensorDesc>,
    op: ReduceOp,
    nans: NanMode,
}

/// Refuses another shape in place of `usual`.
fn of_shape(name: &str, desc: &TensorDesc, usual: &TensorDesc) -> Result<TensorDesc> {
    let [ours, theirs] = [desc, usual].map(|desc| oxidnn_core::tensor::Dims(desc.shape()));
    oxidnn_core::require(desc.shape() == usual.shape(), format_args!("the shape of {name}"), theirs, ours)
        .map(|()| *desc)
}

impl Reduce {
    /// Checks the axes.
    pub fn new(x: &TensorDesc, axes: &[usize], op: ReduceOp) -> Result<Self> {
        let y = TensorDesc::packed(x.dtype(), &ops::reduced_shape(x, axes)?, x.layout())?;
        Ok(Self { x: *x, y, indices: None, op, nans: NanMode::Propagate })
    }

    /// What `y` is. By default it is packed, with the layout and the type of `x`.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.y
    }

    /// Gives `y` other strides, or for a 16-bit `x` the type fp32.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        Ok(Self { y: of_shape("y", y, &self.y)?, ..self })
    }

    /// Makes an extreme record where it first occurs, as a row-major place among the reduced axes. `indices` has the
    /// shape of `y`, and integers of 32 or 64 bits.
    pub fn indices(self, indices: &TensorDesc) -> Result<Self> {
        Ok(Self { indices: Some(of_shape("the indices", indices, &self.y)?), ..self })
    }

    /// What a NaN does. By default it propagates.
    pub fn nan_mode(self, nans: NanMode) -> Self {
        Self { nans, ..self }
    }

    /// `y = alpha reduce(x) + beta y`. Input: `x`. Outputs: `y`, and `indices` if declared. Scalars: `alpha` (1) and
    /// `beta` (0, and then `y` is not read).
    pub fn forward(&self) -> Result<Operation> {
        ops::Reduce::new(&self.x, Some(&self.y), self.indices.as_ref(), self.op, self.nans).map(Operation::new)
    }

    /// Only where the extreme occurs. Input: `x`. Output: `indices`, which must have been declared.
    pub fn forward_indices(&self) -> Result<Operation> {
        ops::Reduce::new(&self.x, None, self.indices.as_ref(), self.op, self.nans).map(Operation::new)
    }
}

one_call! {
    /// Reduces `axes` of `x` to the length 1.
    ///
    /// ```
    /// use oxidnn::{Device, ReduceOp, Tensor};
    ///
    /// let x = Tensor::from_slice(&Device::auto()?, &[2, 2], &[3.0f32, -4.0, 0.0, 2.0])?;
    /// assert_eq!(oxidnn::reduce(&x, &[1], ReduceOp::Norm2)?.to_vec::<f32>()?, [5.0, 2.0]);
    /// let (smallest, place) = oxidnn::reduce_with_indices(&x, &[0, 1], ReduceOp::Min)?;
    /// assert_eq!((smallest.to_vec::<f32>()?, place.to_vec::<i64>()?), (vec![-4.0], vec![1]));
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub fn reduce(x; axes: &[usize], op: ReduceOp) -> y {
        Reduce::new(x.desc(), axes, op)?.forward()
    }

    /// An extreme over `axes`, and as int64 where it first occurs.
    pub fn reduce_with_indices(x; axes: &[usize], op: ReduceOp) -> (y, indices) {
        let reduce = Reduce::new(x.desc(), axes, op)?;
        let indices = reduce.y.with_dtype(DType::I64)?;
        reduce.indices(&indices)?.forward()
    }
}

/// The `k`-th smallest element along an axis, with `k` counted from 1 and NaN as the largest.
#[derive(Clone, Debug)]
#[must_use]
pub struct KthValue {
    x: TensorDesc,
    y: TensorDesc,
    indices: TensorDesc,
    axis: usize,
    k: usize,
}

impl KthValue {
    /// Checks the axis and `k`. The results keep the axis with the length 1, and are packed; the indices are int64.
    pub fn new(x: &TensorDesc, axis: usize, k: usize) -> Result<Self> {
        let y = TensorDesc::packed(x.dtype(), &ops::reduced_shape(x, &[axis])?, x.layout())?;
        let indices = y.with_dtype(DType::I64)?;
        Self { x: *x, y, indices, axis, k }.checked()
    }

    /// What `y` is.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.y
    }

    /// Gives `y` other strides.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        Self { y: *y, ..self }.checked()
    }

    /// What `indices` is.
    pub fn indices_desc(&self) -> &TensorDesc {
        &self.indices
    }

    /// Gives `indices` other strides, or another integer type of 32 or 64 bits.
    pub fn indices(self, indices: &TensorDesc) -> Result<Self> {
        Self { indices: *indices, ..self }.checked()
    }

    fn checked(self) -> Result<Self> {
        self.forward().map(|_| self)
    }

    /// Input: `x`. Outputs: `y`, and in `indices` the first place that holds its value.
    pub fn forward(&self) -> Result<Operation> {
        kthvalue::KthValue::new(&self.x, &self.y, &self.indices, self.axis, self.k).map(Operation::new)
    }
}

one_call! {
    /// The `k`-th smallest element along `axis`, and where it occurs. [`KthValue`] has the details.
    ///
    /// ```
    /// let x = oxidnn::Tensor::from_slice(&oxidnn::Device::auto()?, &[4], &[f32::NAN, 7.0, -1.0, 3.0])?;
    /// let (third, place) = oxidnn::kth_value(&x, 0, 3)?;
    /// assert_eq!((third.to_vec::<f32>()?, place.to_vec::<i64>()?), (vec![7.0], vec![1]));
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub fn kth_value(x; axis: usize, k: usize) -> (y, indices) {
        KthValue::new(x.desc(), axis, k)?.forward()
    }
}
