// The extra producer warpgroup of igemm_sm90.cu in the TRANSPOSED mode. It reads a channels-first A, and transposes it in
// registers into the layout that TMA's im2col mode would give.
//
// Work     A warp takes 64 rows of a stage. A lane holds all the step's channels of LOAD_RUN neighbouring pixels, so each of
//          the warp's loads is contiguous. The warps that fill one stage share its halo.
// Stages   If a stage needs fewer than four warps, several stages are filled at once. Warps load before they wait for
//          their stage, so 32 KiB are always in flight.
// Traffic  The same as through TMA, but it crosses L1 too.
#pragma once
#include "sm90_stages.cuh"

constexpr int CHUNK_CHANNELS = 8;
constexpr int CHUNKS_IN_ROW = ROW_BYTES / CHUNK_BYTES;

// One lane's LOAD_RUN pixels, by COUNT chunks of channels that are CHUNK_STRIDE chunks apart. If WHOLE, all of those
// channels are known to exist.
template <int COUNT, int CHUNK_STRIDE, bool WHOLE>
struct Transposer {
    using Word = Either<LOAD_RUN == 2, u32, u16>;
    u32 words[COUNT][CHUNK_CHANNELS] = {};

    FN void load(const Params& params, int group, Index pixel, const Tap& tap, int first_chunk) {
        const Gemm& gemm = params.gemm;
        const Operand<const In>& a = params.a_tensor;
        const Corner corner(params, pixel);
        int at[4] = {corner.n};
        bool inside = corner.n < gemm.batch;
        UNROLL
        for (int i = 0; i < 3; i++) {
            // With a halo, it is the consumers that shift along x.
            at[i + 1] = corner.at[i] + (HALO > 0 && i == 2 ? 0 : tap.shift[i]);
            inside &= u32(at[i + 1]) < u32(gemm.input_length[i]);
        }
        if (!inside) {
            return;
        }
        const int channel = tap.channel + CHUNK_CHANNELS * first_chunk;
        const int channels_left = smaller(gemm.channels, tap.channel + TILE_K) - channel;
        const In* const from = a.at(a.strides.row_offset(at), group * gemm.channels + channel);
        const Offset stride = Offset(a.strides.column);
        UNROLL
        for (int i = 0; i < COUNT * CHUNK_CHANNELS; i++) {
            const int chunk = i / CHUNK_CHANNELS;
            const int c = chunk * CHUNK_CHANNELS * CHUNK_STRIDE + i % CHUNK_CHANNELS;
            if (WHOLE || c < channels_left) {
                words[chunk][i % CHUNK_CHANNELS] = *reinterpret_cast<const Word*>(stepped(from, stride, c));
            }
        }
    }

    FN void store(u32 stage, int first_row, int first_chunk) const {
        UNROLL
        for (int round = 0; round < LOAD_RUN; round++) {
            // Half of the lanes start with their second pixel, which avoids bank conflicts.
            const int pixel = LOAD_RUN == 2 ? round ^ (first_row / SWIZZLE_ROWS % 2) : 0;
            const u32 first = stage + swizzled(first_row + pixel, first_chunk);
            UNROLL
            for (int i = 0; i < COUNT; i++) {
                u32 chunk[4];
                UNROLL
                for (int j = 0; j < 4; j++) {
                    chunk[j] = pack_halves(words[i][2 * j], words[i][2 * j + 1], pixel);
                }
                // A halo may have more lanes than chunks to fill.
                if (CHUNK_STRIDE <= CHUNKS_IN_ROW || first_chunk < CHUNKS_IN_ROW) {
                    const u32 to = first ^ (i * CHUNK_STRIDE * CHUNK_BYTES);
                    store_shared(to, chunk[0], chunk[1], chunk[2], chunk[3]);
                }
            }
        }
    }
};

// `warp` counts within the warpgroup. It is a template so that its assertion holds only for the kernels that call it.
template <int STAGES_AT_ONCE = WARPGROUP_WARPS / M_BLOCKS>
FN void produce_by_transposing(const Params& params, Shared& shared, int warp, int lane) {
    static_assert(A_STAGES % STAGES_AT_ONCE == 0,
                  "a warp must see every phase of its stages to tell their parities apart");
    constexpr int CHUNKS = TILE_K / CHUNK_CHANNELS;
    // The threads of a stage are spread over the halo's rows first, and then over its chunks.
    constexpr int HALO_LANES = HALO > 0 ? HALO / LOAD_RUN : 1;
    constexpr int HALO_CHUNK_STRIDE = WARP * M_BLOCKS / HALO_LANES;
    constexpr int ROUNDS = BLOCK / (WARP * LOAD_RUN);

    const Gemm& gemm = params.gemm;
    const int my_stages = warp / M_BLOCKS;
    const int block = warp % M_BLOCKS;
    const int thread = WARP * block + lane;
    const int taps = PipelineState(gemm).taps;
    const int halo_row = TILE_M + thread % HALO_LANES * LOAD_RUN;
    const int halo_chunk = thread / HALO_LANES;
    Ring<A_STAGES> ring;
    WorkTile work;
    for (TileScheduler scheduler(gemm); scheduler.next(gemm, work);) {
        const Phase& phase = gemm.phase[work.phase];
        Index element = KIND == WEIGHTS ? work.m + BLOCK * block : Index(work.first_step) * TILE_K;
        for (int step = work.first_step; step < work.end_step; step += taps, ring.next()) {
            Tap tap;
            tap.locate(params, phase, element);
            if constexpr (KIND != WEIGHTS) {
                element = next_a_load(phase, element, tap.channel, taps);
            }
            if (ring.slot % STAGES_AT_ONCE != my_stages) {
                continue;
            }

            // A row of the stage holds the pixel `first + row`. In a weight gradient, every block has the same pixels.
            const Index first = KIND == WEIGHTS ? Index(step) * TILE_K - BLOCK * block : work.m;
            const u32 stage = shared_address(shared.a[ring.slot]);
            ROLLED
            for (int round = 0; round < ROUNDS; round++) {
                const int row = BLOCK * block + WARP * round + LOAD_RUN * lane;
                Transposer<CHUNKS, 1, !RAGGED_K> body;
                Transposer<ceil_div(CHUNKS, HALO_CHUNK_STRIDE), HALO_CHUNK_STRIDE, false> halo;
                body.load(params, work.group, first + row, tap, 0);
                if (HALO > 0 && round == 0) {
                    halo.load(params, work.group, first + halo_row, tap, halo_chunk);
                }
                shared.transposed.acquire(ring);
                body.store(stage, row, 0);
                if (HALO > 0 && round == 0) {
                    halo.store(stage, halo_row, halo_chunk);
                }
            }
            fence_async_proxy();
            sync_warp();
            if (lane == 0) {
                shared.transposed.full[ring.slot].arrive();
            }
        }
    }
}
