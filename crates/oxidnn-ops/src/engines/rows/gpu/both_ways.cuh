// Maps rows by one formula, and in the same pass sums the terms of another down the columns.
//
// Work     The blocks are persistent. A thread group holds a row as in rows.cuh, and loads its next one meanwhile.
//          A thread always has the same columns, so their sums stay in its registers. At the end, a block adds up
//          the sums of its groups.
// Traffic  Each tensor moves once. Each block also writes a partial sum of every column, for a second launch to join.
// Sums     The launch has enough blocks that no group takes more than LONGEST_CHAIN rows.
// Order    The launch fixes the order of every sum, so results repeat bit for bit.
//
// The settings are those of rows.cuh.
#pragma once
#include "rows.cuh"

template <class RowFormula, class ColumnFormula>
FN void run_both_ways(const Params& p) {
    Sums columns[ITEMS][WIDTH] = {};
    Batch next;
    Place next_row;
    const auto prefetch = [&](Index wanted) {
        next_row = Place{}.advance(p.kept, p.kept_rank, smaller<Index>(wanted, p.rows - 1));
        next.first = rank_in_group();
        next.end = wanted < p.rows ? p.items : 0;
        next.fetch<PER_ROW>(p, next_row);
        next.fetch<STREAMED>(p, next_row);
    };
    wait_for_previous_kernel();
    prefetch(blockIdx.x * GROUPS + group_index());

    ROLLED
    for (Index first = blockIdx.x * GROUPS; first < p.rows; first += gridDim.x * GROUPS) {
        Batch batch = next;
        const Place row = next_row;
        prefetch(first + gridDim.x * GROUPS + group_index());

        typename RowFormula::Total total[] = {RowFormula::Total::empty()};
        batch.accumulate<RowFormula>(p, row, {}, total);
        UNROLL
        for (int k = 0; k < ITEMS; k++) {
            UNROLL
            for (int i = 0; i < WIDTH; i++) {
                const Pair terms = ColumnFormula::terms(p, batch.items[k][i]);
                if (batch.exists(k)) {
                    columns[k][i].add<1>(&terms);
                }
            }
        }
        if constexpr (GROUP_WARPS > 1) {
            // Every warp must have read the last row's totals before this row's replace them.
            __syncthreads();
        }
        sum_over_group(total);
        batch.map<RowFormula, Out>(p, row, {RowFormula::summary(p, total[0], 0)});
    }

    // The groups' sums meet in shared memory, one item of each thread at a time.
    constexpr int SLICE = GROUP_THREADS * WIDTH;
    __shared__ Sums of_group[GROUPS][SLICE];
    Sums* const partial = static_cast<Sums*>(p.partial) + blockIdx.x * p.items * WIDTH;
    UNROLL
    for (int k = 0; k < ITEMS; k++) {
        __syncthreads();
        UNROLL
        for (int i = 0; i < WIDTH; i++) {
            of_group[group_index()][rank_in_group() * WIDTH + i] = columns[k][i];
        }
        __syncthreads();
        for (int at = threadIdx.x; at < SLICE && k * SLICE + at < p.items * WIDTH; at += THREADS) {
            Sums sum = of_group[0][at];
            for (int group = 1; group < GROUPS; group++) {
                sum = sum + of_group[group][at];
            }
            partial[k * SLICE + at] = sum;
        }
    }
}
