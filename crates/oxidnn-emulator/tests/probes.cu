// Small kernels, right and wrong, that show what the emulator does with each.
//
// Settings  BARRIER says whether `mirror` has the barrier that it needs.
#include "prelude.cuh"

struct Params {
    u32* out;
};

KERNEL(warp_sums, Params, p) {
    u32 sum = threadIdx.x;
    for (int mask = 1; mask < WARP; mask *= 2) {
        sum += shuffle_xor(sum, mask);
    }
    p.out[threadIdx.x] = sum;
}

// Each lane reads the last lane of its group of eight, and adds 1000 if thread 5 is in its warp.
KERNEL(groups, Params, p) {
    sync_warp();
    p.out[threadIdx.x] = shuffle(threadIdx.x, 7, 8) + (any_lane(threadIdx.x == 5) ? 1000 : 0);
}

KERNEL(mirror, Params, p) {
    __shared__ u32 values[THREADS];
    values[threadIdx.x] = threadIdx.x;
    if constexpr (BARRIER) {
        __syncthreads();
    }
    p.out[threadIdx.x] = values[THREADS - 1 - threadIdx.x];
}

KERNEL(misaligned, Params, p) { store(p.out + 1, Vector<u32, 4>{}); }

KERNEL(divergent, Params, p) {
    if (threadIdx.x % 2) {
        p.out[threadIdx.x] = shuffle_xor(1, 1);
    }
    __syncthreads();
}
