// Storing accumulators from the tensor cores' fragments, which have the same layout for mma.sync and for wgmma.
#pragma once
#include "igemm.cuh"

// One lane's part of the i-th of a row of fragments.
FN LaneFragment lane_fragment(const Accumulator* accumulators, int i) {
    return {{accumulators[4 * i], accumulators[4 * i + 1], accumulators[4 * i + 2], accumulators[4 * i + 3]}};
}

// For split-K, one warp stores the first COLUMNS of its 16 rows of a tile, from `row` on.
template <int COLUMNS>
FN void store_partial_sums(const Gemm& gemm, const WorkTile& work, const Accumulator* accumulators, int row, int lane) {
    if (work.m + row >= Index(gemm.m)) {
        return;
    }
    Accumulator* const to = partial_fragment(gemm, gemm.range_index() + work.index, row, 0) + lane * 4;
    UNROLL
    for (int i = 0; i < COLUMNS / FRAGMENT_N; i++) {
        if (work.n + i * FRAGMENT_N < gemm.n) {
            store(to + i * FRAGMENT_ELEMENTS, lane_fragment(accumulators, i));
        }
    }
}
