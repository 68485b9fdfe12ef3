// The parameters that all depthwise kernels share. They mirror those of launch.rs.
#pragma once
#include "epilogue.cuh"

struct Params {
    // The operands' digits are n, z, y and x, and their columns are channels. For n, a filter has the channel in its group.
    Operand<const In> a;
    Operand<const In> b;
    Epilogue epilogue;
    Digits tiles;   // A tile's digits are n, z, and its place along y and x.
    Divisor lanes;  // The threads of a block that run along the channels.
    Divisor channel_blocks;
    Divisor passes;
    i64 tile_count;
    f32* partials;  // A weight gradient's partial sums, as [part][tap][channel in the group][output channel].
    int input_length[3];
    int output_length[3];
    int taps[3];
    int stride[3];
    int dilation[3];
    int pad[3];
    int channels;
    int group_size;
    int parts;  // The blocks that share the tiles of the same channels.
};
