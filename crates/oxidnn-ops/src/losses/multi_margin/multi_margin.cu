// The multi-class margin loss of each sample, their total, or their gradient.
//
// Work     A team of threads takes a sample, with LOADS loads of V scores in flight for each thread.
// Traffic  x once, and dx once.
// Sums     In fp32 over one round of loads, and then in f64. A thread whose hinges overflow works them out again in f64.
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

// A class's hinge, or going backward its slope. The scores are subtracted first, or a large offset would swallow the margin.
template <class Real> FN Real hinge(const Params& p, Real score, Real right_score) {
    const Real excess = score - right_score + p.margin;
    const Real slope = p.is_squared ? 2 * excess : 1;
    const Real value = p.is_squared ? excess * excess : excess;
    return excess > 0 ? (BACKWARD ? slope : value) : 0;
}

KERNEL(multi_margin, Params, p) {
    wait_for_previous_kernel();
    const int step = p.team.size * V, start = p.team.member() * V;
    f64 total = 0;
    for (i64 tile = i64(blockIdx.x) * p.team.per_block(); tile < p.samples; tile += i64(gridDim.x) * p.team.per_block()) {
        const i64 sample = smaller(tile + p.team.number(), p.samples - 1), target = p.target[sample * p.target_stride];
        const bool is_own = sample == tile + p.team.number(), is_valid = u64(target) < u64(p.classes);
        const int right = is_valid ? int(target) : 0;
        const T* x = p.x + sample * p.x_strides[0];
        T* dx = p.dx + sample * p.dx_strides[0];
        const f32 right_score = convert<f32>(x[right * p.x_strides[1]]);
        const f32 weight = p.weight ? convert<f32>(p.weight[right * p.weight_stride]) : 1;
        const f32 factor = p.factor * weight * (BACKWARD ? convert<f32>(p.y[sample * p.y_stride]) : 1);

        f64 sum = 0;
        for (int first = start; is_own && first < p.classes; first += LOADS * step) {
            Vector<T, V> scores[LOADS];
            UNROLL for (int i = 0; i < LOADS; i++) {
                const int at = first + i * step;
                if (at < p.classes) scores[i] = *reinterpret_cast<const Vector<T, V>*>(x + at * p.x_strides[1]);
            }
            f32 chain = 0;
            UNROLL for (int i = 0; i < LOADS; i++) {
                const int at = first + i * step;
                if (at >= p.classes) break;
                Vector<f32, V> slopes;
                UNROLL for (int v = 0; v < V; v++) {
                    const f32 term = at + v == right ? 0 : hinge(p, convert<f32>(scores[i][v]), right_score);
                    chain += term;
                    slopes[v] = is_valid ? factor * term : 0;
                }
                if (BACKWARD) store(dx + at * p.dx_strides[1], slopes);
            }
            sum += chain;
        }
        if (is_valid && isinf(sum)) {
            sum = 0;
            ROLLED for (int first = start; first < p.classes; first += step) {
                ROLLED for (int at = first; at < first + V; at++) {
                    const f64 term = at == right ? 0 : hinge<f64>(p, convert<f32>(x[at * p.x_strides[1]]), right_score);
                    sum += term;
                    if (BACKWARD) dx[at * p.dx_strides[1]] = convert<T>(factor * term);
                }
            }
        }
        sum = p.team.combine(sum, [](f64 a, f64 b) { return a + b; });

        // The thread that wrote a zero for the right class finishes the sample.
        if (!is_own || (right & (step - 1)) / V * V != start) continue;
        if (!is_valid) atomicOr(p.status, int(OUT_OF_RANGE));
        // A caller who has no status to look at still sees the fault, as a loss of NaN.
        if (!is_valid) sum = __uint_as_float(0x7fffffff);
        const f32 result = factor * sum;
        if (BACKWARD) dx[right * p.dx_strides[1]] = convert<T>(is_valid ? -result : 0);
        else if (!p.is_total) p.y[sample * p.y_stride] = convert<T>(result);
        else total += weight * sum;
    }
    if (!BACKWARD && p.is_total) store_total(total, p.factor, p.y, p.partials);
}
