// The soft margin loss of each element, their total, or their gradient.
//
// Work     A block takes tiles of THREADS x LOADS vectors of V elements.
// Traffic  Each tensor once.
// Sums     A thread adds its tiles up in f64.
// Order    Fixed by the launch: results repeat bit for bit.
#include "loss.cuh"

struct Params {
    const T *x, *target;
    T *y, *dx;
    f32* partials;
    JointWalk<4> walk;
    f32 factor;
};

// log(1 + e) for e in [0, 1], as 2 atanh(e / (2 + e)), whose series is short there.
FN f32 log_one_plus(f32 e) {
    const f32 s = e * fast_reciprocal(2 + e), q = s * s;
    f32 series = 2.0f / 13;
    UNROLL for (int n = 11; n > 0; n -= 2) series = series * q + 2.0f / n;
    return s * series;
}

KERNEL(soft_margin, Params, p) {
    constexpr int STEP = THREADS * V;
    wait_for_previous_kernel();
    f64 total = 0;
    for (i64 first = i64(blockIdx.x) * LOADS * STEP + threadIdx.x * V; first < p.walk.count; first += i64(gridDim.x) * LOADS * STEP) {
        Offsets<4> at[LOADS];
        p.walk.spread(at, first, STEP);
        Vector<T, V> x[LOADS], target[LOADS], dy[LOADS];
        UNROLL for (int i = 0; i < LOADS; i++) {
            if (first + i * STEP >= p.walk.count) break;
            x[i] = *reinterpret_cast<const Vector<T, V>*>(p.x + at[i][0]);
            target[i] = *reinterpret_cast<const Vector<T, V>*>(p.target + at[i][1]);
            if (BACKWARD && p.walk.strides[0][2]) dy[i] = *reinterpret_cast<const Vector<T, V>*>(p.y + at[i][2]);
            else if (BACKWARD) UNROLL for (int v = 0; v < V; v++) dy[i][v] = p.y[at[i][2]];
        }
        f32 mean = 0;  // Unlike a sum, it cannot overflow.
        UNROLL for (int i = 0; i < LOADS; i++) {
            if (first + i * STEP >= p.walk.count) break;
            Vector<f32, V> results;
            UNROLL for (int v = 0; v < V; v++) {
                const f32 sign = convert<f32>(target[i][v]), margin = sign * convert<f32>(x[i][v]);
                const f32 e = fast_exp2(-1.44269504f * fabsf(margin));
                if (BACKWARD) results[v] = -sign * p.factor * convert<f32>(dy[i][v]) * (margin > 0 ? e : 1) * fast_reciprocal(1 + e);
                else results[v] = fmaxf(-margin, 0) + log_one_plus(e);
                mean += results[v] * (1.f / (LOADS * V));
            }
            if (!TOTAL) store(BACKWARD ? p.dx + at[i][3] : p.y + at[i][2], results);
        }
        total += f64(mean) * (LOADS * V);
    }
    if (TOTAL) store_total(total, p.factor, p.y, p.partials);
}
