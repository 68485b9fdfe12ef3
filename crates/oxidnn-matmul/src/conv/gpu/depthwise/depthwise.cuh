// The parameters that all depthwise kernels share. Mirrors mod.rs.
#pragma once
#include "epilogue.cuh"

struct Params {
    Operand<const In> source, factor;  // Digits are n, z, y, x (the filter's first is unused); columns are channels.
    Epilogue epilogue;
    Digits tiles;  // n, z, and a tile's place down and across.
    Divisor lanes, channel_blocks, passes;
    i64 tile_count;
    f32* partials;  // [part][tap][channel]
    int source_length[3], target_length[3], taps[3], stride[3], dilation[3], pad[3];
    int channels, parts;
};
