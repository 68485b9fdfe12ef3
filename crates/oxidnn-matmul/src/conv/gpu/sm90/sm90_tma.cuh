// The producer thread of igemm_sm90.cu, which issues its TMA loads.
#pragma once
#include "sm90_stages.cuh"

// A bit for each block of the cluster.
constexpr u16 WHOLE_CLUSTER = (1 << CLUSTER_M) - 1;

// Mirrors `tail_rows` in load.rs.
constexpr bool HAS_TAIL = KIND != WEIGHTS && (LOAD_MODE == MATRIX || LOAD_MODE == IM2COL) && PARTS == 1;

// How much of a tile's stages is loaded. TMA takes several times as long to zero-fill a row as to load one, so a tile at the
// edge of the GEMM would hold up the whole launch. What is left out keeps old bytes, and those reach only accumulators that
// are never stored.
struct LoadedExtent {
    int a_rows = TILE_M;
    int b_blocks = N_BLOCKS;

    FN LoadedExtent() {}
    FN LoadedExtent(const Params& params, const WorkTile& work) {
        const Gemm& gemm = params.gemm;
        // Such a launch looks at all of its accumulators.
        if (gemm.predicate == SET_ON_NAN) {
            return;
        }
        if constexpr (HAS_TAIL) {
            const int rows_left = BATCHED ? gemm.input_length[2] - Corner(params, work.m).at[2] : int(gemm.m - work.m);
            a_rows = smaller(rows_left, TILE_M);
        }
        if constexpr (B_N_MAJOR) {
            b_blocks = smaller(ceil_div(gemm.n - work.n, BLOCK), N_BLOCKS);
        }
    }

    // The last tile of a cluster may be empty.
    FN int a_bytes() const { return a_rows > 0 ? (a_rows + HALO) * ROW_BYTES : 0; }
    FN int b_bytes() const { return B_N_MAJOR ? b_blocks * BLOCK_BYTES : B_BYTES; }
};

// Loads one box of each part of A, starting `channel_offset` after the tap's channel.
FN void load_a(const Params& params, u8* first_part, Barrier& full, const WorkTile& work, const Corner& corner,
               const Tap& tap, int channel_offset = 0, bool is_tail = false) {
    if constexpr (TMA_LOADS_A) {
        const int c = work.group * params.gemm.channels + tap.channel + channel_offset;
        // With a halo, it is the consumers that shift along x.
        const int shift_x = HALO > 0 ? 0 : tap.shift[2];
        const auto& [z, y, x] = corner.at;
        UNROLL
        for (int part = 0; part < PARTS; part++) {
            const TensorMap& map = is_tail ? params.a_tail : params.a[part];
            const u32 to = shared_address(first_part) + part * A_BYTES;
            if constexpr (BATCHED && LOAD_MODE == MATRIX) {
                map.load(to, full, c, x, y, z, corner.n);
            } else if constexpr (BATCHED) {
                map.load(to, full, x, c, y, z, corner.n);
            } else if constexpr (LOAD_MODE == MATRIX) {
                map.load(to, full, c, corner.pixel);
            } else if constexpr (LOAD_MODE == PLANES) {
                map.load(to, full, x, c, corner.n);
            } else if constexpr (VOLUME) {
                map.load_im2col(to, full, c, x, y, z, corner.n, shift_x, tap.shift[1], tap.shift[0]);
            } else {
                map.load_im2col(to, full, c, x, y, corner.n, shift_x, tap.shift[1]);
            }
        }
    }
}

// Loads one box of each part of B.
template <class... Coordinates>
FN void load_b(const Params& params, u8* first_part, Barrier& full, Coordinates... at) {
    UNROLL
    for (int part = 0; part < PARTS; part++) {
        params.b[part].load(shared_address(first_part) + part * B_BYTES, full, at...);
    }
}

// Loads the boxes of a stage of the filter that fall to this block. In a cluster, each goes to all of its blocks.
FN void load_filter(const Params& params, u8* first_part, Barrier& full, const WorkTile& work, const Tap& tap,
                    LoadedExtent loaded = {}) {
    constexpr int BOXES = B_N_MAJOR ? N_BLOCKS : GATED ? 2 : CLUSTER_M;
    constexpr int BOX_ROWS = B_N_MAJOR ? BLOCK : MMA_N / BOXES;
    static_assert(BOX_ROWS % SWIZZLE_ROWS == 0, "a box must be whole periods of the swizzle");
    const int z = tap.in_filter[0];
    const int y = tap.in_filter[1];
    const int x = tap.in_filter[2];
    const int rank = blockIdx.x % CLUSTER_M;
    // A filter has its groups along its slowest axis.
    const int first_n = KIND == FORWARD ? work.group * params.gemm.n + work.n : work.n;
    const int channel = KIND == FORWARD ? tap.channel : work.group * params.gemm.channels + tap.channel;
    UNROLL
    for (int first = 0; first < BOXES; first += CLUSTER_M) {
        const int box = first + rank;
        if (box >= (B_N_MAJOR ? loaded.b_blocks : BOXES)) {
            break;
        }
        u8* const to = first_part + box * BOX_ROWS * ROW_BYTES;
        const int n = first_n + box * (GATED ? params.gemm.n : BOX_ROWS);
        const int fastest = B_N_MAJOR ? n : channel;
        const int slowest = B_N_MAJOR ? channel : n;
        if constexpr (CLUSTER_M == 1) {
            load_b(params, to, full, fastest, x, y, z, slowest);
        } else {
            params.b[0].multicast(shared_address(to), full, WHOLE_CLUSTER, fastest, x, y, z, slowest);
        }
    }
}

