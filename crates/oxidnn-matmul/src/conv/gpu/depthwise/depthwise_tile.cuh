// The arithmetic of the depthwise kernels: one thread's tile, in registers, for all three passes.
//
// Tile     A thread owns VECTOR neighbouring channels of TILE_Y x TILE_X outputs. It reads each input pixel under the tile
//          once, and feeds it to every pair of an output and a tap that meets there. The pairs are known at compile
//          time, so strides and dilation cost nothing, and the strided data gradient multiplies no zeros.
// Filter   TAPS_Y x TAPS_X taps stay in registers while the thread goes from tile to tile.
// Weights  The same loop has the roles swapped: the tile holds dy, and the filter's registers accumulate. A block adds its
//          threads' sums, and depthwise_reduce.cu adds the blocks', both in a fixed order.
//
// Settings, besides those of depthwise_axis.cuh and totals.cuh
//   VECTOR                 The channels of a thread.
//   OVERHANGS_Y, _X        For WEIGHTS, whether a tile may hang over the edge of dy. It must multiply nothing there, since
//                          zero times a NaN would spoil taps that the NaN never meets.
//   PLANAR                 Whether rows are contiguous, as in NCHW. A block then has one channel.
//   OUTPUT_RUN             If PLANAR, the pixels of a row of the tile that move in one access.
#pragma once
#include "depthwise_axis.cuh"
#include "totals.cuh"

static_assert(!PLANAR || VECTOR == 1, "a planar thread has one channel");
static_assert(!PLANAR || !HAS_TOTALS, "totals are for channels-last outputs");
static_assert(PLANAR || OUTPUT_RUN == 1, "only contiguous rows move in runs");
static_assert(TILE_X % OUTPUT_RUN == 0, "a row of a tile must be whole runs");

// A thread's channels of one pixel or of one tap.
using Values = Vector<f32, VECTOR>;
using Tile = Values[TILE_Y][TILE_X];
// A row of the input under a tile, from AxisX::FIRST on.
using InputRow = Values[AxisX::INPUTS];

// It loads whole words, because the compiler would otherwise merge each 16-bit element with its zero separately.
template <int N = VECTOR>
FN Vector<f32, N> load_or_zero(const In* from, bool exists = true) {
    using Word = Either<sizeof(In) * N == 2, u16, u32>;
    constexpr int WORDS = sizeof(In) * N / sizeof(Word);
    Vector<Word, WORDS> words = {};
    if (exists) {
        words = load<Word, WORDS>(reinterpret_cast<const Word*>(from));
    }
    Vector<f32, N> values;
    UNROLL
    for (int v = 0; v < N; v++) {
        const u32 word = words[v * WORDS / N];
        const bool is_high_half = v % 2 == 1;
        if constexpr (same<In, f16>) {
            values[v] = widen(f16{u16(is_high_half ? word >> 16 : word)});
        } else if constexpr (same<In, bf16>) {
            values[v] = __uint_as_float(is_high_half ? word & 0xffff0000 : word << 16);
        } else {
            values[v] = __uint_as_float(word);
        }
    }
    return values;
}

// A thread's channels as the output holds them. A pair shares its conversion with the store.
template <int N, class Narrow = Out>
FN Values rounded(const Vector<f32, N>& values) {
    if constexpr (is_half<Narrow> && N == 2) {
        const u32 pair = round_pair<Narrow>(values[0], values[1]);
        return {{widen(Narrow{u16(pair)}), widen(Narrow{u16(pair >> 16)})}};
    } else {
        Values stored;
        UNROLL
        for (int v = 0; v < VECTOR; v++) {
            stored[v] = convert<f32>(convert<Narrow>(values[v]));
        }
        return stored;
    }
}

// One thread's place in the grid, and the filter that it keeps from tile to tile.
struct Worker {
    const Params& p;
    int lane;  // Its place along the channels.
    int slot;  // Its place among the tiles that the block works on at once.
    int slots;
    int first_channel;  // The block's first channel.
    int channel;
    int part;
    int pass;  // For WEIGHTS, which of the filter's rows or planes the block sums.
    Values filter[TAPS_Y][TAPS_X] = {};
    using ChannelTotals = Totals[VECTOR];
    ChannelTotals totals = {};

    FN explicit Worker(const Params& p) : p(p), lane(threadIdx.x), slots(p.lanes.divide(THREADS)) {
        int channel_block = blockIdx.x;
        pass = p.channel_blocks.take(channel_block);
        part = p.passes.take(pass);
        slot = p.lanes.take(lane);
        first_channel = channel_block * int(p.lanes.value) * VECTOR;
        channel = first_channel + lane * VECTOR;
    }

    FN bool active() const { return slot < slots && channel < p.channels; }

    // Whether there is an output at (i, j) of the tile whose first output is `at`.
    FN bool exists(const int (&at)[4], int i, int j) const {
        return at[2] + i < p.output_length[1] && at[3] + j < p.output_length[2];
    }

    FN void load_filter(int tap_z, int first_tap_y) {
        UNROLL
        for (int tap = 0; tap < TAPS_Y * TAPS_X; tap++) {
            const int r = tap / TAPS_X;
            const int s = tap % TAPS_X;
            const Offset offset = p.b.strides.row_offset({0, tap_z, first_tap_y + r, s});
            UNROLL
            for (int v = 0; v < VECTOR; v++) {
                filter[r][s][v] = convert<f32>(*p.b.at(offset, channel + v));
            }
        }
    }

