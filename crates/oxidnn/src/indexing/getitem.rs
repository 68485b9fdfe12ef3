//! Indexing.

use std::ops::Range;

use oxidnn_ops::indexing::getitem::{self as ops, INDEX_NAMES, Selector};

use crate::layer::{Layer, layer};
use crate::tensor::packed_like;
use crate::{Args, Result, Tensor, TensorDesc, View};

/// What a [`GetItem`] takes from each axis. An axis that is not named stays whole.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Selection(Vec<(usize, Selector)>);

impl Selection {
    /// Everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes every `step`-th element of a range on an axis.
    pub fn slice(mut self, axis: usize, range: Range<usize>, step: usize) -> Self {
        self.0.push((axis, Selector::Slice { start: range.start, end: range.end, step }));
        self
    }

    /// Takes the elements that a tensor names on an axis. Runs call these `index0`, `index1` and so on, by rising axis.
    pub fn index(mut self, axis: usize, index: &TensorDesc) -> Self {
        self.0.push((axis, Selector::Index(*index)));
        self
    }
}

layer! {
    /// Indexing with slices and up to five index tensors, as NumPy's `y = x[1:5:2, i, j]`.
    ///
    /// The index tensors are int32 or int64, and share a shape; give one a stride of zero to broadcast it. In `y` that shape
    /// stands in place of the indexed axes if those are neighbours, and else first. A negative index counts from the end.
    /// One that is out of range is a fault in the [status](crate::check_status), and selects zeros.
    /// By default `y` is row-major.
    pub struct GetItem(ops::GetItem);
    /// Inputs: `x` and the index tensors. Outputs: `y`, `status`.
    fn forward;
    /// Adds `dy` into zeros, in a fixed order. Inputs: `dy` and the index tensors. Outputs: `dx`, `status`.
    fn backward;
}

impl GetItem {
    /// Checks the selection. For the gradient, `x` describes `dx`.
    pub fn new(x: &TensorDesc, selection: &Selection) -> Result<Self> {
        let whole = ops::Selection::new(x);
        let selection =
            selection.0.iter().try_fold(whole, |so_far, &(axis, selector)| so_far.select(axis, selector))?;
        let y = TensorDesc::new(x.dtype(), &selection.shape())?;
        Ok(Self(Layer::from_forward(ops::GetItem::new(selection, &y, false)?)))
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
/// let y = oxidnn::get_item(&x, &index, 0)?;
/// assert_eq!(y.to_vec::<f32>()?, [30.0, 10.0, 30.0]);
/// assert_eq!(oxidnn::get_item_backward(&y, &index, x.desc(), 0)?.to_vec::<f32>()?, [10.0, 0.0, 60.0]);
/// assert!(oxidnn::get_item(&x, &Tensor::from_slice(&device, &[1], &[3])?, 0).is_err());
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn get_item<'a>(x: impl Into<View<'a>>, index: impl Into<View<'a>>, axis: usize) -> Result<Tensor> {
    let x = x.into();
    let index = index.into();
    let operation = GetItem::new(x.desc(), &Selection::new().index(axis, index.desc()))?.forward()?;
    operation.evaluate_checked(x.device(), Args::new().input("x", x).input(INDEX_NAMES[0], index), ["y"]).map(|[y]| y)
}

/// The gradient of [`get_item`], whose input was like `x`.
pub fn get_item_backward<'a>(
    dy: impl Into<View<'a>>,
    index: impl Into<View<'a>>,
    x: &TensorDesc,
    axis: usize,
) -> Result<Tensor> {
    let dy = dy.into();
    let index = index.into();
    let dx = packed_like(x)?;
    let operation = GetItem::new(&dx, &Selection::new().index(axis, index.desc()))?.output(dy.desc())?.backward()?;
    operation
        .evaluate_checked(dy.device(), Args::new().input("dy", dy).input(INDEX_NAMES[0], index), ["dx"])
        .map(|[dx]| dx)
}
