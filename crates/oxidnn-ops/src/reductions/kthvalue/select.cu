// The k-th smallest element of each row, found among integer keys that sort as the elements do.
//
// Ranks    With SHORT, a thread ranks each element of its row against the others. Else a block takes a row.
// Radix    It finds the key a byte at a time: it counts the keys that match so far by their next byte, and keeps the bin
//          that holds the k-th. Each thread keeps the keys of HELD vectors in registers, or with none, reads them each time.
// Band     With BAND, the held vectors are a sample, two of whose values very likely enclose the k-th. One sweep counts
//          what lies below them and lists what lies between, and the radix passes see only that list. If the k-th is
//          not in it, or it has more than BAND entries, they go over the whole row: the sample decides only the speed.
// Traffic  DRAM: x once.
// Bound    Radix: instructions, about 7 for an element's key and 4 for each pass. Band: DRAM, at 6 for an element.
// Order    Only integers are counted: results repeat bit for bit.
#include "joint_walk.cuh"

struct Params {
    const T* x;
    T* y;
    void* indices;
    JointWalk<3> rows;
    i64 stride;
    u32 length, k, index_bytes;
    // The distance between held vectors, in elements. The ranks in the sample of the band's ends, or 0 for an open end.
    u32 spacing, low_rank, high_rank;
};

constexpr int WIDTH = 8 * sizeof(T);
constexpr u32 SIGN = 1u << (WIDTH - 1), LAST_KEY = SIGN + (SIGN - 1);
constexpr u32 INFINITE = same<T, f32> ? 0x7f800000 : same<T, bf16> ? 0x7f80 : 0x7c00;

FN u32 bits_of(f32 value) { return __float_as_uint(value); }
template <class Half> FN u32 bits_of(Half value) { return value.bits; }

// Both zeros get one key, and so do all NaNs.
FN u32 key_of(T value) {
    const u32 bits = bits_of(value), magnitude = bits & (SIGN - 1);
    return magnitude > INFINITE ? LAST_KEY : bits & SIGN ? SIGN - magnitude : SIGN + magnitude;
}

FN void finish(const Params& p, Offsets<3> at, u32 index) {
    p.y[at[1]] = p.x[at[0] + index * p.stride];
    if (p.index_bytes == 4) static_cast<u32*>(p.indices)[at[2]] = index;
    else static_cast<u64*>(p.indices)[at[2]] = index;
}

#if SHORT

KERNEL(select_kth, Params, p) {
    wait_for_previous_kernel();
    const i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (row >= p.rows.count) return;
    const Offsets<3> at = p.rows.offsets(row);
    for (u32 index = 0; index < p.length; index++) {
        const u32 key = key_of(p.x[at[0] + index * p.stride]);
        u32 below = 0, up_to = 0;
        for (u32 other = 0; other < p.length; other++) {
            const u32 other_key = key_of(p.x[at[0] + other * p.stride]);
            below += other_key < key, up_to += other_key <= key;
        }
        if (below < p.k && p.k <= up_to) return finish(p, at, index);
    }
}

#else

// Row, Held and Band each show a thread its share of some keys, with their indices in the row.
struct Row {
    const T* start;
    i64 stride;
    u32 length;

    FN const T* at(u32 index) const { return start + (V > 1 ? index : index * stride); }
    // Past the end, this gives the last vector.
    FN Vector<T, V> vector(u32 index) const { return *reinterpret_cast<const Vector<T, V>*>(at(smaller(index, length - V))); }

    template <class Visit> FN void for_each(Visit visit) const {
        _Pragma("unroll 4") for (u32 index = threadIdx.x * V; index < length; index += THREADS * V) {
            const auto elements = vector(index);
            UNROLL for (int v = 0; v < V; v++) visit(key_of(elements[v]), index + v);
        }
    }
};

struct Held {
    u32 keys[larger(HELD, 1)][V];

    FN Held(const Row& row, u32 spacing) {
        UNROLL for (int i = 0; i < HELD; i++) {
            const u32 index = (i * THREADS + threadIdx.x) * spacing;
            const auto elements = row.vector(index);
            // What lies past the end sorts last, and so is never the k-th or the first of its kind.
            UNROLL for (int v = 0; v < V; v++) keys[i][v] = key_of(elements[v]) | (index < row.length ? 0 : LAST_KEY);
        }
    }

    template <class Visit> FN void for_each(Visit visit) const {
        UNROLL for (int i = 0; i < HELD; i++) UNROLL for (int v = 0; v < V; v++)
            visit(keys[i][v], (i * THREADS + threadIdx.x) * V + v);
    }
};

// A block's shared memory for the radix passes. The whole block must call each method.
struct alignas(16) Radix {
    static constexpr u32 BINS = 256;
    // Keys that no longer match go to a spare bin: an atomic cannot be predicated, and a branch costs twice as much.
    u32 counts[BINS + 1], firsts[BINS], chosen_bin, rank_in_bin;

