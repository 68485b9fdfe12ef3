// Models of mma.sync and ldmatrix, which kernels include through "matrix.cuh".
//
// They are written from the lane formulas of the PTX manual, and share nothing with a kernel's Fragments or with the targets'
// tables. One warp runs at a time, and none leaves these functions for a barrier, so all warps share their scratch memory.
#pragma once
#include "prelude.cuh"

// Loads four 8 x 8 matrices of 16-bit elements. Lane l points at row l % 8 of matrix l / 8.
template <bool TRANSPOSE>
void load_matrices(u32 (&to)[4], const void* row) {
    __shared__ Vector<u16, 8> matrices[4][8];
    const int lane = threadIdx.x % WARP;
    matrices[lane / 8][lane % 8] = *static_cast<const Vector<u16, 8>*>(row);
    sync_warp();
    const int group = lane / 4;
    const int first = lane % 4 * 2;
    for (int index = 0; index < 4; index++) {
        const auto& matrix = matrices[index];
        to[index] = TRANSPOSE ? matrix[first][group] | u32(matrix[first + 1][group]) << 16
                              : matrix[group][first] | u32(matrix[group][first + 1]) << 16;
    }
    sync_warp();
}

inline u32 round_to_tf32(u32 bits) {
    const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return is_nan ? 0x7fffffff : (bits + 0x1000) & ~0x1fffu;
}

// What the instruction takes an input for. It ignores the low bits of fp32.
template <class Sum, class Element>
Sum mma_input(Element input) {
    if constexpr (same<Element, f32>) {
        return __uint_as_float(__float_as_uint(input) & ~0x1fffu);
    } else {
        return convert<Sum>(input);
    }
}

// mma.sync of every shape, under the name that the back end's matrix.cuh gives it. A register holds neighbours along K. Of
// A's, every other one is 8 rows further down if M is 16, and the rest are 16 bytes further along K.
template <class Element, int M, int N, int K, class ElementB = Element, class A, class B, class Sums>
requires(N == 8) Sums matrix_instruction(const A& a, const B& b, Sums c) {
    using Sum = Either<same<Element, i8>, int, f32>;
    constexpr int PACKED = 4 / sizeof(Element);
    static_assert(WARP == 32 && sizeof(A) * WARP == M * K * sizeof(Element), "no instruction has these operands");
    __shared__ Sum rows[M][K];
    __shared__ Sum columns[N][K];
    const int group = threadIdx.x % WARP / 4;
    const int thread = threadIdx.x % 4;
    for (int i = 0; i < M * K / WARP; i++) {
        const int word = i / PACKED;
        const int k = (word / (M / 8) * 4 + thread) * PACKED + i % PACKED;
        rows[group + word % (M / 8) * 8][k] = mma_input<Sum>(reinterpret_cast<const Element*>(&a)[i]);
    }
    for (int i = 0; i < N * K / WARP; i++) {
        const int k = (i / PACKED * 4 + thread) * PACKED + i % PACKED;
        columns[group][k] = mma_input<Sum>(reinterpret_cast<const ElementB*>(&b)[i]);
    }
    sync_warp();
    for (int i = 0; i < M * N / WARP; i++) {
        c[i] = add_products<K>(c[i], rows[group + i / 2 * 8], columns[thread * 2 + i % 2]);
    }
    sync_warp();
    return c;
}

template <class ElementA, class ElementB>
Vector<f32, 4> fp8_matrix_instruction(const Vector<u32, 4>& a, const Vector<u32, 2>& b, Vector<f32, 4> c) {
    return matrix_instruction<ElementA, 16, 8, 32, ElementB>(a, b, c);
}

template <class Element>
void mma(f32* c, const u32 (&a)[4], u32 b0, u32 b1) {
    const Vector<f32, 4> sums = matrix_instruction<Element, 16, 8, 16>(
        Vector<u32, 4>{{a[0], a[1], a[2], a[3]}}, Vector<u32, 2>{{b0, b1}}, Vector<f32, 4>{{c[0], c[1], c[2], c[3]}});
    __builtin_memcpy(c, &sums, sizeof(sums));
}

template <class Element>
void mma_m16n8k8(f32* c, u32 a0, u32 a1, u32 b) {
    const Vector<f32, 4> sums = matrix_instruction<Element, 16, 8, 8>(Vector<u32, 2>{{a0, a1}}, Vector<u32, 1>{{b}},
                                                                      Vector<f32, 4>{{c[0], c[1], c[2], c[3]}});
    __builtin_memcpy(c, &sums, sizeof(sums));
}

inline void keep_in_loop(u32&) {}

inline u32 pack_halves(u32 first, u32 second, bool high) {
    return high ? first >> 16 | (second & 0xffff0000) : (first & 0xffff) | second << 16;
}
