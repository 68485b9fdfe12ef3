// The tensor memory accelerator (TMA), which copies tiles between global and shared memory.
// Unless a map says otherwise, tiles in shared memory have 128-byte rows in the 128-byte swizzle.
#pragma once
#include "pipeline.cuh"

static_assert(HAS_TMA, "the target has no TMA");

// Orders this thread's ordinary writes to shared memory before later reads by TMA or wgmma.
FN void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Mirrors tensor_map.rs. Coordinates run from the fastest axis to the slowest.
struct alignas(64) TensorMap {
    u64 opaque[16];

    FN void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

    // Starts bringing the tile at these coordinates to L2.
    FN void prefetch_tile(int i0, int i1, int i2, int i3) const {
        asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1,%2,%3,%4}];" ::"l"(this), "r"(i0), "r"(i1),
                     "r"(i2), "r"(i3)
                     : "memory");
    }

// On sm_120, a load that might go to another block is a call into the driver. CUDA 12.8 brought the form that cannot.
#if !HAS_WGMMA && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define TMA_OWN_MEMORY ".shared::cta"
#else
#define TMA_OWN_MEMORY ".shared::cluster"
#endif
#define TMA_COPY(rank, to, mode) "cp.async.bulk.tensor." rank to ".global" mode ".mbarrier::complete_tx::bytes"
#define TMA_LOAD(rank, mode) TMA_COPY(rank, TMA_OWN_MEMORY, mode)
#define TMA_MULTICAST(rank) TMA_COPY(rank, ".shared::cluster", "") ".multicast::cluster"
#define TMA_OPERANDS "r"(to), "l"(this), "r"(shared_address(&full))

    // Starts loading the tile at these coordinates. `full` counts its bytes.
    FN void load(u32 to, Barrier& full, int i0, int i1) const {
        asm volatile(TMA_LOAD("2d", "") " [%0], [%1, {%3,%4}], [%2];" ::TMA_OPERANDS, "r"(i0), "r"(i1) : "memory");
    }

    FN void load(u32 to, Barrier& full, int i0, int i1, int i2) const {
        asm volatile(TMA_LOAD("3d", "") " [%0], [%1, {%3,%4,%5}], [%2];" ::TMA_OPERANDS, "r"(i0), "r"(i1), "r"(i2)
                     : "memory");
    }

    FN void load(u32 to, Barrier& full, int i0, int i1, int i2, int i3) const {
        asm volatile(TMA_LOAD("4d", "") " [%0], [%1, {%3,%4,%5,%6}], [%2];" ::TMA_OPERANDS, "r"(i0), "r"(i1), "r"(i2),
                     "r"(i3)
                     : "memory");
    }

    FN void load(u32 to, Barrier& full, int i0, int i1, int i2, int i3, int i4) const {
        asm volatile(TMA_LOAD("5d", "") " [%0], [%1, {%3,%4,%5,%6,%7}], [%2];" ::TMA_OPERANDS, "r"(i0), "r"(i1),
                     "r"(i2), "r"(i3), "r"(i4)
                     : "memory");
    }

    // Starts loading channels from c on, at consecutive filter positions from (x, y, n) on, each shifted by (dx, dy).
    FN void load_im2col(u32 to, Barrier& full, int c, int x, int y, int n, u16 dx, u16 dy) const {
        asm volatile(TMA_LOAD("4d", ".im2col") " [%0], [%1, {%3,%4,%5,%6}], [%2], {%7,%8};" ::TMA_OPERANDS, "r"(c),
                     "r"(x), "r"(y), "r"(n), "h"(dx), "h"(dy)
                     : "memory");
    }

    FN void load_im2col(u32 to, Barrier& full, int c, int x, int y, int z, int n, u16 dx, u16 dy, u16 dz) const {
        asm volatile(TMA_LOAD("5d", ".im2col") " [%0], [%1, {%3,%4,%5,%6,%7}], [%2], {%8,%9,%10};" ::TMA_OPERANDS,
                     "r"(c), "r"(x), "r"(y), "r"(z), "r"(n), "h"(dx), "h"(dy), "h"(dz)
                     : "memory");
    }

    // Starts loading one tile into the same place in each of the cluster's blocks that has a bit in `ranks`. Each block's
    // own `full` counts the bytes.
    FN void multicast(u32 to, Barrier& full, u16 ranks, int i0, int i1) const {
        asm volatile(TMA_MULTICAST("2d") " [%0], [%1, {%3,%4}], [%2], %5;" ::TMA_OPERANDS, "r"(i0), "r"(i1), "h"(ranks)
                     : "memory");
    }

    FN void multicast(u32 to, Barrier& full, u16 ranks, int i0, int i1, int i2, int i3, int i4) const {
        asm volatile(TMA_MULTICAST("5d") " [%0], [%1, {%3,%4,%5,%6,%7}], [%2], %8;" ::TMA_OPERANDS, "r"(i0), "r"(i1),
                     "r"(i2), "r"(i3), "r"(i4), "h"(ranks)
                     : "memory");
    }

#undef TMA_OWN_MEMORY
#undef TMA_COPY
#undef TMA_LOAD
#undef TMA_MULTICAST
#undef TMA_OPERANDS

    // Starts storing a tile, as a bulk group of its own.
    FN void store(u32 from, int i0, int i1) const {
        asm volatile(
            "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2,%3}], [%1];"
            "cp.async.bulk.commit_group;" ::"l"(this),
            "r"(from), "r"(i0), "r"(i1)
            : "memory");
    }
};

// Waits until at most PENDING of this thread's stores are still reading shared memory.
template <int PENDING>
FN void wait_for_store_reads() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
