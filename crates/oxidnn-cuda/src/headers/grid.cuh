// Synchronising all the blocks of a cooperative launch.
#pragma once
#include "prelude.cuh"

static_assert(HAS_COOPERATIVE_LAUNCH, "the target has no cooperative launches");

// A barrier across the grid, which also orders global memory. The driver passes a cooperative launch the address of a
// counter in two environment registers. Each barrier adds 2^31 to it in all, so its top bit flips when the last block
// arrives, and it never needs resetting.
FN void synchronize_grid() {
    __syncthreads();
    if (threadIdx.x == 0) {
        u32 high;
        u32 low;
        asm("mov.u32 %0, %%envreg1;"
            "mov.u32 %1, %%envreg2;"
            : "=r"(high), "=r"(low));
        const u64 counter = (u64(high) << 32 | low) + 4;
        const u32 increment = blockIdx.x == 0 ? 0x80000000u - (gridDim.x - 1) : 1;
        u32 on_arrival;
        asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;"
                     : "=r"(on_arrival)
                     : "l"(counter), "r"(increment)
                     : "memory");
        u32 current;
        do {
            asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(current) : "l"(counter) : "memory");
        } while (i32(on_arrival ^ current) >= 0);
    }
    __syncthreads();
}