// Fills the stages, running ahead of the consumers into the next tiles.
FN void produce_by_tma(const Params& params, Shared& shared) {
    const Gemm& gemm = params.gemm;
    PipelineState state(gemm);
    WorkTile work;
    for (TileScheduler scheduler(gemm); scheduler.next(gemm, work);) {
        const Phase& phase = gemm.phase[work.phase];
        const LoadedExtent loaded(params, work);
        const auto acquire_stage = [&](int a_bytes) -> Barrier& {
            return shared.pipeline.acquire(state.stage, PARTS * (loaded.b_bytes() + (TMA_LOADS_A ? a_bytes : 0)));
        };
        if constexpr (KIND == WEIGHTS) {
            // Each block of M has a tap of its own, and the steps run over the pixels.
            constexpr int BOXES_IN_BLOCK = A_M_MAJOR ? BLOCK / ROW_ELEMENTS : 1;
            const int first_n = work.group * gemm.n + work.n;
            const int blocks = int(smaller<Index>(M_BLOCKS, (Index(gemm.m) - work.m) / BLOCK));
            Tap taps[M_BLOCKS];
            UNROLL
            for (int i = 0; i < M_BLOCKS; i++) {
                taps[i].locate(params, phase, work.m + BLOCK * i);
            }
            for (int step = work.first_step; step < work.end_step; step++, state.next()) {
                const Corner corner(params, Index(step) * TILE_K);
                Barrier& full = acquire_stage(blocks * BLOCK_BYTES);
                u8* const a = shared.a[state.a_slot()][0];
                u8* const b = shared.b[state.stage.slot][0];
                UNROLL
                for (int box = 0; box < M_BLOCKS * BOXES_IN_BLOCK; box++) {
                    const int block = box / BOXES_IN_BLOCK;
                    if (block < blocks) {
                        u8* const to = a + box * (BLOCK_BYTES / BOXES_IN_BLOCK);
                        load_a(params, to, full, work, corner, taps[block], box % BOXES_IN_BLOCK * ROW_ELEMENTS);
                    }
                }
                UNROLL
                for (int i = 0; i < N_BLOCKS; i++) {
                    if (i >= loaded.b_blocks) {
                        break;
                    }
                    u8* const to = b + i * BLOCK_BYTES;
                    const int n = first_n + BLOCK * i;
                    if constexpr (CLUSTER_M > 1) {
                        if (i % CLUSTER_M == blockIdx.x % CLUSTER_M) {
                            params.b[0].multicast(shared_address(to), full, WHOLE_CLUSTER, n, corner.pixel);
                        }
                    } else if constexpr (B_N_MAJOR) {
                        load_b(params, to, full, n, corner.pixel);
                    } else if constexpr (LOAD_MODE == PLANES) {
                        load_b(params, to, full, corner.at[2], n, corner.n);
                    } else {
                        // The host has repacked dy as a single plane.
                        load_b(params, to, full, corner.pixel, n, 0);
                    }
                }
            }
        } else {
            // The tile's pixels stay the same, and the steps run over the window.
            const Corner corner(params, work.m);
            const int pitch = channel_pitch(phase);
            Index element = Index(work.first_step) * TILE_K;
            for (int step = work.first_step; step < work.end_step; step++, state.next()) {
                Tap tap;
                tap.locate(params, phase, element + state.tap * pitch);
                if constexpr (BATCHED) {
                    tap.in_filter[0] = corner.at[0];
                    tap.in_filter[1] = corner.at[1];
                }
                Barrier& full = acquire_stage(state.tap == 0 ? loaded.a_bytes() : 0);
                u8* const a = shared.a[state.a_slot()][0];
                u8* const b = shared.b[state.stage.slot][0];
                if (state.tap == 0 && loaded.a_rows > 0) {
                    load_a(params, a, full, work, corner, tap, 0, loaded.a_rows < TILE_M);
                }
                if constexpr (LOAD_MODE == PLANES) {
                    // A box is one square, and the next may be in another image.
                    UNROLL
                    for (int i = 1; i < TILE_M / ROW_ELEMENTS; i++) {
                        load_a(params, a + i * SQUARE_BYTES, full, work, Corner(params, work.m + ROW_ELEMENTS * i),
                               tap);
                    }
                }
                load_filter(params, b, full, work, tap, loaded);
                if (state.at_last_tap()) {
                    element = next_a_load(phase, element, tap.channel, state.taps);
                }
            }
        }
    }
    if constexpr (CLUSTER_M > 1) {
        // The other blocks arrive at this one's barriers, so it must outlive their last step.
        shared.pipeline.drain(state.stage);
    }
}
