//! Views that look at the same elements along other axes. None of them moves data.

use std::ops::Range;

use oxidnn_core::require;
use oxidnn_core::tensor::Dims;

use crate::view::Raw;
use crate::{Result, Tensor, TensorDesc, View, ViewMut};

/// An axis as its length and its stride.
type Axis = (usize, usize);

/// Each of these reaches only elements of the tensor that it starts from, and that keeps a view of any kind sound.
impl Raw<'_> {
    /// The tensor with these axes, whose first element is `offset` elements in.
    fn with_axes(self, axes: impl IntoIterator<Item = Axis>, offset: usize) -> Result<Self> {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let desc = TensorDesc::strided(self.desc.dtype(), &shape, &strides)?;
        // An empty view may start beyond the memory.
        let address = self.address.plus(if desc.is_empty() { 0 } else { offset * desc.dtype().size() });
        Ok(Self { desc: desc.aligned_to(address.0), address, ..self })
    }

    fn axes(&self) -> Vec<Axis> {
        self.desc.axes().collect()
    }

    fn axis(&self, axis: usize) -> Result<Axis> {
        let expected = format_args!("below the rank of the shape {}", Dims(self.desc.shape()));
        require(axis < self.desc.rank(), "the axis", expected, axis)?;
        Ok((self.desc.shape()[axis], self.desc.strides()[axis]))
    }

    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let packed = TensorDesc::new(self.desc.dtype(), shape)?;
        let expected = format_args!("one with the {} elements of {}", self.desc.len(), Dims(self.desc.shape()));
        require(packed.len() == self.desc.len(), "the new shape", expected, Dims(shape))?;
        if packed.is_empty() {
            return self.with_axes(packed.axes(), 0);
        }

        // Axes that continue each other form a run. The new axes may split a run, but cannot reach across two.
        let mut runs: Vec<Axis> = Vec::new();
        for (length, stride) in self.desc.axes().filter(|&(length, _)| length > 1) {
            match runs.last_mut() {
                Some(outer) if outer.1 == length * stride => *outer = (outer.0 * length, stride),
                _ => runs.push((length, stride)),
            }
        }
        let mut axes = Vec::from_iter(packed.axes());
        let (mut left, mut stride) = (1, 1);
        for axis in axes.iter_mut().rev() {
            let length = axis.0;
            if left == 1 && length > 1 {
                (left, stride) = runs.pop().unwrap_or((left, stride));
            }
            let name = format_args!("a tensor that is reshaped to {}", Dims(shape));
            let expected = "contiguous across the axes that are merged (`contiguous` makes such a copy)";
            require(left.is_multiple_of(length), name, expected, self.desc)?;
            axis.1 = stride;
            left /= length;
            stride *= length;
        }
        self.with_axes(axes, 0)
    }

    pub fn permute(self, order: &[usize]) -> Result<Self> {
        let rank = self.desc.rank();
        let is_permutation = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
        let expected = format_args!("each axis of the shape {} once", Dims(self.desc.shape()));
        require(is_permutation, "the order of the axes", expected, format_args!("{order:?}"))?;
        let axes = self.axes();
        self.with_axes(order.iter().map(|&axis| axes[axis]), 0)
    }

    fn transpose(self, first: usize, second: usize) -> Result<Self> {
        self.axis(first.max(second))?;
        let mut axes = self.axes();
        axes.swap(first, second);
        self.with_axes(axes, 0)
    }

    fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        let (length, stride) = self.axis(axis)?;
        let name = format_args!("the range of axis {axis}");
        let fits = range.start <= range.end && range.end <= length;
        require(fits, name, format_args!("within 0..{length}"), format_args!("{range:?}"))?;
        let mut axes = self.axes();
        axes[axis].0 = range.len();
        self.with_axes(axes, range.start * stride)
    }

    pub fn select(self, axis: usize, index: usize) -> Result<Self> {
        let (length, stride) = self.axis(axis)?;
        require(index < length, format_args!("the index into axis {axis}"), format_args!("below {length}"), index)?;
        let mut axes = self.axes();
        axes.remove(axis);
        self.with_axes(axes, index * stride)
    }

    fn squeeze(self, axis: usize) -> Result<Self> {
        let (length, _) = self.axis(axis)?;
        require(length == 1, format_args!("the length of axis {axis}, to squeeze it,"), 1, length)?;
        self.select(axis, 0)
    }

    fn unsqueeze(self, axis: usize) -> Result<Self> {
        let mut axes = self.axes();
        require(axis <= axes.len(), "the new axis", format_args!("at most the rank, {}", axes.len()), axis)?;
        let stride = axes.get(axis).map_or(1, |(length, stride)| length * stride);
        axes.insert(axis, (1, stride));
        self.with_axes(axes, 0)
    }

    pub fn broadcast_to(self, shape: &[usize]) -> Result<Self> {
        let mut fits = self.desc.rank() <= shape.len();
        let mut axes = Vec::from_iter(shape.iter().map(|&length| (length, 0)));
        for (axis, own) in axes.iter_mut().rev().zip(self.desc.axes().rev()) {
            if own.0 == axis.0 {
                *axis = own;
            } else {
                fits &= own.0 == 1;
            }
        }
        let expected = format_args!("one that broadcasts to {}", Dims(shape));
        require(fits, "the tensor's shape", expected, Dims(self.desc.shape()))?;
        self.with_axes(axes, 0)
    }
}

