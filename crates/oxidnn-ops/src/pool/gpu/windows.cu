// Any pooling over up to three axes, and its gradient.
//
// Work     A thread takes V neighbouring channels of one element of the result, in memory order. Going forward, a team
//          of threads may share a window's taps. Going backward, a thread gathers from the windows that hold its element.
// Traffic  DRAM: each tensor once. Windows that overlap meet in the caches.
// Sums     With LONG_SUMS, a thread carries its sums into totals after every LONGEST_CHAIN terms. A team adds its
//          threads' sums in a tree.
// Order    Fixed by the launch: results repeat bit for bit.
#include "prelude.cuh"

enum Mode { MAX, AVERAGE, AVERAGE_WITH_PADDING };
constexpr int NO_ELEMENT = -1;

// Mirrors axis.rs.
struct Axis {
    Divisor written, size, stride, dilation;
    int input, output, pad_before, padded_end, uneven, name_pitch;

    FN int start(int at) const { return uneven ? int(i64(at) * input / output) : at * int(stride.value) - pad_before; }
    FN int end(int at) const { return uneven ? int(ceil_div<i64>(i64(at + 1) * input, output)) : input; }

    FN int taps_within(int distance) const {
        return smaller(dilation.divide(larger(distance, 0) + int(dilation.value) - 1), int(size.value));
    }

    FN int divisor(int at, int mode) const {
        if (uneven) return end(at) - start(at);
        if (mode == AVERAGE_WITH_PADDING) return larger(taps_within(padded_end - start(at)), 1);
        return larger(taps_within(input - start(at)) - taps_within(-start(at)), 1);
    }
};

struct Params {
    T *image, *pooled;
    u8* indices;
    i64 image_strides[5], pooled_strides[5], index_strides[5];
    Axis axes[3];
    Divisor inner_channels, outer_channels;
    i64 count;
    int taps, team, mode, index_bytes, names_by_image;
};

// An element of the result.
struct Place {
    i64 sample, channel;
    int at[3];

    template <class Integer> FN void find(const Params& p, Integer rest) {
        Integer inner = rest;
        rest = p.inner_channels.take(inner);
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            const Integer quotient = p.axes[axis].written.take(rest);
            at[axis] = rest;
            rest = quotient;
        }
        sample = p.outer_channels.take(rest);
        channel = (inner + rest) * V;
    }

    FN Place(const Params& p, i64 index) {
        if (p.count >> 31) find(p, index);
        else find(p, int(index));
    }

    FN i64 offset(const i64* strides, int d, int h, int w) const {
        return sample * strides[0] + channel * strides[1] + d * strides[2] + h * strides[3] + w * strides[4];
    }
    FN i64 offset(const i64* strides) const { return offset(strides, at[0], at[1], at[2]); }
};

// The totals behind a thread's chains of additions.
struct Totals {
    Vector<f32, V> totals = {};

    FN void carry_from(Vector<f32, V>& chains) {
        UNROLL for (int v = 0; v < V; v++) carry(totals[v], chains[v]);
    }

    FN void add_to(Vector<f32, V>& chains) const {
        UNROLL for (int v = 0; v < V; v++) chains[v] += totals[v];
    }
};

#if BACKWARD

FN Vector<int, V> load_indices(const Params& p, i64 offset) {
    if (p.index_bytes == 1) return load<int, V>(p.indices + offset);
    if (p.index_bytes == 2) return load<int, V>(reinterpret_cast<const u16*>(p.indices) + offset);
    if (p.index_bytes == 4) return load<int, V>(reinterpret_cast<const u32*>(p.indices) + offset);
    return load<int, V>(reinterpret_cast<const u64*>(p.indices) + offset);
}

// Calls `visit(output, name, divisor)` for each output that has a tap at `position`.
template <class Visit> FN void for_each_window(const Params& p, const Axis& axis, int position, Visit visit) {
    const int padded = position + axis.pad_before, reach = int((axis.size.value - 1) * axis.dilation.value);
    int first = axis.stride.divide(larger(padded - reach, 0) + int(axis.stride.value) - 1);
    int end = smaller(axis.stride.divide(padded) + 1, axis.output);
    if (axis.uneven) {
        first = int(i64(position) * axis.output / axis.input);
        end = int(ceil_div<i64>(i64(position + 1) * axis.output, axis.input));
    }
    ROLLED for (int at = first; at < end; at++) {
        int between_taps = position - axis.start(at);
        const int tap = axis.dilation.take(between_taps);
        if (between_taps) continue;
        visit(at, (p.names_by_image ? position : tap) * axis.name_pitch, p.mode == MAX ? 1 : axis.divisor(at, p.mode));
    }
}

