// The reduction across a thread group: the GROUP_THREADS threads of a block that share a row in rows.cuh, or those of
// all the blocks of a cluster.
//
// Threads are laid out as memory is: ADJACENT_THREADS of one group, then as many of the next, and so on for all groups.
#pragma once
#include "totals.cuh"

static_assert((GROUP_THREADS & (GROUP_THREADS - 1)) == 0, "a butterfly reduction needs a power of two of threads");
static_assert(THREADS % GROUP_THREADS == 0, "a block must hold whole groups");
static_assert(GROUP_THREADS % ADJACENT_THREADS == 0, "a group must be made of whole runs of adjacent threads");

constexpr int GROUPS = THREADS / GROUP_THREADS;
// The threads that a group has in one warp, and the warps that it spans.
constexpr int GROUP_LANES = ADJACENT_THREADS >= WARP ? WARP : larger(ADJACENT_THREADS, WARP / GROUPS);
constexpr int GROUP_WARPS = GROUP_THREADS / GROUP_LANES;

FN int group_index() { return threadIdx.x / ADJACENT_THREADS % GROUPS; }
FN int rank_in_group() {
    return threadIdx.x % ADJACENT_THREADS + threadIdx.x / (ADJACENT_THREADS * GROUPS) * ADJACENT_THREADS;
}

// Sums over each COUNT consecutive ranks, which share a warp. All add in the same order, so all get the same bits.
template <int COUNT, class Total>
FN Total sum_in_warp(Total total) {
    UNROLL
    for (int bit = 1; bit < COUNT; bit *= 2) {
        const int mask = bit < ADJACENT_THREADS ? bit : bit * GROUPS;
        Total other;
        if constexpr (is_moments<Total>) {
            other = {shuffle_xor(total.sum, mask), shuffle_xor(total.squares, mask)};
            total = total + other;
        } else {
            UNROLL
            for (int i = 0; i < sizeof(Total) / 4; i++) {
                reinterpret_cast<f32*>(&other)[i] = shuffle_xor(reinterpret_cast<f32*>(&total)[i], mask);
            }
            const bool is_second = threadIdx.x & mask;
            total = (is_second ? Total(other) : Total(total)) + (is_second ? Total(total) : Total(other));
        }
    }
    return total;
}

// Gives every thread of a group the sum of `part(i)` for each i below COUNT.
template <int COUNT, class Part>
FN auto sum_parts(Part part) {
    constexpr int READERS = smaller(COUNT, GROUP_LANES);
    auto total = part(rank_in_group() % READERS);
    UNROLL
    for (int first = READERS; first < COUNT; first += READERS) {
        total = total + part(first + rank_in_group() % READERS);
    }
    return sum_in_warp<READERS>(total);
}

#ifdef CLUSTER_BLOCKS
#include "cluster.cuh"

// Each block pushes its totals to all the others, and a barrier there counts the bytes. A cluster barrier with release
// semantics would be simpler, but it waits for a fence across the whole GPU.
template <class Total, int N>
struct Inbox {
    Barrier barrier;
    Total totals[N][CLUSTER_BLOCKS][GROUPS];

    FN void open() {
        if (threadIdx.x == 0) {
            barrier.init(1);
            fence_barrier_init();
        }
        sync_warp();
        if (threadIdx.x == 0) {
            barrier.expect(sizeof(totals));
        }
        cluster_arrive_relaxed();
    }

    FN void exchange(Total (&own)[N]) {
        cluster_wait();
        u32 words[sizeof(own) / 4];
        memcpy(words, own, sizeof(own));
        UNROLL
        for (int word = 0; word < sizeof(own) / 4; word++) {
            constexpr int WORDS = sizeof(Total) / 4;
            const u32 to =
                shared_address(&totals[word / WORDS][blockIdx.x % CLUSTER_BLOCKS][group_index()]) + word % WORDS * 4;
            if (rank_in_group() < CLUSTER_BLOCKS) {
                store_to_block(rank_in_group(), to, barrier, words[word]);
            }
        }
        barrier.wait(0);
        UNROLL
        for (int i = 0; i < N; i++) {
            own[i] = sum_parts<CLUSTER_BLOCKS>([&](int rank) { return totals[i][rank][group_index()]; });
        }
    }
};
#else
template <class Total, int N>
struct Inbox {
    FN void open() {}
    FN void exchange(Total (&)[N]) {}
};
#endif

// Gives every thread the sums of the totals of its group in this block.
template <class Total, int N>
FN void sum_over_group(Total (&totals)[N]) {
    UNROLL
    for (int i = 0; i < N; i++) {
        totals[i] = sum_in_warp<GROUP_LANES>(totals[i]);
    }
    if constexpr (GROUP_WARPS > 1) {
        // The totals go through shared memory in two rounds if they would not fit in one.
        constexpr int MOST_BYTES = 32 << 10;
        constexpr int AT_ONCE = N * GROUP_WARPS * GROUPS * sizeof(Total) > MOST_BYTES ? N / 2 : N;
        __shared__ Total of_warp[AT_ONCE][GROUP_WARPS][GROUPS];
        UNROLL
        for (int first = 0; first < N; first += AT_ONCE) {
            if (first > 0) {
                __syncthreads();
            }
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                if (rank_in_group() % GROUP_LANES == 0) {
                    of_warp[i][rank_in_group() / GROUP_LANES][group_index()] = totals[first + i];
                }
            }
            __syncthreads();
            UNROLL
            for (int i = 0; i < AT_ONCE; i++) {
                totals[first + i] = sum_parts<GROUP_WARPS>([&](int warp) { return of_warp[i][warp][group_index()]; });
            }
        }
    }
}
