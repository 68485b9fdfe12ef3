// Merges the partial totals of a kernel's blocks, and writes the sums, the means and the variances.
//
// Work     A block takes a few neighbouring channels of one segment, which is an image or the whole batch. MERGERS threads
//          share each channel's parts.
// Traffic  Each partial result is read once, from L2.
// Range    If fp32 has overflowed on the way, or there is an infinity or a NaN, a channel is measured again in f64 from the output.
//
// Settings, besides those of totals.cuh
//   Out                   The type of the output.
//   Sum, Mean, Variance   The types of the results, or Absent.
//   MERGERS               See above.
#include "totals.cuh"

constexpr int CHANNELS = THREADS / MERGERS;

template <class Element>
struct Result {
    Element* data;
    i64 segment_stride;
    i64 channel_stride;

    FN void set(i64 segment, i64 channel, f64 value) const {
        if constexpr (present<Element>) {
            data[segment * segment_stride + channel * channel_stride] = convert<Element>(value);
        }
    }
};

// Mirrors mod.rs.
struct Params {
    const Totals* partials;  // [segment][part][channel]
    const Out* out;
    Result<Sum> sum;
    Result<Mean> mean;
    Result<Variance> variance;
    Divisor blocks_in_segment;
    i64 channels;
    i64 parts;
    i64 pixels;  // Those of one segment.
    i64 pixel_stride;
};

// Gives each of a channel's threads the totals of them all. The whole block must call it.
FN WideTotals merge_in_block(const WideTotals& own) {
    __shared__ Vector<f64, 4> storage[THREADS];
    WideTotals* const all = reinterpret_cast<WideTotals*>(storage);
    __syncthreads();
    all[threadIdx.x] = own;
    UNROLL
    for (int threads = THREADS / 2; threads >= CHANNELS; threads /= 2) {
        __syncthreads();
        if (threadIdx.x < threads) {
            all[threadIdx.x].merge(all[threadIdx.x + threads]);
        }
    }
    __syncthreads();
    return all[threadIdx.x % CHANNELS];
}

KERNEL(finish_totals, Params, p) {
    int block = blockIdx.x;
    const i64 segment = p.blocks_in_segment.take(block);
    const i64 channel = block * CHANNELS + threadIdx.x % CHANNELS;
    const int merger = threadIdx.x / CHANNELS;
    const bool exists = channel < p.channels;
    wait_for_previous_kernel();

    WideTotals own;
#pragma unroll 4
    for (i64 part = merger; part < (exists ? p.parts : 0); part += MERGERS) {
        own.merge(p.partials[(segment * p.parts + part) * p.channels + channel]);
    }
    WideTotals totals = merge_in_block(own);

    const bool is_out_of_range = !isfinite(totals.origin + totals.sum + totals.squares);
    if (__syncthreads_or(is_out_of_range)) {
        if (is_out_of_range) {
            const Out* const values = p.out + segment * p.pixels * p.pixel_stride + channel;
            const f32 first = convert<f32>(values[0]);
            own = {TOTALS >= MEANS && isfinite(first) ? first : 0};
            for (i64 pixel = merger; pixel < p.pixels; pixel += MERGERS) {
                own.add(convert<f32>(values[pixel * p.pixel_stride]));
                own.count++;
            }
        }
        totals = merge_in_block(own);
    }
    if (exists && merger == 0) {
        const f64 drift = totals.sum / totals.count;
        const f64 variance = totals.squares / totals.count - drift * drift;
        p.sum.set(segment, channel, totals.count * totals.origin + totals.sum);
        p.mean.set(segment, channel, totals.origin + drift);
        p.variance.set(segment, channel, variance < 0 ? 0 : variance);
    }
}
