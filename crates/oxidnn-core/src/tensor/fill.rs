//! Seeded random data, the same on every device.

use super::dtype::with_element;
use super::{DType, Number, TensorDesc, Walk};
use crate::device::{Address, Stream};
use crate::gpu::{Kernel, SourceFile};
use crate::{Result, source_file};

static FILL: SourceFile = source_file!("fill.cu");

/// Values spread evenly over `low..low + width`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Fill {
    low: f32,
    width: f32,
    /// Rounds down to integers if not zero.
    whole: u32,
    /// The share of elements that are zero instead.
    zeros: f32,
}

impl Fill {
    /// Signed and of order one.
    pub const UNIT: Self = Self::between(-1.0, 1.0);

    /// Any value in `low..high`.
    pub const fn between(low: f32, high: f32) -> Self {
        Self { low, width: high - low, whole: 0, zeros: 0.0 }
    }

    /// Any integer in `low..=high`.
    pub const fn integers(low: i32, high: i32) -> Self {
        Self { low: low as f32, width: (high - low + 1) as f32, whole: 1, zeros: 0.0 }
    }

    /// Weights that keep a sum of `fan_in` products of order one.
    pub fn weights(fan_in: usize) -> Self {
        let bound = (3.0 / fan_in.max(1) as f32).sqrt();
        Self::between(-bound, bound)
    }

    /// Makes this share of the elements zero.
    pub const fn with_zeros(self, share: f32) -> Self {
        Self { zeros: share, ..self }
    }

    /// The lowest and the highest value, unless only integers are drawn.
    pub fn real_range(self) -> Option<(f32, f32)> {
        (self.whole == 0).then_some((self.low, self.low + self.width))
    }

    /// SplitMix64 of the element's offset, so that elements which share an address agree.
    fn value(self, seed: u64, offset: usize) -> f32 {
        let mut bits = seed.wrapping_add((offset as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        if f32::from((bits >> 24) as u16) < self.zeros * 65536.0 {
            return 0.0;
        }
        let value =
            (f64::from((bits >> 40) as u32) / 16_777_216.0 * f64::from(self.width) + f64::from(self.low)) as f32;
        if self.whole != 0 { value.floor().min(self.low + self.width - 1.0) } else { value }
    }
}

#[repr(C)]
struct Params {
    data: Address,
    walk: Walk,
    count: usize,
    seed: u64,
    fill: Fill,
}

/// Fills tensors of one type.
pub struct Filler {
    /// What does so on a GPU.
    pub kernel: Kernel,
}

impl Filler {
    /// A filler for tensors of `dtype`.
    pub fn new(dtype: DType) -> Self {
        Self { kernel: Kernel::new::<Params>(&FILL, "fill", 256).dtype("T", dtype) }
    }

    /// Writes every element of a tensor, and leaves its gaps alone.
    ///
    /// # Safety
    /// `data` must be a writable tensor as in `desc` on the stream's device, which nothing else is using.
    pub unsafe fn fill(&self, stream: &Stream, desc: &TensorDesc, data: Address, fill: Fill, seed: u64) -> Result<()> {
        let walk = Walk::new(desc);
        let count = desc.len();
        let seed = xxhash_rust::xxh3::xxh3_64(&seed.to_le_bytes());
        if stream.device().is_gpu() {
            // SAFETY: the kernel writes only the elements that the caller vouches for.
            return unsafe { self.kernel.launch_over(stream, count, &Params { data, walk, count, seed, fill }) };
        }
        let chunk = if desc.may_overlap_itself() { count } else { 1 << 16 };
        stream.device().pool().for_each_range(count, chunk, |indices| {
            with_element!(desc.dtype(), T => walk.for_each(indices, |offset| {
                // SAFETY: an element of the caller's tensor, and no other chunk has this address.
                unsafe { data.cast::<T>().add(offset).write(T::narrow(fill.value(seed, offset).into())) }
            }));
        });
        Ok(())
    }
}
