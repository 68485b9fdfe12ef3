// Activation functions: the twin of function.rs, in f32 for kernels and in f64 for references.
#pragma once
#include "prelude.cuh"

enum class Mode {
    identity,
    sigmoid,
    tanh,
    relu,
    softplus,
    abs,
    power,
    clipped_relu,
    leaky_relu,
    elu,
    clamp,
    gelu,
    gelu_tanh,
    silu,
    mish,
    hardswish,
    hardsigmoid,
};

// These compare, because fmin and fmax would drop a NaN.
template <class Real>
FN Real at_least(Real x, Real low) {
    return x < low ? low : x;
}
template <class Real>
FN Real at_most(Real x, Real high) {
    return x > high ? high : x;
}

FN f64 relu(f64 x) { return at_least<f64>(x, 0); }
FN f32 relu(f32 x) {
#if HAS_MAX_WITH_NAN
    return max_with_nan(x, 0);
#else
    return at_least<f32>(x, 0);
#endif
}

// ---- Definitions, in f64

FN f64 sigmoid(f64 x) { return 1 / (1 + exp(-x)); }
FN f64 softplus(f64 x) { return at_least<f64>(x, 0) + log1p(exp(-fabs(x))); }
FN f64 elu_tail(f64 x) { return expm1(x); }
FN f64 times_sigmoid(f64 factor, f64 x) { return factor * sigmoid(x); }
FN f64 mish(f64 x) { return x * tanh(softplus(x)); }

// ---- The same in f32. A 16-bit tensor at full bandwidth leaves about 40 instructions an element.

constexpr f32 LOG2_E = 1.44269504f;

// Its error is what one rounding of x would cause.
FN f32 quick_exp(f32 x) { return fast_exp2(x * LOG2_E); }

FN f32 sigmoid(f32 x) { return fast_reciprocal(1 + quick_exp(-x)); }

// A factor of about 100 lifts a sigmoid that has underflowed back into range, so such products work this many binades higher.
constexpr int TAIL_HEADROOM = 8;
constexpr f32 TAIL_UNIT = 1.0f / (1 << TAIL_HEADROOM);

FN f32 times_sigmoid(f32 factor, f32 x) {
    return factor * TAIL_UNIT * fast_reciprocal(TAIL_UNIT + fast_exp2(x * -LOG2_E - TAIL_HEADROOM));
}

FN f32 softplus(f32 x) {
    // log(1 + e) = 2 atanh(s), with s at most 1/3.
    const f32 e = quick_exp(-fabsf(x));
    const f32 s = e * fast_reciprocal(2 + e);
    const f32 z = s * s;
    f32 series = 2.0f / 13;
    UNROLL
    for (int odd = 11; odd > 0; odd -= 2) {
        series = series * z + 2.0f / odd;
    }
    return at_least<f32>(x, 0) + s * series;
}

// exp(x) - 1 for x at most 0. Above -ln(2) / 2 the difference would cancel, so a polynomial takes over.
FN f32 elu_tail(f32 x) {
    const f32 near =
        x + x * x * (0.5f + x * (0.16666578f + x * (0.041666944f + x * (0.008363147f + x * 0.0013893835f))));
    const f32 far = quick_exp(x) - 1;
    return x > -0.3467f ? near : far;
}

// With n = e^x (e^x + 2), tanh(softplus(x)) is n / (n + 2). Beyond 20 that is 1, and n would soon overflow.
FN f32 mish(f32 x) {
    const f32 raised_e = fast_exp2(at_most<f32>(x, 20) * LOG2_E + TAIL_HEADROOM);
    const f32 raised_n = raised_e * (raised_e * TAIL_UNIT + 2);
    return x * TAIL_UNIT * (raised_n * fast_reciprocal(raised_n * TAIL_UNIT + 2));
}

// sigmoid(x) (1 - sigmoid(x)), without the cancellation. It keeps subnormal values, since
// tanh's slope is four times as large.
FN f32 sigmoid_slope(f32 x) {
    const f32 e = exp2f(fabsf(x) * -LOG2_E);
    return e * fast_reciprocal((1 + e) * (1 + e));
}

// ---- By mode. The parameters a, b and g are MIOpen's alpha, beta and gamma.

constexpr f64 SQRT_HALF = 0.7071067811865476;
constexpr f64 INVERSE_SQRT_2_PI = 0.3989422804014327;
// GELU's tanh form is x sigmoid(GELU_SCALE (x + GELU_CUBIC x^3)).
constexpr f64 GELU_SCALE = 1.5957691216057308;
constexpr f64 GELU_CUBIC = 0.044715;

// The normal distribution beyond |x|. Its mass there over its density at x is a polynomial in 1 / (1 + k |x|), fitted to
// within two roundoffs, which takes less than half the instructions of erfcf.
struct NormalTail {
    // The tail is below fp32's range from here on.
    static constexpr f32 FARTHEST = 14.5f;
    // fast_exp2 flushes subnormal results, so it works this many binades higher.
    static constexpr int HEADROOM = 4;
    f32 distance;
    f32 exponential;  // exp(-x^2 / 2), times 2^HEADROOM.
    f32 ratio;        // The mass over that.

    FN explicit NormalTail(f32 x) : distance(fminf(fabsf(x), FARTHEST)) {
        constexpr f32 COEFFICIENTS[] = {0.001838507f, -0.01030095f,  0.017893335f, -0.00805913f,
                                        0.010552989f, 0.0051273103f, 0.007195676f, 0.007002258f};
        const f32 t = fast_reciprocal(1 + 0.28125f * distance);
        ratio = COEFFICIENTS[0];
        UNROLL
        for (int i = 1; i < 8; i++) {
            ratio = ratio * t + COEFFICIENTS[i];
        }
        ratio *= t;
        exponential = fast_exp2(distance * distance * (-0.5f * LOG2_E) + HEADROOM);
    }
};

