//! Tensors as the copy engine (TMA) sees them.

use crate::Result;
use crate::device::{Address, Stream};

/// An encoded map, passed to a kernel inside its parameters.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct TensorMap(pub [u64; 16]);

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

/// A map without its address. Rows are swizzled in shared memory, and elements outside the tensor read as zero.
#[derive(Clone, Copy, Debug)]
pub struct TensorMapSpec {
    element_bytes: usize,
    rank: usize,
    lengths: [u64; 5],
    /// In bytes. The first is not used.
    strides: [u64; 5],
    access: Access,
    swizzled: bool,
    rounds_to_tf32: bool,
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
            spec.lengths[axis] = length as u64;
            spec.strides[axis] = bytes as u64;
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

    /// The size of an element.
    pub fn element_bytes(&self) -> usize {
        self.element_bytes
    }

    /// The number of axes, which is at most five.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Each axis's length, fastest first.
    pub fn lengths(&self) -> &[u64; 5] {
        &self.lengths
    }

    /// The strides in bytes of all axes but the first, which is contiguous.
    pub fn outer_strides(&self) -> &[u64] {
        &self.strides[1..]
    }

    /// What one copy moves.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The bytes of a tile's row, if those are swizzled in shared memory: 64 or 128.
    pub fn swizzled_bytes(&self) -> Option<usize> {
        let (Access::Tile([row, ..]) | Access::Im2col { channels: row, .. }) = self.access;
        self.swizzled.then_some(row * self.element_bytes)
    }

    /// Whether loads round to TF32.
    pub fn rounds_to_tf32(&self) -> bool {
        self.rounds_to_tf32
    }

    /// The bytes from the first element to the end of the last.
    pub fn span_bytes(&self) -> u64 {
        self.lengths.iter().zip(self.strides).map(|(length, stride)| (length - 1) * stride).sum::<u64>()
            + self.element_bytes as u64
    }
}
