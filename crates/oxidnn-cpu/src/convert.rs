//! Moving runs of elements between a tensor and f32, in which every CPU kernel computes.

use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::{array, slice};

use float8::{F8E4M3, F8E5M2};
use half::f16;
use half::slice::HalfFloatSliceExt;
use oxidnn_core::device::Address;
use oxidnn_core::tensor::DType;

use crate::Isa;

/// A tensor's elements, read and written as f32. The type is fp32, fp16, bf16, an 8-bit float or int8.
#[derive(Clone, Copy, Debug)]
pub struct Floats {
    /// The first element.
    pub data: Address,
    /// The stored type.
    pub dtype: DType,
}

impl Floats {
    /// Fills `to` from the elements at `offset`, `offset + stride` and so on.
    ///
    /// # Safety
    /// Those elements must be readable.
    #[inline(always)]
    pub unsafe fn read(self, offset: usize, stride: usize, to: &mut [f32]) {
        // SAFETY: the caller's promise; each arm reads the type that `dtype` names.
        unsafe {
            match self.dtype {
                DType::F16 if stride == 1 && !to.is_empty() => {
                    widen_halves(slice::from_raw_parts(self.data.cast::<f16>().add(offset), to.len()), to);
                }
                DType::F16 => self.read_as(offset, stride, to, f16::to_f32),
                DType::BF16 => self.read_as(offset, stride, to, |bits: u16| f32::from_bits(u32::from(bits) << 16)),
                DType::I8 => self.read_as::<i8>(offset, stride, to, f32::from),
                DType::F8E4M3 | DType::F8E5M2 => self.read_fp8(offset, stride, to),
                _ => self.read_as(offset, stride, to, |value: f32| value),
            }
        }
    }

    /// Rounds `from` into the elements at `offset`, `offset + stride` and so on. An 8-bit type saturates.
    ///
    /// # Safety
    /// Those elements must be writable, and no other thread may be using them.
    #[inline(always)]
    pub unsafe fn write(self, offset: usize, stride: usize, from: &[f32]) {
        // SAFETY: the caller's promise; each arm writes the type that `dtype` names.
        unsafe {
            match self.dtype {
                DType::F16 if stride == 1 && !from.is_empty() => {
                    round_to_halves(from, slice::from_raw_parts_mut(self.data.cast::<f16>().add(offset), from.len()));
                }
                DType::F16 => self.write_as(offset, stride, from, f16::from_f32),
                DType::BF16 => self.write_as(offset, stride, from, round_to_bf16),
                DType::I8 => self.write_as(offset, stride, from, round_to_int8),
                DType::F8E4M3 | DType::F8E5M2 => self.write_fp8(offset, stride, from),
                _ => self.write_as(offset, stride, from, |value| value),
            }
        }
    }

    /// This and the next do not vectorise, so they stay out of the kernels that call them.
    #[inline(never)]
    unsafe fn read_fp8(self, offset: usize, stride: usize, to: &mut [f32]) {
        static VALUES: LazyLock<[[f32; 256]; 2]> = LazyLock::new(|| {
            let e4m3 = array::from_fn(|bits| F8E4M3::from_bits(bits as u8).to_f32());
            [e4m3, array::from_fn(|bits| F8E5M2::from_bits(bits as u8).to_f32())]
        });
        let values = &VALUES[usize::from(self.dtype == DType::F8E5M2)];
        // SAFETY: as for `read`.
        unsafe { self.read_as(offset, stride, to, |bits: u8| values[usize::from(bits)]) }
    }

    #[inline(never)]
    unsafe fn write_fp8(self, offset: usize, stride: usize, from: &[f32]) {
        // SAFETY: as for `write`.
        unsafe {
            match self.dtype {
                DType::F8E4M3 => self.write_as(offset, stride, from, F8E4M3::from_f32),
                _ => self.write_as(offset, stride, from, F8E5M2::from_f32),
            }
        }
    }

    #[inline(always)]
    unsafe fn read_as<T: Copy>(self, offset: usize, stride: usize, to: &mut [f32], widen: impl Fn(T) -> f32) {
        let first = self.data.cast::<T>().wrapping_add(offset);
        // SAFETY: `read`'s caller vouches for these elements. The arms differ only so that the first is vectorised.
        unsafe {
            match stride {
                1 if !to.is_empty() => {
                    let from = slice::from_raw_parts(first, to.len());
                    to.iter_mut().zip(from).for_each(|(value, &stored)| *value = widen(stored));
                }
                _ => to.iter_mut().enumerate().for_each(|(i, value)| *value = widen(*first.add(i * stride))),
            }
        }
    }

    #[inline(always)]
    unsafe fn write_as<T>(self, offset: usize, stride: usize, from: &[f32], narrow: impl Fn(f32) -> T) {
        let first = self.data.cast::<T>().wrapping_add(offset);
        // SAFETY: `write`'s caller vouches for these elements. The arms differ only so that the first is vectorised.
        unsafe {
            match stride {
                1 if !from.is_empty() => {
                    let to = slice::from_raw_parts_mut(first.cast::<MaybeUninit<T>>(), from.len());
                    to.iter_mut().zip(from).for_each(|(stored, &value)| *stored = MaybeUninit::new(narrow(value)));
                }
                _ => from.iter().enumerate().for_each(|(i, &value)| first.add(i * stride).write(narrow(value))),
            }
        }
    }
}

