// Any pooling over up to three axes, and its gradient.
//
// Work     A thread takes VECTOR neighbouring channels of one element of the result, in memory order. Going forward, a
//          group of threads may share a window's rows and columns. Going backward, a thread gathers from the windows that
//          hold its element.
// Traffic  Each tensor crosses DRAM once. Windows that overlap meet in the caches.
// Sums     A group adds its threads' sums in a tree.
// Order    The launch fixes the order of every sum, so results repeat bit for bit.
//
// Settings, from windows.rs:
//   T          The type of the tensors.
//   VECTOR     The channels of a thread.
//   BACKWARD   Whether this is the gradient.
//   IS_MAX     Whether it takes maxima, rather than means.
//   IS_PLAIN   Whether all windows are evenly spaced and undilated, so that finding a tap takes no division.
//   IN_FLIGHT  The taps of a row that a thread loads at a time, or going backward the windows of a row.
//   LONG_SUMS  Whether a thread has so many terms that it must carry its sums after every LONGEST_CHAIN.
#include "prelude.cuh"

// Mirrors `PoolMode`.
enum Mode { MAX, AVERAGE, AVERAGE_WITH_PADDING };
constexpr int NO_ELEMENT = -1;

// The fields mirror windows.rs, and the methods axis.rs. Adaptive pooling has `uneven` windows.
struct Axis {
    Divisor written;
    Divisor size;
    Divisor stride;
    Divisor dilation;
    int input;
    int output;
    int pad_before;
    int padded_end;
    int uneven;
    int index_pitch;

    FN bool is_uneven() const { return !IS_PLAIN && uneven; }

    // The first position of the `at`-th window, and the position that its taps stay below.
    FN int start(int at) const {
        return is_uneven() ? int(i64(at) * input / output) : at * int(stride.value) - pad_before;
    }
    FN int end(int at) const { return is_uneven() ? int(ceil_div<i64>(i64(at + 1) * input, output)) : input; }

    // How many taps are less than `distance` from a window's start.
    FN int taps_within(int distance) const {
        const int positions = larger(distance, 0);
        return smaller(IS_PLAIN ? positions : dilation.divide(positions + int(dilation.value) - 1), int(size.value));
    }

    // This axis's factor of what the `at`-th mean divides by.
    FN int divisor(int at, int mode) const {
        if (is_uneven()) {
            return end(at) - start(at);
        }
        if (mode == AVERAGE_WITH_PADDING) {
            return larger(taps_within(padded_end - start(at)), 1);
        }
        return larger(taps_within(input - start(at)) - taps_within(-start(at)), 1);
    }
};

struct Params {
    T* image;   // x or dx.
    T* pooled;  // y or dy.
    u8* indices;
    i64 image_strides[5];
    i64 pooled_strides[5];
    i64 index_strides[5];
    Axis axes[3];
    Divisor inner_channels;
    Divisor outer_channels;
    i64 count;
    int group_threads;
    int column_threads;  // A power of two.
    int mode;
    int index_bytes;
    int indexes_image;
};

// An element of the result.
struct Place {
    i64 sample;
    i64 channel;
    int at[3];

    template <class Integer>
    FN void find(const Params& p, Integer rest) {
        Integer inner = rest;
        rest = p.inner_channels.take(inner);
        UNROLL
        for (int axis = 2; axis >= 0; axis--) {
            const Integer quotient = p.axes[axis].written.take(rest);
            at[axis] = rest;
            rest = quotient;
        }
        sample = p.outer_channels.take(rest);
        channel = (inner + rest) * VECTOR;
    }

    FN Place(const Params& p, i64 result) {
        const bool needs_64_bits = p.count >> 31;
        if (needs_64_bits) {
            find(p, result);
        } else {
            find(p, int(result));
        }
    }

    FN i64 offset(const i64* strides, int d, int h, int w) const {
        return sample * strides[0] + channel * strides[1] + d * strides[2] + h * strides[3] + w * strides[4];
    }
    FN i64 offset(const i64* strides) const { return offset(strides, at[0], at[1], at[2]); }
};

// The totals behind a thread's chains of additions.
struct Totals {
    Vector<f32, VECTOR> totals = {};

    FN void carry_from(Vector<f32, VECTOR>& chains) {
        UNROLL
        for (int v = 0; v < VECTOR; v++) {
            carry(totals[v], chains[v]);
        }
    }

    FN void add_to(Vector<f32, VECTOR>& chains) const {
        UNROLL
        for (int v = 0; v < VECTOR; v++) {
            chains[v] += totals[v];
        }
    }
};

#if BACKWARD

