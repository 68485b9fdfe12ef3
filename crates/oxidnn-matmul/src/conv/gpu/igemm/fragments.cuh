// Getting sums out of the tensor cores' fragments, which mma.sync and wgmma lay out alike.
#pragma once
#include "igemm.cuh"

// One warp stores a strip of 16 x COLUMNS whose corner is at (row, column) of the job's tile.
template <int COLUMNS> FN void store_strip(const Product& p, const Epilogue& e, const Job& job, const Sum* sums, int row, int column,
                                           Staged<16, COLUMNS>& staged, int lane) {
    if (job.row + row >= Index(p.rows) || job.column + column >= p.columns) return;
    if constexpr (SPLIT_K) {
        Sum* const to = partial_fragment(p, p.share_index() + job.tile, row, column) + lane * 4;
        UNROLL for (int i = 0; i < COLUMNS / 8; i++)
            store(to + i * 128, Vector<Sum, 4>{{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]}});
    } else {
        UNROLL for (int i = 0; i < COLUMNS / 4; i++)
            store(&staged.sums[lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2], Vector<Sum, 2>{{sums[2 * i], sums[2 * i + 1]}});
        __syncwarp();
        staged.template finish<32>(p, e, job, row, column, lane);
        __syncwarp();
    }
}
