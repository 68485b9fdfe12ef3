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
// Settings, besides those of patch.cuh
//   MMA_N    The columns of a tile that are computed.
//   PLANES   Whether the gradient is channels-first.
#include "patch.cuh"

constexpr int STAGES = BAND / BLOCK;
constexpr int SLICES = BLOCK * sizeof(In) / SLICE_BYTES;
constexpr int CHANNEL_PAIRS = ceil_div(CHANNELS, 2);

static_assert(KIND == WEIGHTS && SPLIT_K, "this kernel leaves partial sums of a weight gradient");
static_assert(TILE_M == THREADS && TILE_M % WARPGROUP_THREADS == 0, "four lanes take each tap, and its four rows of M");
static_assert(TILE_K == BAND, "a step is one band");
static_assert(TILE_N == BLOCK && MMA_N <= TILE_N, "a stage holds 64 filters");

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

using Accumulators = f32[CHANNEL_PAIRS][MMA_N / 2];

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
    // A lane holds two neighbouring pixels of each half of a slice. A word of A is one channel of both.
    i32 fragments[SLICES][CHANNEL_PAIRS][4];
    UNROLL
    for (int half = 0; half < 2 * SLICES; half++) {
        const Vector<int, 2> corners =
            load<int, 2>(&shared.patch.corners[BLOCK * stage + StripLayout::column(lane, 4 * half)]);
        const Cell first = shared.patch.at(corners[0] + offset);
        const Cell second = shared.patch.at(corners[1] + offset);
        UNROLL
        for (int c = 0; c < 2 * CHANNEL_PAIRS; c++) {
            fragments[half / 2][c / 2][half % 2 * 2 + c % 2] = pack_halves(first[c / 2], second[c / 2], c % 2);
        }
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

// Stores a tap's four rows where a plain GEMM's lanes would have held them, so that one reduction serves all kernels.
FN void store_partial(const Gemm& gemm, const WorkTile& work, const Accumulators& accumulators, int tap, int lane) {
    // In a fragment, each of the first 8 rows takes 4 lanes of 4 values, and the other 8 rows are their last two values.
    constexpr int ROW_PITCH = 16;
    f32* const fragment = partial_fragment(gemm, gemm.range_index() + work.index, CELL_CHANNELS * tap, 0);
    f32* const to = fragment + (tap % 2 * ROW_PITCH + lane % 4) * 4 + tap / 2 % 2 * 2;
    UNROLL
    for (int c = 0; c < 2 * CHANNEL_PAIRS; c++) {
        UNROLL
        for (int i = 0; i < MMA_N / FRAGMENT_N; i++) {
            const f32* const pair = &accumulators[c / 2][4 * i + c % 2 * 2];
            store(to + FRAGMENT_ELEMENTS * i + ROW_PITCH * c, Vector<f32, 2>{{pair[0], pair[1]}});
        }
    }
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
