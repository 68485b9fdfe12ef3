// The arithmetic of the depthwise kernels: one thread's tile, in registers, for all three passes.
//
// Tile     A thread owns VECTOR neighbouring channels and TILE_Y x TILE_X outputs. It reads each source pixel under the
//          tile once, and feeds it to every (output, tap) that meets there. Which do is known at compile time, so strides
//          and dilation cost nothing, and the strided data gradient multiplies no zeros.
// Filter   TAPS_Y x TAPS_X taps stay in registers while the thread goes from tile to tile.
// Weights  The same loop with the roles turned: the filter's registers hold the sums. A block adds its threads' sums,
//          and depthwise_reduce.cu adds the blocks', both in a fixed order. Where a tile OVERHANGS the gradient it
//          multiplies nothing, since zero times a NaN would spoil taps that the NaN never meets.
// Planes   If PLANAR, the block has one channel, and a thread moves OUTPUT_RUN pixels of a row at once.
#pragma once
#include "depthwise.cuh"

// One axis of a tile. Sources are counted from the tile's origin, and may be negative for DATA.
template <int TILE, int TAPS, int STRIDE, int DILATION, int SHIFT> struct Axis {
    static constexpr int REACH = (TAPS - 1) * DILATION;
    static constexpr int FIRST = KIND == DATA ? -REACH / STRIDE : 0, LAST = KIND == DATA ? (TILE - 1 + SHIFT) / STRIDE : (TILE - 1) * STRIDE + REACH;
    static constexpr int SOURCES = LAST - FIRST + 1;

    // The tap that joins an output to a source, or -1.
    static FN constexpr int tap(int output, int source) {
        const int distance = KIND == DATA ? output + SHIFT - source * STRIDE : source - output * STRIDE;
        return distance >= 0 && distance <= REACH && distance % DILATION == 0 ? distance / DILATION : -1;
    }
    // The source that a tap of an output reads, or NONE.
    static constexpr int NONE = LAST + 1;
    static FN constexpr int source(int output, int tap) {
        const int distance = output + SHIFT - tap * DILATION;
        return KIND != DATA ? output * STRIDE + tap * DILATION : distance % STRIDE == 0 ? distance / STRIDE : NONE;
    }
    static FN int origin(int first_output, int pad) { return KIND == DATA ? (first_output + pad) / STRIDE : first_output * STRIDE - pad; }
};

// A loop whose index is a constant expression. Unlike an unrolled one, it never compiles the turns that do nothing.
template <int VALUE> struct Constant { static constexpr int value = VALUE; };
template <int FIRST, int END, class Body> FN void for_constants(Body body) {
    if constexpr (FIRST < END) body(Constant<FIRST>{}), for_constants<FIRST + 1, END>(body);
}

using Down = Axis<TILE_Y, TAPS_Y, STRIDE_Y, DILATION_Y, SHIFT_Y>;
using Across = Axis<TILE_X, TAPS_X, STRIDE_X, DILATION_X, SHIFT_X>;
using Values = Vector<f32, VECTOR>;

using Tile = Values[TILE_Y][TILE_X];
// A row of the source under a tile, from Across::FIRST on.
using Line = Values[Across::SOURCES];

// Through whole words, or the compiler would merge each half with its zero on its own.
template <int N = VECTOR> FN Vector<f32, N> load_or_zero(const In* from, bool exists = true) {
    using Word = Either<sizeof(In) * N == 2, u16, u32>;
    constexpr int WORDS = sizeof(In) * N / sizeof(Word);
    Vector<Word, WORDS> words = {};
    if (exists) words = load<Word, WORDS>(reinterpret_cast<const Word*>(from));
    Vector<f32, N> values;
    UNROLL for (int v = 0; v < N; v++) {
        const u32 word = words[v * WORDS / N];
        if constexpr (same<In, f16>) values[v] = widen(f16{u16(word >> v % 2 * 16)});
        else values[v] = __uint_as_float(same<In, f32> ? word : v % 2 ? word & 0xffff0000 : word << 16);
    }
    return values;
}

// What a thread does, and what it keeps from tile to tile.
struct Worker {
    const Params& p;
    int lane, slot, slots, first_channel, channel, part, pass;
    Values filter[TAPS_Y][TAPS_X] = {};

    FN explicit Worker(const Params& p) : p(p), lane(threadIdx.x), slots(p.lanes.divide(THREADS)) {
        int channel_block = blockIdx.x;
        pass = p.channel_blocks.take(channel_block);
        part = p.passes.take(pass), slot = p.lanes.take(lane);
        first_channel = channel_block * int(p.lanes.value) * VECTOR, channel = first_channel + lane * VECTOR;
    }

    FN bool active() const { return slot < slots && channel < p.channels; }
    FN bool exists(const int (&at)[4], int i, int j) const { return at[2] + i < p.target_length[1] && at[3] + j < p.target_length[2]; }

