// Depthwise convolution from shared memory, channels-last. depthwise_tile.cuh has the arithmetic.
//
// Threads  They share the tiles of a region (depthwise_region.cuh). Each pixel costs a thread one load at a constant offset,
//          and no bounds check.
// Bound    DRAM up to 3 x 3, and the FMA units beyond.
//
// Settings, besides those of both files
//   TOTALS_BY_REGION   Whether each region has partial totals of its own, rather than each block.
#pragma once
#include "depthwise_region.cuh"
#include "depthwise_tile.cuh"

static_assert(!PLANAR, "regions are for channels-last tensors");

// Stores the totals of the block's threads as the partial result with this index, and clears them. The whole block must call
// it, and then meet at a barrier before it does so again.
FN void store_totals(Worker& worker, i64 index) {
    __shared__ Vector<f32, 4> storage[HAS_TOTALS ? THREADS * VECTOR : 1];
    Totals* const all = reinterpret_cast<Totals*>(storage);
    UNROLL
    for (int v = 0; v < VECTOR; v++) {
        all[threadIdx.x * VECTOR + v] = worker.totals[v];
        worker.totals[v] = {};
    }
    __syncthreads();
    const int channel = worker.first_channel + threadIdx.x;
    if (threadIdx.x < CHANNELS && channel < worker.p.channels) {
        Totals* const partials = reinterpret_cast<Totals*>(worker.p.partials);
        partials[index * worker.p.channels + channel] = merged(all + threadIdx.x, worker.slots, CHANNELS);
    }
}

// Computes this thread's tiles of one of its block's regions, which has landed in a stage.
FN void compute_region(const Regions& params, Worker& worker, int region, const u8* stage_bytes) {
    int corner[4];
    params.find_corner(region, corner);
    const In* const stage = reinterpret_cast<const In*>(stage_bytes) + worker.lane * VECTOR;
    const int tiles = worker.active() ? params.region_images * params.region_tiles_y * REGION_TILES_X : 0;
    ROLLED
    for (int index = worker.slot; index < tiles; index += worker.slots) {
        const int x = index % REGION_TILES_X;
        const int image = params.region_images == 1 ? 0 : index / REGION_TILES_X / params.region_tiles_y;
        const int y = index / REGION_TILES_X - image * params.region_tiles_y;
        const int at[4] = {corner[0] + image, 0, corner[2] + y * TILE_Y, corner[3] + x * TILE_X};
        if (at[0] >= params.batch || !worker.exists(at, 0, 0)) {
            continue;
        }
        Tile tile = {};
        if constexpr (KIND == WEIGHTS) {
            const In* const dy =
                stage + params.b_start / sizeof(In) + (index / REGION_TILES_X * TILE_Y * B_ROW + x * TILE_X) * CHANNELS;
            UNROLL
            for (int i = 0; i < TILE_Y; i++) {
                UNROLL
                for (int j = 0; j < TILE_X; j++) {
                    tile[i][j] = load_or_zero(dy + (i * B_ROW + j) * CHANNELS);
                }
            }
        }
        const int first_row = image * params.input_rows + y * AxisY::TILE_STEP;
        const In* const input = stage + (first_row * A_ROW + x * AxisX::TILE_STEP) * CHANNELS;
        worker.correlate(tile, at, [&](int row, InputRow& inputs) {
            UNROLL
            for (int column = 0; column < AxisX::INPUTS; column++) {
                inputs[column] = load_or_zero(input + ((row - AxisY::FIRST) * A_ROW + column) * CHANNELS);
            }
        });
        if constexpr (KIND != WEIGHTS) {
            worker.store_tile(tile, at);
        }
    }
    if constexpr (HAS_TOTALS) {
        if (TOTALS_BY_REGION || region + params.shared.parts >= params.shared.tile_count) {
            store_totals(worker, TOTALS_BY_REGION ? region : worker.part);
        }
    }
}
