// The k-th smallest element of each row, found among integer keys that sort as the elements do.
//
// Work     With SHORT, a thread ranks each element of its row against the others. Else a block takes a row, and finds the
//          key a byte at a time: it counts the elements that match so far by their next byte, and keeps the bin that holds
//          the k-th. The first element with that key is noted in the last pass, or found in one more if that is cheap.
// Traffic  DRAM: x once. Each thread keeps the keys of HELD vectors in registers, or with none, reads them for each pass.
// Bound    Instructions: about 7 for an element's key, and 5 for each pass.
// Order    Only integers are counted: results repeat bit for bit.
#include "joint_walk.cuh"

struct Params {
    const Bits* x;
    Bits* y;
    void* indices;
    JointWalk<3> rows;
    i64 stride;
    u32 length, k, infinity, index_bytes;
};

constexpr int WIDTH = 8 * sizeof(Bits);
constexpr u32 SIGN = 1u << (WIDTH - 1), LAST_KEY = SIGN + (SIGN - 1);

// Both zeros get one key, and so do all NaNs.
FN u32 key_of(const Params& p, u32 bits) {
    const u32 magnitude = bits & (SIGN - 1);
    return magnitude > p.infinity ? LAST_KEY : bits & SIGN ? SIGN - magnitude : SIGN + magnitude;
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
        const u32 key = key_of(p, p.x[at[0] + index * p.stride]);
        u32 below = 0, up_to = 0;
        for (u32 other = 0; other < p.length; other++) {
            const u32 other_key = key_of(p, p.x[at[0] + other * p.stride]);
            below += other_key < key, up_to += other_key <= key;
        }
        if (below < p.k && p.k <= up_to) return finish(p, at, index);
    }
}

#else

constexpr int BINS = 256, PASSES = WIDTH / 8;

// One thread's part of a row.
struct Keys {
    // Two 16-bit keys share a word.
    static constexpr int IN_WORD = V > 1 ? 32 / WIDTH : 1;
    const Params& p;
    const Bits* row;
    u32 words[larger(HELD, 1)][V / IN_WORD];

    FN Keys(const Params& p, const Bits* row) : p(p), row(row) {
        Vector<Bits, V> stored[larger(HELD, 1)] = {};
        UNROLL for (int i = 0; i < HELD; i++) {
            if (first(i) < p.length) stored[i] = load<Bits, V>(row + first(i) * p.stride);
        }
        UNROLL for (int i = 0; i < HELD; i++) UNROLL for (int v = 0; v < V; v++) {
            // What lies past the end sorts last, and so is never the k-th or the first of its kind.
            const u32 key = first(i) < p.length ? key_of(p, stored[i][v]) : LAST_KEY;
            words[i][v / IN_WORD] = v % IN_WORD ? words[i][v / IN_WORD] | key << 16 : key;
        }
    }

    static FN u32 first(int i) { return (i * THREADS + threadIdx.x) * V; }

    template <class Visit> FN void for_each(Visit visit) {
        UNROLL for (int i = 0; i < HELD; i++) UNROLL for (int v = 0; v < V; v++) {
            // Hides what the word is made of, or the compiler would keep its halves in a register each.
            if (v % IN_WORD == 0) asm volatile("" : "+r"(words[i][v / IN_WORD]));
            visit(words[i][v / IN_WORD] >> v % IN_WORD * 16 & LAST_KEY, first(i) + v);
        }
        _Pragma("unroll 4") for (u32 index = first(0); HELD == 0 && index < p.length; index += THREADS * V) {
            const auto elements = load<u32, V>(row + index * p.stride);
            UNROLL for (int v = 0; v < V; v++) visit(key_of(p, elements[v]), index + v);
        }
    }
};

// The bin that holds the k-th, which becomes its rank there. Each warp works it out for itself.
FN u32 find_bin(const u32 (&counts)[BINS], u32& k) {
    constexpr int MINE = BINS / WARP;
    const int lane = threadIdx.x % WARP;
    const auto mine = load<u32, MINE>(counts + lane * MINE);
    u32 total = 0, before = 0, bin = 0, passed = 0;
    UNROLL for (int i = 0; i < MINE; i++) total += mine[i];
    UNROLL for (int mask = 1; mask < WARP; mask *= 2) {
        const u32 other = shuffle_xor(total, mask);
        before += lane & mask ? other : 0, total += other;
    }
    UNROLL for (int i = 0; i < MINE; i++) {
        before += mine[i];
        if (before < k) bin++, passed += mine[i];
    }
    UNROLL for (int mask = 1; mask < WARP; mask *= 2) bin += shuffle_xor(bin, mask), passed += shuffle_xor(passed, mask);
    k -= passed;
    return bin;
}

KERNEL(select_kth, Params, p) {
    __shared__ struct alignas(16) { u32 counts[PASSES][BINS], firsts[BINS]; } shared;
    for (int i = threadIdx.x; i < PASSES * BINS; i += THREADS) shared.counts[i / BINS][i % BINS] = 0;
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) shared.firsts[bin] = ~0u;
    wait_for_previous_kernel();
    const Offsets<3> at = p.rows.offsets(blockIdx.x);
    Keys keys(p, p.x + at[0]);
    __syncthreads();

    u32 prefix = 0, k = p.k;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        keys.for_each([&](u32 key, u32 index) {
            const u32 bin = (key >> (WIDTH - 8 - 8 * pass)) - (prefix << 8);
            if (bin >= BINS) return;
            atomicAdd(&shared.counts[pass][bin], 1u);
            if (HELD == 0 && pass == PASSES - 1) atomicMin(&shared.firsts[bin], index);
        });
        __syncthreads();
        prefix = prefix << 8 | find_bin(shared.counts[pass], k);
    }
    if (HELD > 0) {
        u32 first = ~0u;
        keys.for_each([&](u32 key, u32 index) { first = key == prefix ? smaller(first, index) : first; });
        if (first != ~0u) atomicMin(&shared.firsts[prefix % BINS], first);
        __syncthreads();
    }
    if (threadIdx.x == 0) finish(p, at, shared.firsts[prefix % BINS]);
}

#endif
