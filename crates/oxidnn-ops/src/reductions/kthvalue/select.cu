// The k-th smallest element of each row, found among integer keys that sort as the elements do.
//
// Work     A block takes a row. If rows are SHORT a thread takes one, and ranks each element against the others.
// Radix    A radix select finds the key a byte at a time. It makes a histogram of the next byte of the keys that match
//          so far, and keeps the bin that holds the k-th.
// Band     With a BAND, the held vectors are a sample, two of whose values very likely enclose the k-th. One sweep
//          counts what is below them and lists what is between, and the radix passes see only that list. If the k-th
//          is not in it, or it overflows, they go over the whole row, so the sample decides only the speed.
// Traffic  x crosses DRAM once.
// Bound    A radix select is bound by instructions: about 7 for an element's key, and 4 for each pass. A band needs 6
//          for an element, and is bound by DRAM.
// Order    Only integers are counted, so results repeat bit for bit.
//
// Settings, from gpu.rs:
//   T       The type of x.
//   SHORT   Whether a thread takes a row. Then the rest do not matter.
//   VECTOR  The elements in one load.
//   HELD    The vectors whose keys a thread keeps in registers. With 0, it reads the row for each pass.
//   BAND    The room in the band's list, or 0 for no band.
#include "joint_walk.cuh"

static_assert(BAND == 0 || HELD > 0, "a band is chosen from a sample that is held in registers");

struct Params {
    const T* x;
    T* y;
    void* indices;
    JointWalk<3> rows;
    i64 stride;
    u32 length;
    u32 k;
    u32 index_bytes;
    // The distance between held vectors, in elements.
    u32 spacing;
    // The ranks in the sample of the band's ends, or 0 for an open end.
    u32 low_rank;
    u32 high_rank;
};

// The tensors of `rows`.
enum { X, Y, INDICES };

constexpr int KEY_BITS = 8 * sizeof(T);
constexpr u32 SIGN = 1u << (KEY_BITS - 1);
constexpr u32 LAST_KEY = SIGN + (SIGN - 1);
constexpr u32 INFINITE = same<T, f32> ? 0x7f800000 : same<T, bf16> ? 0x7f80 : 0x7c00;

FN u32 bits_of(f32 value) { return __float_as_uint(value); }
template <class Half>
FN u32 bits_of(Half value) {
    return value.bits;
}

// Both zeros get one key, and so do all NaNs.
FN u32 key_of(T value) {
    const u32 bits = bits_of(value);
    const u32 magnitude = bits & (SIGN - 1);
    return magnitude > INFINITE ? LAST_KEY : ((bits & SIGN) ? SIGN - magnitude : SIGN + magnitude);
}

FN void finish(const Params& p, Offsets<3> at, u32 index) {
    p.y[at[Y]] = p.x[at[X] + index * p.stride];
    if (p.index_bytes == 4) {
        static_cast<u32*>(p.indices)[at[INDICES]] = index;
    } else {
        static_cast<u64*>(p.indices)[at[INDICES]] = index;
    }
}

#if SHORT

KERNEL(select_kth, Params, p) {
    wait_for_previous_kernel();
    const i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (row >= p.rows.count) {
        return;
    }
    const Offsets<3> at = p.rows.offsets(row);
    for (u32 index = 0; index < p.length; index++) {
        const u32 key = key_of(p.x[at[X] + index * p.stride]);
        u32 below = 0;
        u32 up_to = 0;
        for (u32 other = 0; other < p.length; other++) {
            const u32 other_key = key_of(p.x[at[X] + other * p.stride]);
            below += other_key < key ? 1 : 0;
            up_to += other_key <= key ? 1 : 0;
        }
        if (below < p.k && p.k <= up_to) {
            finish(p, at, index);
            return;
        }
    }
}

#else

// Row, Held and Band each show a thread its share of some keys, with their indices in the row.
struct Row {
    const T* start;
    i64 stride;
    u32 length;

    FN const T* at(u32 index) const { return start + (VECTOR > 1 ? index : index * stride); }
    // Past the end, this gives the last vector.
    FN Vector<T, VECTOR> vector(u32 index) const {
        return *reinterpret_cast<const Vector<T, VECTOR>*>(at(smaller(index, length - VECTOR)));
    }

