// Adds the blocks' sums of a depthwise weight gradient, in a fixed order, and runs the epilogue.
//
// Work     A block takes 8 elements of the gradient; 32 threads for each add every 32nd part.
// Traffic  Each partial sum once, from L2.
#include "depthwise.cuh"

KERNEL(depthwise_reduce, Params, p) {
    constexpr int ELEMENTS = 8, REDUCERS = THREADS / ELEMENTS;
    const i64 count = i64(p.taps[0]) * p.taps[1] * p.taps[2] * p.channels, element = i64(blockIdx.x) * ELEMENTS + threadIdx.x % ELEMENTS;
    wait_for_previous_kernel();
    f32 sum = 0;
    ROLLED for (int start = threadIdx.x / ELEMENTS; start < p.parts && element < count; start += REDUCERS * LONGEST_CHAIN) {
        const int end = smaller(p.parts, start + REDUCERS * LONGEST_CHAIN);
        f32 chain = 0;
        _Pragma("unroll 4") for (int part = start; part < end; part += REDUCERS) chain += p.partials[part * count + element];
        sum += chain;
    }
    __shared__ f32 sums[THREADS];
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= ELEMENTS || element >= count) return;
    for (int way = 1; way < REDUCERS; way++) sum += sums[way * ELEMENTS + threadIdx.x];

    const int tap = element / p.channels, row = tap / p.taps[2];
    p.epilogue.finish(Vector<f32, 1>{{sum}}, p.epilogue.locate({row / p.taps[1], row % p.taps[1], tap % p.taps[2], 0}), element % p.channels);
}
