// Models of mma.sync and ldmatrix, which kernels include as "mma.cuh".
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

// mma.sync.m16n8k16, under the name that the back end's matrix.cuh gives it.
template <class Element, int M, int N, int K>
Vector<f32, 4> matrix_instruction(const Vector<u32, 4>& a, const Vector<u32, 2>& b, Vector<f32, 4> c) {
    static_assert(M == 16 && N == 8 && K == 16 && WARP == 32, "no instruction has this shape");
    __shared__ f32 rows[M][K];
    __shared__ f32 columns[N][K];
    const int group = threadIdx.x % WARP / 4;
    const int first = threadIdx.x % 4 * 2;
    for (int i = 0; i < 8; i++) {
        const bool is_upper = i < 2 || (i >= 4 && i < 6);
        rows[group + (is_upper ? 0 : 8)][first + i % 2 + (i < 4 ? 0 : 8)] =
            widen(reinterpret_cast<const Element*>(&a)[i]);
    }
    for (int i = 0; i < 4; i++) {
        columns[group][first + i % 2 + (i < 2 ? 0 : 8)] = widen(reinterpret_cast<const Element*>(&b)[i]);
    }
    sync_warp();
    for (int i = 0; i < 4; i++) {
        for (int k = 0; k < K; k++) {
            c.at[i] += rows[group + (i < 2 ? 0 : 8)][k] * columns[first + i % 2][k];
        }
    }
    sync_warp();
    return c;
}