    template <class Visit>
    FN void for_each(Visit visit) const {
#pragma unroll 4
        for (u32 index = threadIdx.x * VECTOR; index < length; index += THREADS * VECTOR) {
            const auto elements = vector(index);
            UNROLL
            for (int v = 0; v < VECTOR; v++) {
                visit(key_of(elements[v]), index + v);
            }
        }
    }
};

struct Held {
    u32 keys[larger(HELD, 1)][VECTOR];

    FN Held(const Row& row, u32 spacing) {
        UNROLL
        for (int i = 0; i < HELD; i++) {
            const u32 index = (i * THREADS + threadIdx.x) * spacing;
            const auto elements = row.vector(index);
            // What is past the end sorts last, and so is never the k-th or the first of its kind.
            UNROLL
            for (int v = 0; v < VECTOR; v++) {
                keys[i][v] = key_of(elements[v]) | (index < row.length ? 0 : LAST_KEY);
            }
        }
    }

    template <class Visit>
    FN void for_each(Visit visit) const {
        UNROLL
        for (int i = 0; i < HELD; i++) {
            UNROLL
            for (int v = 0; v < VECTOR; v++) {
                visit(keys[i][v], (i * THREADS + threadIdx.x) * VECTOR + v);
            }
        }
    }
};

// A block's shared memory for the radix passes. The whole block must call each method.
struct alignas(16) Radix {
    static constexpr u32 BINS = 256;
    // Keys that no longer match go to a spare bin: an atomic cannot be predicated, and a branch costs twice as much.
    u32 counts[BINS + 1];
    u32 firsts[BINS];
    u32 chosen_bin;
    u32 rank_in_bin;

    // A barrier must follow.
    FN void clear() {
        ROLLED
        for (u32 bin = threadIdx.x; bin < BINS; bin += THREADS) {
            counts[bin] = 0;
            firsts[bin] = ~0u;
        }
    }

    // The k-th smallest key. The last pass over a Row also notes where each bin's first element is, which saves a read.
    template <class Keys>
    FN u32 select(const Keys& keys, u32 k) {
        u32 prefix = 0;
        ROLLED
        for (int shift = KEY_BITS - 8; shift >= 0; shift -= 8) {
            keys.for_each([&](u32 key, u32 index) {
                const u32 bin = smaller((key >> shift) - (prefix << 8), +BINS);
                atomicAdd(&counts[bin], 1u);
                if (same<Keys, Row> && shift == 0 && bin < BINS) {
                    atomicMin(&firsts[bin], index);
                }
            });
            __syncthreads();
            if (threadIdx.x < WARP) {
                choose_bin(k);
            }
            __syncthreads();
            prefix = (prefix << 8) | chosen_bin;
            k = rank_in_bin;
        }
        return prefix;
    }

    // The index of the first element that has the k-th key. Call it only once, since it leaves `firsts` in use.
    template <class Keys>
    FN u32 index_of_kth(const Keys& keys, u32 k) {
        const u32 wanted = select(keys, k);
        if constexpr (!same<Keys, Row>) {
            u32 first = ~0u;
            keys.for_each([&](u32 key, u32 index) { first = key == wanted ? smaller(first, index) : first; });
            if (first != ~0u) {
                atomicMin(&firsts[wanted % BINS], first);
            }
            __syncthreads();
        }
        return firsts[wanted % BINS];
    }

private:
    // One warp finds the bin that holds the k-th, and empties them all for the next pass.
    FN void choose_bin(u32 k) {
        constexpr int BINS_PER_LANE = BINS / WARP;
        const int lane = threadIdx.x;
        const auto mine = load<u32, BINS_PER_LANE>(counts + lane * BINS_PER_LANE);
        store(counts + lane * BINS_PER_LANE, Vector<u32, BINS_PER_LANE>{});
        u32 total = 0;
        u32 before = 0;
        UNROLL
        for (int i = 0; i < BINS_PER_LANE; i++) {
            total += mine[i];
        }
        // A butterfly gives each lane the count of all the lanes before it.
        UNROLL
        for (int mask = 1; mask < WARP; mask *= 2) {
            const u32 other = shuffle_xor(total, mask);
            before += (lane & mask) ? other : 0;
            total += other;
        }
        u32 bin = lane * BINS_PER_LANE;
        u32 rank = k - before;
        u32 up_to = before;
        UNROLL
        for (int i = 0; i < BINS_PER_LANE; i++) {
            up_to += mine[i];
            if (up_to < k) {
                bin++;
                rank = k - up_to;
            }
        }
        if (before < k && k <= up_to) {
            chosen_bin = bin;
            rank_in_bin = rank;
        }
    }
};

