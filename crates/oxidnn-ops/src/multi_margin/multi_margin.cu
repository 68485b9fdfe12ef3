// The multi-class margin loss of each sample, their total, or their gradient.
//
// Work     A team of threads takes a sample, with LOADS loads of V scores in flight for each thread.
// Traffic  x once, and dx once.
// Order    Fixed by the launch: results repeat bit for bit.
#include "loss.cuh"

struct Params {
    const T *x, *weight;
    T *y, *dx;
    int* status;
    f32* partials;
    Integers target;
    i64 samples, x_strides[2], dx_strides[2], target_stride, weight_stride, y_stride;
    Team team;
    int classes, is_squared, is_total;
    f32 margin, factor;
};

// The hinge, or going backward its slope.
FN f32 hinge(const Params& p, f32 excess) {
    const f32 slope = p.is_squared ? 2 * excess : excess == excess ? 1 : excess;
    return excess <= 0 ? 0 : BACKWARD ? slope : p.is_squared ? excess * excess : excess;
}

KERNEL(multi_margin, Params, p) {
    wait_for_previous_kernel();
    const int step = p.team.size * V, start = p.team.member() * V;
    f32 total = 0;
    for (i64 tile = i64(blockIdx.x) * p.team.per_block(); tile < p.samples; tile += i64(gridDim.x) * p.team.per_block()) {
        const i64 sample = smaller(tile + p.team.number(), p.samples - 1), target = p.target[sample * p.target_stride];
        const bool is_own = sample == tile + p.team.number(), is_valid = u64(target) < u64(p.classes);
        const int right = is_valid ? int(target) : 0;
        const T* x = p.x + sample * p.x_strides[0];
        T* dx = p.dx + sample * p.dx_strides[0];
        const f32 shift = p.margin - convert<f32>(x[right * p.x_strides[1]]);
        const f32 weight = p.weight ? convert<f32>(p.weight[right * p.weight_stride]) : 1;
        const f32 factor = p.factor * weight * (BACKWARD ? convert<f32>(p.y[sample * p.y_stride]) : 1);

        f32 sum = 0;
        for (int first = start; is_own && first < p.classes; first += LOADS * step) {
            Vector<T, V> scores[LOADS];
            UNROLL for (int i = 0; i < LOADS; i++) {
                const int at = first + i * step;
                if (at < p.classes) scores[i] = *reinterpret_cast<const Vector<T, V>*>(x + at * p.x_strides[1]);
            }
            UNROLL for (int i = 0; i < LOADS; i++) {
                const int at = first + i * step;
                if (at >= p.classes) break;
                Vector<f32, V> slopes;
                UNROLL for (int v = 0; v < V; v++) {
                    const f32 term = at + v == right ? 0 : hinge(p, shift + convert<f32>(scores[i][v]));
                    sum += term;
                    slopes[v] = is_valid ? factor * term : 0;
                }
                if (BACKWARD) store(dx + at * p.dx_strides[1], slopes);
            }
        }
        sum = p.team.sum(sum);

        // The thread that wrote a zero for the right class finishes the sample.
        if (!is_own || (right & (step - 1)) / V * V != start) continue;
        if (!is_valid) atomicOr(p.status, int(OUT_OF_RANGE));
        const f32 result = is_valid ? factor * sum : 0;
        if (BACKWARD) dx[right * p.dx_strides[1]] = convert<T>(-result);
        else if (!p.is_total) p.y[sample * p.y_stride] = convert<T>(result);
        else if (is_valid) total += weight * sum;
    }
    if (!BACKWARD && p.is_total) store_total(total, p.factor, p.y, p.partials);
}
