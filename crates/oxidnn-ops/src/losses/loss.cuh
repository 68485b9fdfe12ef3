// The end of a loss's kernel: one block writes the result, and several leave their totals for `Grid` to add up.
#pragma once
#include "joint_walk.cuh"

// The factor comes before the sum, so that a mean does not overflow on its way.
template <class Out>
FN void store_total(f64 own, f32 factor, Out* y, f32* partials) {
    const f32 total = ThreadGroup{THREADS, 1}.sum(f32(own * factor));
    if (threadIdx.x > 0) {
        return;
    }
    if (gridDim.x == 1) {
        *y = convert<Out>(total);
    } else {
        partials[blockIdx.x] = total;
    }
}
