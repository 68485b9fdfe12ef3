//! The types that a kernel can load into vectors of f32, and store from them, without a pass through memory.

pub use half::bf16;
use oxidnn_core::tensor::DType;
use pulp::Simd;

use crate::convert::{round_to_bf16, round_to_int8};
use crate::vector::{Mask, Vector};

/// Whether a type is an [`Element`].
pub fn is_element(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::BF16 | DType::I8)
}

/// Evaluates `$body` with `$T` as the [`Element`] for `$dtype`, which must [be one](is_element).
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            oxidnn_core::tensor::DType::I8 => {
                type $T = i8;
                $body
            }
            oxidnn_core::tensor::DType::BF16 => {
                type $T = $crate::element::bf16;
                $body
            }
            _ => {
                type $T = f32;
                $body
            }
        }
    };
}

/// A stored type. It converts as [`Floats`](crate::Floats) does.
pub trait Element: Copy {
    /// Reads `count` elements, or a whole vector if that is fewer. Any other lanes are zeros.
    ///
    /// # Safety
    /// Those elements must be readable.
    unsafe fn load<S: Simd>(simd: S, from: *const Self, count: usize) -> Vector<S>;

    /// Rounds and writes `count` lanes, or all of them if those are fewer.
    ///
    /// # Safety
    /// Those elements must be writable.
    unsafe fn store<S: Simd>(vector: Vector<S>, to: *mut Self, count: usize);
}

impl Element for f32 {
    #[inline(always)]
    unsafe fn load<S: Simd>(simd: S, from: *const Self, count: usize) -> Vector<S> {
        // SAFETY: the caller's promise.
        unsafe { if count < S::F32_LANES { Mask::first(simd, count).load(from) } else { Vector::load(simd, from) } }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(vector: Vector<S>, to: *mut Self, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if count < S::F32_LANES { Mask::first(vector.simd, count).store(to, vector) } else { vector.store(to) }
        }
    }
}

/// Implements [`Element`] by AVX-512's masked conversions, and elsewhere by loops that vectorise for a whole vector.
macro_rules! narrow_element {
    ($type:ty, $load:ident, $store:ident, $widen:expr, $round:expr) => {
        impl Element for $type {
            #[inline(always)]
            unsafe fn load<S: Simd>(simd: S, from: *const Self, count: usize) -> Vector<S> {
                let mut vector = Vector::splat(simd, 0.0);
                let lanes: &mut [f32] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut vector.lanes));
                // SAFETY: the caller's promise, and a value of `S` proves that the CPU has its instructions.
                unsafe {
                    match count >= S::F32_LANES {
                        #[cfg(target_arch = "x86_64")]
                        _ if avx512::is::<S>() => avx512::$load(from.cast(), count, lanes.as_mut_ptr()),
                        true => (0..S::F32_LANES).for_each(|lane| lanes[lane] = $widen(*from.add(lane))),
                        false => (0..count).for_each(|lane| lanes[lane] = $widen(*from.add(lane))),
                    }
                }
                vector
            }

            #[inline(always)]
            unsafe fn store<S: Simd>(vector: Vector<S>, to: *mut Self, count: usize) {
                let lanes: &[f32] = bytemuck::cast_slice(std::slice::from_ref(&vector.lanes));
                // SAFETY: as for `load`.
                unsafe {
                    match count >= S::F32_LANES {
                        #[cfg(target_arch = "x86_64")]
                        _ if avx512::is::<S>() => avx512::$store(lanes.as_ptr(), to.cast(), count),
                        true => (0..S::F32_LANES).for_each(|lane| to.add(lane).write($round(lanes[lane]))),
                        false => (0..count).for_each(|lane| to.add(lane).write($round(lanes[lane]))),
                    }
                }
            }
        }
    };
}

narrow_element!(i8, load_int8, store_int8, f32::from, round_to_int8);
narrow_element!(bf16, load_bf16, store_bf16, widen_bf16, narrow_to_bf16);

/// Unlike `half`'s conversion, it has no branch.
#[inline(always)]
fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

