// Transaction barriers and the copy engine (TMA), for sm_90a.
// Shared memory is named by 32-bit addresses, and tiles in it have 128-byte rows in the 128-byte swizzle.
#pragma once
#include "sm80.cuh"

// Orders this thread's ordinary writes to shared memory before later reads by TMA or wgmma.
FN void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int REGISTERS> FN void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <int REGISTERS> FN void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

FN void prefetch_to_l2(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// ---- Barriers

// Waits for a set of whole warps. Each set needs an `id` of its own, from 1 to 15.
FN void sync_threads(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

struct Barrier {
    u64 state;

    FN void init(int arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory"); }
    FN void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    // Arrives, and holds the phase open until copies of `bytes` have landed.
    FN void expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    // Arrives once this thread's earlier asynchronous copies have landed.
    FN void arrive_after_copies() { asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory"); }
    // Waits until the phase with this parity is over. On a new barrier, parity 1 counts as over.
    FN void wait(int parity) {
        asm volatile("{.reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra again;}"
                     ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// A position in a ring of SLOTS buffers, each guarded by barriers.
template <int SLOTS> struct Ring {
    int slot = 0, parity = 0;

    FN void next() {
        if (++slot == SLOTS) slot = 0, parity ^= 1;
    }
    FN void skip(int count) {
        const u32 ahead = slot + count;
        slot = ahead % SLOTS, parity ^= ahead / SLOTS & 1;
    }
};

// ---- The copy engine. Coordinates run from the fastest axis to the slowest.

struct alignas(64) TensorMap {
    u64 opaque[16];

    FN void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

#define TMA_LOAD(rank, mode) "cp.async.bulk.tensor." rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes "
#define TMA_OPERANDS "r"(to), "l"(this), "r"(shared_address(&done))
    FN void load(u32 to, Barrier& done, int i0, int i1) const {
        asm volatile(TMA_LOAD("2d", "") "[%0], [%1, {%3,%4}], [%2];" ::TMA_OPERANDS, "r"(i0), "r"(i1) : "memory");
    }
    FN void load(u32 to, Barrier& done, int i0, int i1, int i2) const {
        asm volatile(TMA_LOAD("3d", "") "[%0], [%1, {%3,%4,%5}], [%2];" ::TMA_OPERANDS, "r"(i0), "r"(i1), "r"(i2) : "memory");
    }
    FN void load(u32 to, Barrier& done, int i0, int i1, int i2, int i3) const {
        asm volatile(TMA_LOAD("4d", "") "[%0], [%1, {%3,%4,%5,%6}], [%2];" ::TMA_OPERANDS, "r"(i0), "r"(i1), "r"(i2), "r"(i3) : "memory");
    }
    FN void load(u32 to, Barrier& done, int i0, int i1, int i2, int i3, int i4) const {
        asm volatile(TMA_LOAD("5d", "") "[%0], [%1, {%3,%4,%5,%6,%7}], [%2];"
                     ::TMA_OPERANDS, "r"(i0), "r"(i1), "r"(i2), "r"(i3), "r"(i4) : "memory");
    }
    // Consecutive filter positions from (x, y, n) on, each shifted by (dx, dy).
    FN void load_im2col(u32 to, Barrier& done, int c, int x, int y, int n, u16 dx, u16 dy) const {
        asm volatile(TMA_LOAD("4d", ".im2col") "[%0], [%1, {%3,%4,%5,%6}], [%2], {%7,%8};"
                     ::TMA_OPERANDS, "r"(c), "r"(x), "r"(y), "r"(n), "h"(dx), "h"(dy) : "memory");
    }
    FN void load_im2col(u32 to, Barrier& done, int c, int x, int y, int z, int n, u16 dx, u16 dy, u16 dz) const {
        asm volatile(TMA_LOAD("5d", ".im2col") "[%0], [%1, {%3,%4,%5,%6,%7}], [%2], {%8,%9,%10};"
                     ::TMA_OPERANDS, "r"(c), "r"(x), "r"(y), "r"(z), "r"(n), "h"(dx), "h"(dy), "h"(dz) : "memory");
    }
#undef TMA_LOAD
#undef TMA_OPERANDS

    FN void store(u32 from, int i0, int i1) const {
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2,%3}], [%1]; cp.async.bulk.commit_group;"
                     ::"l"(this), "r"(from), "r"(i0), "r"(i1) : "memory");
    }
};

// Waits until at most PENDING of this thread's stores are still reading shared memory.
template <int PENDING> FN void wait_for_store_reads() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// Stores four 8 x 8 matrices of 16-bit elements. Lane l points at row l % 8 of matrix l / 8.
template <bool TRANSPOSE = false> FN void store_matrices(u32 row, u32 m0, u32 m1, u32 m2, u32 m3) {
    if constexpr (TRANSPOSE)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(m0), "r"(m1), "r"(m2), "r"(m3) : "memory");
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(m0), "r"(m1), "r"(m2), "r"(m3) : "memory");
}
