//! Conversions in AVX2, which the compiler would leave scalar. Each function needs a CPU that has it.

use std::any::TypeId;
use std::arch::x86_64::*;

use pulp::Simd;

use crate::vector::Vector;

#[inline(always)]
pub fn is<S: 'static>() -> bool {
    TypeId::of::<S>() == TypeId::of::<pulp::x86::V3>()
}

/// Reads a whole vector.
#[inline(always)]
pub unsafe fn load_int8(from: *const i8, lanes: *mut f32) {
    // SAFETY: the caller vouches for 8 elements and 8 lanes.
    unsafe { _mm256_storeu_ps(lanes, _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())))) }
}

/// Reads a whole vector.
#[inline(always)]
pub unsafe fn load_bf16(from: *const i16, lanes: *mut f32) {
    // SAFETY: the caller vouches for 8 elements and 8 lanes.
    unsafe {
        let bits = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
        _mm256_storeu_si256(lanes.cast(), _mm256_slli_epi32::<16>(bits));
    }
}

/// Writes the first `count` bytes, or all 16. AVX2 has no masked store of bytes.
#[inline(always)]
unsafe fn store_bytes(mut bytes: __m128i, mut to: *mut u8, count: usize) {
    // SAFETY: the caller vouches for those bytes, to which the pieces add up.
    unsafe {
        if count >= 16 {
            return _mm_storeu_si128(to.cast(), bytes);
        }
        if count & 8 != 0 {
            _mm_storel_epi64(to.cast(), bytes);
            bytes = _mm_srli_si128::<8>(bytes);
            to = to.add(8);
        }
        let mut rest = _mm_cvtsi128_si64(bytes);
        for size in [4, 2, 1] {
            if count & size != 0 {
                to.copy_from_nonoverlapping(rest.to_le_bytes().as_ptr(), size);
                rest >>= 8 * size;
                to = to.add(size);
            }
        }
    }
}

/// Rounds lanes to integers of at most 127. With `RELU` a NaN becomes the least integer, and otherwise zero.
#[inline(always)]
unsafe fn round_to_integers<const RELU: bool>(lanes: *const f32) -> __m256i {
    // SAFETY: the caller vouches for 8 lanes.
    unsafe {
        // In this order the bound keeps a NaN.
        let values = _mm256_min_ps(_mm256_set1_ps(127.0), _mm256_loadu_ps(lanes));
        let numbers = if RELU { values } else { _mm256_and_ps(values, _mm256_cmp_ps::<_CMP_ORD_Q>(values, values)) };
        _mm256_cvtps_epi32(numbers)
    }
}

/// The bytes of two vectors. The packing saturates from below: at zero, which is the ReLU, or at -128.
#[inline(always)]
unsafe fn pack_int8<const RELU: bool>(first: __m256i, second: __m256i) -> __m128i {
    // SAFETY: the caller has AVX2.
    unsafe {
        let words = _mm256_packs_epi32(first, second);
        let [low, high] = [_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words)];
        let bytes = if RELU { _mm_packus_epi16(low, high) } else { _mm_packs_epi16(low, high) };
        // Packing interleaves the vectors, four elements at a time.
        _mm_shuffle_epi32::<0b11_01_10_00>(bytes)
    }
}

#[inline(always)]
pub unsafe fn store_int8(lanes: *const f32, to: *mut i8, count: usize) {
    // SAFETY: the caller vouches for 8 lanes, and for `count` elements or else 8.
    unsafe {
        let integers = round_to_integers::<false>(lanes);
        store_bytes(pack_int8::<false>(integers, integers), to.cast(), count.min(8));
    }
}

/// Two vectors take four shuffles and one store.
#[inline(always)]
pub unsafe fn store_int8_row<S: Simd, const N: usize, const RELU: bool>(
    row: &[Vector<S>; N],
    to: *mut i8,
    count: usize,
) {
    // SAFETY: the vectors are AVX2's, and the caller vouches for `count` elements or else as many as they have.
    unsafe {
        for pair in 0..N.div_ceil(2) {
            let first = round_to_integers::<RELU>(std::ptr::from_ref(&row[2 * pair].lanes).cast());
            let second = round_to_integers::<RELU>(std::ptr::from_ref(&row[(2 * pair + 1).min(N - 1)].lanes).cast());
            let elements = if 2 * pair + 2 < N { 16 } else { count.min(8 * N) - 16 * pair };
            store_bytes(pack_int8::<RELU>(first, second), to.add(16 * pair).cast(), elements);
        }
    }
}

#[inline(always)]
pub unsafe fn store_bf16(lanes: *const f32, to: *mut i16, count: usize) {
    // SAFETY: the caller vouches for 8 lanes, and for `count` elements or else 8.
    unsafe {
        let values = _mm256_loadu_ps(lanes);
        let bits = _mm256_castps_si256(values);
        let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(is_odd, _mm256_set1_epi32(0x7fff)));
        let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(values, values));
        let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(1 << 22));
        let results = _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, quiet, is_nan));
        let halves = _mm_packus_epi32(_mm256_castsi256_si128(results), _mm256_extracti128_si256::<1>(results));
        store_bytes(halves, to.cast(), 2 * count.min(8));
    }
}
