// Storing accumulators from the tensor cores' fragments, which have the same layout for mma.sync and for wgmma.
#pragma once
#include "igemm.cuh"

// One lane's part of the i-th of a row of fragments.
FN LaneFragment lane_fragment(const Accumulator* accumulators, int i) {
    return {{accumulators[4 * i], accumulators[4 * i + 1], accumulators[4 * i + 2], accumulators[4 * i + 3]}};
}

// One warp stores a strip, which is a row of fragments whose corner is at (row, column) of the tile.
template <int COLUMNS>
FN void store_strip(const Gemm& gemm, const Epilogue& epilogue, const WorkTile& work, const Accumulator* accumulators,
                    int row, int column, StagedAccumulators<FRAGMENT_M, COLUMNS>& staged, int lane) {
    constexpr int FRAGMENTS = COLUMNS / FRAGMENT_N;
    if (work.m + row >= Index(gemm.m) || work.n + column >= gemm.n) {
        return;
    }
    if constexpr (SPLIT_K) {
        Accumulator* const to = partial_fragment(gemm, gemm.range_index() + work.index, row, column) + lane * 4;
        UNROLL
        for (int i = 0; i < FRAGMENTS; i++) {
            store(to + i * FRAGMENT_ELEMENTS, lane_fragment(accumulators, i));
        }
    } else {
        UNROLL
        for (int pair = 0; pair < 2 * FRAGMENTS; pair++) {
            const int r = StripLayout::row(lane, 2 * pair);
            const int c = StripLayout::column(lane, 2 * pair);
            store(&staged.values[r][c], Vector<Accumulator, 2>{{accumulators[2 * pair], accumulators[2 * pair + 1]}});
        }
        sync_warp();
        staged.template store<FRAGMENT_LANES>(gemm, epilogue, work, row, column, lane);
        sync_warp();
    }
}
