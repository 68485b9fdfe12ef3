// Barriers in shared memory (mbarrier) that count arrivals and bytes.
#pragma once
#include "memory.cuh"

static_assert(HAS_TMA || HAS_CLUSTERS, "the target has no barriers that count bytes");

// A named barrier for a set of whole warps. Each set needs an `id` of its own, from 1 to 15.
FN void sync_threads(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Counts this warp in at such a barrier, without waiting for it.
FN void arrive_at_barrier(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A phase completes once all its arrivals are in, and all the bytes that they announced have landed.
struct Barrier {
    u64 state;

    FN void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    FN void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

    // Arrives, and holds the phase open until copies of `bytes` have landed.
    FN void expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    // Arrives once this thread's earlier asynchronous copies have landed.
    FN void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Waits until the phase with this parity is complete. On a new barrier, parity 1 counts as complete.
    FN void wait(int parity) {
        asm volatile(
            "{"
            ".reg .pred complete;"
            "retry: mbarrier.try_wait.parity.shared.b64 complete, [%0], %1;"
            "@!complete bra retry;"
            "}" ::"r"(shared_address(this)),
            "r"(parity)
            : "memory");
    }
};
