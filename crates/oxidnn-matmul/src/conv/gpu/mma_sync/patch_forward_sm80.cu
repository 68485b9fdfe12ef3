// The forward pass of a layer with up to four input channels, such as a network's stem: mma.sync, 16 bits, any strides.
//
// GEMM     M counts pixels, N counts filters, and K counts four channels for each tap.
// Tile     A band of pixels by up to 64 filters. Each of 8 warps takes 32 pixels, and picks A out of the patch. The filter
//          stays in shared memory for the whole run, as cells too, so one load gives a lane its part of either operand.
// Sync     A block fills its patch, multiplies, and then stores through the patch's memory.
// Traffic  DRAM: each tensor once, and no copy. Shared memory: 48 cycles for each four taps of 64 pixels.
// Bound    Writing the output, or on a GPU with fast memory the reads of shared memory.
//
// Settings, besides those of patch.cuh and wave_store.cuh
//   SLICES   The instructions along K. Each takes four taps, of which lane l holds tap l % 4.
#include "matrix.cuh"
#include "patch.cuh"
#include "wave_store.cuh"

constexpr int TAPS_IN_SLICE = 4;

static_assert(KIND == FORWARD && !SPLIT_K, "this kernel computes whole tiles of the forward pass");
static_assert(TILE_M == BAND && WAVES_N == 1, "a tile is one band, whose pixels the warps divide");
static_assert(64 % WAVE_M == 0, "a sheet is padded to 64 pixels, and no warp may reach into the next");

// Mirrors patches.rs.
struct Params {
    Gemm gemm;
    Epilogue epilogue;
    Sheets sheets;
    Operand<const In> filter;  // Its digits are the taps and the channel.
    i64 tiles;
};

struct Shared {
    Cell filter[SLICES][TILE_N][TAPS_IN_SLICE];
    int tap_offsets[SLICES * TAPS_IN_SLICE];
    union {
        Patch patch;
        Strip strips[WAVES_M];
    };
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "patches.rs must reserve all the shared memory that the kernel uses");

FN void load_filter(const Params& params, Shared& shared, int first_n) {
    constexpr u32 TAPS = TAPS_IN_SLICE * SLICES;
    const Operand<const In>& filter = params.filter;
#pragma unroll 4
    for (u32 index = threadIdx.x; index < TILE_N * TAPS; index += THREADS) {
        const u32 tap = index % TAPS;
        const int n = first_n + index / TAPS;
        int at[4];
        params.gemm.phase[0].window.split(tap * CELL_CHANNELS, at);
        u16 channels[CELL_CHANNELS] = {};
        if (at[0] < TAPS_Z && n < params.gemm.n) {
            read_channels(channels, filter.at(filter.strides.row_offset(at), n), Offset(filter.strides.digit[3]));
        }
        shared.filter[tap / TAPS_IN_SLICE][index / TAPS][tap % TAPS_IN_SLICE] = pack_cell(channels);
    }
}

FN void multiply(WaveTile& tile, const Shared& shared) {
    const u32 own_row = tile.lane / TAPS_IN_SLICE;
    const u32 own_tap = tile.lane % TAPS_IN_SLICE;
    // A lane has a pixel in each half of a fragment.
    int corners[2 * FRAGMENTS_M];
    UNROLL
    for (int half = 0; half < 2 * FRAGMENTS_M; half++) {
        corners[half] = shared.patch.corners[tile.row + 8 * half + own_row];
    }
#pragma unroll 4
    for (int slice = 0; slice < SLICES; slice++) {
        const int offset = shared.tap_offsets[slice * TAPS_IN_SLICE + own_tap];
        u32 a[FRAGMENTS_M][4];
        UNROLL
        for (int half = 0; half < 2 * FRAGMENTS_M; half++) {
            const Cell cell = shared.patch.at(corners[half] + offset);
            a[half / 2][half % 2] = cell[0];
            a[half / 2][half % 2 + 2] = cell[1];
        }
        UNROLL
        for (int j = 0; j < FRAGMENTS_N; j++) {
            const Cell b = shared.filter[slice][FRAGMENT_N * j + own_row][own_tap];
            UNROLL
            for (int i = 0; i < FRAGMENTS_M; i++) {
                mma<In>(tile.accumulators[i][j].registers.at, a[i], b[0], b[1]);
            }
        }
    }
}

KERNEL(patch_forward_sm80, Params, params) {
    const Gemm& gemm = params.gemm;
    Shared& shared = shared_memory<Shared>();
    for (int tap = threadIdx.x; tap < SLICES * TAPS_IN_SLICE; tap += THREADS) {
        shared.tap_offsets[tap] = tap_offset(gemm, params.sheets, tap);
    }
    wait_for_previous_kernel();

    WorkTile work = {};
    work.n = -1;  // No filter is loaded yet.
    for (Index index = blockIdx.x; index < Index(params.tiles); index += gridDim.x) {
        Index n_tile = index;
        const Band band(gemm, params.sheets, gemm.n_tiles.take(n_tile));
        work.m = band.first_pixel;
        if (work.n != n_tile * TILE_N) {
            work.n = int(n_tile) * TILE_N;
            load_filter(params, shared, work.n);
        }
        shared.patch.fill<12>(gemm, params.sheets, band);
        __syncthreads();
        WaveTile tile;
        const bool has_pixels = int(tile.row) < band.pixels;
        if (has_pixels) {
            multiply(tile, shared);
        }
        __syncthreads();
        if (has_pixels) {
            store_strips(gemm, params.epilogue, work, tile, shared.strips[tile.wave]);
        }
        __syncthreads();
    }
}
