// Convolution as an implicit GEMM on the matrix instructions of single waves: WMMA and MFMA. Any pass, any strides.
//
// Parts    A loader (wave_loader.cuh), a main loop (wave_main_loop.cuh), a scheduler (igemm.cuh) and an epilogue
//          (wave_store.cuh). Only the main loop knows of the instruction, and only through its Fragments.
// Tile     Up to 256 x 128 outputs a block, and 64 or 128 bytes along K a step. Each of up to 8 waves owns up to 128 x 64.
//          A block takes one tile: blocks that stayed would hold more registers, and gain nothing.
// Roles    None: every wave loads and multiplies, since these instructions are not asynchronous.
// Shared   One stage, (128 + 128) x 128 B = 32 KiB for the usual tile, so that two blocks fit in 64 KiB. The next step waits
//          in registers. The epilogue's strips reuse the stage.
// Sync     Two barriers a step, around the writes to the stage. Loads stay in flight for most of a step.
// Traffic  L2 -> registers -> shared: 64 FLOP a byte for that tile in 16 bits. Shared -> registers: 32 FLOP a byte for a wave
//          of 64 x 64.
// Bound    The matrix cores when K is long and both inputs have vectors; DRAM for 1x1 filters with few channels.
// Order    Each output is summed in an order that the configuration fixes, so results repeat bit for bit.
//
// Its settings are those of its parts.
#include "wave_loader.cuh"
#include "wave_main_loop.cuh"
#include "wave_store.cuh"

using ALoader = Loader<true, TILE_M, A_K_MAJOR, A_VECTOR, A_RAGGED>;
using BLoader = Loader<false, TILE_N, B_K_MAJOR, B_VECTOR, B_RAGGED>;

union Shared {
    struct {
        ALoader::Storage a;
        BLoader::Storage b;
    } stages;
    Strip strips[WAVES_M * WAVES_N];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "tiles.rs must count the shared memory as it is");

struct Params {
    Gemm gemm;
    Epilogue epilogue;
    Inputs inputs;
};

KERNEL(igemm_wave, Params, params) {
    Shared& shared = shared_memory<Shared>();
    const Gemm& gemm = params.gemm;
    const Inputs& inputs = params.inputs;
    wait_for_previous_kernel();
    if (gemm.is_predicated_off()) {
        return;
    }

    WorkTile work;
    for (TileScheduler scheduler(gemm); scheduler.next(gemm, work);) {
        const KAxis axis(gemm, inputs, work);
        ALoader a(gemm, inputs.a, work);
        BLoader b(gemm, inputs.b, work);
        const auto fetch = [&](int step) INLINED {
            a.fetch(gemm, inputs.a, axis, step);
            b.fetch(gemm, inputs.b, axis, step);
        };
        const auto commit = [&]() INLINED {
            a.commit(shared.stages.a);
            b.commit(shared.stages.b);
        };

        WaveTile tile;
        main_loop(tile, shared.stages, work.first_step, work.end_step, fetch, commit);
        sync_shared_memory();
        store_wave_tile(gemm, params.epilogue, work, tile, shared.strips[tile.wave]);
        // Only a range of stream-K goes on into another tile.
        if constexpr (!SPLIT_K) {
            return;
        }
        sync_shared_memory();
    }
}