    FN void load_filter(int z, int y) {
        UNROLL for (int tap = 0; tap < TAPS_Y * TAPS_X; tap++) {
            const Offset offset = p.factor.strides.of({0, z, y + tap / TAPS_X, tap % TAPS_X});
            UNROLL for (int v = 0; v < VECTOR; v++) filter[tap / TAPS_X][tap % TAPS_X][v] = convert<f32>(*p.factor.at(offset, channel + v));
        }
    }

    // `read_line(y, line)` gives the source's row at that distance from the tile's origin.
    template <class Read> FN void correlate(Tile& tile, const int (&at)[4], Read read_line) {
        const int rows = OVERHANGS_Y ? p.target_length[1] - at[2] : TILE_Y, columns = OVERHANGS_X ? p.target_length[2] - at[3] : TILE_X;
        for_constants<Down::FIRST, Down::LAST + 1>([&](auto y) {
            Line line;
            read_line(y.value, line);
            for_constants<0, TILE_Y>([&](auto i) {
                constexpr int r = Down::tap(decltype(i)::value, decltype(y)::value);
                if constexpr (r >= 0)
                    if (i.value == 0 || i.value < rows) correlate_row(tile[i.value], columns, filter[r], line);
            });
        });
    }

    static FN void correlate_row(Values* outputs, int columns, Values* taps, const Values* line) {
        UNROLL for (int s = 0; s < TAPS_X; s++)
            UNROLL for (int j = 0; j < TILE_X; j++) {
                const int x = Across::source(j, s);
                if (x == Across::NONE || (j > 0 && j >= columns)) continue;
                UNROLL for (int v = 0; v < VECTOR; v++) {
                    if (KIND == WEIGHTS) taps[s][v] += line[x - Across::FIRST][v] * outputs[j][v];
                    else outputs[j][v] += line[x - Across::FIRST][v] * taps[s][v];
                }
            }
    }

    // Stores the tile whose first output is `at`. Blending is rare, so it goes through memory and a short loop.
    FN void store_tile(const Tile& tile, const int (&at)[4]) const {
        if (p.epilogue.beta == 0) {
            UNROLL for (int n = 0; n < TILE_Y * TILE_X; n += OUTPUT_RUN) store_run<false>(&tile[n / TILE_X][n % TILE_X], at, n / TILE_X, n % TILE_X);
        } else {
            Values kept[TILE_Y * TILE_X];
            UNROLL for (int n = 0; n < TILE_Y * TILE_X; n++) kept[n] = tile[n / TILE_X][n % TILE_X];
            ROLLED for (int n = 0; n < TILE_Y * TILE_X; n += OUTPUT_RUN) store_run<true>(&kept[n], at, n / TILE_X, n % TILE_X);
        }
    }

    // The epilogue's columns are the channels, or if PLANAR the pixels of a row.
    template <bool MAY_BLEND> FN void store_run(const Values* sums, const int (&at)[4], int i, int j) const {
        if (!exists(at, i, j)) return;
        Vector<f32, OUTPUT_RUN * VECTOR> run;
        UNROLL for (int n = 0; n < OUTPUT_RUN * VECTOR; n++) run[n] = sums[n / VECTOR][n % VECTOR];
        const Row row = p.epilogue.locate({at[0], at[1], at[2] + i, PLANAR ? channel : at[3] + j});
        p.epilogue.finish<MAY_BLEND>(run, row, PLANAR ? at[3] + j : channel);
    }

    // Adds up the block's weight gradient, a row of the filter at a time.
    using RowSums = f32[TAPS_X][THREADS * VECTOR + 1];
    FN void store_filter(RowSums& sums) const {
        // The threads whose sums shuffles add first.
        constexpr int TEAM = PLANAR ? WARP : 1;
        const int width = int(p.lanes.value) * VECTOR;
        UNROLL for (int r = 0; r < TAPS_Y; r++) {
            UNROLL for (int i = 0; i < TAPS_X * VECTOR; i++) {
                f32 sum = filter[r][i / VECTOR][i % VECTOR];
                UNROLL for (int mask = 1; mask < TEAM; mask *= 2) sum += shuffle_xor(sum, mask);
                sums[i / VECTOR][threadIdx.x * VECTOR + i % VECTOR] = sum;
            }
            __syncthreads();
            ROLLED for (int item = threadIdx.x; item < TAPS_X * width; item += THREADS) {
                const int s = item / width, c = item % width;
                f32 total = 0;
                _Pragma("unroll 4") for (int other = 0; other < slots; other += TEAM) total += sums[s][other * width + c];
                const i64 tap = ((part * p.passes.value + pass) * TAPS_Y + r) * TAPS_X + s;
                if (first_channel + c < p.channels) p.partials[tap * p.channels + first_channel + c] = total;
            }
            __syncthreads();
        }
    }
};