    // `read_row(y, row)` must load the input's row at that distance from the tile's origin.
    template <class Read>
    FN void correlate(Tile& tile, const int (&at)[4], Read read_row) {
        const int rows = OVERHANGS_Y ? p.output_length[1] - at[2] : TILE_Y;
        const int columns = OVERHANGS_X ? p.output_length[2] - at[3] : TILE_X;
        static_for<AxisY::FIRST, AxisY::LAST + 1>([&](auto y) {
            InputRow inputs;
            read_row(y.value, inputs);
            static_for<0, TILE_Y>([&](auto i) {
                constexpr int r = AxisY::tap(decltype(i)::value, decltype(y)::value);
                if constexpr (r != AxisY::NO_TAP) {
                    if (i.value == 0 || i.value < rows) {
                        correlate_row(tile[i.value], columns, filter[r], inputs);
                    }
                }
            });
        });
    }

    static FN void correlate_row(Values* outputs, int columns, Values* taps, const Values* inputs) {
        UNROLL
        for (int s = 0; s < TAPS_X; s++) {
            UNROLL
            for (int j = 0; j < TILE_X; j++) {
                const int x = AxisX::input(j, s);
                if (x == AxisX::NO_INPUT || (j > 0 && j >= columns)) {
                    continue;
                }
                UNROLL
                for (int v = 0; v < VECTOR; v++) {
                    if constexpr (KIND == WEIGHTS) {
                        taps[s][v] += inputs[x - AxisX::FIRST][v] * outputs[j][v];
                    } else {
                        outputs[j][v] += inputs[x - AxisX::FIRST][v] * taps[s][v];
                    }
                }
            }
        }
    }

    // Runs the epilogue on the tile whose first output is `at`.
    FN void store_tile(const Tile& tile, const int (&at)[4]) {
        constexpr int OUTPUTS = TILE_Y * TILE_X;
        ChannelTotals of_tile;
        if (p.epilogue.beta == 0) {
            UNROLL
            for (int n = 0; n < OUTPUTS; n += OUTPUT_RUN) {
                store_run<false>(&tile[n / TILE_X][n % TILE_X], at, n / TILE_X, n % TILE_X, of_tile);
            }
        } else {
            // Blending is rare, so it goes through local memory and a loop that keeps the code short.
            Values spilled[OUTPUTS];
            UNROLL
            for (int n = 0; n < OUTPUTS; n++) {
                spilled[n] = tile[n / TILE_X][n % TILE_X];
            }
            ROLLED
            for (int n = 0; n < OUTPUTS; n += OUTPUT_RUN) {
                store_run<true>(&spilled[n], at, n / TILE_X, n % TILE_X, of_tile);
            }
        }
        if constexpr (HAS_TOTALS) {
            const int rows = smaller(TILE_Y, p.output_length[1] - at[2]);
            const int columns = smaller(TILE_X, p.output_length[2] - at[3]);
            UNROLL
            for (int v = 0; v < VECTOR; v++) {
                totals[v].end_run(of_tile[v], rows * columns);
            }
        }
    }

    // The epilogue's columns are the channels, or if PLANAR the pixels of a row.
    template <bool MAY_BLEND>
    FN void store_run(const Values* accumulators, const int (&at)[4], int i, int j, ChannelTotals& of_tile) {
        if (!exists(at, i, j)) {
            return;
        }
        Vector<f32, OUTPUT_RUN * VECTOR> run;
        UNROLL
        for (int n = 0; n < OUTPUT_RUN * VECTOR; n++) {
            run[n] = accumulators[n / VECTOR][n % VECTOR];
        }
        const Row row = p.epilogue.locate({at[0], at[1], at[2] + i, PLANAR ? channel : at[3] + j});
        run = p.epilogue.apply<MAY_BLEND>(run, row, PLANAR ? at[3] + j : channel);
        if constexpr (HAS_TOTALS) {
            const Values stored = rounded(run);
            UNROLL
            for (int v = 0; v < VECTOR; v++) {
                if (i == 0 && j == 0) {
                    of_tile[v] = totals[v].start_run(stored[v]);
                }
                of_tile[v].add(stored[v]);
            }
        }
    }

    // Every thread's sums for one row of the filter. The padding keeps the taps in different banks.
    using ReductionStorage = f32[TAPS_X][THREADS * VECTOR + 1];

    // Adds up the block's weight gradient, a row of the filter at a time, and stores it as a partial sum.
    FN void store_filter(ReductionStorage& sums) const {
        // If PLANAR, a whole warp has the same channel, so shuffles add its sums first.
        constexpr int SHUFFLED = PLANAR ? WARP : 1;
        const int block_channels = int(p.lanes.value) * VECTOR;
        UNROLL
        for (int r = 0; r < TAPS_Y; r++) {
            UNROLL
            for (int i = 0; i < TAPS_X * VECTOR; i++) {
                f32 sum = filter[r][i / VECTOR][i % VECTOR];
                UNROLL
                for (int mask = 1; mask < SHUFFLED; mask *= 2) {
                    sum += shuffle_xor(sum, mask);
                }
                sums[i / VECTOR][threadIdx.x * VECTOR + i % VECTOR] = sum;
            }
            __syncthreads();
            ROLLED
            for (int item = threadIdx.x; item < TAPS_X * block_channels; item += THREADS) {
                const int s = item / block_channels;
                const int c = item % block_channels;
                f32 total = 0;
#pragma unroll 4
                for (int other = 0; other < slots; other += SHUFFLED) {
                    total += sums[s][other * block_channels + c];
                }
                const i64 tap = ((part * p.passes.value + pass) * TAPS_Y + r) * TAPS_X + s;
                if (first_channel + c < p.channels) {
                    p.partials[tap * p.channels + first_channel + c] = total;
                }
            }
            __syncthreads();
        }
    }
};
