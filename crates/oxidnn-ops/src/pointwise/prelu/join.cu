// Adds up each weight's partial sums, a warp to a weight.
#include "prelude.cuh"

struct Params {
    const f32* shares;
    Out* dweight;
    i64 stride, parts;
};

KERNEL(join_shares, Params, p) {
    wait_for_previous_kernel();
    f32 sum = 0;
    for (int part = threadIdx.x; part < p.parts; part += WARP) sum += p.shares[blockIdx.x * p.parts + part];
    for (int mask = WARP / 2; mask > 0; mask /= 2) sum += shuffle_xor(sum, mask);
    if (threadIdx.x == 0) p.dweight[blockIdx.x * p.stride] = convert<Out>(sum);
}
