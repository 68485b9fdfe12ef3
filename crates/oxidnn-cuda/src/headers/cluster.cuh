// Thread block clusters: their barrier, and stores into another block's shared memory.
#pragma once
#include "barrier.cuh"

static_assert(HAS_CLUSTERS, "the target has no thread block clusters");

// Arrives at the cluster's barrier, and releases this thread's writes. That costs a fence across the whole GPU.
FN void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }

// Arrives, and releases nothing.
FN void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

// Waits until every thread of the cluster has arrived.
FN void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Releases only this thread's calls of Barrier::init to the cluster, so that a relaxed arrival is enough for them.
FN void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Arrives at the copy of `barrier` in the block of the cluster with this `rank`. It orders none of this thread's writes.
FN void arrive_in_block(int rank, Barrier& barrier) {
    asm volatile(
        "{"
        ".reg .u32 barrier;"
        "mapa.shared::cluster.u32 barrier, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [barrier];"
        "}" ::"r"(shared_address(&barrier)),
        "r"(rank)
        : "memory");
}

// Starts storing a word in the block of the cluster with this `rank`, whose barrier counts the bytes. `to` and `full` are
// this block's own copies of the destination and the barrier.
FN void store_to_block(int rank, u32 to, Barrier& full, u32 word) {
    asm volatile(
        "{"
        ".reg .u32 to, full;"
        "mapa.shared::cluster.u32 to, %0, %2;"
        "mapa.shared::cluster.u32 full, %1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [full];"
        "}" ::"r"(to),
        "r"(shared_address(&full)), "r"(rank), "r"(word)
        : "memory");
}

// The same for 16 aligned bytes.
FN void store_to_block(int rank, u32 to, Barrier& full, const Vector<u32, 4>& words) {
    asm volatile(
        "{"
        ".reg .u32 to, full;"
        "mapa.shared::cluster.u32 to, %0, %2;"
        "mapa.shared::cluster.u32 full, %1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3,%4,%5,%6}, [full];"
        "}" ::"r"(to),
        "r"(shared_address(&full)), "r"(rank), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
}
