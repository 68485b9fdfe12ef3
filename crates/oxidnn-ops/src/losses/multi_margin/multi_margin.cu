// The multi-class margin loss of each sample, their total, or their gradient.
//
// Work     A group of threads takes a sample.
// Traffic  x is read once, and dx written once.
// Sums     They are fp32 over one round of loads, and f64 from there on. A thread whose hinges overflow works them out
//          again in f64.
// Order    The launch fixes the order of every sum, so results repeat bit for bit.
//
// Settings, from gpu.rs:
//   T         The type of the tensors.
//   VECTOR    The scores in one load.
//   LOADS     The loads that a thread has in flight.
//   BACKWARD  Whether this is the gradient. Then `y` is dy.
#include "loss.cuh"

struct Params {
    const T* x;
    const T* weight;
    T* y;
    T* dx;
    int* status;
    f32* partials;
    Integers target;
    i64 samples;
    i64 x_strides[2];
    i64 dx_strides[2];
    i64 target_stride;
    i64 weight_stride;
    i64 y_stride;
    ThreadGroup group;
    int classes;
    int is_squared;
    int is_total;
    f32 margin;
    f32 factor;
};

// A class's hinge, or going backward its slope. The scores are subtracted first, or a large offset would swallow the
// margin.
template <class Real>
FN Real hinge(const Params& p, Real score, Real label_score) {
    const Real excess = score - label_score + p.margin;
    const Real slope = p.is_squared ? 2 * excess : 1;
    const Real value = p.is_squared ? excess * excess : excess;
    return excess > 0 ? (BACKWARD ? slope : value) : 0;
}

KERNEL(multi_margin, Params, p) {
    wait_for_previous_kernel();
    const int step = p.group.size * VECTOR;
    const int start = p.group.rank() * VECTOR;
    f64 total = 0;
    for (i64 tile = i64(blockIdx.x) * p.group.per_block(); tile < p.samples;
         tile += i64(gridDim.x) * p.group.per_block()) {
        const i64 sample = smaller(tile + p.group.index(), p.samples - 1);
        const i64 target = p.target[sample * p.target_stride];
        const bool is_own = sample == tile + p.group.index();
        const bool is_valid = u64(target) < u64(p.classes);
        const int label = is_valid ? int(target) : 0;
        const T* x = p.x + sample * p.x_strides[0];
        T* dx = p.dx + sample * p.dx_strides[0];
        const f32 label_score = convert<f32>(x[label * p.x_strides[1]]);
        const f32 weight = p.weight ? convert<f32>(p.weight[label * p.weight_stride]) : 1;
        const f32 factor = p.factor * weight * (BACKWARD ? convert<f32>(p.y[sample * p.y_stride]) : 1);

        f64 sum = 0;
        for (int first = start; is_own && first < p.classes; first += LOADS * step) {
            Vector<T, VECTOR> scores[LOADS];
            UNROLL
            for (int i = 0; i < LOADS; i++) {
                const int at = first + i * step;
                if (at < p.classes) {
                    scores[i] = *reinterpret_cast<const Vector<T, VECTOR>*>(x + at * p.x_strides[1]);
                }
            }
            f32 chain = 0;
            UNROLL
            for (int i = 0; i < LOADS; i++) {
                const int at = first + i * step;
                if (at >= p.classes) {
                    break;
                }
                Vector<f32, VECTOR> slopes;
                UNROLL
                for (int v = 0; v < VECTOR; v++) {
                    const f32 term = at + v == label ? 0 : hinge(p, convert<f32>(scores[i][v]), label_score);
                    chain += term;
                    slopes[v] = is_valid ? factor * term : 0;
                }
                if constexpr (BACKWARD) {
                    store(dx + at * p.dx_strides[1], slopes);
                }
            }
            sum += chain;
        }
        if (is_valid && isinf(sum)) {
            sum = 0;
            ROLLED
            for (int first = start; first < p.classes; first += step) {
                ROLLED
                for (int at = first; at < first + VECTOR; at++) {
                    const f64 term = at == label ? 0 : hinge<f64>(p, convert<f32>(x[at * p.x_strides[1]]), label_score);
                    sum += term;
                    if constexpr (BACKWARD) {
                        dx[at * p.dx_strides[1]] = convert<T>(factor * term);
                    }
                }
            }
        }
        sum = p.group.all_reduce(sum, [](f64 a, f64 b) { return a + b; });

        // The thread that wrote a zero for the label's class finishes the sample.
        if (!is_own || (label & (step - 1)) / VECTOR * VECTOR != start) {
            continue;
        }
        if (!is_valid) {
            atomicOr(p.status, int(OUT_OF_RANGE));
            // A caller who has no status to look at still sees the fault, as a loss of NaN.
            sum = __uint_as_float(0x7fffffff);
        }
        const f32 result = factor * sum;
        if constexpr (BACKWARD) {
            dx[label * p.dx_strides[1]] = convert<T>(is_valid ? -result : 0);
        } else if (!p.is_total) {
            p.y[sample * p.y_stride] = convert<T>(result);
        } else {
            total += weight * sum;
        }
    }
    if (!BACKWARD && p.is_total) {
        store_total(total, p.factor, p.y, p.partials);
    }
}
