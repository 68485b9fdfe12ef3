//! Visiting some axes of several tensors in step, which is what reductions, losses and gathers are made of.

use std::cmp::Reverse;
use std::ops::Range;

use oxidnn_core::gpu::{Divisor, SourceFile};
use oxidnn_core::source_file;
use oxidnn_core::tensor::MAX_RANK;

/// The walk on a GPU, and the groups of threads that share one.
pub static SOURCE: SourceFile = source_file!("joint_walk.cuh");

/// Threads of a block that reduce together. Mirrors joint_walk.cuh.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ThreadGroup {
    size: u32,
    spacing: u32,
}

impl ThreadGroup {
    /// `size` consecutive threads, where `size` is a power of two.
    pub fn adjacent(size: usize) -> Self {
        Self { size: size as u32, spacing: 1 }
    }

    /// `size` threads of a block of `threads`, such that consecutive threads are in different groups.
    pub fn interleaved(size: usize, threads: usize) -> Self {
        Self { size: size as u32, spacing: (threads / size) as u32 }
    }

    /// The threads in it.
    pub fn size(self) -> usize {
        self.size as usize
    }
}

/// The axes that `N` tensors share, fastest first, with those that continue each other in all of them merged.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct JointWalk<const N: usize> {
    divisors: [Divisor; MAX_RANK],
    lengths: [usize; MAX_RANK],
    strides: [[usize; N]; MAX_RANK],
    rank: usize,
    len: usize,
}

/// An axis: its length, and its stride in each tensor.
pub type JointAxis<const N: usize> = (usize, [usize; N]);

impl<const N: usize> JointWalk<N> {
    /// Visits the axes as they are given, slowest first.
    pub fn in_order(axes: impl IntoIterator<Item = JointAxis<N>, IntoIter: DoubleEndedIterator>) -> Self {
        let mut lengths = [1; MAX_RANK];
        let mut strides = [[0; N]; MAX_RANK];
        let mut rank = 0;
        for (length, steps) in axes.into_iter().rev().filter(|&(length, _)| length != 1) {
            if rank > 0 && strides[rank - 1].map(|stride| stride * lengths[rank - 1]) == steps {
                lengths[rank - 1] *= length;
            } else {
                lengths[rank] = length;
                strides[rank] = steps;
                rank += 1;
            }
        }
        Self {
            divisors: lengths.map(Divisor::from),
            lengths,
            strides,
            rank: rank.max(1),
            len: lengths.iter().product(),
        }
    }

    /// Visits them in the memory order of the first tensor.
    pub fn new(axes: impl IntoIterator<Item = JointAxis<N>>) -> Self {
        let mut axes = Vec::from_iter(axes);
        axes.sort_by_key(|&(_, strides)| Reverse(strides[0]));
        Self::in_order(axes)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The fastest axis.
    pub fn run(&self) -> JointAxis<N> {
        (self.lengths[0], self.strides[0])
    }

    /// Where the `index`-th element is in each tensor.
    #[inline(always)]
    pub fn offsets(&self, mut index: usize) -> [usize; N] {
        let mut offsets = [0; N];
        for axis in 0..self.rank {
            let at = if axis + 1 == self.rank { index } else { index % self.lengths[axis] };
            index = if axis + 1 == self.rank { 0 } else { index / self.lengths[axis] };
            offsets.iter_mut().zip(self.strides[axis]).for_each(|(offset, stride)| *offset += at * stride);
        }
        offsets
    }

    /// Cuts `indices` into pieces of the fastest axis of at most `longest` elements.
    #[inline(always)]
    pub fn pieces(&self, mut indices: Range<usize>, longest: usize) -> impl Iterator<Item = Range<usize>> + '_ {
        std::iter::from_fn(move || {
            let first = Some(indices.start).filter(|_| !indices.is_empty())?;
            indices.start += (self.lengths[0] - first % self.lengths[0]).min(indices.len()).min(longest);
            Some(first..indices.start)
        })
    }

    /// Whether every stride of a tensor is a multiple of `count`.
    pub fn keeps_alignment(&self, tensor: usize, count: usize) -> bool {
        self.strides.iter().all(|strides| strides[tensor].is_multiple_of(count))
    }

    /// Whether the elements of a tensor come in contiguous vectors of `count`, each at a multiple of that.
    pub fn has_vectors(&self, tensor: usize, count: usize) -> bool {
        let aligned = self.strides[1..].iter().all(|strides| strides[tensor].is_multiple_of(count));
        self.strides[0][tensor] == 1 && self.lengths[0].is_multiple_of(count) && aligned
    }
}
