// The loading warpgroup of the wgmma kernel, for PLANES that TMA cannot read since they do not start on 16 bytes.
//
// Work     All 128 threads fill each stage with asynchronous copies of LOAD_RUN pixels, neighbours along a plane. A run
//          finds its own image, so that tiles pass from one image to the next with no padding. A weight gradient's
//          factor is planes too, and is copied alike; a filter still comes by TMA.
// Traffic  As through TMA, but it crosses L1 too.
#pragma once
#include "sm90_tma.cuh"

constexpr int COPIERS = 128;

// One thread's run of pixels, in any channel.
struct Run {
    static constexpr int IN_LINE = LINE / LOAD_RUN, CHANNELS_AT_ONCE = COPIERS / IN_LINE;
    int n, x;

    // In the line of 64 pixels from `first` on.
    FN Run(const Product& p, Index first) {
        Index pixel = first + threadIdx.x % IN_LINE * LOAD_RUN;
        n = int(p.pixels.place[0].take(pixel)), x = int(pixel);
    }

    // Fills a square with COUNT channels from `first` on. Those from `end` on, and images past the batch, become zeros.
    template <int COUNT> FN void copy(const Product& p, u32 square, const Operand<const In>& planes, int first, int end) const {
        const int mine = threadIdx.x / IN_LINE, byte = threadIdx.x % IN_LINE * LOAD_RUN * sizeof(In);
        const int left = n < p.batch ? end - first - mine : 0;
        const In* const from = planes.at(Offset(n) * Offset(planes.strides.digit[0]) + x, first + mine);
        UNROLL for (int c = 0; c < COUNT; c += CHANNELS_AT_ONCE)
            copy_async<LOAD_RUN * sizeof(In)>(square + c / 8 * 1024 + swizzled(mine + c % 8, byte / 16) + byte % 16,
                                               stepped(from, Offset(planes.strides.column), c), c < left);
    }
};

FN void copy_planes(const Params& params, Shared& shared) {
    const Product& p = params.product;
    Ring<STAGES> stage;
    Job job;
    for (Jobs jobs(p); jobs.take(p, job);) {
        const int first_channel = job.group * p.channels, first_column = job.group * p.columns;
        ROLLED for (int step = job.first; step < job.last; step++, stage.next()) {
            const u32 source = shared_address(shared.source[stage.slot]), factor = shared_address(shared.factor[stage.slot]);
            Barrier& full = shared.full[stage.slot];
            shared.empty[stage.slot].wait(stage.parity ^ 1);
            if constexpr (KIND == WEIGHTS) {
                const Run run(p, Index(step) * TILE_K);
                ROLLED for (int i = 0; i < ROW_BLOCKS; i++)
                    run.copy<64>(p, source + i * BLOCK_BYTES, params.planes[0], first_channel + int(job.row) + 64 * i, first_channel + p.channels);
                ROLLED for (int i = 0; i < COLUMN_BLOCKS; i++)
                    run.copy<64>(p, factor + i * BLOCK_BYTES, params.planes[1], first_column + job.column + 64 * i, first_column + p.columns);
            } else {
                if (threadIdx.x == 0) {
                    full.expect(FACTOR_BYTES);
                    load_filter(params, shared.factor[stage.slot][0], full, job, Tap{step * TILE_K});
                }
                ROLLED for (int i = 0; i < ROW_BLOCKS; i++)
                    Run(p, job.row + 64 * i).copy<TILE_K>(p, source + i * SQUARE_BYTES, params.planes[0], first_channel + step * TILE_K, first_channel + p.channels);
            }
            full.arrive_after_copies();
        }
    }
    wait_for_async_copies();
}