#if BAND > 0

// The inverse of `key_of`.
FN f32 value_of(u32 key) {
    const u32 bits = key < SIGN ? SIGN | (SIGN - key) : key - SIGN;
    return KEY_BITS == 32 ? __uint_as_float(bits) : widen(Either<same<T, f16>, f16, bf16>{u16(bits)});
}

// The elements between two values, in no order.
struct Band {
    Vector<u32, 2> entries[BAND];  // Each is a key and its index.
    u32 count;
    u32 below;

    // Comparing floats needs no keys, and leaves NaN above every band.
    FN void collect(const Row& row, f32 low, f32 high) {
        constexpr int LOADS = 32 / VECTOR;
        constexpr int STEP = THREADS * VECTOR;
        u32 own_below = 0;
        ROLLED
        for (u32 first = threadIdx.x * VECTOR; first < row.length; first += LOADS * STEP) {
            Vector<T, VECTOR> elements[LOADS];
            UNROLL
            for (int i = 0; i < LOADS; i++) {
                elements[i] = row.vector(first + i * STEP);
            }
            // A bit for each element, so that the few in the band cost no branch here. The bits are added up as floats,
            // 16 to each, since the comparisons keep the integer units busy.
            f32 under[2] = {};
            f32 up_to[2] = {};
            UNROLL
            for (int bit = 0; bit < 32; bit++) {
                const f32 value = convert<f32>(elements[bit / VECTOR][bit % VECTOR]);
                under[bit / 16] += f32(value < low) * (1 << (bit % 16));
                up_to[bit / 16] += f32(value <= high) * (1 << (bit % 16));
            }
            const u32 under_low = u32(under[0]) | (u32(under[1]) << 16);
            const u32 up_to_high = u32(up_to[0]) | (u32(up_to[1]) << 16);
            const u32 in_row = ~0u >> (32 - VECTOR * smaller<u32>(ceil_div<u32>(row.length - first, STEP), LOADS));
            own_below += __popc(under_low & in_row);
            u32 inside = up_to_high & ~under_low & in_row;
            u32 at = inside ? atomicAdd(&count, u32(__popc(inside))) : BAND;
            for (; inside && at < BAND; inside &= inside - 1) {
                const u32 bit = __ffs(inside) - 1;
                const u32 index = first + bit / VECTOR * STEP + bit % VECTOR;
                entries[at] = {key_of(*row.at(index)), index};
                at++;
            }
        }
        atomicAdd(&below, own_below);
        __syncthreads();
    }

    // Whether the list is complete, and has the k-th.
    FN bool holds(u32 k) const { return count <= BAND && k - 1 - below < count; }

    template <class Visit>
    FN void for_each(Visit visit) const {
        const u32 end = count;
        ROLLED
        for (u32 at = threadIdx.x; at < end; at += THREADS) {
            visit(entries[at][0], entries[at][1]);
        }
    }
};

FN u32 find_index(const Params& p, const Row& row, Radix& radix) {
    __shared__ Band band;
    if (threadIdx.x == 0) {
        band.below = 0;
        band.count = 0;
    }
    const Held sample(row, p.spacing);
    const f32 low = value_of(p.low_rank ? radix.select(sample, p.low_rank) : SIGN - INFINITE);
    const f32 high = value_of(p.high_rank ? radix.select(sample, p.high_rank) : SIGN + INFINITE);
    band.collect(row, low, high);
    return band.holds(p.k) ? radix.index_of_kth(band, p.k - band.below) : radix.index_of_kth(row, p.k);
}

#else

FN u32 find_index(const Params& p, const Row& row, Radix& radix) {
    if constexpr (HELD > 0) {
        return radix.index_of_kth(Held(row, VECTOR), p.k);
    } else {
        return radix.index_of_kth(row, p.k);
    }
}

#endif

KERNEL(select_kth, Params, p) {
    __shared__ Radix radix;
    radix.clear();
    __syncthreads();
    wait_for_previous_kernel();
    const Offsets<3> at = p.rows.offsets(blockIdx.x);
    const u32 index = find_index(p, {p.x + at[X], p.stride, p.length}, radix);
    if (threadIdx.x == 0) {
        finish(p, at, index);
    }
}

#endif
