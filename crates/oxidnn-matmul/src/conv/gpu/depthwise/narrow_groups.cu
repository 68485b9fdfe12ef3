// The forward pass and the data gradient of narrow groups, depthwise layers among them, on mma.sync. Channels-last.
//
// Tile     A block takes 32 or 64 channels of regions that have TILE_Y rows of 16 pixels. narrow_groups.cuh has a warp's part.
// GEMM     M is those 16 pixels, N is 8 output channels, and K is two units. The filter stays in registers.
// Rows     A warp goes down the input once. Each pair of output rows that is complete crosses shared memory, and the block
//          then stores whole pixels. So only the accumulators of about TAPS_Y rows are alive.
// Shared   Two stages of the input, and two buffers of a pair of rows: 64 KiB for a 7 x 7 filter on 14 rows of 32 channels.
// Traffic  DRAM: each tensor once. L2 -> shared: the region's halo again.
// Bound    DRAM. For a depthwise 7 x 7 filter it is the tensor cores, an eighth of whose products then count.
// Order    Each output is summed by one warp in a fixed order, so results repeat bit for bit.
//
// Its settings are those of narrow_groups.cuh.
#include "narrow_groups.cuh"

static_assert(KIND == FORWARD || (KIND == DATA && STRIDE_Y == 1), "a data gradient must have no stride");

constexpr int ROW_PIXELS = 2 * TILE_X;
using RowSums = f32[OUTPUT_CHUNKS][4];

// The sums of a pair of rows, with a plane for each half of a chunk. The padding avoids bank conflicts both ways.
struct FinishedRows {
    static constexpr int PITCH = 2 * ROW_PIXELS + 8 / CHUNKS_IN_PIXEL;
    Vector<f32, 4> planes[2][CHUNKS_IN_PIXEL * PITCH + 4];

    FN Vector<f32, 4>& at(u32 half, u32 chunk, u32 pixel) { return planes[half][chunk * PITCH + pixel]; }
};

// The filter's element that joins two channels, which count from the tensor's first.
FN In weight(const Params& p, int input, int output, int tap_y, int tap_x) {
    const int in_group = u32(KIND == FORWARD ? input : output) % GROUP;
    return *p.b.at(p.b.strides.row_offset({in_group, 0, tap_y, tap_x}), KIND == FORWARD ? output : input);
}

// A lane's part of the filter, as B.
struct Filter {
    u32 words[TAPS_Y][UNITS][OUTPUT_CHUNKS];

    FN void load(const Params& p, const Slab& slab) {
        UNROLL
        for (int index = 0; index < TAPS_Y * UNITS * OUTPUT_CHUNKS; index++) {
            const int tap_y = index / OUTPUT_CHUNKS / UNITS;
            const int unit = index / OUTPUT_CHUNKS % UNITS;
            const u32 output = slab.first_output + index % OUTPUT_CHUNKS * CHUNK_CHANNELS + slab.line;
            const u32 first = slab.first_input + unit % INPUT_CHUNKS * CHUNK_CHANNELS + slab.pair;
            const auto bits = [&](u32 input) -> u32 {
                // Loads that need no predicate are all under way together.
                const auto nearest = [&](int channel) { return smaller(slab.first_channel + channel, p.channels - 1); };
                const In loaded = weight(p, nearest(input), nearest(output), tap_y, unit / INPUT_CHUNKS);
                return loaded.bits & (slab.joins(p, input, output) ? ~0u : 0);
            };
            // Of a depthwise filter, a lane has one element at most.
            words[tap_y][unit][index % OUTPUT_CHUNKS] =
                GROUP == 1 ? bits(first + output % 2) << output % 2 * 16 : bits(first) | bits(first + 1) << 16;
        }
    }

    FN void multiply(RowSums& sums, const u32 (&inputs)[4], int tap_y, int unit) const {
        UNROLL
        for (int chunk = 0; chunk < OUTPUT_CHUNKS; chunk++) {
            if (unit + 1 < UNITS) {
                mma<In>(sums[chunk], inputs, words[tap_y][unit][chunk], words[tap_y][unit + 1][chunk]);
            } else {
                mma_m16n8k8<In>(sums[chunk], inputs[0], inputs[1], words[tap_y][unit][chunk]);
            }
        }
    }
};

// One chunk of one pixel of a region's outputs. Threads take the items of each pair of rows in turn.
struct Item {
    static constexpr int IN_PAIR_OF_ROWS = 2 * ROW_PIXELS * CHUNKS_IN_PIXEL / THREADS;

    u32 chunk;
    u32 pixel;  // It counts through both rows.
    int at[4];
    int channel;
    bool exists;

    FN Item(const Params& p, const Slab& slab, const int (&corner)[4], int index) {
        const u32 in_pair = index % IN_PAIR_OF_ROWS * THREADS + threadIdx.x;
        chunk = in_pair % CHUNKS_IN_PIXEL;
        pixel = in_pair / CHUNKS_IN_PIXEL;
        const int row = index / IN_PAIR_OF_ROWS * 2 + pixel / ROW_PIXELS;
        at[0] = corner[0] + pixel % ROW_PIXELS / B_ROW;
        at[1] = 0;
        at[2] = corner[2] + row;
        at[3] = corner[3] + pixel % B_ROW;
        channel = slab.first_channel + chunk * CHUNK_CHANNELS;
        exists = row < TILE_Y && channel < p.channels && p.epilogue.locate(at).valid;
    }
};

