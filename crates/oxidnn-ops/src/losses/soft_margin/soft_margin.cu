// The soft margin loss of each element, their total, or their gradient.
//
// Work     A block takes tiles of THREADS x LOADS vectors.
// Traffic  Each tensor moves once.
// Sums     A thread adds its tiles up in f64.
// Order    The launch fixes the order of every sum, so results repeat bit for bit.
//
// Settings, from gpu.rs:
//   T         The type of the tensors.
//   VECTOR    The elements in one load.
//   LOADS     The loads that a thread has in flight for each input.
//   BACKWARD  Whether this is the gradient.
//   TOTAL     Whether the losses are reduced to one number.
#include "loss.cuh"

static_assert(!(BACKWARD && TOTAL), "a gradient has no total");

// The tensors of the walk. Going backward, Y is dy.
enum { X, TARGET, Y, DX, TENSORS };

constexpr f32 LOG2_E = 1.44269504f;

struct Params {
    const T* x;
    const T* target;
    T* y;
    T* dx;
    f32* partials;
    JointWalk<TENSORS> walk;
    f32 factor;
};

// log(1 + e) for e in [0, 1], as 2 atanh(e / (2 + e)), whose series is short there.
FN f32 log_one_plus(f32 e) {
    const f32 s = e * fast_reciprocal(2 + e);
    const f32 q = s * s;
    f32 series = 2.0f / 13;
    UNROLL
    for (int n = 11; n > 0; n -= 2) {
        series = series * q + 2.0f / n;
    }
    return s * series;
}

KERNEL(soft_margin, Params, p) {
    constexpr int STEP = THREADS * VECTOR;
    wait_for_previous_kernel();
    f64 total = 0;
    for (i64 first = i64(blockIdx.x) * LOADS * STEP + threadIdx.x * VECTOR; first < p.walk.count;
         first += i64(gridDim.x) * LOADS * STEP) {
        Offsets<TENSORS> at[LOADS];
        p.walk.spread(at, first, STEP);
        Vector<T, VECTOR> x[LOADS];
        Vector<T, VECTOR> target[LOADS];
        Vector<T, VECTOR> dy[LOADS];
        UNROLL
        for (int i = 0; i < LOADS; i++) {
            if (first + i * STEP >= p.walk.count) {
                break;
            }
            x[i] = *reinterpret_cast<const Vector<T, VECTOR>*>(p.x + at[i][X]);
            target[i] = *reinterpret_cast<const Vector<T, VECTOR>*>(p.target + at[i][TARGET]);
            if constexpr (BACKWARD) {
                // The gradient of a total has one dy for all elements.
                if (p.walk.strides[0][Y] != 0) {
                    dy[i] = *reinterpret_cast<const Vector<T, VECTOR>*>(p.y + at[i][Y]);
                } else {
                    UNROLL
                    for (int v = 0; v < VECTOR; v++) {
                        dy[i][v] = p.y[at[i][Y]];
                    }
                }
            }
        }

        // Unlike their sum, the mean of a tile's losses cannot overflow.
        f32 mean = 0;
        UNROLL
        for (int i = 0; i < LOADS; i++) {
            if (first + i * STEP >= p.walk.count) {
                break;
            }
            Vector<f32, VECTOR> results;
            UNROLL
            for (int v = 0; v < VECTOR; v++) {
                const f32 sign = convert<f32>(target[i][v]);
                const f32 margin = sign * convert<f32>(x[i][v]);
                const f32 e = fast_exp2(-LOG2_E * fabsf(margin));
                if constexpr (BACKWARD) {
                    results[v] =
                        -sign * p.factor * convert<f32>(dy[i][v]) * (margin > 0 ? e : 1) * fast_reciprocal(1 + e);
                } else {
                    results[v] = fmaxf(-margin, 0) + log_one_plus(e);
                }
                mean += results[v] * (1.f / (LOADS * VECTOR));
            }
            if constexpr (!TOTAL) {
                store(BACKWARD ? p.dx + at[i][DX] : p.y + at[i][Y], results);
            }
        }
        total += f64(mean) * (LOADS * VECTOR);
    }
    if constexpr (TOTAL) {
        store_total(total, p.factor, p.y, p.partials);
    }
}
