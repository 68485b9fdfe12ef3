// Depthwise convolution from shared memory, channels-last. depthwise_tile.cuh has the arithmetic.
//
// Region   A block takes CHANNELS channels of a region, which is a box of tiles that its threads share. A stage holds the
//          input under the region, with zeros for the padding, and for WEIGHTS the region of dy too. Each pixel then
//          costs a thread one load at a constant offset, and no bounds check.
// Stages   Two: the next region lands while this one is computed.
// Traffic  DRAM: each tensor once. L2 -> shared: the region's halo again.
// Bound    DRAM up to 3 x 3, and the FMA units beyond.
//
// Settings, besides those of depthwise_tile.cuh
//   CHANNELS         The channels of a block.
//   REGION_TILES_X   The tiles in a row of a region.
#pragma once
#include "depthwise_tile.cuh"

static_assert(!PLANAR, "regions are for channels-last tensors");
static_assert(CHANNELS * sizeof(In) % 16 == 0, "a stage is loaded in whole 16 bytes");

constexpr int STAGES = 2;
// The pixels in a row of a stage's input, and in a row of its dy.
constexpr int A_ROW = (REGION_TILES_X - 1) * AxisX::TILE_STEP + AxisX::INPUTS;
constexpr int B_ROW = REGION_TILES_X * TILE_X;

// Mirrors staged.rs.
struct Regions {
    Params shared;  // Its tiles are regions.
    int region_images;
    int region_tiles_y;
    int batch;
    int input_rows;  // The rows of one image under a region.
    int b_start;     // These three count bytes in a stage.
    int stage_bytes;
    int loaded_bytes;

    // The first output of a region.
    FN void find_corner(int region, int (&at)[4]) const {
        shared.tiles.split(region, at);
        at[0] *= region_images;
        at[2] *= region_tiles_y * TILE_Y;
        at[3] *= REGION_TILES_X * TILE_X;
    }

    // The first row and the first column of the input under a region with this corner.
    FN int top(const int (&corner)[4]) const { return AxisY::origin(corner[2], shared.pad[1]) + AxisY::FIRST; }
    FN int left(const int (&corner)[4]) const { return AxisX::origin(corner[3], shared.pad[2]) + AxisX::FIRST; }
};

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
