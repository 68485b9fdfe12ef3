// The weight gradient of narrow groups, depthwise layers among them, on mma.sync. Channels-last.
//
// Tile     A block takes 32 or 64 channels of regions that have TILE_Y rows of 16 pixels. narrow_groups.cuh has a warp's part.
// GEMM     M is two units, N is 8 output channels, and K is those 16 pixels. ldmatrix transposes both operands. The
//          accumulators of every tap stay in registers from region to region, and only those within a group are stored.
// Shared   Two stages of x and of dy: 84 KiB for a 7 x 7 filter on 14 rows of 32 channels.
// Traffic  DRAM: each tensor once. L2 -> shared: the region's halo again. depthwise_reduce.cu adds the blocks' sums.
// Bound    DRAM. For a depthwise 7 x 7 filter it is the tensor cores, an eighth of whose products then count.
// Order    The launch fixes the order of every sum, so results repeat bit for bit.
//
// Its settings are those of narrow_groups.cuh.
#include "narrow_groups.cuh"

static_assert(KIND == WEIGHTS, "narrow_groups.cu has the other passes");

using TapSums = f32[TAPS_Y][UNIT_PAIRS][OUTPUT_CHUNKS][4];

// Where this block's sum goes, for an output channel that counts from the tensor's first.
FN f32* partial_sum(const Params& p, const Slab& slab, int tap, int in_group, int output) {
    return p.partials + ((i64(slab.part) * (TAPS_Y * TAPS_X) + tap) * GROUP + in_group) * p.channels + output;
}

// The fragments of dy count through a row's chunks and then down the rows. One ldmatrix loads two, for both tiles.
struct Gradient {
    static constexpr int FRAGMENTS = TILE_Y * OUTPUT_CHUNKS;
    u32 words[ceil_div(FRAGMENTS, 2)][4];

    static FN u32 offset(const Slab& slab, u32 fragment) {
        const u32 tile = slab.lane / 8 % 2;
        const u32 row = tile / REGION_TILES_X * TILE_Y + fragment / OUTPUT_CHUNKS;
        const u32 chunk = slab.first_output / CHUNK_CHANNELS + fragment % OUTPUT_CHUNKS;
        return row * (B_ROW * PIXEL_BYTES) + offset_in_row<true>(tile % REGION_TILES_X * TILE_X + slab.lane % 8, chunk);
    }

    // Loads this row, unless it came with the one before.
    FN void load_row(const Slab& slab, const u8* stage, int row) {
        const int first = row * OUTPUT_CHUNKS;
        if (first % 2 == 0) {
            const u32 own = offset(slab, first + 1 < FRAGMENTS ? slab.lane / 16 : 0);
            load_matrices<true>(words[first / 2], stage + own + row * (B_ROW * PIXEL_BYTES));
        }
    }

    FN void multiply(f32 (&sums)[OUTPUT_CHUNKS][4], const u32 (&inputs)[4], int row) const {
        UNROLL
        for (int chunk = 0; chunk < OUTPUT_CHUNKS; chunk++) {
            const int fragment = row * OUTPUT_CHUNKS + chunk;
            const u32* const own = &words[fragment / 2][fragment % 2 * 2];
            mma<In>(sums[chunk], inputs, own[0], own[1]);
        }
    }
};

// Stores the sums that are elements of the filter, and says whether any is NaN.
FN bool store_sums(const Params& p, const Slab& slab, const TapSums& sums) {
    bool has_nan = false;
    UNROLL
    for (int index = 0; index < TAPS_Y * UNITS * OUTPUT_CHUNKS * 2; index++) {
        const int chunk = index / 2 % OUTPUT_CHUNKS;
        const int unit = index / 2 / OUTPUT_CHUNKS % UNITS;
        const int tap_y = index / 2 / OUTPUT_CHUNKS / UNITS;
        const u32 input = slab.first_input + unit % INPUT_CHUNKS * CHUNK_CHANNELS + slab.line;
        const u32 output = slab.first_output + chunk * CHUNK_CHANNELS + slab.pair + index % 2;
        if (slab.joins(p, input, output)) {
            const f32 sum = sums[tap_y][unit / 2][chunk][unit % 2 * 2 + index % 2];
            const int tap = tap_y * TAPS_X + unit / INPUT_CHUNKS;
            *partial_sum(p, slab, tap, input % GROUP, slab.first_channel + output) = sum;
            has_nan |= sum != sum;
        }
    }
    return has_nan;
}

// The block's sum for one element, straight from global memory.
FN f32 sum_again(const Regions& regions, const Slab& slab, int tap, int input, int output) {
    const Params& p = regions.shared;
    f32 total = 0;
    ROLLED
    for (int region = slab.part; region < p.tile_count; region += p.parts) {
        int corner[4];
        regions.find_corner(region, corner);
        f32 chain = 0;
#pragma unroll 4
        for (int pixel = 0; pixel < REGION_IMAGES * TILE_Y * B_ROW; pixel++) {
            const int n = corner[0] + pixel / B_ROW / TILE_Y;
            const int row = corner[2] + pixel / B_ROW % TILE_Y;
            const int column = corner[3] + pixel % B_ROW;
            const int y = input_of(p, 1, row, tap / TAPS_X);
            const int x = input_of(p, 2, column, tap % TAPS_X);
            if (n < regions.batch && row < p.output_length[1] && column < p.output_length[2] && y >= 0 && x >= 0) {
                chain += widen(*p.a.at(p.a.strides.row_offset({n, 0, y, x}), input)) *
                         widen(*p.b.at(p.b.strides.row_offset({n, 0, row, column}), output));
            }
        }
        total += chain;
    }
    return total;
}

KERNEL(narrow_weights, Regions, regions) {
    const Params& p = regions.shared;
    const Slab slab(p);
    u32 offsets[UNIT_PAIRS];
    UNROLL
    for (int pair = 0; pair < UNIT_PAIRS; pair++) {
        offsets[pair] = slab.input_offset(slab.lane / 16, 2 * pair + slab.lane / 8 % 2);
    }
    TapSums sums = {};
    wait_for_previous_kernel();

    const auto compute = [&](int, const u8* stage) {
        Gradient dy;
        static_for<AxisY::FIRST, AxisY::LAST + 1>([&](auto y) {
            constexpr int INPUT = decltype(y)::value;
            for_each_tap_at<INPUT>([&](int row, int tap) {
                if (tap == 0) {
                    dy.load_row(slab, stage + regions.b_start, row);
                }
            });
            UNROLL
            for (int pair = 0; pair < UNIT_PAIRS; pair++) {
                u32 inputs[4];
                load_matrices<true>(inputs, stage + offsets[pair] + INPUT * (A_ROW * PIXEL_BYTES));
                for_each_tap_at<INPUT>([&](int row, int tap) { dy.multiply(sums[tap][pair], inputs, row); });
            }
        });
    };
    for_each_region<true>(regions, &shared_memory<u8>(), slab.first_channel, slab.part, [] {}, compute);

    if (__syncthreads_or(store_sums(p, slab, sums))) {
        ROLLED
        for (int element = threadIdx.x; element < TAPS_Y * TAPS_X * GROUP * CHANNELS; element += THREADS) {
            const int output = slab.first_channel + element % CHANNELS;
            const int in_group = element / CHANNELS % GROUP;
            const int tap = element / CHANNELS / GROUP;
            f32* const sum = partial_sum(p, slab, tap, in_group, output);
            if (output < p.channels && *sum != *sum) {
                *sum = sum_again(regions, slab, tap, output / GROUP * GROUP + in_group, output);
            }
        }
    }
}
