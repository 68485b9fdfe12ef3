// The producer warpgroup of igemm_sm90.cu in the COPIED mode: for channels-first planes that TMA cannot read, because they
// do not start on 16 bytes.
//
// Work     All 128 threads fill each stage with cp.async, LOAD_RUN neighbouring pixels at a time. A run finds its own
//          image, so that tiles pass from one image to the next with no padding. A weight gradient's B is planes too, and
//          is copied alike. A filter still comes by TMA.
// Traffic  The same as through TMA, but it crosses L1 too.
#pragma once
#include "sm90_tma.cuh"

// One thread's run of pixels, which it copies from several channels.
struct PixelRun {
    static constexpr int BYTES = LOAD_RUN * sizeof(In);
    static constexpr int RUNS_IN_ROW = ROW_ELEMENTS / LOAD_RUN;
    static constexpr int CHANNELS_AT_ONCE = WARPGROUP_THREADS / RUNS_IN_ROW;
    int image;
    int x;

    // Finds this thread's run among the 64 pixels from `first` on.
    FN PixelRun(const Gemm& gemm, Index first) {
        Index pixel = first + threadIdx.x % RUNS_IN_ROW * LOAD_RUN;
        image = int(gemm.pixels.place[0].take(pixel));
        x = int(pixel);
    }

    // Fills a square with COUNT channels from `first` on. Those from `end` on, and images past the batch, become zeros.
    template <int COUNT>
    FN void copy(const Gemm& gemm, u32 square, const Operand<const In>& tensor, int first, int end) const {
        const int my_channel = threadIdx.x / RUNS_IN_ROW;
        const int byte = threadIdx.x % RUNS_IN_ROW * LOAD_RUN * sizeof(In);
        const int channels_left = image < gemm.batch ? end - first - my_channel : 0;
        const In* const from = tensor.at(Offset(image) * Offset(tensor.strides.digit[0]) + x, first + my_channel);
        UNROLL
        for (int c = 0; c < COUNT; c += CHANNELS_AT_ONCE) {
            const u32 to = square + c / SWIZZLE_ROWS * SWIZZLE_BYTES +
                           swizzled(my_channel + c % SWIZZLE_ROWS, byte / CHUNK_BYTES) + byte % CHUNK_BYTES;
            copy_async<BYTES>(to, stepped(from, Offset(tensor.strides.column), c), c < channels_left);
        }
    }
};

FN void produce_by_copying(const Params& params, Shared& shared) {
    const Gemm& gemm = params.gemm;
    Ring<STAGES> stage;
    WorkTile work;
    for (TileScheduler scheduler(gemm); scheduler.next(gemm, work);) {
        // These are the group's first channels in A and in B.
        const int a_first = work.group * gemm.channels;
        const int b_first = work.group * gemm.n;
        ROLLED
        for (int step = work.first_step; step < work.end_step; step++, stage.next()) {
            const u32 a = shared_address(shared.a[stage.slot]);
            const u32 b = shared_address(shared.b[stage.slot]);
            Barrier& full = shared.pipeline.acquire(stage);
            if constexpr (KIND == WEIGHTS) {
                const PixelRun run(gemm, Index(step) * TILE_K);
                ROLLED
                for (int i = 0; i < M_BLOCKS; i++) {
                    const int channel = a_first + int(work.m) + BLOCK * i;
                    run.copy<BLOCK>(gemm, a + i * BLOCK_BYTES, params.a_tensor, channel, a_first + gemm.channels);
                }
                ROLLED
                for (int i = 0; i < N_BLOCKS; i++) {
                    const int channel = b_first + work.n + BLOCK * i;
                    run.copy<BLOCK>(gemm, b + i * BLOCK_BYTES, params.b_tensor, channel, b_first + gemm.n);
                }
            } else {
                if (threadIdx.x == 0) {
                    full.expect(B_BYTES);
                    load_filter(params, shared.b[stage.slot][0], full, work, Tap{step * TILE_K});
                }
                ROLLED
                for (int i = 0; i < M_BLOCKS; i++) {
                    const PixelRun run(gemm, work.m + BLOCK * i);
                    const int channel = a_first + step * TILE_K;
                    run.copy<TILE_K>(gemm, a + i * SQUARE_BYTES, params.a_tensor, channel, a_first + gemm.channels);
                }
            }
            full.arrive_after_copies();
        }
    }
    wait_for_async_copies();
}
