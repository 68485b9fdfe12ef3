// Local response normalisation and its gradient. The window spans rows and columns. Across channels, the channels are
// the rows, and there is one column.
//
// Work     A thread takes ROWS elements, one above the other. In `lrn_strips` it loads them and their halo into
//          registers, and works out each scale once. In `lrn_windows` it takes one element, in plain loops.
// Traffic  Each tensor crosses DRAM once. The halo comes from the caches.
// Range    A thread that meets a scale whose powers may leave the range of fp32 works its results out again in f64. So
//          does one whose window is too large to be summed in fp32.
// Order    One thread makes each result, so results repeat bit for bit.
//
// Settings, from gpu.rs:
//   T                   The type of the tensors.
//   BACKWARD            Whether this is the gradient.
//   UNIT_COLUMNS        Whether the stride between columns is 1 in every tensor.
//   ROWS                The elements of a thread. With 1 the kernel is `lrn_windows`, which needs none of the rest.
//   VECTOR              The rows in one load.
//   WINDOW_H, WINDOW_W  The window's size.
#include "joint_walk.cuh"

enum Tensor { X, DY, RESULT };
// After its offsets into the tensors, a thread's place has its two coordinates.
enum { ROW = RESULT + 1, COLUMN };

struct Params {
    T* tensors[3];
    JointWalk<5> threads;
    i64 row_strides[3];
    i64 column_strides[3];
    int height;
    int width;
    int window_h;
    int window_w;
    f32 k;
    f32 rate;
    f32 beta;
    f32 largest_logarithm;
};

// A thread's first element, from which it counts rows and columns.
struct Origin {
    const Params& p;
    Offsets<5> offsets;

    FN bool has(int row, int column) const {
        return u32(offsets[ROW] + row) < u32(p.height) && u32(offsets[COLUMN] + column) < u32(p.width);
    }
    FN T* at(Tensor tensor, int row, int column) const {
        // With a stride that is known to be 1, neighbouring columns share an address register.
        return p.tensors[tensor] + offsets[tensor] + row * p.row_strides[tensor] +
               column * (UNIT_COLUMNS ? 1 : p.column_strides[tensor]);
    }
};

FN f32 log_scale(const Params& p, f32 squares) { return fast_log2(p.k + p.rate * squares); }

// Calls `visit` with each element in the window of (row, column), or if `mirrored` each whose window holds that one.
template <class Visit>
FN void for_each_near(const Origin& origin, int row, int column, bool mirrored, Visit visit) {
    const Params& p = origin.p;
    // An even window reaches further after its element than before it, and its mirror image the reverse.
    const int shortfall = mirrored ? 0 : 1;
    const int top = row - (p.window_h - shortfall) / 2;
    const int left = column - (p.window_w - shortfall) / 2;
    const int own_row = origin.offsets[ROW];
    const int own_column = origin.offsets[COLUMN];
    ROLLED
    for (int i = larger(top, -own_row); i < smaller(top + p.window_h, p.height - own_row); i++) {
        ROLLED
        for (int j = larger(left, -own_column); j < smaller(left + p.window_w, p.width - own_column); j++) {
            visit(i, j);
        }
    }
}

// One element's result in plain loops. `power_of(squares, exponent)` raises a window's scale to a power.
template <class Real, class Power>
FN Real result_at(const Origin& origin, int row, Power power_of) {
    const Params& p = origin.p;
    const auto value = [&](Tensor tensor, int i, int j) { return convert<Real>(*origin.at(tensor, i, j)); };
    const auto scale_to = [&](Real exponent, int row, int column) {
        Real squares = 0;
        for_each_near(origin, row, column, false, [&](int i, int j) { squares += value(X, i, j) * value(X, i, j); });
        return power_of(squares, exponent);
    };
    const Real beta = p.beta;
    const Real own = value(BACKWARD ? DY : X, row, 0) * scale_to(-beta, row, 0);
    if constexpr (!BACKWARD) {
        return own;
    }
    // The element also acts on the scale of each window that holds it.
    Real pull = 0;
    for_each_near(origin, row, 0, true,
                  [&](int i, int j) { pull += value(DY, i, j) * value(X, i, j) * scale_to(-beta - 1, i, j); });
    return own - 2 * p.rate * beta * value(X, row, 0) * pull;
}

FN void write_in_f64(const Origin& origin) {
    const Params& p = origin.p;
    const auto power_of = [&](f64 squares, f64 exponent) { return exp2(exponent * log2(p.k + p.rate * squares)); };
    ROLLED
    for (int row = 0; row < ROWS && origin.has(row, 0); row++) {
        *origin.at(RESULT, row, 0) = convert<T>(result_at<f64>(origin, row, power_of));
    }
}

#if ROWS > 1

static_assert(ROWS % VECTOR == 0, "a strip must be made of whole vectors");

// The rows of a tensor from -REACH up to ROWS + REACH, in the columns within SIDE. It is zero outside the tensor.
template <int REACH, int SIDE>
struct Patch {
    static constexpr int MARGIN = (REACH + VECTOR - 1) / VECTOR * VECTOR;
    Vector<T, VECTOR> vectors[(ROWS + 2 * MARGIN) / VECTOR][2 * SIDE + 1] = {};

