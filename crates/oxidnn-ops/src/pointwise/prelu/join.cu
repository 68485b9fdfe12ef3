// Adds up the partial sums that gradients.cu left of each weight's gradient.
//
// Work      A block is one warp, and takes one weight.
// Traffic   Each partial sum is read once.
// Settings  Out is the type of dweight.
#include "prelude.cuh"

static_assert(THREADS == WARP, "the sum is made by shuffles alone");

struct Params {
    const f32* shares;
    Out* dweight;
    i64 stride;
    i64 parts;
};

KERNEL(join_shares, Params, p) {
    wait_for_previous_kernel();
    f32 sum = 0;
    for (int part = threadIdx.x; part < p.parts; part += WARP) {
        sum += p.shares[blockIdx.x * p.parts + part];
    }
    for (int mask = WARP / 2; mask > 0; mask /= 2) {
        sum += shuffle_xor(sum, mask);
    }
    if (threadIdx.x == 0) {
        p.dweight[blockIdx.x * p.stride] = convert<Out>(sum);
    }
}
