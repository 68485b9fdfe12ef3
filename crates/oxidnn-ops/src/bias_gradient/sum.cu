// Sums each channel of a tensor.
//
// Work     A block takes CHANNELS neighbouring channels (32 if they are fastest in memory, else 1) and every `parts`-th
//          run of their elements. With several parts, a second launch sums the partial results the same way.
// Traffic  The tensor once.
// Order    Fixed by the launch: results repeat bit for bit.
#include "prelude.cuh"

struct Params {
    const In* from;
    Out* to;
    Walk plane;
    i64 count, channels, channel_stride, to_stride, parts;
    f32 alpha, beta;
};

KERNEL(sum_channels, Params, p) {
    constexpr int DOWN = THREADS / CHANNELS;
    const i64 part = blockIdx.x % p.parts, channel = blockIdx.x / p.parts * CHANNELS + threadIdx.x % CHANNELS;
    f32 sum = 0;
    if (channel < p.channels) {
        _Pragma("unroll 4") for (i64 index = part * DOWN + threadIdx.x / CHANNELS; index < p.count; index += p.parts * DOWN)
            sum += convert<f32>(p.from[channel * p.channel_stride + p.plane.offset(index)]);
    }

    __shared__ f32 sums[THREADS];
    for (int half = THREADS / 2; half >= CHANNELS; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.x < half) sum += sums[threadIdx.x + half];
    }
    if (threadIdx.x >= CHANNELS || channel >= p.channels) return;
    Out& to = p.to[channel * p.to_stride + part];
    to = convert<Out>(p.alpha * sum + (p.beta == 0 ? 0 : p.beta * convert<f32>(to)));
}
