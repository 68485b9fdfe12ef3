//! Pooling on a GPU: one kernel for anything, one for the small windows of real networks, and a reduction for large means.

pub mod reduction;
pub mod strips;
pub mod windows;

use oxidnn_core::tensor::{TensorDesc, VECTOR_BYTES};

use super::Pooling;

/// Whether `desc` can be read or written `count` neighbours at a time along `axis`.
fn has_vectors(desc: &TensorDesc, axis: usize, count: usize) -> bool {
    let fits = |(other, (length, stride)): (usize, (usize, usize))| match other == axis {
        true => stride == 1 && length.is_multiple_of(count),
        false => length == 1 || stride.is_multiple_of(count),
    };
    desc.alignment() >= VECTOR_BYTES.min(count * desc.dtype().size()) && desc.axes().enumerate().all(fits)
}

/// The neighbouring channels that a thread takes.
fn channels_per_thread(pooling: &Pooling) -> usize {
    let count = VECTOR_BYTES / pooling.x.dtype().size();
    let mut tensors = [pooling.x, pooling.y].into_iter().chain(pooling.indices.map(|(desc, _)| desc));
    if tensors.all(|desc| has_vectors(&desc, 1, count)) { count } else { 1 }
}
