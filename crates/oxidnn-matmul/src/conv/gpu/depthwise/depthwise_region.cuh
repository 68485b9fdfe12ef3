// The regions of a channels-last tensor that a block stages in shared memory.
//
// Region   A block takes CHANNELS channels of a region, which is a box of tiles. A stage holds the input under the region,
//          with zeros for the padding, and for WEIGHTS the region of dy too.
// Stages   Two: the next region lands while this one is computed.
// Traffic  DRAM: each tensor once. L2 -> shared: the region's halo again.
//
// Settings, besides those of depthwise_axis.cuh
//   CHANNELS         The channels of a block.
//   REGION_TILES_X   The tiles in a row of a region.
#pragma once
#include "depthwise_axis.cuh"

static_assert(CHANNELS * sizeof(In) % 16 == 0, "a stage is loaded in whole 16 bytes");

constexpr int STAGES = 2;
// The pixels in a row of a stage's input, and in a row of its dy.
constexpr int A_ROW = (REGION_TILES_X - 1) * AxisX::TILE_STEP + AxisX::INPUTS;
constexpr int B_ROW = REGION_TILES_X * TILE_X;

// Mirrors region.rs.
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
