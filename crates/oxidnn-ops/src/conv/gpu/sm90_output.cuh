// How a warp of the wgmma kernel stores its 16 rows of a tile, in strips of 64 columns.
//
// Few warps do this, so the general epilogue's latency shows. Where the output is 16-bit and nothing as large has to be
// read, a strip is finished in registers and crosses shared memory already rounded. Then it leaves
//
//   BY_TMA      if the pixels follow each other evenly,
//   BY_ROWS     as 128 bytes for each row, wherever that lies (the phases of a strided gradient),
//   BY_COLUMNS  transposed, in runs of OUT_RUN neighbouring rows (channels-first outputs, and weight gradients).
#pragma once
#include "fragments.cuh"
#include "sm90.cuh"

enum WayOut { GENERAL, BY_TMA, BY_ROWS, BY_COLUMNS };

union Strips {
    u8 rounded[SPLIT ? 1 : 8][2][16 * 128];
    Staged<16, 64> general[SPLIT ? 1 : 8];
};

struct Output {
    const Product& p;
    const Epilogue& e;
    const TensorMap& map;
    Strips& strips;
    const int warp, lane;
    int turn = 0;

    FN void store(const Job& job, const f32 (&sums)[TILE_COLUMNS / 2], int row) {
        if constexpr (WAY_OUT != GENERAL) {
            if (e.beta == 0) return store_rounded(job, sums, row);
        }
        UNROLL for (int column = 0; column < TILE_COLUMNS; column += 64)
            store_strip(p, e, job, &sums[column / 2], row, column, strips.general[SPLIT ? 0 : warp], lane);
    }

    FN void drain() const {
        if (WAY_OUT == BY_TMA && lane == 0) wait_for_store_reads<0>();
    }

    template <class Half = Out> FN void store_rounded(const Job& job, const f32 (&sums)[TILE_COLUMNS / 2], int row) {
        constexpr int RUNS = 16 / OUT_RUN;
        constexpr Offset NOWHERE = ~Offset(0);
        const Row mine = WAY_OUT == BY_TMA ? Row{} : job.out_row(p, e, row + (WAY_OUT == BY_ROWS ? lane % 16 : lane % RUNS * OUT_RUN));
        const Offset start = mine.valid ? mine.out : NOWHERE;

        UNROLL for (int column = 0; column < TILE_COLUMNS; column += 64) {
            const int first = job.group * p.columns + job.column + column, left = p.columns - job.column - column;
            if (left <= 0) break;
            u8* const strip = strips.rounded[warp][turn ^= 1];
            if (WAY_OUT == BY_TMA && lane == 0) wait_for_store_reads<1>();
            if (WAY_OUT == BY_TMA) __syncwarp();
            round_strip<Half>(strip, &sums[column / 2], first, first + left - 1);
            if (WAY_OUT == BY_TMA) fence_async_proxy();
            __syncwarp();

            if constexpr (WAY_OUT == BY_TMA) {
                if (lane == 0) map.store(shared_address(strip), first, int(job.row) + row);
            } else if constexpr (WAY_OUT == BY_ROWS) {
                UNROLL for (int i = 0; i < 4; i++) {
                    const int r = 4 * i + lane / 8, c = lane % 8 * 8;
                    const Offset offset = __shfl_sync(~0u, start, r);
                    if (offset != NOWHERE && c < left) copy<8>(e.out.at(offset, first + c), strip + swizzled(r, lane % 8));
                }
            } else {
                _Pragma("unroll 8") for (int i = 0; i < 2 * RUNS; i++) {
                    const int r = lane % RUNS * OUT_RUN, c = i * (32 / RUNS) + lane / RUNS;
                    if (start != NOWHERE && c < left) copy<OUT_RUN>(e.out.at(start, first + c), strip + transposed(c, r / 8) + r % 8 * 2);
                }
            }
        }
    }

    // Where 16 bytes lie in a strip: 8 columns of one row, or 8 rows of one column. Both avoid bank conflicts.
    static FN int swizzled(int row, int eighth) { return row * 128 + (eighth ^ row % 8) * 16; }
    static FN int transposed(int column, int half) { return column * 32 + (half ^ column / 4 % 2) * 16; }

    template <int N> static FN void copy(void* to, const void* from) {
        using Bits = Either<N == 1, u16, Vector<u32, (N + 1) / 2>>;
        *static_cast<Bits*>(to) = *static_cast<const Bits*>(from);
    }

    template <class Half> FN void round_strip(u8* strip, const f32* sums, int first, int last) const {
        const auto pair = [&](int i) {
            const int c = first + i / 4 * 8 + lane % 4 * 2;
            const f32 low = e.affine(sums[i], Row{}, smaller(c, last)), high = e.affine(sums[i + 1], Row{}, smaller(c + 1, last));
            return round_pair<Half>(e.activated(low), e.activated(high));
        };
        UNROLL for (int j = 0; j < 4; j++) {
            const int at = WAY_OUT == BY_COLUMNS ? transposed(16 * j + lane / 16 * 8 + lane % 8, lane / 8 % 2) : swizzled(lane % 16, 2 * j + lane / 16);
            store_matrices<WAY_OUT == BY_COLUMNS>(shared_address(strip) + at, pair(8 * j), pair(8 * j + 2), pair(8 * j + 4), pair(8 * j + 6));
        }
    }
};
