// The matrix instructions: MFMA on CDNA, and WMMA on RDNA. matrix_instructions.rs has their layouts.
#pragma once
#include "prelude.cuh"

// N consecutive registers.
template <class Word, int N>
using Registers = Word __attribute__((ext_vector_type(N)));

// The same registers as a built-in takes them.
template <class Element, class Operand>
FN auto as_vector_of(Operand operand) {
    return __builtin_bit_cast(Registers<Element, sizeof(Operand) / sizeof(Element)>, operand);
}

// Returns c + a b, where a is M x K and b is K x N. The whole wave must call it together.
template <class Element, int M, int N, int K, class Operand, class Sums>
FN Sums matrix_instruction(Operand a, Operand b, Sums c) {
    static_assert(M == 16 && N == 16, "only the instructions of 16 x 16 are wrapped");
#if defined(__GFX9__)
    // The last three arguments would broadcast parts of the operands.
    if constexpr (same<Element, f32> && K == 4) {
        return __builtin_amdgcn_mfma_f32_16x16x4f32(a[0], b[0], c, 0, 0, 0);
    } else if constexpr (same<Element, f16> && K == 16) {
        return __builtin_amdgcn_mfma_f32_16x16x16f16(as_vector_of<_Float16>(a), as_vector_of<_Float16>(b), c, 0, 0, 0);
    } else if constexpr (same<Element, bf16> && K == 16) {
        return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as_vector_of<short>(a), as_vector_of<short>(b), c, 0, 0, 0);
#if defined(__gfx90a__)
    } else if constexpr (same<Element, i8> && K == 16) {
        return __builtin_amdgcn_mfma_i32_16x16x16i8(a[0], b[0], c, 0, 0, 0);
#else
    } else if constexpr (same<Element, i8> && K == 32) {
        return __builtin_amdgcn_mfma_i32_16x16x32_i8(as_vector_of<i64>(a)[0], as_vector_of<i64>(b)[0], c, 0, 0, 0);
#endif
#if defined(__gfx950__)
    } else if constexpr (same<Element, f16> && K == 32) {
        return __builtin_amdgcn_mfma_f32_16x16x32_f16(as_vector_of<_Float16>(a), as_vector_of<_Float16>(b), c, 0, 0, 0);
    } else if constexpr (same<Element, bf16> && K == 32) {
        return __builtin_amdgcn_mfma_f32_16x16x32_bf16(as_vector_of<__bf16>(a), as_vector_of<__bf16>(b), c, 0, 0, 0);
    } else if constexpr (same<Element, i8> && K == 64) {
        return __builtin_amdgcn_mfma_i32_16x16x64_i8(as_vector_of<int>(a), as_vector_of<int>(b), c, 0, 0, 0);
#endif
#else
#if defined(__GFX12__)
#define WMMA(types) __builtin_amdgcn_wmma_##types##_w32_gfx12
#else
#define WMMA(types) __builtin_amdgcn_wmma_##types##_w32
#endif
    if constexpr (same<Element, f16> && K == 16) {
        return WMMA(f32_16x16x16_f16)(as_vector_of<_Float16>(a), as_vector_of<_Float16>(b), c);
    } else if constexpr (same<Element, bf16> && K == 16) {
        return WMMA(f32_16x16x16_bf16)(as_vector_of<short>(a), as_vector_of<short>(b), c);
    } else if constexpr (same<Element, i8> && K == 16) {
        // Both operands are signed, and the sum is not clamped.
        return WMMA(i32_16x16x16_iu8)(true, as_vector_of<int>(a), true, as_vector_of<int>(b), c, false);
#undef WMMA
#endif
    } else {
        static_assert(!present<Element>, "the target has no such matrix instruction");
    }
}
