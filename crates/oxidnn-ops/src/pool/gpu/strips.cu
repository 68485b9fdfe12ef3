// Pooling with a window of up to 5 x 5 and strides of up to 3, and its gradient.
//
// Work     A thread takes a strip of ROWS cells, one above the other, in V neighbouring channels. Going forward a cell is
//          an output; going backward it is the STRIDE_H x STRIDE_W elements of dx from one window's start to the next.
//          Threads lie in memory order, so either layout is coalesced. With PAIRED, rows of x move two elements at a time.
// Traffic  DRAM: each tensor once. A strip loads each of its rows once, all before it needs any; the columns that it
//          shares with its neighbours come from L1.
// Order    Each result is made by one thread: results repeat bit for bit.
// Needs    Offsets below 2^31, and an element in every window (checked in strips.rs).
#include "prelude.cuh"

using Name = Either<present<Index>, Index, u8>;

// Unsigned, since the offsets of elements in the padding, which are never used, may wrap.
struct Strides { u32 sample, channel, row, column; };

struct Params {
    T *image, *pooled;
    Name* indices;
    Divisor inner_channels, columns, strips, outer_channels;
    Strides image_strides, pooled_strides, index_strides;
    int height, width, pooled_height, pooled_width, counted_height, counted_width, count;
};

// A thread's first cell.
struct Strip {
    int sample, channel, row, column;

    FN Strip(const Params& p, int inner) {
        column = p.inner_channels.take(inner);
        row = p.columns.take(column);
        channel = p.strips.take(row);
        sample = p.outer_channels.take(channel);
        channel = (channel + inner) * V;
        row *= ROWS;
    }

    // The element `right` columns on from (h, w). In a contiguous row that step is free: it is part of the instruction.
    template <class Element> FN Element* at(Element* tensor, const Strides& strides, int h, int w, int right = 0) const {
        const u32 row_start = sample * strides.sample + channel * strides.channel + h * strides.row;
        return CONTIGUOUS_ROWS ? tensor + int(row_start + w) + right : tensor + (row_start + (w + right) * strides.column);
    }
};

// The reciprocal of what a mean divides by on one axis.
template <int WINDOW> FN f32 share(int start, int counted_end) {
    const int count = smaller(start + WINDOW, counted_end) - (COUNTS_PADDING ? start : larger(start, 0));
    f32 share = 1;
    UNROLL for (int n = 2; n <= WINDOW; n++) share = count == n ? 1.0f / n : share;
    return share;
}

// An index is `first_name + tap row * name_pitch + tap column`.
FN int name_pitch(const Params& p) { return NAMES_BY_IMAGE ? p.width : WINDOW_W; }
FN int first_name(const Params& p, int top, int left) { return NAMES_BY_IMAGE ? top * p.width + left : 0; }

// N aligned neighbours as they are stored, or N times `otherwise`.
template <int N, class Element> FN Vector<Element, N> load_if(bool inside, const Element* from, Element otherwise) {
    Vector<Element, N> values;
    UNROLL for (int i = 0; i < N; i++) values[i] = otherwise;
    if (inside) values = *reinterpret_cast<const Vector<Element, N>*>(from);
    return values;
}

#if BACKWARD

// The windows that reach into a cell start this many cells before it, and after it.
constexpr int ABOVE = (WINDOW_H - 1 - PAD_H) / STRIDE_H, BELOW = (STRIDE_H - 1 + PAD_H) / STRIDE_H;
constexpr int LEFT = (WINDOW_W - 1 - PAD_W) / STRIDE_W, RIGHT = (STRIDE_W - 1 + PAD_W) / STRIDE_W;
constexpr int DOWN = ABOVE + ROWS + BELOW, ACROSS = LEFT + 1 + RIGHT;

