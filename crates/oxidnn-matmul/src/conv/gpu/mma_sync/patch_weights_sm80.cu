// The weight gradient of a layer with up to four input channels: mma.sync and cp.async, 16 bits.
//
// GEMM     M counts four channels for each tap, N counts filters, and K counts pixels, a band a step.
// Tile     8 taps for each warp by up to 64 filters.
// Split-K  Always: each block sums a range of the bands, for split_k_reduce.cu.
// Sync     A band's gradient lands while the block fills its patch. The other block on its SM multiplies meanwhile.
// Traffic  DRAM: the image and the gradient once, and no copy.
// Bound    Reading the gradient, or on a GPU with fast memory the reads of shared memory.
//
// Settings, besides those of patch_gradient.cuh
//   PLANES   Whether the gradient is channels-first.
#include "async_copy.cuh"
#include "patch_gradient.cuh"

constexpr int VECTOR = 8;
// The gradient keeps its layout in shared memory.
constexpr int ROWS = PLANES ? MMA_N : BAND;
constexpr int ROW_ELEMENTS = PLANES ? BAND : MMA_N;

// Mirrors patches.rs.
struct Params {
    Gemm gemm;
    Epilogue epilogue;
    Sheets sheets;
    Operand<const In> gradient;  // Its digits are pixels, and its columns are filters.
};

struct Shared {
    alignas(16) In gradient[ROWS][ROW_ELEMENTS + VECTOR];  // The padding keeps the rows in different banks.
    Patch patch;

    FN In* at(int pixel, int filter) { return PLANES ? &gradient[filter][pixel] : &gradient[pixel][filter]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "patches.rs must reserve all the shared memory that the kernel uses");

FN void start_loading(const Params& params, Shared& shared, const WorkTile& work, const Band& band) {
    const Operand<const In>& gradient = params.gradient;
    const Offset corner = gradient.strides.row_offset(band.at);
    UNROLL
    for (u32 first = 0; first < ROWS * ROW_ELEMENTS; first += THREADS * VECTOR) {
        const u32 element = first + threadIdx.x * VECTOR;
        const int pixel = PLANES ? element % ROW_ELEMENTS : element / ROW_ELEMENTS;
        const int filter = PLANES ? element / ROW_ELEMENTS : element % ROW_ELEMENTS;
        const In* const from = gradient.at(corner + pixel * Offset(gradient.strides.digit[3]), work.n + filter);
        const bool exists = pixel < band.pixels && work.n + filter < params.gemm.n;
        copy_vector_async<sizeof(In) * VECTOR>(shared.at(pixel, filter), from, exists);
    }
}

// Adds the products of a band, for the tap whose cells are `offset` from their corners.
FN void multiply(Accumulators& accumulators, Shared& shared, int offset, int lane) {
    // One ldmatrix loads both halves of a slice, for two fragments of B.
    const int own_pixel = lane / 8 % 2 * 8 + (PLANES ? 0 : lane % 8);
    const int own_filter = lane / 16 * FRAGMENT_N + (PLANES ? lane % 8 : 0);
#pragma unroll 4
    for (int first = 0; first < BAND; first += SLICE_PIXELS) {
        u32 a[CHANNEL_PAIRS][4];
        pick_slice(a, shared.patch, first, offset, lane);
        UNROLL
        for (int j = 0; j < MMA_N / FRAGMENT_N; j += 2) {
            u32 b[4];
            load_matrices<!PLANES>(b, shared.at(first + own_pixel, FRAGMENT_N * j + own_filter));
            UNROLL
            for (int pair = 0; pair < CHANNEL_PAIRS; pair++) {
                mma<In>(&accumulators[pair][4 * j], a[pair], b[0], b[1]);
                mma<In>(&accumulators[pair][4 * j + 4], a[pair], b[2], b[3]);
            }
        }
    }
}

KERNEL(patch_weights_sm80, Params, params) {
    const Gemm& gemm = params.gemm;
    Shared& shared = shared_memory<Shared>();
    const int lane = threadIdx.x % WARP;
    const int tap = threadIdx.x / 4;
    wait_for_previous_kernel();

    WorkTile work;
    for (TileScheduler scheduler(gemm); scheduler.next(gemm, work);) {
        const int offset = tap_offset(gemm, params.sheets, int(work.m) / CELL_CHANNELS + tap);
        const bool warp_has_taps = work.m + int(threadIdx.x - lane) < Index(gemm.m);
        Accumulators accumulators = {};
        for (int step = work.first_step; step < work.end_step; step++) {
            const Band band(gemm, params.sheets, step);
            start_loading(params, shared, work, band);
            shared.patch.fill<6>(gemm, params.sheets, band);
            wait_for_async_copies();
            __syncthreads();
            if (warp_has_taps) {
                multiply(accumulators, shared, offset, lane);
            }
            __syncthreads();
        }
        store_partial(gemm, work, accumulators, tap, lane);
    }
}
