//! Reading any tensor as f64, for references and checks.

use super::dtype::with_element;
use super::{Number, TensorDesc};

/// A tensor in host memory. Every read is checked against its span.
#[derive(Clone, Copy)]
pub struct HostView<'a> {
    desc: TensorDesc,
    bytes: &'a [u8],
}

impl<'a> HostView<'a> {
    /// Views `bytes`, which start at the tensor's first element and are aligned for its type.
    pub fn new(desc: TensorDesc, bytes: &'a [u8]) -> Self {
        Self { desc, bytes: &bytes[..desc.span_bytes()] }
    }

    /// The tensor's description.
    pub fn desc(&self) -> &TensorDesc {
        &self.desc
    }

    /// The element at `offset`.
    pub fn get(&self, offset: usize) -> f64 {
        with_element!(self.desc.dtype(), T => self.elements::<T>()[offset].widen())
    }

    /// The element at `coordinates`, where an axis of length 1 takes any coordinate.
    pub fn at(&self, coordinates: &[usize]) -> f64 {
        self.get(coordinates.iter().zip(self.desc.broadcast_strides()).map(|(at, stride)| at * stride).sum())
    }

    /// The sum of `count` products with another tensor, and the sum of their squares. Each side's run is given as
    /// (offset, stride).
    pub fn dot(&self, run: (usize, usize), other: &Self, other_run: (usize, usize), count: usize) -> (f64, f64) {
        let add = |(sum, squares), term: f64| (sum + term, squares + term * term);
        if other.desc.dtype() != self.desc.dtype() {
            let term = |i| self.get(run.0 + i * run.1) * other.get(other_run.0 + i * other_run.1);
            return (0..count).map(term).fold((0.0, 0.0), add);
        }
        with_element!(self.desc.dtype(), T => {
            let a = self.elements::<T>();
            let b = other.elements::<T>();
            let term = |i: usize| a[run.0 + i * run.1].widen() * b[other_run.0 + i * other_run.1].widen();
            (0..count).map(term).fold((0.0, 0.0), add)
        })
    }

    /// The whole span, as the tensor's own type.
    pub fn elements<T: Number>(&self) -> &'a [T] {
        if self.bytes.is_empty() { &[] } else { bytemuck::cast_slice(self.bytes) }
    }
}