fn widen_halves(from: &[f16], to: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if f16c::is_present() {
        // SAFETY: the CPU has F16C and AVX, as was just checked.
        return unsafe { f16c::widen(from, to) };
    }
    from.convert_to_f32_slice(to);
}

fn round_to_halves(from: &[f32], to: &mut [f16]) {
    #[cfg(target_arch = "x86_64")]
    if f16c::is_present() {
        // SAFETY: the CPU has F16C and AVX, as was just checked.
        return unsafe { f16c::round(from, to) };
    }
    to.convert_from_f32_slice(from);
}

/// `half` uses these instructions too, but through a call for every vector, which takes several times as long.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::*;

    use bytemuck::cast;
    use half::f16;

    pub fn is_present() -> bool {
        is_x86_feature_detected!("f16c") && is_x86_feature_detected!("avx")
    }

    #[target_feature(enable = "avx,f16c")]
    pub fn widen(from: &[f16], to: &mut [f32]) {
        let (from, last) = from.as_chunks::<8>();
        let (to, rest) = to.as_chunks_mut::<8>();
        for (to, &from) in to.iter_mut().zip(from) {
            *to = cast(_mm256_cvtph_ps(cast(from)));
        }
        for (to, from) in rest.iter_mut().zip(last) {
            *to = _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(from.to_bits().into())));
        }
    }

    #[target_feature(enable = "avx,f16c")]
    pub fn round(from: &[f32], to: &mut [f16]) {
        let (from, last) = from.as_chunks::<8>();
        let (to, rest) = to.as_chunks_mut::<8>();
        for (to, &from) in to.iter_mut().zip(from) {
            *to = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(from)));
        }
        for (to, &from) in rest.iter_mut().zip(last) {
            *to = f16::from_bits(_mm_cvtsi128_si32(_mm_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm_set_ss(from))) as u16);
        }
    }
}

/// Rounds to the nearest, with ties to even. Unlike `half`'s conversion it has no branch, so it vectorises.
#[inline(always)]
pub(crate) fn round_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff).wrapping_add(bits >> 16 & 1);
    let quiet_nan = bits | 1 << 22;
    let result = if value.is_nan() { quiet_nan } else { rounded };
    (result >> 16) as u16
}

/// Rounds to the nearest, with ties to even, and saturates. NaN gives zero. Unlike a cast it vectorises.
#[inline(always)]
pub(crate) fn round_to_int8(value: f32) -> i8 {
    /// Adding this to a small number leaves the nearest integer in the low bits of the sum.
    const ROUNDING_OFFSET: f32 = (3 << 22) as f32;
    let number = if value.is_nan() { 0.0 } else { value };
    (number.clamp(-128.0, 127.0) + ROUNDING_OFFSET).to_bits() as i8
}

/// `to[column * to_pitch + row] = from[row * from_pitch + column]` for a block of `rows` x `columns`.
///
/// # Safety
/// All those elements must be valid, and the two blocks must not overlap.
#[inline(always)]
pub unsafe fn transpose(isa: Isa, from: (*const f32, usize), to: (*mut f32, usize), rows: usize, columns: usize) {
    let (from, from_pitch) = from;
    let (to, to_pitch) = to;
    // SAFETY: every access is inside the caller's blocks, and an x86 set other than the portable one has AVX.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if !matches!(isa, Isa::Portable(_)) && rows >= 8 && columns >= 8 {
            // The last tile on each side overlaps the one before it.
            for row in (0..rows.div_ceil(8)).map(|tile| (8 * tile).min(rows - 8)) {
                for column in (0..columns.div_ceil(8)).map(|tile| (8 * tile).min(columns - 8)) {
                    let from = from.add(row * from_pitch + column);
                    let to = to.add(column * to_pitch + row);
                    transpose_8x8(from, from_pitch, to, to_pitch);
                }
            }
            return;
        }
        let _ = isa;
        for row in 0..rows {
            for column in 0..columns {
                *to.add(column * to_pitch + row) = *from.add(row * from_pitch + column);
            }
        }
    }
}

/// Loads pair rows r and r + 4 in the two halves of a vector, which leaves only shuffles within halves.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn transpose_8x8(from: *const f32, from_pitch: usize, to: *mut f32, to_pitch: usize) {
    use std::arch::x86_64::*;
    // SAFETY: the caller has AVX, and vouches for both 8 x 8 blocks.
    unsafe {
        for column in [0, 4] {
            let mut rows = [_mm256_setzero_ps(); 4];
            for (row, pair) in rows.iter_mut().enumerate() {
                *pair =
                    _mm256_loadu2_m128(from.add((row + 4) * from_pitch + column), from.add(row * from_pitch + column));
            }
            let low = [_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])];
            let high = [_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])];
            _mm256_storeu_ps(to.add(column * to_pitch), _mm256_shuffle_ps::<0x44>(low[0], low[1]));
            _mm256_storeu_ps(to.add((column + 1) * to_pitch), _mm256_shuffle_ps::<0xee>(low[0], low[1]));
            _mm256_storeu_ps(to.add((column + 2) * to_pitch), _mm256_shuffle_ps::<0x44>(high[0], high[1]));
            _mm256_storeu_ps(to.add((column + 3) * to_pitch), _mm256_shuffle_ps::<0xee>(high[0], high[1]));
        }
    }
}
