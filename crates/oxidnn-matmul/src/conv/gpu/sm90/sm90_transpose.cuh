// The warpgroup of the wgmma kernel that reads a channels-first source and turns it channels-last on its way to a stage.
//
// Work     A warp takes 64 rows of a stage. A lane holds all the step's channels of LOAD_RUN neighbouring pixels, so each
//          load is one line for the warp. The warps that fill one stage are a crew, and share its halo. Crews take
//          stages in turn, and load before they wait for theirs: 32 KiB are always on their way.
// Traffic  As through TMA, but it crosses L1 too.
#pragma once
#include "sm90_stages.cuh"

// LOAD_RUN pixels by COUNT chunks of 8 channels, which lie APART chunks from each other.
template <int COUNT, int APART, bool WHOLE> struct Held {
    using Word = Either<LOAD_RUN == 2, u32, u16>;
    u32 words[COUNT][8] = {};

    FN void load(const Params& params, int group, Index pixel, const Tap& tap, int first_chunk) {
        const Product& p = params.product;
        const Corner corner(params, pixel);
        int at[4] = {corner.n};
        bool inside = corner.n < p.batch;
        UNROLL for (int i = 0; i < 3; i++) {
            at[i + 1] = corner.at[i] + (HALO && i == 2 ? 0 : tap.shift[i]);
            inside &= u32(at[i + 1]) < u32(p.source_length[i]);
        }
        if (!inside) return;
        const int channel = tap.channel + 8 * first_chunk, left = smaller(p.channels, tap.channel + TILE_K) - channel;
        const In* const from = params.planes[0].at(params.planes[0].strides.of(at), group * p.channels + channel);
        const Offset stride = Offset(params.planes[0].strides.column);
        UNROLL for (int i = 0; i < COUNT * 8; i++) {
            const int c = i / 8 * 8 * APART + i % 8;
            if (WHOLE || c < left) words[i / 8][i % 8] = *reinterpret_cast<const Word*>(stepped(from, stride, c));
        }
    }

    FN void store(u32 stage, int first_row, int first_chunk) const {
        UNROLL for (int go = 0; go < LOAD_RUN; go++) {
            // Half of the lanes start with their second pixel, which keeps the banks apart.
            const int pixel = LOAD_RUN == 2 ? go ^ (first_row / 8 % 2) : 0;
            const u32 first = stage + swizzled(first_row + pixel, first_chunk);
            UNROLL for (int i = 0; i < COUNT; i++) {
                u32 turned[4];
                UNROLL for (int j = 0; j < 4; j++) turned[j] = __byte_perm(words[i][2 * j], words[i][2 * j + 1], pixel ? 0x7632 : 0x5410);
                if (APART <= 8 || first_chunk < 8)
                    asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};"
                                 ::"r"(first ^ i * APART * 16), "r"(turned[0]), "r"(turned[1]), "r"(turned[2]), "r"(turned[3]) : "memory");
            }
        }
    }
};

template <int CREWS = 4 / ROW_BLOCKS> FN void fetch(const Params& params, Shared& shared, int warp, int lane) {
    static_assert(A_STAGES % CREWS == 0, "a parity is only unambiguous to a crew that sees every phase");
    constexpr int CHUNKS = TILE_K / 8, HALO_LANES = HALO ? HALO / LOAD_RUN : 1, HALO_APART = 32 * ROW_BLOCKS / HALO_LANES;
    const Product& p = params.product;
    const int crew = warp / ROW_BLOCKS, block = warp % ROW_BLOCKS, thread = 32 * block + lane, taps = Cursor(p).taps;
    const int halo_row = TILE_M + thread % HALO_LANES * LOAD_RUN, halo_chunk = thread / HALO_LANES;
    Ring<A_STAGES> line;
    Job job;
    for (Jobs jobs(p); jobs.take(p, job);) {
        const Phase& phase = p.phase[job.phase];
        Index element = KIND == WEIGHTS ? job.row + 64 * block : Index(job.first) * TILE_K;
        for (int step = job.first; step < job.last; step += taps, line.next()) {
            Tap tap;
            tap.locate(params, phase, element);
            if (KIND != WEIGHTS) element = after_load(phase, element, tap.channel, taps);
            if (line.slot % CREWS != crew) continue;

            const Index first = KIND == WEIGHTS ? Index(step) * TILE_K - 64 * block : job.row;
            const u32 stage = shared_address(shared.source[line.slot]);
            ROLLED for (int go = 0; go < 2 / LOAD_RUN; go++) {
                const int row = 64 * block + 32 * go + LOAD_RUN * lane;
                Held<CHUNKS, 1, !RAGGED_K> mine;
                Held<ceil_div(CHUNKS, HALO_APART), HALO_APART, false> halo;
                mine.load(params, job.group, first + row, tap, 0);
                if (HALO && go == 0) halo.load(params, job.group, first + halo_row, tap, halo_chunk);
                shared.source_empty[line.slot].wait(line.parity ^ 1);
                mine.store(stage, row, 0);
                if (HALO && go == 0) halo.store(stage, halo_row, halo_chunk);
            }
            fence_async_proxy();
            __syncwarp();
            if (lane == 0) shared.source_full[line.slot].arrive();
        }
    }
}
