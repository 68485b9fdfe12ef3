//! Arrays of the crate `ndarray`.

use ndarray::{ArrayD, ArrayView, ArrayViewMut, Dimension};
use oxidnn_core::{invalid, memory};

use crate::{Device, Element, Result, Tensor, TensorDesc, View, ViewMut};

/// Describes an array whose strides are not negative.
fn describe<T: Element>(shape: &[usize], strides: &[isize]) -> Result<TensorDesc> {
    // The stride of an axis without a second element says nothing.
    let unsigned = |(&length, &stride): (&usize, &isize)| usize::try_from(stride).ok().or((length <= 1).then_some(0));
    let unsigned: Option<Vec<_>> = shape.iter().zip(strides).map(unsigned).collect();
    let negative = || invalid("the strides of an array to view", "at least 0", format_args!("{strides:?}"));
    TensorDesc::strided(T::DTYPE, shape, &unsigned.ok_or_else(negative)?)
}

/// Another view may own the memory in an array's gaps, so a view of ours must not span them.
fn has_gaps(desc: &TensorDesc) -> crate::Error {
    invalid("an array to view", "free of gaps (view the whole, and narrow that)", desc)
}

/// These need the feature `ndarray`.
impl Tensor {
    /// A row-major copy of an array with any strides.
    ///
    /// ```
    /// use ndarray::array;
    /// use oxidnn::{Device, Tensor};
    ///
    /// let a = array![[1.0f32, 2.0], [3.0, 4.0]];
    /// let x = Tensor::from_ndarray(&Device::auto()?, a.t())?;
    /// assert_eq!(x.to_ndarray::<f32>()?, a.t().into_dyn());
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub fn from_ndarray<T: Element, D: Dimension>(device: &Device, array: ArrayView<T, D>) -> Result<Self> {
        match array.as_slice() {
            Some(elements) => Self::from_slice(device, array.shape(), elements),
            None => Self::from_slice(device, array.shape(), &memory::collect(array.iter().copied())?),
        }
    }

    /// A row-major copy on the host. It waits for the work that writes the tensor.
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        self.as_view().to_ndarray()
    }
}

/// These need the feature `ndarray`.
impl<'a> View<'a> {
    /// Views an array without copying. The device must be the CPU. The axes may be in any order, with no gaps and no
    /// negative strides.
    pub fn from_ndarray<T: Element, D: Dimension>(device: &'a Device, array: ArrayView<'a, T, D>) -> Result<Self> {
        let desc = describe::<T>(array.shape(), array.strides())?;
        Self::from_slice(device, &desc, array.to_slice_memory_order().ok_or_else(|| has_gaps(&desc))?)
    }

    /// As [`Tensor::to_ndarray`].
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        let refuse = |why| invalid("the tensor", format_args!("one that an array can hold ({why})"), self.desc());
        ArrayD::from_shape_vec(self.shape(), self.to_vec()?).map_err(refuse)
    }
}

/// This needs the feature `ndarray`.
impl<'a> ViewMut<'a> {
    /// As [`View::from_ndarray`], for writing.
    pub fn from_ndarray<T: Element, D: Dimension>(device: &'a Device, array: ArrayViewMut<'a, T, D>) -> Result<Self> {
        let desc = describe::<T>(array.shape(), array.strides())?;
        Self::from_slice(device, &desc, array.into_slice_memory_order().ok_or_else(|| has_gaps(&desc))?)
    }
}
