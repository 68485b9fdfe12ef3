// The second kernel of a depthwise weight gradient, which adds the blocks' partial sums and runs the epilogue.
//
// Tile     Each element of the gradient has REDUCERS threads, and each of those adds every REDUCERS-th part.
// Traffic  Each partial sum is read once, from L2.
// Order    The additions have a fixed order, so results repeat bit for bit.
//
// Settings, besides those of epilogue.cuh
//   REDUCERS   See above.
#include "depthwise.cuh"

constexpr int ELEMENTS = THREADS / REDUCERS;
static_assert(KIND == WEIGHTS, "only a weight gradient has partial sums");

KERNEL(depthwise_reduce, Params, p) {
    const i64 count = i64(p.taps[0]) * p.taps[1] * p.taps[2] * p.group_size * p.channels;
    const i64 element = i64(blockIdx.x) * ELEMENTS + threadIdx.x % ELEMENTS;
    wait_for_previous_kernel();
    f32 sum = 0;
    ROLLED
    for (int start = threadIdx.x / ELEMENTS; start < p.parts && element < count; start += REDUCERS * LONGEST_CHAIN) {
        const int end = smaller(p.parts, start + REDUCERS * LONGEST_CHAIN);
        f32 chain = 0;
#pragma unroll 8
        for (int part = start; part < end; part += REDUCERS) {
            chain += p.partials[part * count + element];
        }
        sum += chain;
    }
    __shared__ f32 sums[THREADS];
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= ELEMENTS || element >= count) {
        return;
    }
    for (int reducer = 1; reducer < REDUCERS; reducer++) {
        sum += sums[reducer * ELEMENTS + threadIdx.x];
    }

    const int in_window = int(element) / p.channels;
    const int tap = in_window / p.group_size;
    const int filter_row = tap / p.taps[2];
    const Row row =
        p.epilogue.locate({filter_row / p.taps[1], filter_row % p.taps[1], tap % p.taps[2], in_window % p.group_size});
    p.epilogue.apply(Vector<f32, 1>{{sum}}, row, int(element) % p.channels);
}
