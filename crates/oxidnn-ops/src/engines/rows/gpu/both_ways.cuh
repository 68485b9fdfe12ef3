// Maps rows by one formula, and in the same pass sums the terms of another down the columns.
//
// Work     Persistent. A team holds a row as in rows.cuh, and loads its next one meanwhile. Each member always has
//          the same columns, so their sums stay in its registers; at the end a block adds up those of its teams.
// Traffic  Each tensor once, and a partial sum of every column for each block, which a second launch joins.
// Sums     The launch has enough blocks that no team takes more than LONGEST_CHAIN rows.
// Order    Fixed by the launch: results repeat bit for bit.
#pragma once
#include "rows.cuh"

template <class Rows, class Columns> FN void run_both_ways(const Params& p) {
    Sums columns[ITEMS][WIDTH] = {};
    Batch next;
    Place next_row;
    const auto prefetch = [&](Index wanted) {
        next_row = Place{}.advance(p.kept, p.kept_rank, smaller<Index>(wanted, p.rows - 1));
        next.first = member_index(), next.end = wanted < p.rows ? p.items : 0;
        next.fetch<PER_ROW>(p, next_row), next.fetch<STREAMED>(p, next_row);
    };
    wait_for_previous_kernel();
    prefetch(blockIdx.x * TEAMS + team_index());

    ROLLED for (Index first = blockIdx.x * TEAMS; first < p.rows; first += gridDim.x * TEAMS) {
        Batch batch = next;
        const Place row = next_row;
        prefetch(first + gridDim.x * TEAMS + team_index());

        typename Rows::Total total[] = {Rows::Total::empty()};
        batch.gather<Rows>(p, row, {}, total);
        UNROLL for (int k = 0; k < ITEMS; k++)
            UNROLL for (int i = 0; i < WIDTH; i++) {
                const Pair terms = Columns::terms(p, batch.items[k][i]);
                if (batch.exists(k)) columns[k][i].add<1>(&terms);
            }
        if (SPAN > 1) __syncthreads();  // The last row's totals have been read.
        sum_team(total);
        batch.map<Rows, Out>(p, row, {Rows::summary(p, total[0], 0)});
    }

    __shared__ Sums of_team[TEAMS][TEAM * WIDTH];
    Sums* const partial = static_cast<Sums*>(p.partial) + blockIdx.x * p.items * WIDTH;
    UNROLL for (int k = 0; k < ITEMS; k++) {
        __syncthreads();
        UNROLL for (int i = 0; i < WIDTH; i++) of_team[team_index()][member_index() * WIDTH + i] = columns[k][i];
        __syncthreads();
        for (int at = threadIdx.x; at < TEAM * WIDTH && k * TEAM * WIDTH + at < p.items * WIDTH; at += THREADS) {
            Sums sum = of_team[0][at];
            for (int team = 1; team < TEAMS; team++) sum = sum + of_team[team][at];
            partial[k * TEAM * WIDTH + at] = sum;
        }
    }
}