FN Vector<int, VECTOR> load_indices(const Params& p, i64 offset) {
    if (p.index_bytes == 1) {
        return load<int, VECTOR>(p.indices + offset);
    }
    if (p.index_bytes == 2) {
        return load<int, VECTOR>(reinterpret_cast<const u16*>(p.indices) + offset);
    }
    if (p.index_bytes == 4) {
        return load<int, VECTOR>(reinterpret_cast<const u32*>(p.indices) + offset);
    }
    return load<int, VECTOR>(reinterpret_cast<const u64*>(p.indices) + offset);
}

// Calls `visit(output, index, divisor)` for each output that has a tap at `position`, AT_ONCE at a time.
template <int AT_ONCE = 1, class Visit>
FN void for_each_window(const Params& p, const Axis& axis, int position, Visit visit) {
    const int padded = position + axis.pad_before;
    const int reach = int((axis.size.value - 1) * axis.dilation.value);
    int first = axis.stride.divide(larger(padded - reach, 0) + int(axis.stride.value) - 1);
    int end = smaller(axis.stride.divide(padded) + 1, axis.output);
    if (axis.is_uneven()) {
        first = int(i64(position) * axis.output / axis.input);
        end = int(ceil_div<i64>(i64(position + 1) * axis.output, axis.input));
    }
#pragma unroll AT_ONCE
    for (int at = first; at < end; at++) {
        int past_tap = position - axis.start(at);
        const int tap = IS_PLAIN ? past_tap : axis.dilation.take(past_tap);
        if (!IS_PLAIN && past_tap != 0) {
            continue;
        }
        visit(at, (p.indexes_image ? position : tap) * axis.index_pitch, IS_MAX ? 1 : axis.divisor(at, p.mode));
    }
}

KERNEL(pool_backward, Params, p) {
    wait_for_previous_kernel();
    const i64 result = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (result >= p.count) {
        return;
    }
    const Place place(p, result);
    Vector<f32, VECTOR> sums = {};
    Totals totals;
    u32 terms = 0;
    for_each_window(p, p.axes[0], place.at[0], [&](int d, int d_index, int d_divisor) {
        for_each_window(p, p.axes[1], place.at[1], [&](int h, int h_index, int h_divisor) {
            for_each_window<IN_FLIGHT>(p, p.axes[2], place.at[2], [&](int w, int w_index, int w_divisor) {
                const auto dy = load<f32, VECTOR>(p.pooled + place.offset(p.pooled_strides, d, h, w));
                if constexpr (IS_MAX) {
                    const auto indices = load_indices(p, place.offset(p.index_strides, d, h, w));
                    UNROLL
                    for (int v = 0; v < VECTOR; v++) {
                        sums[v] += indices[v] == d_index + h_index + w_index ? dy[v] : 0;
                    }
                } else {
                    const f32 share = fast_reciprocal(f32(d_divisor * h_divisor * w_divisor));
                    UNROLL
                    for (int v = 0; v < VECTOR; v++) {
                        sums[v] += share * dy[v];
                    }
                }
                if constexpr (LONG_SUMS) {
                    terms++;
                    if (terms % LONGEST_CHAIN == 0) {
                        totals.carry_from(sums);
                    }
                }
            });
        });
    });
    if constexpr (LONG_SUMS) {
        totals.add_to(sums);
    }
    store(p.image + place.offset(p.image_strides), sums);
}

#else

// What some of a window's taps give.
struct Partial {
    Vector<f32, VECTOR> values;
    Vector<int, VECTOR> indices;

    // Keeps the first of equal maxima and the last NaN, as PyTorch does, in whichever order they come.
    FN void take(int v, f32 value, int index) {
        if (!IS_MAX) {
            values[v] += value;
            return;
        }
        const bool wins = value != value ? values[v] == values[v] || index > indices[v]
                                         : value > values[v] || (value == values[v] && u32(index) < u32(indices[v]));
        if (wins) {
            values[v] = value;
            indices[v] = index;
        }
    }
};

// The taps of a window along one axis that are in the input.
struct Taps {
    int start;  // The position of tap 0.
    int first;
    int end;

    FN Taps(const Axis& axis, int at)
        : start(axis.start(at)), first(axis.taps_within(-start)), end(axis.taps_within(axis.end(at) - start)) {}

    FN bool has(int tap) const { return first <= tap && tap < end; }
};

