// Pooling with a window of up to 5 x 5 and strides of up to 3, and its gradient.
//
// Work     A thread takes a strip of ROWS cells, one above the other, in VECTOR neighbouring channels. Going forward a
//          cell is an output. Going backward it is the STRIDE_H x STRIDE_W elements of dx from one window's start to
//          the next. Threads are in memory order, so either layout is coalesced.
// Traffic  Each tensor crosses DRAM once. A strip loads each of its rows once, and all of them before it needs any.
//          The columns that it shares with its neighbours come from L1.
// Order    One thread makes each result, so results repeat bit for bit.
// Needs    Offsets must be below 2^31, and every window must hold an element. strips.rs checks both.
//
// Settings, from strips.rs:
//   T, Index            The type of the tensors, and that of the indices of the maxima or Absent.
//   BACKWARD            Whether this is the gradient.
//   IS_MAX              Whether it takes maxima, rather than means.
//   COUNTS_PADDING      Whether a mean's divisor counts the padding.
//   INDEXES_IMAGE       Whether an index counts through the image, rather than through the window.
//   WINDOW_H, WINDOW_W  The window's size.
//   STRIDE_H, STRIDE_W  The distance between windows.
//   PAD_H, PAD_W        The padding before the image.
//   ROWS, VECTOR        A thread's cells and channels.
//   PAIRED              Whether the rows of x or dx move two elements at a time.
//   CONTIGUOUS_ROWS     Whether the stride along a row is 1 in every tensor.
#include "prelude.cuh"

static_assert(!PAIRED || (VECTOR == 1 && STRIDE_W == 2), "a pair is the two columns of one channel between windows");

using StoredIndex = Either<present<Index>, Index, u8>;

// These are unsigned, since the offsets of elements in the padding, which are never used, may wrap.
struct Strides {
    u32 sample;
    u32 channel;
    u32 row;
    u32 column;
};

// Mirrors strips.rs.
struct Params {
    T* image;   // x or dx.
    T* pooled;  // y or dy.
    StoredIndex* indices;
    Divisor inner_channels;
    Divisor columns;
    Divisor strips;
    Divisor outer_channels;
    Strides image_strides;
    Strides pooled_strides;
    Strides index_strides;
    int height;
    int width;
    int pooled_height;
    int pooled_width;
    int counted_height;
    int counted_width;
    int count;
};

// A thread's first cell.
struct Strip {
    int sample;
    int channel;
    int row;
    int column;

    FN Strip(const Params& p, int inner) {
        column = p.inner_channels.take(inner);
        row = p.columns.take(column);
        channel = p.strips.take(row);
        sample = p.outer_channels.take(channel);
        channel = (channel + inner) * VECTOR;
        row *= ROWS;
    }

    // The element `right` columns on from (h, w). In a contiguous row that step is free: it is part of the instruction.
    template <class Element>
    FN Element* at(Element* tensor, const Strides& strides, int h, int w, int right = 0) const {
        const u32 row_start = sample * strides.sample + channel * strides.channel + h * strides.row;
        if constexpr (CONTIGUOUS_ROWS) {
            return tensor + int(row_start + w) + right;
        } else {
            return tensor + (row_start + (w + right) * strides.column);
        }
    }
};

// The reciprocal of what a mean divides by on one axis. Selecting among constants is cheaper than dividing.
template <int WINDOW>
FN f32 share(int start, int counted_end) {
    const int count = smaller(start + WINDOW, counted_end) - (COUNTS_PADDING ? start : larger(start, 0));
    f32 share = 1;
    UNROLL
    for (int n = 2; n <= WINDOW; n++) {
        share = count == n ? 1.0f / n : share;
    }
    return share;
}

// The index of a maximum is `first_index + tap_h * index_pitch + tap_w`.
FN int index_pitch(const Params& p) { return INDEXES_IMAGE ? p.width : WINDOW_W; }
FN int first_index(const Params& p, int top, int left) { return INDEXES_IMAGE ? top * p.width + left : 0; }

