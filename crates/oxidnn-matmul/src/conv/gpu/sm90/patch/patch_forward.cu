// The forward pass of a layer with up to four input channels, such as a network's stem: sm_90a, 16 bits, any strides.
//
// GEMM     Rows are pixels, columns are filters, and the depth is four channels for each tap.
// Tile     A band of pixels by up to 128 filters. The two warpgroups take its strips of 64 pixels in turn. They pick the
//          rows out of the patch into registers; the filter stays in shared memory for the whole run.
// Sync     A block fills its patch and then multiplies. The other block on its SM hides the wait.
// Traffic  DRAM: each tensor once, and no copy. Shared memory: 32 cycles for each four taps of a strip.
// Bound    Writing the output.
#include "patch.cuh"
#include "sm90_store.cuh"

struct Params {
    TensorMap out;
    Product product;
    Epilogue epilogue;
    Sheets sheets;
    Operand<const In> filter;  // With taps and channels for digits.
    i64 jobs;
};

// A slice is the depth of one instruction: lane l has tap l % 4 of it. Four make a row of shared memory.
constexpr int FILTER_BLOCKS = ceil_div(SLICES, 4), HELD_SLICES = MMA_N <= 64 ? 16 : 8;

struct Shared {
    u8 filter[FILTER_BLOCKS][MMA_N * 128];
    Strips strips;
    Vector<int, 4> tap_offsets[FILTER_BLOCKS][4];
    Patch patch;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

FN void load_filter(const Params& params, Shared& shared, int first_column) {
    const Product& p = params.product;
    constexpr u32 TAPS = 4 * SLICES, COUNT = MMA_N * TAPS, IN_FLIGHT = smaller(ceil_div<u32>(COUNT, THREADS), 16u);
    ROLLED for (u32 first = threadIdx.x; first < COUNT; first += IN_FLIGHT * THREADS) {
        u16 channels[IN_FLIGHT][4] = {};
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            const int column = first_column + (first + i * THREADS) / TAPS;
            int at[4];
            p.phase[0].window.split((first + i * THREADS) % TAPS * 4, at);
            if (at[0] < DEPTH_TAPS && column < p.columns)
                read_channels(channels[i], params.filter.at(params.filter.strides.of(at), column), Offset(params.filter.strides.digit[3]));
        }
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            const u32 tap = (first + i * THREADS) % TAPS, column = (first + i * THREADS) / TAPS;
            UNROLL for (int half = 0; half < 2; half++)
                if (column < MMA_N) reinterpret_cast<u32*>(shared.filter[tap / 16] + swizzled(column, tap / 4 % 4 * 2 + half))[tap % 4] = pack_cell(channels[i])[half];
        }
    }
    fence_async_proxy();
}

// The sums of the 16 pixels from `row` on.
FN void multiply(f32 (&sums)[MMA_N / 2], const Shared& shared, int row, int lane) {
    const int corners[2] = {shared.patch.corners[row + lane / 4], shared.patch.corners[row + lane / 4 + 8]};
    const u64 filter = matrix_descriptor(shared_address(shared.filter));
    UNROLL for (int first = 0; first < SLICES; first += HELD_SLICES) {
        const int count = smaller(HELD_SLICES, SLICES - first);
        i32 held[HELD_SLICES][4];
        UNROLL for (int i = 0; i < 2 * count; i++) {
            const int slice = first + i / 2;
            const Cell cell = shared.patch.at(corners[i % 2] + shared.tap_offsets[slice / 4][lane % 4][slice % 4]);
            held[i / 2][i % 2] = cell[0], held[i / 2][i % 2 + 2] = cell[1];
        }
        UNROLL for (int i = 0; i < count; i++) pin(held[i]);
        pin(sums);
        wgmma_begin();
        UNROLL for (int i = 0; i < count; i++) wgmma<In>(sums, held[i], filter + (first + i) / 4 * MMA_N * 8 + (first + i) % 4 * 2);
        wgmma_commit();
        wgmma_wait<0>();
        pin(sums);
    }
}

KERNEL(patch_forward, Params, params) {
    const Product& p = params.product;
    Shared& shared = shared_memory<Shared>();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    for (int tap = threadIdx.x; tap < 16 * FILTER_BLOCKS; tap += THREADS)
        shared.tap_offsets[tap / 16][tap % 4][tap / 4 % 4] = tap_offset(p, params.sheets, tap);
    wait_for_previous_kernel();

    Output output{p, params.epilogue, params.out, shared.strips, warp, lane};
    Job job = {};
    job.column = -1;
    for (Index index = blockIdx.x; index < Index(params.jobs); index += gridDim.x) {
        Index column_tile = index;
        const Band band(p, params.sheets, p.column_tiles.take(column_tile));
        job.row = band.row;
        if (job.column != column_tile * TILE_N) {
            job.column = int(column_tile) * TILE_N;
            load_filter(params, shared, job.column);
            output.prepare(job);
        }
        shared.patch.fill<16>(p, params.sheets, band);
        __syncthreads();
        ROLLED for (int row = 16 * warp; row / 64 * 64 < band.pixels; row += 128) {
            f32 sums[MMA_N / 2] = {};
            output.prefetch(job, row);
            multiply(sums, shared, row, lane);
            output.store(job, sums, row);
        }
        __syncthreads();
    }
    output.drain();
}