KERNEL(strips_backward, Params, p) {
    wait_for_previous_kernel();
    const u32 thread = blockIdx.x * THREADS + threadIdx.x;
    if (thread >= u32(p.count)) return;
    const Strip strip(p, thread);

    Vector<T, V> dy[DOWN][ACROSS];
    Vector<Name, V> names[DOWN][ACROSS] = {};
    UNROLL for (int i = 0; i < DOWN; i++) UNROLL for (int j = 0; j < ACROSS; j++) {
        const int h = strip.row + i - ABOVE, w = strip.column + j - LEFT;
        const bool inside = u32(h) < u32(p.pooled_height) && u32(w) < u32(p.pooled_width);
        dy[i][j] = load_if<V>(inside, strip.at(p.pooled, p.pooled_strides, h, strip.column, j - LEFT), T{});
        if (IS_MAX) names[i][j] = load_if<V>(inside, strip.at(p.indices, p.index_strides, h, strip.column, j - LEFT), Name{});
    }

    UNROLL for (int row = 0; row < ROWS * STRIDE_H; row++) {
        Vector<f32, V> sums[STRIDE_W] = {};
        UNROLL for (int i = 0; i < DOWN; i++) {
            const int top = (strip.row + i - ABOVE) * STRIDE_H - PAD_H, tap_h = row + PAD_H - (i - ABOVE) * STRIDE_H;
            if (tap_h < 0 || tap_h >= WINDOW_H) continue;
            UNROLL for (int column = 0; column < STRIDE_W; column++) UNROLL for (int v = 0; v < V; v++) {
                // A mean's sum along a row of dy is the same for every row of dx, and so is made once.
                f32 across = 0;
                UNROLL for (int j = 0; j < ACROSS; j++) {
                    const int left = (strip.column + j - LEFT) * STRIDE_W - PAD_W;
                    const int tap_w = column + PAD_W - (j - LEFT) * STRIDE_W;
                    if (tap_w < 0 || tap_w >= WINDOW_W) continue;
                    const int name = first_name(p, top, left) + tap_h * name_pitch(p) + tap_w;
                    if (!IS_MAX) across += share<WINDOW_W>(left, p.counted_width) * convert<f32>(dy[i][j][v]);
                    else if (int(names[i][j][v]) == name) sums[column][v] += convert<f32>(dy[i][j][v]);
                }
                if (!IS_MAX) sums[column][v] += share<WINDOW_H>(top, p.counted_height) * across;
            }
        }
        const int h = strip.row * STRIDE_H + row, w = strip.column * STRIDE_W;
        if (h >= p.height) return;
#if PAIRED
        store(strip.at(p.image, p.image_strides, h, w), Vector<f32, 2>{{sums[0][0], sums[1][0]}});
#else
        UNROLL for (int column = 0; column < STRIDE_W; column++)
            if (w + column < p.width) store(strip.at(p.image, p.image_strides, h, w, column), sums[column]);
#endif
    }
}

#else

constexpr int DOWN = (ROWS - 1) * STRIDE_H + WINDOW_H;

// What some of a window's taps give.
struct Partial {
    f32 value;
    int name;

    // Keeps the first of equal maxima and the last NaN, as PyTorch does.
    FN void take(f32 next, int next_name) {
        if (!IS_MAX) value += next;
        else if (next > value || next != next) value = next, name = next_name;
    }
};

KERNEL(strips_forward, Params, p) {
    wait_for_previous_kernel();
    const u32 thread = blockIdx.x * THREADS + threadIdx.x;
    if (thread >= u32(p.count)) return;
    const Strip strip(p, thread);
    const int top = strip.row * STRIDE_H - PAD_H, left = strip.column * STRIDE_W - PAD_W;

    const T padding = convert<T>(IS_MAX ? __uint_as_float(0xff800000) : 0.0f);
    Vector<T, V> x[DOWN][WINDOW_W];
    UNROLL for (int i = 0; i < DOWN; i++) UNROLL for (int j = 0; j < WINDOW_W; j++) {
        const bool inside = u32(top + i) < u32(p.height) && u32(left + j) < u32(p.width);
        const T* from = strip.at(p.image, p.image_strides, top + i, left, j);
        const bool is_even = (j + PAD_W) % 2 == 0;
        if (PAIRED && is_even && j + 1 < WINDOW_W) {
            const auto pair = load_if<2>(inside, from, padding);
            x[i][j][0] = pair[0], x[i][(j + 1) % WINDOW_W][0] = pair[1];
        } else if (!PAIRED || is_even || j == 0) {
            x[i][j] = load_if<V>(inside, from, padding);
        }
    }

    // Along each row first, since windows share rows. A name starts as that of the first real tap, in case all are -inf.
    Partial across[DOWN][V];
    UNROLL for (int i = 0; i < DOWN; i++) UNROLL for (int v = 0; v < V; v++) {
        across[i][v] = {convert<f32>(x[i][0][v]), larger(-left, 0)};
        UNROLL for (int j = 1; j < WINDOW_W; j++) across[i][v].take(convert<f32>(x[i][j][v]), j);
    }
    UNROLL for (int row = 0; row < ROWS; row++) {
        const int h = strip.row + row, first = row * STRIDE_H;
        if (h >= p.pooled_height) return;
        const f32 weight = share<WINDOW_H>(top + first, p.counted_height) * share<WINDOW_W>(left, p.counted_width);
        Vector<f32, V> values;
        Vector<int, V> names;
        UNROLL for (int v = 0; v < V; v++) {
            Partial whole = across[first][v];
            if (first < PAD_H) whole.name += larger(-top - first, 0) * name_pitch(p);
            UNROLL for (int i = 1; i < WINDOW_H; i++)
                whole.take(across[first + i][v].value, across[first + i][v].name + i * name_pitch(p));
            values[v] = IS_MAX ? whole.value : weight * whole.value;
            names[v] = whole.name + first_name(p, top + first, left);
        }
        store(strip.at(p.pooled, p.pooled_strides, h, strip.column), values);
        if (present<Index>) store(strip.at(p.indices, p.index_strides, h, strip.column), names);
    }
}

#endif