#[inline(always)]
fn narrow_to_bf16(value: f32) -> bf16 {
    bf16::from_bits(round_to_bf16(value))
}

/// Each function needs AVX-512, 16 valid `lanes`, and `count` valid elements or else 16.
#[cfg(target_arch = "x86_64")]
mod avx512 {
    use std::any::TypeId;
    use std::arch::x86_64::*;

    #[inline(always)]
    pub fn is<S: 'static>() -> bool {
        TypeId::of::<S>() == TypeId::of::<pulp::x86::V4>()
    }

    #[inline(always)]
    fn first(count: usize) -> __mmask16 {
        ((1_u32 << count.min(16)) - 1) as u16
    }

    #[inline(always)]
    pub unsafe fn load_int8(from: *const i8, count: usize, lanes: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe {
            let integers = _mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(first(count), from));
            _mm512_storeu_ps(lanes, _mm512_cvtepi32_ps(integers));
        }
    }

    #[inline(always)]
    pub unsafe fn store_int8(lanes: *const f32, to: *mut i8, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            // In this order the bounds keep a NaN, which converts to an integer whose low byte is zero.
            let raised = _mm512_max_ps(_mm512_set1_ps(-128.0), _mm512_loadu_ps(lanes));
            let integers = _mm512_cvtps_epi32(_mm512_min_ps(_mm512_set1_ps(127.0), raised));
            _mm_mask_storeu_epi8(to, first(count), _mm512_cvtepi32_epi8(integers));
        }
    }

    #[inline(always)]
    pub unsafe fn load_bf16(from: *const i16, count: usize, lanes: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe {
            let bits = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first(count), from));
            _mm512_storeu_si512(lanes.cast(), _mm512_slli_epi32::<16>(bits));
        }
    }

    /// The instruction for this would flush subnormal numbers.
    #[inline(always)]
    pub unsafe fn store_bf16(lanes: *const f32, to: *mut i16, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let values = _mm512_loadu_ps(lanes);
            let bits = _mm512_castps_si512(values);
            let is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(1 << 16));
            let rounded = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff));
            let rounded = _mm512_mask_add_epi32(rounded, is_odd, bits, _mm512_set1_epi32(0x8000));
            let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(values, values);
            let results = _mm512_mask_or_epi32(rounded, is_nan, bits, _mm512_set1_epi32(1 << 22));
            _mm256_mask_storeu_epi16(to, first(count), _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(results)));
        }
    }
}

#[test]
fn vectors_convert_as_runs_do() {
    use crate::{Floats, Isa};

    let ties = [0x3f80_8000, 0x3f81_8000, 0x7f7f_ffff, 0x7f80_0001, 0xffff_ffff, 0x0001_8000].map(f32::from_bits);
    let values =
        [&ties[..], &[0.5, 1.5, -2.5, 127.5, -128.5, 3e9, -3e9, -0.0, f32::INFINITY, f32::NEG_INFINITY]].concat();
    for (isa, dtype) in Isa::available().flat_map(|isa| [DType::F32, DType::BF16, DType::I8].map(|it| (isa, it))) {
        for (values, count) in values.chunks(isa.lanes()).flat_map(|it| (0..=it.len()).map(move |count| (it, count))) {
            let mut stored = [[7_u32; 17]; 2];
            let mut loaded = [[0.0_f32; 16]; 2];
            // SAFETY: each array has room for a vector of any type.
            unsafe {
                let run = Floats { data: stored[0].as_mut_ptr().into(), dtype };
                run.write(0, 1, &values[..count]);
                run.read(0, 1, &mut loaded[0][..count]);
                oxidnn_core::dispatch!(isa, |simd| with_element!(dtype, T => {
                    T::store(Vector::load(simd, values.as_ptr()), stored[1].as_mut_ptr().cast(), count);
                    T::load(simd, stored[1].as_ptr().cast(), count).store(loaded[1].as_mut_ptr());
                }));
            }
            assert_eq!(stored[0], stored[1], "{count} of {dtype} with {}", isa.name());
            assert_eq!(loaded[0].map(f32::to_bits), loaded[1].map(f32::to_bits));
        }
    }
}