/// Gives tensors and both kinds of view each of these methods of [`Raw`].
macro_rules! views {
    ($($(#[$doc:meta])* fn $name:ident($($parameter:ident: $type:ty),*);)*) => {
        impl Tensor {$(
            $(#[$doc])*
            pub fn $name(&self, $($parameter: $type),*) -> Result<View<'_>> {
                self.raw().$name($($parameter),*).map(View)
            }
        )*}

        impl View<'_> {$(
            #[doc = concat!("As [`Tensor::", stringify!($name), "`].")]
            pub fn $name(self, $($parameter: $type),*) -> Result<Self> {
                self.0.$name($($parameter),*).map(Self)
            }
        )*}

        impl ViewMut<'_> {$(
            #[doc = concat!("As [`Tensor::", stringify!($name), "`].")]
            pub fn $name(self, $($parameter: $type),*) -> Result<Self> {
                self.0.$name($($parameter),*).map(Self)
            }
        )*}
    };
}

views! {
    /// The same elements, in row-major order, under another shape. It never copies, so it fails if it would merge axes
    /// that do not continue each other in memory.
    ///
    /// ```
    /// use oxidnn::{Device, Tensor};
    ///
    /// let x = Tensor::from_slice(&Device::auto()?, &[2, 4], &[0, 1, 2, 3, 4, 5, 6, 7])?;
    /// let heads = x.reshape(&[2, 2, 2])?.permute(&[1, 0, 2])?;
    /// assert_eq!(heads.select(0, 1)?.to_vec::<i32>()?, [2, 3, 6, 7]);
    /// assert!(heads.reshape(&[8]).is_err());
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    fn reshape(shape: &[usize]);

    /// The view whose axis `i` is the axis `order[i]`.
    fn permute(order: &[usize]);

    /// The view with two axes swapped.
    fn transpose(first: usize, second: usize);

    /// A range of one axis.
    fn narrow(axis: usize, range: Range<usize>);

    /// One index of an axis, without that axis.
    fn select(axis: usize, index: usize);

    /// The view without an axis whose length is 1.
    fn squeeze(axis: usize);

    /// The view with a new axis of length 1 at this place.
    fn unsqueeze(axis: usize);
}

impl Tensor {
    /// The view that repeats along its axes of length 1 and along new leading axes, as in NumPy.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<View<'_>> {
        self.as_view().broadcast_to(shape)
    }
}

impl View<'_> {
    /// As [`Tensor::broadcast_to`].
    pub fn broadcast_to(self, shape: &[usize]) -> Result<Self> {
        self.0.broadcast_to(shape).map(Self)
    }
}