// Takes the taps of the thread with this `rank` in its group. Only a row's start needs more than an addition to find.
FN Partial take_taps(const Params& p, const Place& place, int rank) {
    const Axis& depth = p.axes[0];
    const Axis& height = p.axes[1];
    const Axis& width = p.axes[2];
    const Taps planes(depth, place.at[0]);
    const Taps rows(height, place.at[1]);
    const Taps columns(width, place.at[2]);
    const int column_bits = __ffs(p.column_threads) - 1;
    const int first_column = columns.first + (rank & (p.column_threads - 1));
    // Positions are unsigned, since that of a tap beyond the row, which is never used, may wrap.
    const u32 dilation = width.dilation.value;
    const u32 first_position = columns.start + first_column * dilation;
    const i64 column_step = i64(p.column_threads) * dilation * p.image_strides[4];
    const u32 index_step = p.column_threads * (p.indexes_image ? dilation : 1);

    Partial partial;
    UNROLL
    for (int v = 0; v < VECTOR; v++) {
        partial.values[v] = IS_MAX ? __uint_as_float(0xff800000) : 0;
        partial.indices[v] = NO_ELEMENT;
    }
    Totals totals;
    u32 batches = 0;
    const u32 end_row = planes.end * u32(height.size.value);
    ROLLED
    for (u32 row = planes.first * u32(height.size.value) + (rank >> column_bits); row < end_row;
         row += p.group_threads >> column_bits) {
        int row_tap = row;
        const int plane_tap = height.size.take(row_tap);
        if (!rows.has(row_tap)) {
            continue;
        }
        const int d = planes.start + plane_tap * int(depth.dilation.value);
        const int h = rows.start + row_tap * int(height.dilation.value);
        i64 offset = place.offset(p.image_strides, d, h, first_position);
        u32 index = p.indexes_image ? u32(d) * depth.index_pitch + u32(h) * height.index_pitch + first_position
                                    : row * height.index_pitch + first_column;
        ROLLED
        for (int left = columns.end - first_column; left > 0; left -= IN_FLIGHT * p.column_threads) {
            Vector<T, VECTOR> x[IN_FLIGHT] = {};
            UNROLL
            for (int i = 0; i < IN_FLIGHT; i++, offset += column_step) {
                if (i * p.column_threads < left) {
                    x[i] = load<T, VECTOR>(p.image + offset);
                }
            }
            UNROLL
            for (int i = 0; i < IN_FLIGHT; i++, index += index_step) {
                // A zero does no harm to a sum.
                if (!IS_MAX || i * p.column_threads < left) {
                    UNROLL
                    for (int v = 0; v < VECTOR; v++) {
                        partial.take(v, convert<f32>(x[i][v]), index);
                    }
                }
            }
            if (LONG_SUMS && ++batches % (LONGEST_CHAIN / IN_FLIGHT) == 0) {
                totals.carry_from(partial.values);
            }
        }
    }
    if constexpr (LONG_SUMS) {
        totals.add_to(partial.values);
    }
    return partial;
}

KERNEL(pool_forward, Params, p) {
    wait_for_previous_kernel();
    // Neighbouring threads read neighbouring elements: those of other channels, or else other taps of one window.
    const int groups = THREADS / p.group_threads;
    const int spacing = p.inner_channels.value > 1 ? groups : 1;
    const int rank = threadIdx.x / spacing % p.group_threads;
    const i64 result = i64(blockIdx.x) * groups + (spacing > 1 ? threadIdx.x % groups : threadIdx.x / p.group_threads);
    const Place place(p, smaller(result, p.count - 1));

    Partial partial = take_taps(p, place, rank);

    // The group reduces in a tree.
    __shared__ Partial partials[THREADS];
    for (int half = p.group_threads / 2; half > 0; half /= 2) {
        if (rank >= half && rank < 2 * half) {
            partials[threadIdx.x] = partial;
        }
        __syncthreads();
        if (rank >= half) {
            continue;
        }
        const Partial other = partials[threadIdx.x + half * spacing];
        UNROLL
        for (int v = 0; v < VECTOR; v++) {
            partial.take(v, other.values[v], other.indices[v]);
        }
    }
    if (rank > 0 || result >= p.count) {
        return;
    }

    if constexpr (!IS_MAX) {
        int divisor = 1;
        UNROLL
        for (int a = 0; a < 3; a++) {
            divisor *= p.axes[a].divisor(place.at[a], p.mode);
        }
        const f32 share = 1 / f32(divisor);
        UNROLL
        for (int v = 0; v < VECTOR; v++) {
            partial.values[v] *= share;
        }
    }
    store(p.pooled + place.offset(p.pooled_strides), partial.values);
    const i64 offset = place.offset(p.index_strides);
    if (p.index_bytes == 1) {
        store(p.indices + offset, partial.indices);
    }
    if (p.index_bytes == 2) {
        store(reinterpret_cast<u16*>(p.indices) + offset, partial.indices);
    }
    if (p.index_bytes == 4) {
        store(reinterpret_cast<u32*>(p.indices) + offset, partial.indices);
    }
    if (p.index_bytes == 8) {
        store(reinterpret_cast<u64*>(p.indices) + offset, partial.indices);
    }
}

#endif