    FN Patch(const Origin& origin, Tensor tensor) {
        UNROLL
        for (int row = -MARGIN; row < ROWS + MARGIN; row += VECTOR) {
            UNROLL
            for (int column = -SIDE; column <= SIDE; column++) {
                if (!origin.has(row, column)) {
                    continue;
                }
                vectors[(row + MARGIN) / VECTOR][column + SIDE] =
                    *reinterpret_cast<const Vector<T, VECTOR>*>(origin.at(tensor, row, column));
            }
        }
    }
    FN f32 operator()(int row, int column) const {
        return convert<f32>(vectors[(row + MARGIN) / VECTOR][column + SIDE][(row + MARGIN) % VECTOR]);
    }
};

// Stands in for the patch of dy going forward.
struct NoPatch {
    FN NoPatch(const Origin&, Tensor) {}
    FN f32 operator()(int, int) const { return 0; }
};

// How far a window reaches from its element.
constexpr int UP = (WINDOW_H - 1) / 2;
constexpr int DOWN = WINDOW_H / 2;
constexpr int LEFT = (WINDOW_W - 1) / 2;
constexpr int RIGHT = WINDOW_W / 2;
// The gradient also needs the scales of the elements this far around the strip, whose windows reach into it.
constexpr int ABOVE = BACKWARD ? DOWN : 0;
constexpr int BELOW = BACKWARD ? UP : 0;
constexpr int BEFORE = BACKWARD ? RIGHT : 0;
constexpr int AFTER = BACKWARD ? LEFT : 0;
constexpr int SCALE_ROWS = ABOVE + ROWS + BELOW;

KERNEL(lrn_strips, Params, p) {
    wait_for_previous_kernel();
    const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (thread >= p.threads.count) {
        return;
    }
    const Origin origin = {p, p.threads.offsets(thread)};
    const Patch<DOWN + BELOW, RIGHT + AFTER> x(origin, X);
    const Either<BACKWARD, Patch<DOWN, RIGHT>, NoPatch> dy(origin, DY);

    // Going backward, these are each row's sums of dy x scale^(-beta - 1).
    f32 pulls[SCALE_ROWS] = {};
    f32 results[ROWS];
    f32 largest_logarithm = 0;
    UNROLL
    for (int column = -BEFORE; column <= AFTER; column++) {
        // The squares are summed along each row first, since windows share rows.
        f32 across[UP + SCALE_ROWS + DOWN] = {};
        UNROLL
        for (int i = 0; i < UP + SCALE_ROWS + DOWN; i++) {
            UNROLL
            for (int j = column - LEFT; j <= column + RIGHT; j++) {
                across[i] += x(i - UP - ABOVE, j) * x(i - UP - ABOVE, j);
            }
        }
        UNROLL
        for (int row = -ABOVE; row < ROWS + BELOW; row++) {
            f32 squares = across[row + ABOVE];
            UNROLL
            for (int i = 1; i < WINDOW_H; i++) {
                squares += across[row + ABOVE + i];
            }
            const f32 logarithm = log_scale(p, squares);
            largest_logarithm = fmaxf(largest_logarithm, fabsf(logarithm));
            const f32 own = BACKWARD ? dy(row, column) : x(row, column);
            if constexpr (BACKWARD) {
                const f32 pull = own * x(row, column) * fast_exp2((-p.beta - 1) * logarithm);
                if (origin.has(row, column)) {
                    pulls[row + ABOVE] += pull;
                }
            }
            if (column == 0 && row >= 0 && row < ROWS) {
                results[row] = own * fast_exp2(-p.beta * logarithm);
            }
        }
    }
    UNROLL
    for (int first = 0; first < ROWS; first += VECTOR) {
        Vector<f32, VECTOR> values;
        UNROLL
        for (int v = 0; v < VECTOR; v++) {
            values[v] = results[first + v];
            if constexpr (BACKWARD) {
                f32 pull = pulls[first + v];
                UNROLL
                for (int i = 1; i < WINDOW_H; i++) {
                    pull += pulls[first + v + i];
                }
                values[v] -= 2 * p.rate * p.beta * x(first + v, 0) * pull;
            }
        }
        if (origin.has(first, 0)) {
            store(origin.at(RESULT, first, 0), values);
        }
    }
    if (largest_logarithm > p.largest_logarithm) {
        write_in_f64({p, p.threads.offsets(thread)});
    }
}

#else

KERNEL(lrn_windows, Params, p) {
    wait_for_previous_kernel();
    const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (thread >= p.threads.count) {
        return;
    }
    const Origin origin = {p, p.threads.offsets(thread)};
    f32 largest_logarithm = 0;
    const auto power_of = [&](f32 squares, f32 exponent) {
        const f32 logarithm = log_scale(p, squares);
        largest_logarithm = fmaxf(largest_logarithm, fabsf(logarithm));
        return fast_exp2(exponent * logarithm);
    };
    const bool is_long = smaller(p.window_h, p.height) * smaller(p.window_w, p.width) > LONGEST_CHAIN;
    if (!is_long) {
        *origin.at(RESULT, 0, 0) = convert<T>(result_at<f32>(origin, 0, power_of));
    }
    if (is_long || largest_logarithm > p.largest_logarithm) {
        write_in_f64(origin);
    }
}

#endif
