//! Indexing.

use std::ops::Range;

use oxidnn_ops::getitem::{self as ops, INDEX_NAMES, Selection, Selector};

use crate::{Args, Operation, Result, Tensor, TensorDesc, View};

/// Indexing with slices and up to five index tensors, as NumPy's `y = x[1:5:2, i, j]`.
///
/// The index tensors are int32 or int64, and share a shape; give one a stride of zero to broadcast it. In `y` that shape
/// stands in place of the indexed axes if those are neighbours, and else first. A negative index counts from the end.
/// One that is out of range is a fault in the [status](crate::check_status), and selects zeros.
#[derive(Clone, Debug)]
#[must_use]
pub struct GetItem(Selection);

impl GetItem {
    /// Selects all of `x`. For the gradient, `x` describes `dx`.
    pub fn new(x: &TensorDesc) -> Self {
        Self(Selection::new(x))
    }

    /// Takes every `step`-th element of a range on an axis.
    pub fn slice(self, axis: usize, Range { start, end }: Range<usize>, step: usize) -> Result<Self> {
        self.0.select(axis, Selector::Slice { start, end, step }).map(Self)
    }

    /// Takes the elements that a tensor names on an axis. Runs call these `index0`, `index1` and so on, by rising axis.
    pub fn index(self, axis: usize, index: &TensorDesc) -> Result<Self> {
        self.0.select(axis, Selector::Index(*index)).map(Self)
    }

    /// The shape of `y` and `dy`.
    pub fn output_shape(&self) -> Vec<usize> {
        self.0.shape()
    }

    /// Inputs: `x` and the index tensors. Outputs: `y`, `status`.
    pub fn forward(&self, y: &TensorDesc) -> Result<Operation> {
        ops::GetItem::new(self.0.clone(), y, false).map(Operation::new)
    }

    /// Adds `dy` into zeros, in a fixed order. Inputs: `dy` and the index tensors. Outputs: `dx`, `status`.
    pub fn backward(&self, dy: &TensorDesc) -> Result<Operation> {
        ops::GetItem::new(self.0.clone(), dy, true).map(Operation::new)
    }
}

/// The elements of `x` that `index` names on `axis`. It waits for the device, to look for an index out of range.
///
/// ```
/// use oxidnn::{Device, Tensor};
///
/// let device = Device::auto()?;
/// let x = Tensor::from_slice(&device, &[3], &[10.0f32, 20.0, 30.0])?;
/// let index = Tensor::from_slice(&device, &[3], &[2, 0, -1])?;
/// let y = oxidnn::get_item(&x, 0, &index)?;
/// assert_eq!(y.to_vec::<f32>()?, [30.0, 10.0, 30.0]);
/// assert_eq!(oxidnn::get_item_backward(&y, x.desc(), 0, &index)?.to_vec::<f32>()?, [10.0, 0.0, 60.0]);
/// assert!(oxidnn::get_item(&x, 0, &Tensor::from_slice(&device, &[1], &[3])?).is_err());
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn get_item<'a>(x: impl Into<View<'a>>, axis: usize, index: impl Into<View<'a>>) -> Result<Tensor> {
    let (x, index) = (x.into(), index.into());
    let selection = GetItem::new(x.desc()).index(axis, index.desc())?;
    let operation = selection.forward(&TensorDesc::new(x.desc().dtype(), &selection.output_shape())?)?;
    operation.evaluate_checked(x.device(), Args::new().input("x", x).input(INDEX_NAMES[0], index), ["y"]).map(|[y]| y)
}

/// The gradient of [`get_item`], whose input was like `x`.
pub fn get_item_backward<'a>(
    dy: impl Into<View<'a>>,
    x: &TensorDesc,
    axis: usize,
    index: impl Into<View<'a>>,
) -> Result<Tensor> {
    let (dy, index, dx) = (dy.into(), index.into(), TensorDesc::packed(x.dtype(), x.shape(), x.layout())?);
    let operation = GetItem::new(&dx).index(axis, index.desc())?.backward(dy.desc())?;
    operation
        .evaluate_checked(dy.device(), Args::new().input("dy", dy).input(INDEX_NAMES[0], index), ["dx"])
        .map(|[dx]| dx)
}
