// What the passes of narrow_groups.cu and narrow_weights.cu share: how a warp sees a staged region, 8 channels at a time.
//
// Slab     A warp has SLAB output channels of all the region's pixels. It reads the same input channels, or its whole group's
//          if that is wider. Where groups are narrower than 8, the filter is block-diagonal in those 8.
// Pixels   An instruction takes two tiles' rows of 8 pixels, which are side by side, or in two images if those are narrow.
// Units    A unit is one tap along x of 8 input channels. An instruction takes two units, and one ldmatrix loads them for a row
//          of the input. That then serves every tap along y, so shared memory is read TAPS_X times rather than for each tap.
// NaN      The tensor cores multiply zeros that stand for absent terms, which makes NaN of an infinity. So a result that is
//          NaN is summed again from its own terms alone.
//
// Settings, besides those of depthwise_region.cuh
//   GROUP   The input channels of a group, and its output channels: a power of two up to 32.
#pragma once
#include "depthwise_copy.cuh"
#include "matrix.cuh"

constexpr int SLAB = GROUP > 8 ? 16 : 8;
constexpr int OUTPUT_CHUNKS = SLAB / CHUNK_CHANNELS;
constexpr int INPUT_CHUNKS = larger(GROUP, SLAB) / CHUNK_CHANNELS;
constexpr int UNITS = TAPS_X * INPUT_CHUNKS;
constexpr int UNIT_PAIRS = ceil_div(UNITS, 2);
constexpr int REGION_IMAGES = 2 / REGION_TILES_X;

static_assert(is_half<In> && TILE_X == 8, "a row of a tile must be the rows of one 8 x 8 matrix");
static_assert(CHANNELS * WARP == THREADS * SLAB && CHANNELS % GROUP == 0, "the warps must share whole groups");
static_assert(KIND != DATA || STRIDE_X == 1, "all pixels of a row must meet the same taps");

// A thread's place. All channels but `first_channel` count from the block's first.
struct Slab {
    const u32 lane = threadIdx.x % WARP;
    const u32 first_output = threadIdx.x / WARP * SLAB;
    const u32 first_input = first_output / larger(GROUP, SLAB) * larger(GROUP, SLAB);
    // In a fragment, the lane has this row or column, and two neighbours across it from `pair` on.
    const u32 line = lane / 4;
    const u32 pair = lane % 4 * 2;
    int first_channel;
    int part;

    FN explicit Slab(const Params& p) : first_channel(blockIdx.x) {
        part = p.channel_blocks.take(first_channel);
        first_channel *= CHANNELS;
    }

    // Whether the filter joins these two channels.
    FN bool joins(const Params& p, u32 input, u32 output) const {
        return input / GROUP == output / GROUP && first_channel + int(output) < p.channels;
    }

    // Where the lane's row of an ldmatrix is, for the first row of the input. An odd last unit stands in for the next too.
    FN u32 input_offset(u32 tile, u32 wanted_unit) const {
        const u32 unit = smaller<u32>(wanted_unit, UNITS - 1);
        const u32 x = tile % REGION_TILES_X * TILE_X + lane % 8;
        const u32 column = x * STRIDE_X + AxisX::input(0, unit / INPUT_CHUNKS) - u32(AxisX::FIRST);
        const u32 chunk = first_input / CHUNK_CHANNELS + unit % INPUT_CHUNKS;
        return tile / REGION_TILES_X * (AxisY::INPUTS * A_ROW * PIXEL_BYTES) + offset_in_row<true>(column, chunk);
    }
};

// Calls `visit(output row, tap along y)` for each pair that meets at this row of the input.
template <int INPUT, class Visit>
FN void for_each_tap_at(Visit visit) {
    static_for<0, TILE_Y>([&](auto row) {
        constexpr int TAP = AxisY::tap(decltype(row)::value, INPUT);
        if constexpr (TAP != AxisY::NO_TAP) {
            visit(decltype(row)::value, TAP);
        }
    });
}

// Where a tap of an output reads along an axis, or a negative number if it reads nothing.
FN int input_of(const Params& p, int axis, int output, int tap) {
    const int moved = tap * p.dilation[axis] - p.pad[axis];
    const int at = KIND == DATA ? output - moved : output * p.stride[axis] + moved;
    return at < p.input_length[axis] ? at : -1;
}
