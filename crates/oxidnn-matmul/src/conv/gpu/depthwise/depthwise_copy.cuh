// Loading the regions of depthwise_region.cuh with cp.async.
//
// Loads    A thread keeps its 16 bytes of a row of the region, and walks down the rows. So it checks its column and its
//          channels once, and a copy costs it an addition and a comparison.
#pragma once
#include "async_copy.cuh"
#include "depthwise_region.cuh"

constexpr int CHUNK_BYTES = 16;
constexpr int CHUNK_CHANNELS = CHUNK_BYTES / sizeof(In);
constexpr int CHUNKS_IN_PIXEL = CHANNELS / CHUNK_CHANNELS;
constexpr int PIXEL_BYTES = CHANNELS * sizeof(In);

// Where a chunk of a row's pixel is in that row. With SWIZZLED, the same chunk of eight neighbours covers all banks.
template <bool SWIZZLED>
FN constexpr u32 offset_in_row(u32 pixel, u32 chunk) {
    static_assert(!SWIZZLED || PIXEL_BYTES == 64 || PIXEL_BYTES == 128, "the swizzle needs four or eight chunks");
    const u32 swizzle = SWIZZLED ? pixel * CHUNKS_IN_PIXEL / 8 % CHUNKS_IN_PIXEL : 0;
    return pixel * PIXEL_BYTES + (chunk ^ swizzle) * CHUNK_BYTES;
}

// Starts copying the region's images of a tensor whose planes have these `lengths`: `rows` of ROW pixels from (top, left) on.
template <int ROW, bool SWIZZLED>
FN void copy_box(u8* to, const Regions& regions, const Operand<const In>& tensor, const int (&lengths)[3],
                 int first_channel, int first_image, int top, int left, int rows) {
    constexpr int CHUNKS_IN_ROW = ROW * CHUNKS_IN_PIXEL;
    constexpr int ROWS_AT_ONCE = larger(THREADS / CHUNKS_IN_ROW, 1);
    const Offset row_stride = tensor.strides.digit[2];
    ROLLED
    for (u32 index = threadIdx.x; index < ROWS_AT_ONCE * CHUNKS_IN_ROW; index += THREADS) {
        const int first_row = index / CHUNKS_IN_ROW;
        const u32 pixel = index % CHUNKS_IN_ROW / CHUNKS_IN_PIXEL;
        const int x = left + pixel;
        u8* const in_first_row = to + offset_in_row<SWIZZLED>(pixel, index % CHUNKS_IN_PIXEL);
        const int channel = first_channel + index % CHUNKS_IN_PIXEL * CHUNK_CHANNELS;
        const bool has_column = u32(x) < u32(lengths[2]) && channel < regions.shared.channels;
        ROLLED
        for (int image = 0; image < regions.region_images; image++) {
            const u32 height = has_column && first_image + image < regions.batch ? lengths[1] : 0;
            Offset offset = tensor.strides.row_offset({first_image + image, 0, top + first_row, x}) + channel;
            u8* chunk = in_first_row + (image * rows + first_row) * (ROW * PIXEL_BYTES);
#pragma unroll 2
            for (int y = top + first_row; y < top + rows; y += ROWS_AT_ONCE) {
                copy_vector_async<CHUNK_BYTES>(chunk, tensor.data + offset, u32(y) < height);
                offset += ROWS_AT_ONCE * row_stride;
                chunk += ROWS_AT_ONCE * CHUNKS_IN_ROW * CHUNK_BYTES;
            }
        }
    }
}

// Calls `prepare()` while the block's first region lands, and then `compute(region, stage)` for each of its regions.
template <bool SWIZZLED, class Prepare, class Compute>
FN void for_each_region(const Regions& regions, u8* stages, int first_channel, int part, Prepare prepare,
                        Compute compute) {
    const Params& p = regions.shared;
    const auto start_loading = [&](int region, int slot) {
        if (region >= p.tile_count) {
            return;
        }
        int at[4];
        regions.find_corner(region, at);
        u8* const to = stages + slot * regions.stage_bytes;
        copy_box<A_ROW, SWIZZLED>(to, regions, p.a, p.input_length, first_channel, at[0], regions.top(at),
                                  regions.left(at), regions.input_rows);
        if constexpr (KIND == WEIGHTS) {
            copy_box<B_ROW, SWIZZLED>(to + regions.b_start, regions, p.b, p.output_length, first_channel, at[0], at[2],
                                      at[3], regions.region_tiles_y * TILE_Y);
        }
    };
    start_loading(part, 0);
    prepare();

    ROLLED
    for (int region = part, slot = 0; region < p.tile_count; region += p.parts, slot ^= 1) {
        // This one barrier also says that the other stage is free.
        wait_for_async_copies();
        __syncthreads();
        start_loading(region + p.parts, slot ^ 1);
        compute(region, stages + slot * regions.stage_bytes);
    }
}
