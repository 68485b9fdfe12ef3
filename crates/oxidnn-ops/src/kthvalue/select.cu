// The k-th smallest element of each row, found among integer keys that sort as the elements do.
//
// Work     With SHORT, a thread ranks each element of its row against the others. Else a block takes a row, and finds the
//          key a byte at a time: it counts the elements that match so far by their next byte, and keeps the bin that holds
//          the k-th. The last pass also notes the first element in each bin.
// Traffic  DRAM: x once. Each byte of the key is another pass through the caches.
// Bound    Atomics on shared memory.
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
constexpr u32 SIGN = 1u << (WIDTH - 1);

// Both zeros get one key, and so do all NaNs.
FN u32 key_of(const Params& p, u32 bits) {
    const u32 magnitude = bits & (SIGN - 1);
    return magnitude > p.infinity ? SIGN + (SIGN - 1) : bits & SIGN ? SIGN - magnitude : SIGN + magnitude;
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

KERNEL(select_kth, Params, p) {
    constexpr int BINS = 256, GROUP = 16;
    __shared__ u32 counts[BINS], firsts[BINS], group_counts[BINS / GROUP];
    wait_for_previous_kernel();
    const Offsets<3> at = p.rows.offsets(blockIdx.x);

    u32 prefix = 0, k = p.k;
    UNROLL for (int shift = WIDTH - 8; shift >= 0; shift -= 8) {
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS) counts[bin] = 0, firsts[bin] = ~0u;
        __syncthreads();
        _Pragma("unroll 4") for (u32 index = threadIdx.x * V; index < p.length; index += THREADS * V) {
            const auto elements = load<u32, V>(p.x + at[0] + index * p.stride);
            UNROLL for (int v = 0; v < V; v++) {
                const u32 bin = (key_of(p, elements[v]) >> shift) - (prefix << 8);
                if (bin >= BINS) continue;
                atomicAdd(&counts[bin], 1u);
                if (shift == 0) atomicMin(&firsts[bin], index + v);
            }
        }
        __syncthreads();
        if (threadIdx.x < BINS / GROUP) {
            u32 count = 0;
            UNROLL for (int i = 0; i < GROUP; i++) count += counts[threadIdx.x * GROUP + (i + threadIdx.x) % GROUP];
            group_counts[threadIdx.x] = count;
        }
        __syncthreads();
        int bin = 0;
        for (; k > group_counts[bin / GROUP]; bin += GROUP) k -= group_counts[bin / GROUP];
        for (; k > counts[bin]; bin++) k -= counts[bin];
        prefix = prefix << 8 | bin;
        if (shift == 0 && threadIdx.x == 0) finish(p, at, firsts[bin]);
        __syncthreads();
    }
}

#endif