// Stores the pair of rows from `first_row` on. For each item with a NaN, it sets a bit of `spoilt` instead.
FN void store_rows(const Params& p, const Slab& slab, const int (&corner)[4], const RowSums (&sums)[TILE_Y],
                   int first_row, FinishedRows& buffer, u32& spoilt) {
    UNROLL
    for (int index = 0; index < smaller(2, TILE_Y - first_row) * OUTPUT_CHUNKS * 2; index++) {
        const int tile = index % 2;
        const int chunk = index / 2 % OUTPUT_CHUNKS;
        const int row = index / 2 / OUTPUT_CHUNKS;
        const f32* const own = &sums[first_row + row][chunk][2 * tile];
        Vector<f32, 4>& to = buffer.at(slab.pair / 4, slab.first_output / CHUNK_CHANNELS + chunk,
                                       row * ROW_PIXELS + tile * TILE_X + slab.line);
        store(&to[slab.pair % 4], Vector<f32, 2>{{own[0], own[1]}});
    }
    __syncthreads();

    UNROLL
    for (int nth = 0; nth < Item::IN_PAIR_OF_ROWS; nth++) {
        const int index = first_row / 2 * Item::IN_PAIR_OF_ROWS + nth;
        const Item item(p, slab, corner, index);
        const Vector<f32, 4> halves[2] = {buffer.at(0, item.chunk, item.pixel), buffer.at(1, item.chunk, item.pixel)};
        Vector<f32, CHUNK_CHANNELS> values;
        bool has_nan = false;
        UNROLL
        for (int i = 0; i < CHUNK_CHANNELS; i++) {
            values[i] = halves[i / 4][i % 4];
            has_nan |= values[i] != values[i];
        }
        spoilt |= u32(item.exists && has_nan) << index;
        if (item.exists && !has_nan) {
            p.epilogue.apply(values, p.epilogue.locate(item.at), item.channel);
        }
    }
}

// Sums one output straight from global memory, and stores it.
FN void sum_again(const Params& p, const int (&at)[4], int output) {
    f32 sum = 0;
    ROLLED
    for (int tap = 0; tap < TAPS_Y * TAPS_X; tap++) {
        const int y = input_of(p, 1, at[2], tap / TAPS_X);
        const int x = input_of(p, 2, at[3], tap % TAPS_X);
        f32 chain = 0;
        ROLLED
        for (int nth = 0; nth < GROUP && y >= 0 && x >= 0; nth++) {
            const int input = output / GROUP * GROUP + nth;
            const In pixel = *p.a.at(p.a.strides.row_offset({at[0], 0, y, x}), input);
            chain += widen(pixel) * widen(weight(p, input, output, tap / TAPS_X, tap % TAPS_X));
        }
        sum += chain;
    }
    p.epilogue.apply(Vector<f32, 1>{{sum}}, p.epilogue.locate(at), output);
}

KERNEL(narrow_groups, Regions, regions) {
    constexpr int ITEMS = ceil_div(TILE_Y, 2) * Item::IN_PAIR_OF_ROWS;
    static_assert(ITEMS <= 32, "a thread's items must fit one word of flags");
    const Params& p = regions.shared;
    auto& buffers = shared_memory<FinishedRows[2]>();
    u8* const stages = &shared_memory<u8>() + sizeof(buffers);
    const Slab slab(p);
    u32 offsets[UNIT_PAIRS];
    UNROLL
    for (int pair = 0; pair < UNIT_PAIRS; pair++) {
        offsets[pair] = slab.input_offset(slab.lane / 8 % 2, 2 * pair + slab.lane / 16);
    }
    Filter filter;
    wait_for_previous_kernel();

    const auto compute = [&](int region, const u8* stage) {
        int corner[4];
        regions.find_corner(region, corner);
        RowSums sums[TILE_Y] = {};
        u32 spoilt = 0;
        static_for<AxisY::FIRST, AxisY::LAST + 1>([&](auto y) {
            constexpr int INPUT = decltype(y)::value;
            UNROLL
            for (int pair = 0; pair < UNIT_PAIRS; pair++) {
                u32 inputs[4];
                load_matrices<false>(inputs, stage + offsets[pair] + (INPUT - AxisY::FIRST) * (A_ROW * PIXEL_BYTES));
                for_each_tap_at<INPUT>([&](int row, int tap) { filter.multiply(sums[row], inputs, tap, 2 * pair); });
            }
            for_each_tap_at<INPUT>([&](int row, int tap) {
                const bool is_complete = tap == (KIND == DATA ? 0 : TAPS_Y - 1);
                if (is_complete && (row % 2 == 1 || row == TILE_Y - 1)) {
                    store_rows(p, slab, corner, sums, row / 2 * 2, buffers[row / 2 % 2], spoilt);
                }
            });
        });
        ROLLED
        for (int value = 0; spoilt != 0 && value < ITEMS * CHUNK_CHANNELS; value++) {
            if (spoilt >> value / CHUNK_CHANNELS & 1) {
                const Item item(p, slab, corner, value / CHUNK_CHANNELS);
                sum_again(p, item.at, item.channel + value % CHUNK_CHANNELS);
            }
        }
    };
    for_each_region<true>(regions, stages, slab.first_channel, slab.part, [&] { filter.load(p, slab); }, compute);
}
