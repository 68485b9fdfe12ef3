// The formulas of layer, RMS and group norm: the twin of cpu.rs. rows.cuh has the tiling and the traffic.
//
// Settings, from gpu.rs, besides those of rows.cuh:
//   ACTIVATION   The name of the `Mode` that follows the norm.
//   BEFORE_SAVE  Going forward, the PostOps up to the second output, or all of them. The activation is among them.
//   AFTER_SAVE   The rest of them.
//   COLUMN_SUMS  If it is defined, the pass that writes dx also sums the gradients of the weight and the bias.
#include "activation.cuh"
#include "both_ways.cuh"

// The slots of the inputs.
enum { X, RESIDUAL, WEIGHT, BIAS, MEAN, RSTD, DY };

FN f32 input(const Element& e) { return e[X] + e[RESIDUAL]; }
FN f32 weighted(const Element& e, f32 value) { return Item::has<WEIGHT> ? value * e[WEIGHT] : value; }

enum class Post { scale, bias, residual, activation };

// A post-op and the slot of its tensor. post_ops/op.rs has their maths.
template <Post OP, int SLOT>
struct PostOp {
    static FN f32 apply(const Params& p, const Element& e, f32 value) {
        if constexpr (OP == Post::scale) {
            return value * e[SLOT];
        } else if constexpr (OP == Post::bias) {
            return value + e[SLOT];
        } else if constexpr (OP == Post::residual) {
            return value + p.residual_scale * e[SLOT];
        } else {
            return activate(Mode::ACTIVATION, value, p.parameters);
        }
    }
};

template <class... Ops>
struct PostOps {
    static FN f32 apply(const Params& p, const Element& e, f32 value) {
        ((value = Ops::apply(p, e, value)), ...);
        return value;
    }
};

// Normalises a row as (x scale - centre) gain + shift. `Normaliser` in statistics.rs says why.
struct Normaliser {
    f32 scale;
    f32 centre;
    f32 gain;
    f32 shift;
    Pair mean_and_rstd;
};

FN Pair saved(const Normaliser& row) { return row.mean_and_rstd; }

template <bool CENTRED>
struct Forward {
    using Total = Moments<CENTRED>;
    static constexpr bool BLENDS = false;

    static FN Pair terms(const Params&, const Element& e) { return {input(e)}; }
    static FN Normaliser summary(const Params& p, Total total, f32 origin) {
        const f64 drift = CENTRED ? total.sum * p.wide_inverse_length : 0;
        const f64 variance = total.squares * p.wide_inverse_length - drift * drift;
        const f64 wide_rstd = rsqrt(at_least<f64>(variance, 0) + p.epsilon);
        const f32 mean = f32(origin + drift);
        const f32 rstd = f32(wide_rstd);

        // Near either end of fp32's range, a power of two moves from the gain into the scale.
        Normaliser row = {1, mean, rstd, 0, {mean, rstd}};
        if (rstd < 0x1p-100f || (rstd > 0x1p100f && variance > 0)) {
            row.scale = rstd < 1 ? 0x1p-64f : 0x1p64f;
            row.centre = mean * row.scale;
            row.gain = f32(wide_rstd * (rstd < 1 ? 0x1p64 : 0x1p-64));
        }
        if constexpr (CENTRED) {
            row.shift = f32((f64(mean) - origin - drift) * wide_rstd);
        }
        return row;
    }
    static FN f32 second(const Params& p, const Element& e, const Normaliser& row) {
        const f32 normalised =
            CENTRED ? (input(e) * row.scale - row.centre) * row.gain + row.shift : input(e) * row.scale * row.gain;
        return BEFORE_SAVE::apply(p, e, weighted(e, normalised) + e[BIAS]);
    }
    static FN f32 map(const Params& p, const Element& e, const Normaliser& row) {
        return AFTER_SAVE::apply(p, e, second(p, e, row));
    }
};

using Norm = Forward<true>;
using RmsNorm = Forward<false>;

// Both x and the mean are halved first, so that their difference cannot overflow.
FN f32 normalised(const Element& e) {
    return Item::has<MEAN> ? fmaf(input(e), 0.5f, -0.5f * e[MEAN]) * (2 * e[RSTD]) : input(e) * e[RSTD];
}

// The gradient before the activation.
FN f32 gradient(const Params& p, const Element& e) {
    return activation_gradient(Mode::ACTIVATION, weighted(e, normalised(e)) + e[BIAS], e[DY], p.parameters);
}

struct ParameterGradients {
    using Total = Sums;
    static constexpr bool BLENDS = false;

    static FN Pair terms(const Params& p, const Element& e) { return {gradient(p, e) * normalised(e), gradient(p, e)}; }
    static FN Pair summary(const Params&, Total total, f32) { return {total.first, total.second}; }
    static FN f32 map(const Params&, const Element&, Pair) { return 0; }
};

struct InputGradient {
    using Total = Sums;
    static constexpr bool BLENDS = false;

    static FN Pair terms(const Params& p, const Element& e) {
        const f32 weighted_dy = weighted(e, gradient(p, e));
        return {weighted_dy * normalised(e), weighted_dy};
    }
    static FN Pair summary(const Params& p, Total total, f32) {
        return {total.first * p.inverse_length, Item::has<MEAN> ? total.second * p.inverse_length : 0};
    }
    static FN f32 map(const Params& p, const Element& e, Pair row) {
        const auto [slope, offset] = row;
        return (weighted(e, gradient(p, e)) - offset - normalised(e) * slope) * e[RSTD];
    }
};

#ifdef COLUMN_SUMS
KERNEL(both_ways, Params, p) { run_both_ways<FORMULA, ParameterGradients>(p); }
#else
KERNEL(rows, Params, p) { run_rows<FORMULA>(p); }
#endif
