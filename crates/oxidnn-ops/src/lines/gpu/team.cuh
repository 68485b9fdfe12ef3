// A team is the TEAM threads of a block that share a line, or those of all CLUSTER blocks of a cluster.
//
// Threads are laid out as memory is: INNER members of one team, then as many of the next, and so on for all TEAMS.
#pragma once
#include "prelude.cuh"

constexpr int TEAMS = THREADS / TEAM;
// The members of a team that share a warp, and the warps that it spans.
constexpr int NEAR = INNER >= WARP ? WARP : larger(INNER, WARP / TEAMS), SPAN = TEAM / NEAR;

FN int team_index() { return threadIdx.x / INNER % TEAMS; }
FN int member_index() { return threadIdx.x % INNER + threadIdx.x / (INNER * TEAMS) * INNER; }

// Every lane adds in the same order, so all get the same bits.
template <class Total> FN Total sum_near(Total total) {
    UNROLL for (int bit = 1; bit < NEAR; bit *= 2) {
        const int mask = bit < INNER ? bit : bit * TEAMS;
        Total other;
        UNROLL for (int i = 0; i < sizeof(Total) / 4; i++)
            reinterpret_cast<f32*>(&other)[i] = shuffle_xor(reinterpret_cast<f32*>(&total)[i], mask);
        const bool is_second = threadIdx.x & mask;
        total = (is_second ? Total(other) : Total(total)) + (is_second ? Total(total) : Total(other));
    }
    return total;
}

// Gives every member the sum of `part(0..count)`.
template <class Total, class Part> FN Total sum_parts(int count, Part part) {
    Total total = Total::empty();
    UNROLL for (int first = 0; first < count; first += NEAR)
        if (const int i = first + member_index() % NEAR; i < count) total = first == 0 ? part(i) : total + part(i);
    return sum_near(total);
}

#if CLUSTER > 1
#define CLUSTERED __cluster_dims__(CLUSTER, 1, 1)
FN void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
FN void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
template <class Value> FN const Value& in_block(int rank, const Value& shared) {
    const Value* remote;
    asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(&shared), "r"(rank));
    return *remote;
}
#else
#define CLUSTERED
#endif

// Gives every member the sums of the team's totals. In a cluster, `leave_team` must follow.
template <class Total, int N> FN void sum_team(Total (&totals)[N]) {
    UNROLL for (int i = 0; i < N; i++) totals[i] = sum_near(totals[i]);
    if constexpr (SPAN > 1) {
        __shared__ Total of_warp[N][SPAN][TEAMS];
        UNROLL for (int i = 0; i < N; i++)
            if (member_index() % NEAR == 0) of_warp[i][member_index() / NEAR][team_index()] = totals[i];
        __syncthreads();
        UNROLL for (int i = 0; i < N; i++) totals[i] = sum_parts<Total>(SPAN, [&](int warp) { return of_warp[i][warp][team_index()]; });
    }
#if CLUSTER > 1
    __shared__ Total of_block[N][TEAMS];
    UNROLL for (int i = 0; i < N; i++)
        if (member_index() == 0) of_block[i][team_index()] = totals[i];
    cluster_arrive(), cluster_wait();
    UNROLL for (int i = 0; i < N; i++) totals[i] = sum_parts<Total>(CLUSTER, [&](int rank) { return in_block(rank, of_block[i][team_index()]); });
    cluster_arrive();
#endif
}

// A block's shared memory must outlive the others' reads of it.
FN void leave_team() {
#if CLUSTER > 1
    cluster_wait();
#endif
}
