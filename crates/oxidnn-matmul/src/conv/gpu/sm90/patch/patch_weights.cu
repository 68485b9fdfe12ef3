// The weight gradient of a layer with up to four input channels: sm_90a, 16 bits.
//
// GEMM     M counts four channels for each tap, N counts filters, and K counts pixels, a band a step.
// Tile     32 taps for each warpgroup by up to 64 filters. Lane l picks tap l / 4 of its warp out of the patch, and each
//          pair of channels makes one wgmma's block of 64 rows.
// Split-K  Always: each block sums a range of the bands, for split_k_reduce.cu.
// Sync     TMA brings the gradient in stages of 64 pixels. Once the block is done with a stage, it is refilled from the
//          next band.
// Traffic  DRAM: the image and the gradient once, and no copy.
// Bound    Reading the gradient.
//
// Settings, besides those of patch_gradient.cuh
//   PLANES   Whether the gradient is channels-first.
#include "patch_gradient.cuh"
#include "sm90_units.cuh"

constexpr int STAGES = BAND / BLOCK;
constexpr int SLICES = BLOCK * sizeof(In) / SLICE_BYTES;

static_assert(TILE_M % WARPGROUP_THREADS == 0, "a tile must be whole warpgroups");
static_assert(TILE_N == BLOCK, "a stage holds 64 filters");

// Mirrors mod.rs.
struct Params {
    TensorMap gradient;
    Gemm gemm;
    Epilogue epilogue;
    Sheets sheets;
};

struct Shared {
    u8 gradient[STAGES][BLOCK_BYTES];
    Barrier full[STAGES];
    Patch patch;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "mod.rs must reserve all the shared memory that the kernel uses");

FN void start_loading(const Params& params, Shared& shared, const WorkTile& work, int step, int stage) {
    const Band band(params.gemm, params.sheets, step);
    const int pixel = band.at[3] + BLOCK * stage;
    shared.full[stage].expect(BLOCK_BYTES);
    const u32 to = shared_address(shared.gradient[stage]);
    if constexpr (PLANES) {
        params.gradient.load(to, shared.full[stage], pixel, work.n, band.at[2], band.at[1], band.at[0]);
    } else {
        params.gradient.load(to, shared.full[stage], work.n, pixel, band.at[2], band.at[1], band.at[0]);
    }
}

FN void pin_all(Accumulators& accumulators) {
    UNROLL
    for (int i = 0; i < CHANNEL_PAIRS; i++) {
        pin(accumulators[i]);
    }
}

// Adds the products of one stage's pixels, for the tap whose cells are `offset` from their corners.
FN void multiply(Accumulators& accumulators, Shared& shared, int stage, int parity, int offset, int lane) {
    i32 fragments[SLICES][CHANNEL_PAIRS][4];
    UNROLL
    for (int slice = 0; slice < SLICES; slice++) {
        pick_slice(fragments[slice], shared.patch, BLOCK * stage + SLICE_PIXELS * slice, offset, lane);
    }
    const u64 gradient = matrix_descriptor(shared_address(shared.gradient[stage]));
    shared.full[stage].wait(parity);
    UNROLL
    for (int i = 0; i < SLICES * CHANNEL_PAIRS; i++) {
        pin(fragments[i / CHANNEL_PAIRS][i % CHANNEL_PAIRS]);
    }
    pin_all(accumulators);
    wgmma_begin();
    UNROLL
    for (int i = 0; i < SLICES * CHANNEL_PAIRS; i++) {
        constexpr int B_SLICE = PLANES ? K_MAJOR_SLICE : MN_MAJOR_SLICE;
        const int slice = i / CHANNEL_PAIRS;
        const int pair = i % CHANNEL_PAIRS;
        wgmma<In, !PLANES>(accumulators[pair], fragments[slice][pair], gradient + slice * B_SLICE);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_all(accumulators);
}

KERNEL(patch_weights, Params, params) {
    const Gemm& gemm = params.gemm;
    Shared& shared = shared_memory<Shared>();
    const int lane = threadIdx.x % WARP;
    const int tap = threadIdx.x / 4;
    if (threadIdx.x == 0) {
        for (Barrier& full : shared.full) {
            full.init(1);
        }
        fence_async_proxy();
    }
    wait_for_previous_kernel();

    int parity = 0;
    WorkTile work;
    for (TileScheduler scheduler(gemm); scheduler.next(gemm, work);) {
        const int offset = tap_offset(gemm, params.sheets, int(work.m) / CELL_CHANNELS + tap);
        Accumulators accumulators = {};
        ROLLED
        for (int stage = 0; stage < STAGES && threadIdx.x == 0; stage++) {
            start_loading(params, shared, work, work.first_step, stage);
        }
        for (int step = work.first_step; step < work.end_step; step++, parity ^= 1) {
            shared.patch.fill<8>(gemm, params.sheets, Band(gemm, params.sheets, step));
            __syncthreads();
            ROLLED
            for (int stage = 0; stage < STAGES; stage++) {
                multiply(accumulators, shared, stage, parity, offset, lane);
                __syncthreads();
                if (threadIdx.x == 0 && step + 1 < work.end_step) {
                    start_loading(params, shared, work, step + 1, stage);
                }
            }
        }
        store_partial(gemm, work, accumulators, tap, lane);
    }
}