    // A barrier must follow.
    FN void clear() {
        ROLLED for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) counts[bin] = 0, firsts[bin] = ~0u;
    }

    // The k-th smallest key. The last pass over a Row also notes where each bin's first element lies, which saves a read.
    template <class Keys> FN u32 select(const Keys& keys, u32 k) {
        u32 prefix = 0;
        ROLLED for (int shift = WIDTH - 8; shift >= 0; shift -= 8) {
            keys.for_each([&](u32 key, u32 index) {
                const u32 bin = smaller((key >> shift) - (prefix << 8), +BINS);
                atomicAdd(&counts[bin], 1u);
                if (same<Keys, Row> && shift == 0 && bin < BINS) atomicMin(&firsts[bin], index);
            });
            __syncthreads();
            if (threadIdx.x < WARP) choose_bin(k);
            __syncthreads();
            prefix = prefix << 8 | chosen_bin, k = rank_in_bin;
        }
        return prefix;
    }

    // For one call only.
    template <class Keys> FN u32 index_of_kth(const Keys& keys, u32 k) {
        const u32 wanted = select(keys, k);
        if constexpr (!same<Keys, Row>) {
            u32 first = ~0u;
            keys.for_each([&](u32 key, u32 index) { first = key == wanted ? smaller(first, index) : first; });
            if (first != ~0u) atomicMin(&firsts[wanted % BINS], first);
            __syncthreads();
        }
        return firsts[wanted % BINS];
    }

private:
    // One warp finds the bin that holds the k-th, and empties them all for the next pass.
    FN void choose_bin(u32 k) {
        constexpr int MINE = BINS / WARP;
        const int lane = threadIdx.x;
        const auto mine = load<u32, MINE>(counts + lane * MINE);
        store(counts + lane * MINE, Vector<u32, MINE>{});
        u32 total = 0, before = 0;
        UNROLL for (int i = 0; i < MINE; i++) total += mine[i];
        UNROLL for (int mask = 1; mask < WARP; mask *= 2) {
            const u32 other = shuffle_xor(total, mask);
            before += lane & mask ? other : 0, total += other;
        }
        u32 bin = lane * MINE, rank = k - before, up_to = before;
        UNROLL for (int i = 0; i < MINE; i++) {
            up_to += mine[i];
            if (up_to < k) bin++, rank = k - up_to;
        }
        if (before < k && k <= up_to) chosen_bin = bin, rank_in_bin = rank;
    }
};

#if BAND

FN f32 value_of(u32 key) {
    const u32 bits = key < SIGN ? SIGN | (SIGN - key) : key - SIGN;
    return WIDTH == 32 ? __uint_as_float(bits) : widen(Either<same<T, f16>, f16, bf16>{u16(bits)});
}

// The elements between two values, in no order.
struct Band {
    Vector<u32, 2> entries[BAND];
    u32 count, below;

    // Comparing floats needs no keys, and leaves NaN above every band.
    FN void collect(const Row& row, f32 low, f32 high) {
        constexpr int LOADS = 32 / V, STEP = THREADS * V;
        u32 own_below = 0;
        ROLLED for (u32 first = threadIdx.x * V; first < row.length; first += LOADS * STEP) {
            Vector<T, V> elements[LOADS];
            UNROLL for (int i = 0; i < LOADS; i++) elements[i] = row.vector(first + i * STEP);
            // A bit for each element, so that the few in the band cost no branch here. The bits are added up as floats,
            // 16 to each, since the comparisons keep the integer units busy.
            f32 under[2] = {}, up_to[2] = {};
            UNROLL for (int bit = 0; bit < 32; bit++) {
                const f32 value = convert<f32>(elements[bit / V][bit % V]);
                under[bit / 16] += f32(value < low) * (1 << bit % 16);
                up_to[bit / 16] += f32(value <= high) * (1 << bit % 16);
            }
            const u32 under_low = u32(under[0]) | u32(under[1]) << 16, up_to_high = u32(up_to[0]) | u32(up_to[1]) << 16;
            const u32 in_row = ~0u >> (32 - V * smaller<u32>(ceil_div<u32>(row.length - first, STEP), LOADS));
            own_below += __popc(under_low & in_row);
            u32 inside = up_to_high & ~under_low & in_row;
            for (u32 at = inside ? atomicAdd(&count, u32(__popc(inside))) : BAND; inside && at < BAND; inside &= inside - 1) {
                const u32 bit = __ffs(inside) - 1, index = first + bit / V * STEP + bit % V;
                entries[at++] = {key_of(*row.at(index)), index};
            }
        }
        atomicAdd(&below, own_below);
        __syncthreads();
    }

    FN bool holds(u32 k) const { return count <= BAND && k - 1 - below < count; }

    template <class Visit> FN void for_each(Visit visit) const {
        const u32 end = count;
        ROLLED for (u32 at = threadIdx.x; at < end; at += THREADS) visit(entries[at][0], entries[at][1]);
    }
};

FN u32 find_index(const Params& p, const Row& row, Radix& radix) {
    __shared__ Band band;
    if (threadIdx.x == 0) band.count = band.below = 0;
    const Held sample(row, p.spacing);
    const f32 low = value_of(p.low_rank ? radix.select(sample, p.low_rank) : SIGN - INFINITE);
    const f32 high = value_of(p.high_rank ? radix.select(sample, p.high_rank) : SIGN + INFINITE);
    band.collect(row, low, high);
    return band.holds(p.k) ? radix.index_of_kth(band, p.k - band.below) : radix.index_of_kth(row, p.k);
}

#else

FN u32 find_index(const Params& p, const Row& row, Radix& radix) {
    return HELD > 0 ? radix.index_of_kth(Held(row, V), p.k) : radix.index_of_kth(row, p.k);
}

#endif

KERNEL(select_kth, Params, p) {
    __shared__ Radix radix;
    radix.clear();
    __syncthreads();
    wait_for_previous_kernel();
    const Offsets<3> at = p.rows.offsets(blockIdx.x);
    const u32 index = find_index(p, {p.x + at[0], p.stride, p.length}, radix);
    if (threadIdx.x == 0) finish(p, at, index);
}

#endif
