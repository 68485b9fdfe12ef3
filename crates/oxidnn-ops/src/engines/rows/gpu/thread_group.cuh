// A team is the TEAM threads of a block that share a row, or those of all the blocks of a cluster.
//
// Threads are laid out as memory is: INNER members of one team, then as many of the next, and so on for all TEAMS.
#pragma once
#include "totals.cuh"

constexpr int TEAMS = THREADS / TEAM;
// The members of a team that share a warp, and the warps that it spans.
constexpr int NEAR = INNER >= WARP ? WARP : larger(INNER, WARP / TEAMS), SPAN = TEAM / NEAR;

FN int team_index() { return threadIdx.x / INNER % TEAMS; }
FN int member_index() { return threadIdx.x % INNER + threadIdx.x / (INNER * TEAMS) * INNER; }

// Over each COUNT neighbouring members. All add in the same order, so all get the same bits.
template <int COUNT, class Total> FN Total sum_near(Total total) {
    UNROLL for (int bit = 1; bit < COUNT; bit *= 2) {
        const int mask = bit < INNER ? bit : bit * TEAMS;
        Total other;
        if constexpr (is_moments<Total>) {
            other = {shuffle_xor(total.sum, mask), shuffle_xor(total.squares, mask)};
            total = total + other;
        } else {
            UNROLL for (int i = 0; i < sizeof(Total) / 4; i++)
                reinterpret_cast<f32*>(&other)[i] = shuffle_xor(reinterpret_cast<f32*>(&total)[i], mask);
            const bool is_second = threadIdx.x & mask;
            total = (is_second ? Total(other) : Total(total)) + (is_second ? Total(total) : Total(other));
        }
    }
    return total;
}

// Gives every member the sum of `part(0..COUNT)`.
template <int COUNT, class Part> FN auto sum_parts(Part part) {
    constexpr int HELPERS = smaller(COUNT, NEAR);
    auto total = part(member_index() % HELPERS);
    UNROLL for (int first = HELPERS; first < COUNT; first += HELPERS) total = total + part(first + member_index() % HELPERS);
    return sum_near<HELPERS>(total);
}

#ifdef CLUSTER_BLOCKS
// Each block pushes its totals to all the others, and a barrier there counts the bytes. A cluster barrier with release
// semantics would be simpler, but it waits for a fence across the whole GPU.
template <class Total, int N> struct Inbox {
    u64 barrier;
    Total totals[N][CLUSTER_BLOCKS][TEAMS];

    static FN u32 address(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

    FN void open() {
        if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(address(&barrier)) : "memory");
        __syncwarp();
        if (threadIdx.x == 0) asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address(&barrier)), "n"(int(sizeof(totals))) : "memory");
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }

    FN void exchange(Total (&own)[N]) {
        asm volatile("barrier.cluster.wait;" ::: "memory");
        u32 words[sizeof(own) / 4];
        memcpy(words, own, sizeof(own));
        UNROLL for (int word = 0; word < sizeof(own) / 4; word++) {
            constexpr int WORDS = sizeof(Total) / 4;
            const u32 to = address(&totals[word / WORDS][blockIdx.x % CLUSTER_BLOCKS][team_index()]) + word % WORDS * 4;
            if (member_index() < CLUSTER_BLOCKS) {
                asm volatile("{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
                             "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [barrier]; }" ::"r"(to),
                             "r"(address(&barrier)), "r"(member_index()), "r"(words[word]) : "memory");
            }
        }
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra again; }" ::"r"(address(&barrier)) : "memory");
        UNROLL for (int i = 0; i < N; i++) own[i] = sum_parts<CLUSTER_BLOCKS>([&](int rank) { return totals[i][rank][team_index()]; });
    }
};
#else
template <class Total, int N> struct Inbox {
    FN void open() {}
    FN void exchange(Total (&)[N]) {}
};
#endif

// Gives every member the sums of the totals of its team in this block.
template <class Total, int N> FN void sum_team(Total (&totals)[N]) {
    UNROLL for (int i = 0; i < N; i++) totals[i] = sum_near<NEAR>(totals[i]);
    if constexpr (SPAN > 1) {
        // The totals go through shared memory in two rounds if they would not fit in one.
        constexpr int AT_ONCE = N * SPAN * TEAMS * sizeof(Total) > (32 << 10) ? N / 2 : N;
        __shared__ Total of_warp[AT_ONCE][SPAN][TEAMS];
        UNROLL for (int first = 0; first < N; first += AT_ONCE) {
            if (first > 0) __syncthreads();
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                if (member_index() % NEAR == 0) of_warp[i][member_index() / NEAR][team_index()] = totals[first + i];
            __syncthreads();
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                totals[first + i] = sum_parts<SPAN>([&](int warp) { return of_warp[i][warp][team_index()]; });
        }
    }
}
