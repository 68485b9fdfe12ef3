// The formulas of softmax and log-softmax. rows.cuh has the tiling, the traffic and the settings.
#include "rows.cuh"

// The slots of the inputs: x going forward, and dy and y going backward.
enum { X = 0, DY = 0, Y = 1 };

struct Softmax {
    using Total = Exponentials<false>;
    static constexpr bool BLENDS = true;

    static FN Pair terms(const Params&, const Element& e) { return {e[X]}; }
    static FN Pair summary(const Params&, Total total, f32) { return {total.largest, fast_reciprocal(total.sum)}; }
    static FN f32 map(const Params&, const Element& e, Pair row) {
        const auto [largest, inverse_sum] = row;
        return exp_of(e[X] - largest) * inverse_sum;
    }
};

struct LogSoftmax : Softmax {
    using Total = Exponentials<true>;

    static FN Pair summary(const Params&, Total total, f32) {
        // The sum lacks the largest term, so it does not show whether that is infinite.
        return {total.largest, log1pf(total.sum) + (total.largest - total.largest)};
    }
    static FN f32 map(const Params&, const Element& e, Pair row) {
        const auto [largest, log_sum] = row;
        return e[X] - largest - log_sum;
    }
};

struct SoftmaxGradient {
    using Total = Sums;
    static constexpr bool BLENDS = true;

    static FN Pair terms(const Params&, const Element& e) { return {e[Y] * e[DY]}; }
    static FN Pair summary(const Params&, Total total, f32) { return {total.first}; }
    static FN f32 map(const Params&, const Element& e, Pair row) { return e[Y] * (e[DY] - row.first); }
};

// Where the probability is nearly 1, dy - exp(y) sum would cancel, so it is taken as (dy - sum) - (exp(y) - 1) sum.
struct LogSoftmaxGradient : SoftmaxGradient {
    static FN Pair terms(const Params&, const Element& e) { return {e[DY]}; }
    // The sum, and the |y| below which the second form is taken. That form would turn an infinite sum into NaN.
    static FN Pair summary(const Params&, Total total, f32) {
        return {total.first, isfinite(total.first) ? 1.f / 32 : 0};
    }
    static FN f32 map(const Params&, const Element& e, Pair row) {
        const auto [sum, near_zero] = row;
        const f32 y = e[Y];
        // This is the series of exp(y) - 1.
        const f32 less_one = y * (1 + y * (1.f / 2 + y * (1.f / 6 + y * (1.f / 24))));
        const f32 probability = exp_of(y);
        const bool is_near_one = fabsf(y) < near_zero;
        return (is_near_one ? e[DY] - sum : e[DY]) - (is_near_one ? less_one : probability) * sum;
    }
};

KERNEL(rows, Params, p) { run_rows<FORMULA>(p); }
