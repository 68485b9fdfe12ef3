// The forward pass of a layer with up to four input channels, such as a network's stem: sm_90a, 16 bits, any strides.
//
// GEMM     M counts pixels, N counts filters, and K counts four channels for each tap.
// Tile     A band of pixels by up to 128 filters. The two warpgroups take alternate blocks of 64 pixels. They pick A out of
//          the patch into registers, and the filter stays in shared memory for the whole run.
// Sync     A block fills its patch and then multiplies. The other block on its SM hides the wait.
// Traffic  DRAM: each tensor once, and no copy. Shared memory: 32 cycles for each four taps of 64 pixels.
// Bound    Writing the output.
//
// Settings, besides those of patch.cuh and sm90_store.cuh
//   SLICES   The instructions along K. Each takes four taps, of which lane l holds tap l % 4.
#include "patch.cuh"
#include "sm90_store.cuh"

constexpr int TAPS_IN_SLICE = SLICE_BYTES / sizeof(Cell);
constexpr int SLICES_IN_ROW = ROW_BYTES / SLICE_BYTES;
constexpr int TAPS_IN_ROW = TAPS_IN_SLICE * SLICES_IN_ROW;
// The filter is K-major, in panels that have one row of shared memory for each column.
constexpr int FILTER_PANELS = ceil_div(SLICES, SLICES_IN_ROW);
// This many slices of A fit in the registers beside the accumulators.
constexpr int SLICES_IN_REGISTERS = MMA_N <= 64 ? 16 : 8;

static_assert(KIND == FORWARD && !SPLIT_K && !PING_PONG, "this kernel computes whole tiles of the forward pass");
static_assert(THREADS == CONSUMER_WARPS * WARP, "every warp both loads and multiplies");
static_assert(TILE_M == BAND, "a tile is one band");

// Mirrors mod.rs.
struct Params {
    TensorMap out;
    Gemm gemm;
    Epilogue epilogue;
    Sheets sheets;
    Operand<const In> filter;  // Its digits are the taps and the channel.
    i64 tiles;
};

struct Shared {
    u8 filter[FILTER_PANELS][MMA_N * ROW_BYTES];
    EpilogueStorage epilogue;
    Vector<int, SLICES_IN_ROW> tap_offsets[FILTER_PANELS][TAPS_IN_SLICE];  // A lane reads a panel's four at once.
    Patch patch;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "mod.rs must reserve all the shared memory that the kernel uses");

FN void load_filter(const Params& params, Shared& shared, int first_n) {
    constexpr u32 TAPS = TAPS_IN_SLICE * SLICES;
    constexpr u32 COUNT = MMA_N * TAPS;
    constexpr u32 IN_FLIGHT = smaller(ceil_div<u32>(COUNT, THREADS), 16u);
    const Gemm& gemm = params.gemm;
    const Operand<const In>& filter = params.filter;
    ROLLED
    for (u32 first = threadIdx.x; first < COUNT; first += IN_FLIGHT * THREADS) {
        u16 channels[IN_FLIGHT][CELL_CHANNELS] = {};
        UNROLL
        for (int i = 0; i < IN_FLIGHT; i++) {
            const int n = first_n + (first + i * THREADS) / TAPS;
            int at[4];
            gemm.phase[0].window.split((first + i * THREADS) % TAPS * CELL_CHANNELS, at);
            if (at[0] < TAPS_Z && n < gemm.n) {
                read_channels(channels[i], filter.at(filter.strides.row_offset(at), n),
                              Offset(filter.strides.digit[3]));
            }
        }
        UNROLL
        for (int i = 0; i < IN_FLIGHT; i++) {
            const u32 tap = (first + i * THREADS) % TAPS;
            const u32 column = (first + i * THREADS) / TAPS;
            // A lane's two words of A are half a slice apart along K, so each half of a cell goes to a chunk of its own.
            UNROLL
            for (int half = 0; half < 2; half++) {
                if (column < MMA_N) {
                    const int chunk = tap / TAPS_IN_SLICE % SLICES_IN_ROW * 2 + half;
                    u32* const words =
                        reinterpret_cast<u32*>(shared.filter[tap / TAPS_IN_ROW] + swizzled(column, chunk));
                    words[tap % TAPS_IN_SLICE] = pack_cell(channels[i])[half];
                }
            }
        }
    }
    fence_async_proxy();
}