KERNEL(pool_backward, Params, p) {
    wait_for_previous_kernel();
    const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (index >= p.count) return;
    const Place place(p, index);
    Vector<f32, V> sums = {};
    Totals totals;
    u32 terms = 0;
    for_each_window(p, p.axes[0], place.at[0], [&](int d, int d_name, int d_divisor) {
        for_each_window(p, p.axes[1], place.at[1], [&](int h, int h_name, int h_divisor) {
            for_each_window(p, p.axes[2], place.at[2], [&](int w, int w_name, int w_divisor) {
                const auto dy = load<f32, V>(p.pooled + place.offset(p.pooled_strides, d, h, w));
                if (p.mode == MAX) {
                    const auto names = load_indices(p, place.offset(p.index_strides, d, h, w));
                    UNROLL for (int v = 0; v < V; v++) sums[v] += names[v] == d_name + h_name + w_name ? dy[v] : 0;
                } else {
                    const f32 share = 1 / f32(d_divisor * h_divisor * w_divisor);
                    UNROLL for (int v = 0; v < V; v++) sums[v] += share * dy[v];
                }
                if constexpr (LONG_SUMS) {
                    if (++terms % LONGEST_CHAIN == 0) totals.carry_from(sums);
                }
            });
        });
    });
    if constexpr (LONG_SUMS) totals.add_to(sums);
    store(p.image + place.offset(p.image_strides), sums);
}

#else

// What some of a window's taps give.
struct Partial {
    Vector<f32, V> values;
    Vector<int, V> names;

    // Keeps the first of equal maxima and the last NaN, as PyTorch does, in whichever order they come.
    FN void take(int mode, int v, f32 value, int name) {
        if (mode != MAX) {
            values[v] += value;
            return;
        }
        const bool wins = value != value ? values[v] == values[v] || name > names[v]
                                         : value > values[v] || (value == values[v] && u32(name) < u32(names[v]));
        if (wins) values[v] = value, names[v] = name;
    }
};

KERNEL(pool_forward, Params, p) {
    wait_for_previous_kernel();
    // Neighbouring threads read neighbouring elements: those of other channels, or else other taps of one window.
    const int teams = THREADS / p.team, spacing = p.inner_channels.value > 1 ? teams : 1;
    const int member = threadIdx.x / spacing % p.team;
    const i64 index = i64(blockIdx.x) * teams + (spacing > 1 ? threadIdx.x % teams : threadIdx.x / p.team);
    const Place place(p, smaller(index, p.count - 1));

    int starts[3], ends[3];
    UNROLL for (int a = 0; a < 3; a++) starts[a] = p.axes[a].start(place.at[a]), ends[a] = p.axes[a].end(place.at[a]);
    const T* plane = p.image + place.offset(p.image_strides, 0, 0, 0);
    Partial partial;
    UNROLL for (int v = 0; v < V; v++) {
        partial.values[v] = p.mode == MAX ? __uint_as_float(0xff800000) : 0;
        partial.names[v] = NO_ELEMENT;
    }
    // Takes this thread's taps from `first` up to `end`.
    const auto take_taps = [&](u32 first, u32 end) {
        _Pragma("unroll 4") for (u32 tap = first; tap < end; tap += p.team) {
            int rest = tap, name = 0;
            i64 offset = 0;
            bool inside = true;
            UNROLL for (int a = 2; a >= 0; a--) {
                const int quotient = a ? p.axes[a].size.take(rest) : 0;
                const int position = starts[a] + rest * int(p.axes[a].dilation.value);
                inside &= u32(position) < u32(ends[a]);
                offset += position * p.image_strides[a + 2];
                name += u32(position) * p.axes[a].name_pitch;
                rest = quotient;
            }
            if (!inside) continue;
            const auto x = load<f32, V>(plane + offset);
            UNROLL for (int v = 0; v < V; v++) partial.take(p.mode, v, x[v], p.names_by_image ? name : tap);
        }
    };
    if constexpr (LONG_SUMS) {
        Totals totals;
        const u32 block = LONGEST_CHAIN * p.team;
        for (u32 first = member; first < u32(p.taps); first += block) {
            take_taps(first, smaller(first + block, u32(p.taps)));
            totals.carry_from(partial.values);
        }
        totals.add_to(partial.values);
    } else {
        take_taps(member, p.taps);
    }

    __shared__ Partial partials[THREADS];
    for (int half = p.team / 2; half > 0; half /= 2) {
        if (member >= half && member < 2 * half) partials[threadIdx.x] = partial;
        __syncthreads();
        if (member >= half) continue;
        const Partial other = partials[threadIdx.x + half * spacing];
        UNROLL for (int v = 0; v < V; v++) partial.take(p.mode, v, other.values[v], other.names[v]);
    }
    if (member > 0 || index >= p.count) return;

    if (p.mode != MAX) {
        int divisor = 1;
        UNROLL for (int a = 0; a < 3; a++) divisor *= p.axes[a].divisor(place.at[a], p.mode);
        const f32 share = 1 / f32(divisor);
        UNROLL for (int v = 0; v < V; v++) partial.values[v] *= share;
    }
    store(p.pooled + place.offset(p.pooled_strides), partial.values);
    const i64 offset = place.offset(p.index_strides);
    if (p.index_bytes == 1) store(p.indices + offset, partial.names);
    if (p.index_bytes == 2) store(reinterpret_cast<u16*>(p.indices) + offset, partial.names);
    if (p.index_bytes == 4) store(reinterpret_cast<u32*>(p.indices) + offset, partial.names);
    if (p.index_bytes == 8) store(reinterpret_cast<u64*>(p.indices) + offset, partial.names);
}

#endif
