// What a block of igemm_sm80.cu does, whichever producer fills its stages.
//
// Tiles    A block takes one tile, and the other blocks on its SM hide some of its start and its end. Where K is short,
//          those are most of a tile's time. So a PERSISTENT block takes many tiles, and starts the loads of the next before
//          it stores the last. Its strips then keep clear of the stages that those loads fill.
//
// Settings, besides those of mma_main_loop.cuh and wave_store.cuh
//   PERSISTENT   See above.
#pragma once
#include "mma_main_loop.cuh"
#include "wave_store.cuh"

static_assert(!(PERSISTENT && SPLIT_K), "a block of a split GEMM takes one range of steps");

constexpr int STRIPS_START = PERSISTENT ? (STAGES - 1) * sizeof(Stage) : 0;

union Buffers {
    Stage stages[STAGES];
    u8 bytes[STRIPS_START + WAVES_M * WAVES_N * sizeof(Strip)];

    FN Strip& strip(u32 warp) { return reinterpret_cast<Strip*>(bytes + STRIPS_START)[warp]; }
};

template <class Producer>
FN void run_tiles(const Gemm& gemm, const Epilogue& epilogue, Buffers& buffers, Producer& producer) {
    wait_for_previous_kernel();
    if (gemm.is_predicated_off()) {
        return;
    }
    TileScheduler scheduler(gemm);
    WorkTile work;
    const auto start_next_tile = [&] {
        const bool has_tile = scheduler.next(gemm, work);
        if (has_tile) {
            start_pipeline(work, producer);
        }
        return has_tile;
    };
    for (bool has_tile = start_next_tile(); has_tile;) {
        WaveTile tile;
        main_loop(tile, buffers.stages, gemm, work, producer);
        const WorkTile finished = work;
        has_tile = PERSISTENT && start_next_tile();
        store_wave_tile(gemm, epilogue, finished, tile, buffers.strip(tile.wave));
        // A range of stream-K may go on into another tile.
        if constexpr (SPLIT_K) {
            __syncthreads();
            has_tile = start_next_tile();
        }
    }
}
