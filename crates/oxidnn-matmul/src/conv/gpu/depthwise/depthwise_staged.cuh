// Depthwise convolution from shared memory, channels-last. depthwise_tile.cuh has the arithmetic.
//
// Threads  They share the tiles of a region (depthwise_region.cuh). Each pixel costs a thread one load at a constant offset,
//          and no bounds check.
// Bound    DRAM up to 3 x 3, and the FMA units beyond.
//
// Its settings are those of both files.
#pragma once
#include "depthwise_region.cuh"
#include "depthwise_tile.cuh"

static_assert(!PLANAR, "regions are for channels-last tensors");

// Computes this thread's tiles of the region with this corner, which has landed in a stage.
FN void compute_region(const Regions& params, Worker& worker, const int (&corner)[4], const u8* stage_bytes) {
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
}
