// The formulas of softmax and log-softmax. lines.cuh has the tiling and the traffic.
#include "lines.cuh"

enum { X = 0, DY = 0, Y = 1 };

struct Softmax {
    using Total = Exponentials;
    static constexpr bool BLENDS = true;

    static FN Pair terms(const Params&, const Element& e) { return {e[X]}; }
    static FN Pair summary(const Params&, Total total) { return {total.largest, fast_reciprocal(total.sum)}; }
    static FN f32 map(const Params&, const Element& e, Pair line) { return exp_of(e[X] - line.first) * line.second; }
};

struct LogSoftmax : Softmax {
    static FN Pair summary(const Params&, Total total) { return {total.largest, logf(total.sum)}; }
    static FN f32 map(const Params&, const Element& e, Pair line) { return e[X] - line.first - line.second; }
};

struct SoftmaxGradient {
    using Total = Sums;
    static constexpr bool BLENDS = true;

    static FN Pair terms(const Params&, const Element& e) { return {e[Y] * e[DY]}; }
    static FN Pair summary(const Params&, Total total) { return {total.first}; }
    static FN f32 map(const Params&, const Element& e, Pair line) { return e[Y] * (e[DY] - line.first); }
};

struct LogSoftmaxGradient : SoftmaxGradient {
    static FN Pair terms(const Params&, const Element& e) { return {e[DY]}; }
    static FN f32 map(const Params&, const Element& e, Pair line) { return e[DY] - exp_of(e[Y]) * line.first; }
};

KERNEL(lines, Params, p) { run_lines<FORMULA>(p); }
