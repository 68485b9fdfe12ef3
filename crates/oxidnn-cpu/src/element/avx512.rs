//! Conversions in AVX-512. Each function needs a CPU that has it, 16 valid `lanes`, and `count` valid elements or else as
//! many as its vectors have lanes.

use std::any::TypeId;
use std::arch::x86_64::*;

use pulp::Simd;

use crate::vector::Vector;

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

#[inline(always)]
unsafe fn register<S: Simd>(vector: &Vector<S>) -> __m512 {
    // SAFETY: the vector is one of AVX-512.
    unsafe { _mm512_loadu_ps(std::ptr::from_ref(&vector.lanes).cast()) }
}

#[inline(always)]
pub unsafe fn at_least_zero<S: Simd>(mut x: Vector<S>) -> Vector<S> {
    // SAFETY: the vector is one of AVX-512.
    unsafe {
        let results = _mm512_max_ps(_mm512_setzero_ps(), register(&x));
        _mm512_storeu_ps(std::ptr::from_mut(&mut x.lanes).cast(), results);
    }
    x
}

/// Four vectors take four shuffles and one store. The packing saturates from below: at zero, which is the ReLU, or at -128.
#[inline(always)]
pub unsafe fn store_int8_row<S: Simd, const N: usize, const RELU: bool>(
    row: &[Vector<S>; N],
    to: *mut i8,
    count: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut integers = [_mm512_setzero_si512(); 4];
        for (integers, vector) in integers.iter_mut().zip(row) {
            // In this order the bound keeps a NaN, which converts to the least integer unless it is masked.
            let values = _mm512_min_ps(_mm512_set1_ps(127.0), register(vector));
            let is_kept = if RELU { !0 } else { _mm512_cmp_ps_mask::<_CMP_ORD_Q>(values, values) };
            *integers = _mm512_maskz_cvtps_epi32(is_kept, values);
        }
        let [a, b, c, d] = integers;
        if N == 1 {
            let a = if RELU { _mm512_max_epi32(a, _mm512_setzero_si512()) } else { a };
            return _mm_mask_storeu_epi8(to, first(count), _mm512_cvtsepi32_epi8(a));
        }
        let [left, right] = [_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d)];
        let bytes = if RELU { _mm512_packus_epi16(left, right) } else { _mm512_packs_epi16(left, right) };
        // Packing interleaves the vectors, four elements at a time.
        let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
        _mm512_mask_storeu_epi8(to, u64::MAX >> (64 - count.min(16 * N)), _mm512_permutexvar_epi32(order, bytes));
    }
}

/// Leaves each result in the high half of its lane. The instruction for this would flush subnormal numbers.
#[inline(always)]
unsafe fn round_to_bf16(values: __m512) -> __m512i {
    // SAFETY: the caller has AVX-512.
    unsafe {
        let bits = _mm512_castps_si512(values);
        let is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(1 << 16));
        let rounded = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff));
        let rounded = _mm512_mask_add_epi32(rounded, is_odd, bits, _mm512_set1_epi32(0x8000));
        let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(values, values);
        _mm512_mask_or_epi32(rounded, is_nan, bits, _mm512_set1_epi32(1 << 22))
    }
}

#[inline(always)]
pub unsafe fn store_bf16(lanes: *const f32, to: *mut i16, count: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let results = _mm512_srli_epi32::<16>(round_to_bf16(_mm512_loadu_ps(lanes)));
        _mm256_mask_storeu_epi16(to, first(count), _mm512_cvtepi32_epi16(results));
    }
}

/// Two vectors take one shuffle and one store.
#[inline(always)]
pub unsafe fn store_bf16_row<S: Simd, const N: usize>(row: &[Vector<S>; N], to: *mut i16, count: usize) {
    const HIGH_HALVES: [u16; 32] = [
        1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31, 33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55, 57,
        59, 61, 63,
    ];
    // SAFETY: the caller's promise.
    unsafe {
        let order = _mm512_loadu_si512(HIGH_HALVES.as_ptr().cast());
        for pair in 0..N.div_ceil(2) {
            let low = round_to_bf16(register(&row[2 * pair]));
            let high = round_to_bf16(register(&row[(2 * pair + 1).min(N - 1)]));
            let elements = if 2 * pair + 2 < N { 32 } else { count.min(16 * N) - 32 * pair };
            let results = _mm512_permutex2var_epi16(low, order, high);
            _mm512_mask_storeu_epi16(to.add(32 * pair), u32::MAX >> (32 - elements), results);
        }
    }
}