// Computes the 16 pixels from `row` on.
FN void multiply(f32 (&accumulators)[MMA_N / 2], const Shared& shared, int row, int lane) {
    const int corners[2] = {shared.patch.corners[row + StripLayout::row_of_half(lane, 0)],
                            shared.patch.corners[row + StripLayout::row_of_half(lane, 1)]};
    const u64 filter = matrix_descriptor(shared_address(shared.filter));
    UNROLL
    for (int first = 0; first < SLICES; first += SLICES_IN_REGISTERS) {
        const int count = smaller(SLICES_IN_REGISTERS, SLICES - first);
        i32 fragments[SLICES_IN_REGISTERS][4];
        UNROLL
        for (int i = 0; i < 2 * count; i++) {
            const int slice = first + i / 2;
            const int half = i % 2;
            const int offset = shared.tap_offsets[slice / SLICES_IN_ROW][lane % TAPS_IN_SLICE][slice % SLICES_IN_ROW];
            const Cell cell = shared.patch.at(corners[half] + offset);
            fragments[i / 2][half] = cell[0];
            fragments[i / 2][half + 2] = cell[1];
        }
        UNROLL
        for (int i = 0; i < count; i++) {
            pin(fragments[i]);
        }
        pin(accumulators);
        wgmma_begin();
        UNROLL
        for (int i = 0; i < count; i++) {
            constexpr int PANEL_CHUNKS = MMA_N * ROW_BYTES / CHUNK_BYTES;
            const int slice = first + i;
            wgmma<In>(accumulators, fragments[i],
                      filter + slice / SLICES_IN_ROW * PANEL_CHUNKS + slice % SLICES_IN_ROW * K_MAJOR_SLICE);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(accumulators);
    }
}

KERNEL(patch_forward, Params, params) {
    const Gemm& gemm = params.gemm;
    Shared& shared = shared_memory<Shared>();
    const int warp = uniform_warp_index();
    const int lane = threadIdx.x % WARP;
    for (int tap = threadIdx.x; tap < TAPS_IN_ROW * FILTER_PANELS; tap += THREADS) {
        shared.tap_offsets[tap / TAPS_IN_ROW][tap % TAPS_IN_SLICE][tap / TAPS_IN_SLICE % SLICES_IN_ROW] =
            tap_offset(gemm, params.sheets, tap);
    }
    wait_for_previous_kernel();

    TileStorer storer{gemm, params.epilogue, params.out, shared.epilogue, warp, lane};
    WorkTile work = {};
    work.n = -1;  // No filter is loaded yet.
    for (Index index = blockIdx.x; index < Index(params.tiles); index += gridDim.x) {
        Index n_tile = index;
        const Band band(gemm, params.sheets, gemm.n_tiles.take(n_tile));
        work.m = band.first_pixel;
        if (work.n != n_tile * TILE_N) {
            work.n = int(n_tile) * TILE_N;
            load_filter(params, shared, work.n);
            storer.load_coefficients(work);
        }
        shared.patch.fill<16>(gemm, params.sheets, band);
        __syncthreads();
        // All warps of a warpgroup must take part in a wgmma, so the loop ends on a whole block.
        ROLLED
        for (int row = FRAGMENT_M * warp; row / BLOCK * BLOCK < band.pixels; row += FRAGMENT_M * CONSUMER_WARPS) {
            f32 accumulators[MMA_N / 2] = {};
            storer.prefetch_streamed(work, row);
            multiply(accumulators, shared, row, lane);
            storer.store(work, accumulators, row);
        }
        __syncthreads();
    }
    storer.finish();
}
