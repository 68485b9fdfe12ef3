//! A tensor of any rank as five axes, and the ways in which kernels can move it.

use std::fmt;

use oxidnn_core::tensor::{DType, TensorDesc, VECTOR_BYTES};

/// An operand as N, C, D, H, W. An axis of length 1 has stride 0, so it broadcasts.
#[derive(Clone, Copy, Debug)]
pub struct View {
    pub name: &'static str,
    pub dtype: DType,
    pub alignment: usize,
    pub shape: [usize; 5],
    pub strides: [usize; 5],
}

impl View {
    pub fn new(name: &'static str, desc: &TensorDesc) -> Self {
        let mut shape = [1; 5];
        let mut strides = [0; 5];
        for (axis, (&length, stride)) in desc.shape().iter().zip(desc.broadcast_strides()).enumerate() {
            let slot = if axis < 2 { axis } else { axis + 5 - desc.rank() };
            shape[slot] = length;
            strides[slot] = stride;
        }
        Self { name, dtype: desc.dtype(), alignment: desc.alignment(), shape, strides }
    }

    #[inline(always)]
    pub fn offset(&self, at: [usize; 5]) -> usize {
        at.iter().zip(&self.strides).map(|(at, stride)| at * stride).sum()
    }

    /// One more than the largest offset.
    pub fn span(&self) -> usize {
        1 + self.offset(self.shape.map(|length| length.saturating_sub(1)))
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    /// The stride of N, D, H and W taken as one axis, if they follow each other evenly.
    pub fn pixel_stride(&self) -> Option<usize> {
        let mut stride = 0;
        let mut expected = None;
        for axis in [4, 3, 2, 0] {
            if self.shape[axis] == 1 {
                continue;
            }
            match expected {
                None => stride = self.strides[axis],
                Some(expected) if self.strides[axis] != expected => return None,
                Some(_) => {}
            }
            expected = Some(self.strides[axis] * self.shape[axis]);
        }
        Some(stride)
    }

    /// The same elements with D, H and W taken as W, if they follow each other evenly.
    pub fn flattened(&self) -> Option<Self> {
        let [n, c, d, h, w] = self.shape;
        let [n_stride, c_stride, ..] = self.strides;
        let stride = Self { shape: [1, 1, d, h, w], ..*self }.pixel_stride()?;
        Some(Self { shape: [n, c, 1, 1, d * h * w], strides: [n_stride, c_stride, 0, 0, stride], ..*self })
    }

    /// Whether it is the same for all pixels.
    pub fn is_by_channel(&self) -> bool {
        [0, 2, 3, 4].iter().all(|&axis| self.strides[axis] == 0)
    }

    pub fn with_first_axes_swapped(mut self) -> Self {
        self.shape.swap(0, 1);
        self.strides.swap(0, 1);
        self
    }

    /// Whether neighbours along `axis` are closer in memory than those along any other.
    pub fn is_fastest(&self, axis: usize) -> bool {
        self.shape[axis] > 1 && self.strides.iter().all(|&stride| stride == 0 || stride >= self.strides[axis])
    }

    /// Whether `axis`, taken in runs of `run`, can be moved 16 aligned bytes at a time.
    pub fn has_vectors(&self, axis: usize, run: usize) -> bool {
        self.has_vectors_of(axis, run, VECTOR_BYTES / self.dtype.size())
    }

    /// Whether `axis`, taken in runs of `run`, can be moved `vector` aligned elements at a time.
    pub fn has_vectors_of(&self, axis: usize, run: usize, vector: usize) -> bool {
        let fits = |other: usize| {
            if other == axis { self.strides[axis] == 1 } else { self.strides[other].is_multiple_of(vector) }
        };
        let aligned = self.alignment >= (vector * self.dtype.size()).min(VECTOR_BYTES);
        vector == 1 || (aligned && run.is_multiple_of(vector) && (0..5).all(fits))
    }

    /// The most elements along `axis` that always make one aligned access, if they come in multiples of `unit` too.
    pub fn longest_run(&self, axis: usize, unit: usize) -> usize {
        let fits = |&run: &usize| unit.is_multiple_of(run) && self.has_vectors_of(axis, self.shape[axis], run);
        [8, 4, 2].into_iter().find(fits).unwrap_or(1)
    }
}

/// Prints the layout, for a solver that declines it.
impl fmt::Display for View {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, alignment, shape, strides, .. } = self;
        write!(formatter, "{name} with NCDHW shape {shape:?}, strides {strides:?} and alignment {alignment}")
    }
}