FN f64 gelu(f64 x) { return x / 2 * erfc(x * -SQRT_HALF); }

FN f32 gelu(f32 x) {
    const NormalTail tail(x);
    return x * f32(x > 0) - tail.ratio * tail.distance * tail.exponential;
}

// The slopes at x and at -x add up to 1.
FN f32 gelu_slope(f32 x) {
    constexpr f32 DENSITY = INVERSE_SQRT_2_PI / (1 << NormalTail::HEADROOM);
    const NormalTail tail(x);
    const f32 on_the_left = (tail.ratio - DENSITY * fabsf(x)) * tail.exponential;
    return x > 0 ? 1 - on_the_left : on_the_left;
}

template <class Real>
FN Real activate(Mode mode, Real x, const f32 (&parameters)[3]) {
    const Real a = parameters[0];
    const Real b = parameters[1];
    const Real g = parameters[2];
    switch (mode) {
        case Mode::sigmoid:
            return sigmoid(x);
        case Mode::tanh:
            return b * tanh(a * x);
        case Mode::relu:
            return relu(x);
        case Mode::softplus:
            return softplus(x);
        case Mode::abs:
            return fabs(x);
        case Mode::power:
            return a + b * x <= Real(1e-6) ? 0 : pow(a + b * x, g);
        case Mode::clipped_relu:
            return at_most(relu(x), a);
        case Mode::leaky_relu:
            return x > 0 ? x : a * x;
        case Mode::elu:
            return x > 0 ? x : a * elu_tail(x);
        case Mode::clamp:
            return at_least(at_most(x, b), a);
        case Mode::gelu:
            return gelu(x);
        case Mode::gelu_tanh:
            return times_sigmoid(x, Real(GELU_SCALE) * (x + Real(GELU_CUBIC) * x * x * x));
        case Mode::silu:
            return times_sigmoid(x, x);
        case Mode::mish:
            return mish(x);
        case Mode::hardswish:
            return x * at_least<Real>(at_most<Real>(x + 3, 6), 0) * Real(1.0 / 6);
        case Mode::hardsigmoid:
            return at_least<Real>(at_most<Real>(x + 3, 6), 0) * Real(1.0 / 6);
        default:
            return x;
    }
}

// dy times the function's slope at x.
FN f32 activation_gradient(Mode mode, f32 x, f32 dy, const f32 (&parameters)[3]) {
    const f32 a = parameters[0];
    const f32 b = parameters[1];
    const f32 g = parameters[2];
    switch (mode) {
        case Mode::sigmoid:
            return dy * sigmoid_slope(x);
        case Mode::tanh:
            return dy * (4 * a * b * sigmoid_slope(2 * a * x));
        case Mode::relu:
            return x <= 0 ? 0 : dy;
        case Mode::softplus:
            return dy * sigmoid(x);
        case Mode::abs:
            return x > 0 ? dy : -dy;
        case Mode::power:
            return a + b * x <= 1e-6f ? 0 : dy * (g * b * (powf(a + b * x, g) / (a + b * x)));
        case Mode::clipped_relu:
            return x <= 0 || x > a ? 0 : dy;
        case Mode::leaky_relu:
            return x > 0 ? dy : a * dy;
        case Mode::elu:
            return x > 0 ? dy : dy * (a * quick_exp(x));
        case Mode::clamp:
            return x <= a || x > b ? 0 : dy;
        case Mode::gelu:
            return dy * gelu_slope(x);
        case Mode::gelu_tanh: {
            const f32 clamped = at_least<f32>(at_most<f32>(x, 20), -20);
            const f32 square = f32(GELU_CUBIC) * clamped * clamped;
            const f32 inner = f32(GELU_SCALE) * clamped * (1 + square);
            return dy * (sigmoid(inner) + f32(GELU_SCALE) * clamped * (1 + 3 * square) * sigmoid_slope(inner));
        }
        case Mode::silu:
            return dy * (sigmoid(x) + x * sigmoid_slope(x));
        case Mode::mish: {
            const f32 clamped = at_most<f32>(x, 20);
            const f32 e = quick_exp(clamped);
            const f32 n = e * (e + 2);
            const f32 inverse = fast_reciprocal(n + 2);
            return dy * (inverse * (n + 4 * clamped * e * (e + 1) * inverse));
        }
        case Mode::hardswish:
            return x <= -3 ? 0 : (x >= 3 ? dy : dy * (x * (1.0f / 3) + 0.5f));
        case Mode::hardsigmoid:
            return x > -3 && x < 3 ? dy * (1.0f / 6) : 0;
        default:
            return dy;
    }
}

// The right result for an argument that is only known to within its slack.
FN Expected expect_activation(Mode mode, Expected x, const f32 (&parameters)[3]) {
    const f64 value = activate(mode, x.value, parameters);
    // These modes only select a value, and so round nothing.
    const bool selects = mode == Mode::identity || mode == Mode::relu || mode == Mode::abs ||
                         mode == Mode::clipped_relu || mode == Mode::clamp;
    const f64 reach = x.slack + (selects ? 0 : 4 * ROUNDOFF * (1 + fabs(x.value)));
    const f64 above = fabs(activate(mode, x.value + reach, parameters) - value);
    const f64 below = fabs(activate(mode, x.value - reach, parameters) - value);
    const f64 moved = fmax(above, below);
    return {value, moved + (selects ? 0 : 16 * ROUNDOFF * fabs(value))};
}
