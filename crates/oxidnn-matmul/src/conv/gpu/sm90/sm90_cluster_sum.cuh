// Split-K within a cluster, for igemm_sm90.cu: one launch, and no workspace.
//
// Work     Each block has the sums of a part of K for the whole tile. The consumer warps are dealt to the blocks in shares. A
//          warp whose share is its own block's collects its sums from the others, and runs the epilogue on them.
// Shared   The sums land in the stages, once no block of the cluster reads those any more.
// Order    A warp adds the others' sums to its own by rank, so results repeat bit for bit.
#pragma once
#include "cluster.cuh"
#include "sm90_mma.cuh"

struct ClusterSum {
    static constexpr int FRAGMENTS_IN_BLOCK = MMA_N / FRAGMENT_N;
    static constexpr int FRAGMENTS = BLOCKS_IN_WARPGROUP * FRAGMENTS_IN_BLOCK;
    static constexpr int WARPS_IN_SHARE = 2 * WARPGROUP_WARPS / CLUSTER_K;
    static constexpr int SHARES = CONSUMER_WARPS / WARPS_IN_SHARE;
    static constexpr int SENDERS = larger(CLUSTER_K - 1, 1);
    using WarpSums = LaneFragment[FRAGMENTS][WARP];
    using Inboxes = WarpSums[ceil_div(SHARES, CLUSTER_K)][WARPS_IN_SHARE][SENDERS];

    static_assert(CLUSTER_K == 1 || !PING_PONG, "all consumers must work on the cluster's tile");
    static_assert(CLUSTER_K == 1 || sizeof(Inboxes) <= sizeof(Shared::a) + sizeof(Shared::b),
                  "the stages are too small");
    static_assert(STORE_MODE != BY_COLUMNS || WARPS_IN_SHARE >= WARPGROUP_WARPS, "a warpgroup stores columns together");

    static FN int rank() { return blockIdx.x % CLUSTER_K; }

    static FN void init_barriers(Shared& shared) {
        const int own_shares = ceil_div(SHARES - rank(), CLUSTER_K);
        shared.stages_are_free.init(CONSUMER_WARPS * CLUSTER_K);
        shared.sums_have_landed.init(1);
        shared.sums_have_landed.expect(own_shares * WARPS_IN_SHARE * SENDERS * sizeof(WarpSums));
    }

    // Returns whether this warp now has the totals. If not, it has sent its sums away.
    static FN bool collect(Shared& shared, Accumulators& accumulators, int warp, int lane) {
        const int share = warp / WARPS_IN_SHARE;
        const int collector = share % CLUSTER_K;
        auto& inbox = reinterpret_cast<Inboxes&>(shared)[share / CLUSTER_K][warp % WARPS_IN_SHARE];
        if (lane < CLUSTER_K) {
            arrive_in_block(lane, shared.stages_are_free);
        }
        shared.stages_are_free.wait(0);

        if (rank() != collector) {
            const int sender = rank() < collector ? rank() : rank() - 1;
            UNROLL
            for (int i = 0; i < FRAGMENTS; i++) {
                const LaneFragment sums = lane_fragment(accumulators[i / FRAGMENTS_IN_BLOCK], i % FRAGMENTS_IN_BLOCK);
                store_to_block(collector, shared_address(&inbox[sender][i][lane]), shared.sums_have_landed,
                               reinterpret_cast<const Vector<u32, 4>&>(sums));
            }
            return false;
        }

        shared.sums_have_landed.wait(0);
        ROLLED
        for (const WarpSums& sums : inbox) {
            UNROLL
            for (int i = 0; i < FRAGMENTS; i++) {
                const LaneFragment fragment = sums[i][lane];
                UNROLL
                for (int j = 0; j < 4; j++) {
                    accumulators[i / FRAGMENTS_IN_BLOCK][i % FRAGMENTS_IN_BLOCK * 4 + j] += fragment[j];
                }
            }
        }
        return true;
    }
};
