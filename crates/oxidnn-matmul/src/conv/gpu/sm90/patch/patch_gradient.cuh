// What the weight gradients from patches share. Lane l picks tap l / 4 of its warp out of the patch, and each pair of
// channels makes the 16 rows of one fragment of A.
//
// Settings, besides those of patch.cuh
//   MMA_N   The columns of a tile that are computed.
#pragma once
#include "matrix.cuh"
#include "patch.cuh"

constexpr int CHANNEL_PAIRS = ceil_div(CHANNELS, 2);
// The K of one instruction.
constexpr int SLICE_PIXELS = 16;

static_assert(KIND == WEIGHTS && SPLIT_K, "these kernels leave partial sums of a weight gradient");
static_assert(TILE_M == THREADS, "four lanes take each tap, and its four rows of M");
static_assert(TILE_K == BAND, "a step is one band");
static_assert(MMA_N <= TILE_N, "only a tile's own columns are computed");

using Accumulators = f32[CHANNEL_PAIRS][MMA_N / 2];

// Picks A for the pixels from `first` on, and for the tap whose cells are `offset` from their corners. A lane holds two
// neighbouring pixels of each half of a slice, and a word is one channel of both.
template <class Word>
FN void pick_slice(Word (&fragments)[CHANNEL_PAIRS][4], const Patch& patch, int first, int offset, int lane) {
    UNROLL
    for (int half = 0; half < 2; half++) {
        const Vector<int, 2> corners = load<int, 2>(&patch.corners[first + StripLayout::column(lane, 4 * half)]);
        const Cell left = patch.at(corners[0] + offset);
        const Cell right = patch.at(corners[1] + offset);
        UNROLL
        for (int c = 0; c < 2 * CHANNEL_PAIRS; c++) {
            fragments[c / 2][half * 2 + c % 2] = pack_halves(left[c / 2], right[c / 2], c % 2);
        }
    }
}

// Stores a tap's four rows where a plain GEMM's lanes would have held them, so that one reduction serves all kernels.
FN void store_partial(const Gemm& gemm, const WorkTile& work, const Accumulators& accumulators, int tap, int lane) {
    // In a fragment, each of the first 8 rows takes 4 lanes of 4 values, and the other 8 rows are their last two values.
    constexpr int ROW_PITCH = 16;
    f32* const fragment = partial_fragment(gemm, gemm.range_index() + work.index, CELL_CHANNELS * tap, 0);
    f32* const to = fragment + (tap % 2 * ROW_PITCH + lane % 4) * 4 + tap / 2 % 2 * 2;
    UNROLL
    for (int c = 0; c < 2 * CHANNEL_PAIRS; c++) {
        UNROLL
        for (int i = 0; i < MMA_N / FRAGMENT_N; i++) {
            const f32* const pair = &accumulators[c / 2][4 * i + c % 2 * 2];
            store(to + FRAGMENT_ELEMENTS * i + ROW_PITCH * c, Vector<f32, 2>{{pair[0], pair[1]}});
        }
    }
}
