//! Visiting a tensor's elements in memory order.

use std::ops::Range;

use super::{MAX_RANK, TensorDesc};

/// A tensor's axes, fastest first, with those that continue each other merged. Mirrors `Walk` in the GPU prelude.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Walk {
    lengths: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    rank: usize,
}

impl Walk {
    /// Visits elements in the order of [`TensorDesc::coordinates`].
    pub fn new(desc: &TensorDesc) -> Self {
        Self::in_order(desc, &desc.memory_order()[..desc.rank()])
    }

    /// Visits elements with the axes nested as in `order`, slowest first.
    pub fn in_order(desc: &TensorDesc, order: &[usize]) -> Self {
        let mut walk = Self { lengths: [1; MAX_RANK], strides: [1; MAX_RANK], rank: 0 };
        for &axis in order.iter().rev().filter(|&&axis| desc.shape()[axis] != 1) {
            let length = desc.shape()[axis];
            let stride = desc.strides()[axis];
            match walk.rank.checked_sub(1) {
                Some(last) if walk.lengths[last] * walk.strides[last] == stride => walk.lengths[last] *= length,
                _ => {
                    (walk.lengths[walk.rank], walk.strides[walk.rank]) = (length, stride);
                    walk.rank += 1;
                }
            }
        }
        walk.rank = walk.rank.max(1);
        walk
    }

    /// The element offset of the `index`-th element.
    #[inline]
    pub fn offset(&self, mut index: usize) -> usize {
        let mut offset = 0;
        for axis in 0..self.rank - 1 {
            offset += index % self.lengths[axis] * self.strides[axis];
            index /= self.lengths[axis];
        }
        offset + index * self.strides[self.rank - 1]
    }

    /// The distance between the elements of a run.
    #[inline]
    pub fn run_stride(&self) -> usize {
        self.strides[0]
    }

    /// Cuts the elements in `indices` into evenly spaced runs, each as (first offset, length).
    pub fn runs(&self, mut indices: Range<usize>) -> impl Iterator<Item = (usize, usize)> + '_ {
        std::iter::from_fn(move || {
            let index = Some(indices.start).filter(|_| !indices.is_empty())?;
            let length = (self.lengths[0] - index % self.lengths[0]).min(indices.len());
            indices.start += length;
            Some((self.offset(index), length))
        })
    }

    /// Calls `visit` with the offset of each element in `indices`, dividing only once a run.
    pub fn for_each(&self, indices: Range<usize>, mut visit: impl FnMut(usize)) {
        for (first, length) in self.runs(indices) {
            (0..length).for_each(|i| visit(first + i * self.strides[0]));
        }
    }
}
