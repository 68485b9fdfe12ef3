// The formulas of layer, RMS and group norm: the twin of cpu.rs. lines.cuh has the tiling and the traffic.
#include "activation.cuh"
#include "both_ways.cuh"

enum { X, RESIDUAL, WEIGHT, BIAS, MEAN, RSTD, DY };

FN f32 input(const Element& e) { return e[X] + e[RESIDUAL]; }
FN f32 weighted(const Element& e, f32 value) { return Item::has<WEIGHT> ? value * e[WEIGHT] : value; }

struct Norm {
    using Total = Moments;
    static constexpr bool BLENDS = false;

    static FN Pair terms(const Params&, const Element& e) { return {input(e)}; }
    static FN Pair summary(const Params& p, Total total) { return {total.mean, rsqrtf(total.squares * p.inverse_length + p.epsilon)}; }
    static FN f32 map(const Params& p, const Element& e, Pair line) {
        return activate(Mode::ACTIVATION, weighted(e, (input(e) - line.first) * line.second) + e[BIAS], p.parameters);
    }
};

struct RmsNorm : Norm {
    using Total = Sums;

    static FN Pair terms(const Params&, const Element& e) { return {input(e) * input(e)}; }
    static FN Pair summary(const Params& p, Total total) { return {0, rsqrtf(total.first * p.inverse_length + p.epsilon)}; }
};

FN f32 normalised(const Element& e) { return (input(e) - e[MEAN]) * e[RSTD]; }

// The gradient before the activation.
FN f32 gradient(const Params& p, const Element& e) {
    return activation_gradient(Mode::ACTIVATION, weighted(e, normalised(e)) + e[BIAS], e[DY], p.parameters);
}

struct ParameterGradients {
    using Total = Sums;
    static constexpr bool BLENDS = false;

    static FN Pair terms(const Params& p, const Element& e) { return {gradient(p, e) * normalised(e), gradient(p, e)}; }
    static FN Pair summary(const Params&, Total total) { return {total.first, total.second}; }
    static FN f32 map(const Params&, const Element&, Pair) { return 0; }
};

struct InputGradient {
    using Total = Sums;
    static constexpr bool BLENDS = false;

    static FN Pair terms(const Params& p, const Element& e) {
        const f32 own = weighted(e, gradient(p, e));
        return {own * normalised(e), own};
    }
    static FN Pair summary(const Params& p, Total total) {
        return {total.first * p.inverse_length, Item::has<MEAN> ? total.second * p.inverse_length : 0};
    }
    static FN f32 map(const Params& p, const Element& e, Pair line) {
        return (weighted(e, gradient(p, e)) - line.second - normalised(e) * line.first) * e[RSTD];
    }
};

#if COLUMN_SUMS
KERNEL(both_ways, Params, p) { run_both_ways<FORMULA, ParameterGradients>(p); }
#else
KERNEL(lines, Params, p) { run_lines<FORMULA>(p); }
#endif