// N aligned neighbours as they are stored, or N times `otherwise`.
template <int N, class Element>
FN Vector<Element, N> load_if(bool inside, const Element* from, Element otherwise) {
    Vector<Element, N> values;
    UNROLL
    for (int i = 0; i < N; i++) {
        values[i] = otherwise;
    }
    if (inside) {
        values = *reinterpret_cast<const Vector<Element, N>*>(from);
    }
    return values;
}

#if BACKWARD

// The windows that reach into a cell start this many cells before it, and after it.
constexpr int ABOVE = (WINDOW_H - 1 - PAD_H) / STRIDE_H;
constexpr int BELOW = (STRIDE_H - 1 + PAD_H) / STRIDE_H;
constexpr int LEFT = (WINDOW_W - 1 - PAD_W) / STRIDE_W;
constexpr int RIGHT = (STRIDE_W - 1 + PAD_W) / STRIDE_W;
// The patch of dy that a strip needs.
constexpr int PATCH_H = ABOVE + ROWS + BELOW;
constexpr int PATCH_W = LEFT + 1 + RIGHT;

KERNEL(strips_backward, Params, p) {
    wait_for_previous_kernel();
    const u32 thread = blockIdx.x * THREADS + threadIdx.x;
    if (thread >= u32(p.count)) {
        return;
    }
    const Strip strip(p, thread);

    Vector<T, VECTOR> dy[PATCH_H][PATCH_W];
    Vector<StoredIndex, VECTOR> indices[PATCH_H][PATCH_W] = {};
    UNROLL
    for (int i = 0; i < PATCH_H; i++) {
        UNROLL
        for (int j = 0; j < PATCH_W; j++) {
            const int h = strip.row + i - ABOVE;
            const int w = strip.column + j - LEFT;
            const bool inside = u32(h) < u32(p.pooled_height) && u32(w) < u32(p.pooled_width);
            dy[i][j] = load_if<VECTOR>(inside, strip.at(p.pooled, p.pooled_strides, h, strip.column, j - LEFT), T{});
            if constexpr (IS_MAX) {
                indices[i][j] = load_if<VECTOR>(inside, strip.at(p.indices, p.index_strides, h, strip.column, j - LEFT),
                                                StoredIndex{});
            }
        }
    }

    UNROLL
    for (int row = 0; row < ROWS * STRIDE_H; row++) {
        Vector<f32, VECTOR> sums[STRIDE_W] = {};
        UNROLL
        for (int i = 0; i < PATCH_H; i++) {
            const int top = (strip.row + i - ABOVE) * STRIDE_H - PAD_H;
            const int tap_h = row + PAD_H - (i - ABOVE) * STRIDE_H;
            if (tap_h < 0 || tap_h >= WINDOW_H) {
                continue;
            }
            UNROLL
            for (int column = 0; column < STRIDE_W; column++) {
                UNROLL
                for (int v = 0; v < VECTOR; v++) {
                    // A mean's sum along a row of dy is the same for every row of dx, and so is made once.
                    f32 across = 0;
                    UNROLL
                    for (int j = 0; j < PATCH_W; j++) {
                        const int left = (strip.column + j - LEFT) * STRIDE_W - PAD_W;
                        const int tap_w = column + PAD_W - (j - LEFT) * STRIDE_W;
                        if (tap_w < 0 || tap_w >= WINDOW_W) {
                            continue;
                        }
                        const int index = first_index(p, top, left) + tap_h * index_pitch(p) + tap_w;
                        if constexpr (!IS_MAX) {
                            across += share<WINDOW_W>(left, p.counted_width) * convert<f32>(dy[i][j][v]);
                        } else if (int(indices[i][j][v]) == index) {
                            sums[column][v] += convert<f32>(dy[i][j][v]);
                        }
                    }
                    if constexpr (!IS_MAX) {
                        sums[column][v] += share<WINDOW_H>(top, p.counted_height) * across;
                    }
                }
            }
        }
        const int h = strip.row * STRIDE_H + row;
        const int w = strip.column * STRIDE_W;
        if (h >= p.height) {
            return;
        }
        if constexpr (PAIRED) {
            store(strip.at(p.image, p.image_strides, h, w), Vector<f32, 2>{{sums[0][0], sums[STRIDE_W - 1][0]}});
        } else {
            UNROLL
            for (int column = 0; column < STRIDE_W; column++) {
                if (w + column < p.width) {
                    store(strip.at(p.image, p.image_strides, h, w, column), sums[column]);
                }
            }
        }
    }
}

