// The totals of a consumer warp's outputs, for each column. totals.cuh has their arithmetic and the setting TOTALS.
//
// Work     A rounded strip passes through shared memory anyway. Each lane reads two of its columns back from there, without
//          bank conflicts, so that no value crosses lanes. The host gives a block the same columns in all of its tiles.
// Traffic  16 bytes for each column of each block.
#pragma once
#include "sm90_strip.cuh"
#include "totals.cuh"

static_assert(!HAS_TOTALS || (is_half<Out> && !SPLIT_K && !PHASED && !PANELS && CLUSTER_M * CLUSTER_K == 1),
              "a block must store whole tiles of 16-bit outputs, all in the same columns");

struct ColumnTotals {
    static constexpr int PITCH = STRIPS * STRIP_N;
    Totals of_lane[STRIPS][2];

    // `read_pair(row)` gives this lane's two columns of the strip. `valid_rows` has a bit for each row that exists.
    template <class ReadPair>
    FN void add_strip(int strip, u32 valid_rows, ReadPair read_pair) {
        // Where there are totals, this is the output's type.
        using Half = Either<same<Out, f16>, f16, bf16>;
        if (valid_rows == 0) {
            return;
        }
        const u32 first = read_pair(__ffs(valid_rows) - 1);
        u32 pairs[FRAGMENT_M];
        UNROLL
        for (int row = 0; row < FRAGMENT_M; row++) {
            pairs[row] = read_pair(row);
        }
        UNROLL
        for (int i = 0; i < 2; i++) {
            const auto value = [i](u32 pair) { return widen(Half{u16(pair >> 16 * i)}); };
            Totals run = of_lane[strip][i].start_run(value(first));
            UNROLL
            for (int row = 0; row < FRAGMENT_M; row++) {
                if (valid_rows >> row & 1) {
                    run.add(value(pairs[row]));
                }
            }
            of_lane[strip][i].end_run(run, __popc(valid_rows));
        }
    }

    // Merges the totals of all WARPS consumer warps, which must each call it, and stores them as the block's partial result.
    template <int WARPS>
    FN void store(const Gemm& gemm, Totals* scratch, int barrier, int warp, int lane) const {
        sync_threads(barrier, WARPS * WARP);
        UNROLL
        for (int i = 0; i < 2 * STRIPS; i++) {
            scratch[warp * PITCH + i / 2 * STRIP_N + 2 * lane + i % 2] = of_lane[i / 2][i % 2];
        }
        sync_threads(barrier, WARPS * WARP);

        int n_tile = blockIdx.x;
        const int part = gemm.n_tiles.take(n_tile);
        const int in_tile = warp * WARP + lane;
        const int column = n_tile * TILE_N + in_tile;
        if (in_tile < TILE_N && column < gemm.n) {
            reinterpret_cast<Totals*>(gemm.partials)[i64(part) * gemm.n + column] =
                merged(scratch + in_tile, WARPS, PITCH);
        }
    }
};
