//! Tensors as Hopper's copy engine (TMA) sees them.

use crate::Result;
use crate::device::{Address, Stream};

/// An encoded map, passed to a kernel inside its parameters.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct TensorMap(pub(super) [u64; 16]);

/// What one copy moves.
#[derive(Clone, Copy, Debug)]
pub enum Access {
    /// A box with these lengths.
    Tile([usize; 5]),
    /// `channels` of each of `pixels` consecutive filter positions. The arrays are in W, H, D order.
    Im2col {
        /// The first position on each spatial axis.
        lower: [i32; 3],
        /// The last position, counted from the axis's last element.
        upper: [i32; 3],
        /// The distance between positions.
        step: [usize; 3],
        /// Channels in one copy.
        channels: usize,
        /// Positions in one copy.
        pixels: usize,
    },
}

/// A map without its address. Shared memory gets the 128-byte swizzle, and what lies outside the tensor reads as zero.
#[derive(Clone, Copy, Debug)]
pub struct TensorMapSpec {
    pub(super) element_bytes: usize,
    pub(super) rank: usize,
    pub(super) lengths: [u64; 5],
    /// In bytes. The first is not used.
    pub(super) strides: [u64; 5],
    pub(super) access: Access,
    pub(super) swizzled: bool,
    pub(super) rounds_to_tf32: bool,
}

impl TensorMapSpec {
    /// `axes` are up to five (length, stride in elements), fastest first. `None` unless the engine can address them: the
    /// first must be contiguous, and the other strides multiples of 16 bytes.
    pub fn new(element_bytes: usize, axes: &[(usize, usize)], access: Access) -> Option<Self> {
        let rank = axes.len();
        let lengths = [1; 5];
        let strides = [0; 5];
        let mut spec = Self { element_bytes, rank, lengths, strides, access, swizzled: true, rounds_to_tf32: false };
        for (axis, &(length, stride)) in axes.iter().enumerate() {
            let natural = if axis == 0 { element_bytes } else { 16 };
            let bytes = if length == 1 { natural } else { stride * element_bytes };
            let addressable =
                if axis == 0 { bytes == natural } else { bytes % 16 == 0 && (1..1 << 40).contains(&bytes) };
            if !addressable || !(1..1 << 31).contains(&length) {
                return None;
            }
            (spec.lengths[axis], spec.strides[axis]) = (length as u64, bytes as u64);
        }
        Some(spec)
    }

    /// Makes tiles land in shared memory as plain arrays.
    pub fn unswizzled(self) -> Self {
        Self { swizzled: false, ..self }
    }

    /// Makes loads round fp32 elements to the nearest TF32, which tensor cores would truncate. Other sizes are unchanged.
    pub fn rounding_to_tf32(self) -> Self {
        Self { rounds_to_tf32: self.element_bytes == size_of::<f32>(), ..self }
    }

    /// The map for a tensor at `data`, which must be aligned to 16 bytes.
    pub fn encode(&self, stream: &Stream, data: Address) -> Result<TensorMap> {
        stream.device().gpu()?.backend.encode_tensor_map(self, data)
    }

    pub(super) fn span_bytes(&self) -> u64 {
        self.lengths.iter().zip(self.strides).map(|(length, stride)| (length - 1) * stride).sum::<u64>()
            + self.element_bytes as u64
    }
}