#else

// The rows of x that a strip needs.
constexpr int PATCH_H = (ROWS - 1) * STRIDE_H + WINDOW_H;

// What some of a window's taps give.
struct Partial {
    f32 value;
    int index;

    // Keeps the first of equal maxima and the last NaN, as PyTorch does.
    FN void take(f32 next, int next_index) {
        if constexpr (!IS_MAX) {
            value += next;
        } else if (next > value || next != next) {
            value = next;
            index = next_index;
        }
    }
};

KERNEL(strips_forward, Params, p) {
    wait_for_previous_kernel();
    const u32 thread = blockIdx.x * THREADS + threadIdx.x;
    if (thread >= u32(p.count)) {
        return;
    }
    const Strip strip(p, thread);
    const int top = strip.row * STRIDE_H - PAD_H;
    const int left = strip.column * STRIDE_W - PAD_W;

    const f32 minus_infinity = __uint_as_float(0xff800000);
    const T padding = convert<T>(IS_MAX ? minus_infinity : 0.0f);
    Vector<T, VECTOR> x[PATCH_H][WINDOW_W];
    UNROLL
    for (int i = 0; i < PATCH_H; i++) {
        UNROLL
        for (int j = 0; j < WINDOW_W; j++) {
            const bool inside = u32(top + i) < u32(p.height) && u32(left + j) < u32(p.width);
            const T* from = strip.at(p.image, p.image_strides, top + i, left, j);
            const bool is_even = (j + PAD_W) % 2 == 0;
            if (PAIRED && is_even && j + 1 < WINDOW_W) {
                const auto pair = load_if<2>(inside, from, padding);
                x[i][j][0] = pair[0];
                x[i][(j + 1) % WINDOW_W][0] = pair[1];
            } else if (!PAIRED || is_even || j == 0) {
                x[i][j] = load_if<VECTOR>(inside, from, padding);
            }
        }
    }

    // Reduce along each row first, since windows share rows. An index starts as that of the first real tap, in case all
    // the values are minus infinity.
    Partial across[PATCH_H][VECTOR];
    UNROLL
    for (int i = 0; i < PATCH_H; i++) {
        UNROLL
        for (int v = 0; v < VECTOR; v++) {
            across[i][v] = {convert<f32>(x[i][0][v]), larger(-left, 0)};
            UNROLL
            for (int j = 1; j < WINDOW_W; j++) {
                across[i][v].take(convert<f32>(x[i][j][v]), j);
            }
        }
    }
    UNROLL
    for (int row = 0; row < ROWS; row++) {
        const int h = strip.row + row;
        const int first = row * STRIDE_H;
        if (h >= p.pooled_height) {
            return;
        }
        const f32 weight = share<WINDOW_H>(top + first, p.counted_height) * share<WINDOW_W>(left, p.counted_width);
        Vector<f32, VECTOR> values;
        Vector<int, VECTOR> indices;
        UNROLL
        for (int v = 0; v < VECTOR; v++) {
            Partial whole = across[first][v];
            if (first < PAD_H) {
                whole.index += larger(-top - first, 0) * index_pitch(p);
            }
            UNROLL
            for (int i = 1; i < WINDOW_H; i++) {
                whole.take(across[first + i][v].value, across[first + i][v].index + i * index_pitch(p));
            }
            values[v] = IS_MAX ? whole.value : weight * whole.value;
            indices[v] = whole.index + first_index(p, top + first, left);
        }
        store(strip.at(p.pooled, p.pooled_strides, h, strip.column), values);
        if constexpr (present<Index>) {
            store(strip.at(p.indices, p.index_strides, h, strip.column), indices);
        }
    }
}

#endif
