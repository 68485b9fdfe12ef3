// Activation functions: the twin of function.rs, in f32 for kernels and in f64 for references.
#pragma once
#include "prelude.cuh"

enum class Mode {
    identity, sigmoid, tanh, relu, softplus, abs, power, clipped_relu, leaky_relu, elu, clamp,
    gelu, gelu_tanh, silu, mish, hardswish,
};

// Comparisons rather than fmin and fmax, which would drop a NaN.
template <class Real> FN Real at_least(Real x, Real low) { return x < low ? low : x; }
template <class Real> FN Real at_most(Real x, Real high) { return x > high ? high : x; }

// ---- Definitions, in f64

FN f64 sigmoid(f64 x) { return 1 / (1 + exp(-x)); }
FN f64 softplus(f64 x) { return at_least<f64>(x, 0) + log1p(exp(-fabs(x))); }
FN f64 elu_tail(f64 x) { return expm1(x); }
FN f64 tanh_softplus(f64 x) { return tanh(softplus(x)); }

// ---- The same in f32. A 16-bit tensor at full bandwidth leaves about 40 instructions an element.

// Errs as if x were one rounding off.
FN f32 quick_exp(f32 x) { return fast_exp2(x * 1.44269504f); }

FN f32 sigmoid(f32 x) { return fast_reciprocal(1 + quick_exp(-x)); }

FN f32 softplus(f32 x) {
    // log(1 + e) = 2 atanh(s), with s at most 1/3.
    const f32 e = quick_exp(-fabsf(x)), s = e * fast_reciprocal(2 + e), z = s * s;
    f32 series = 0;
    UNROLL for (int odd = 13; odd > 0; odd -= 2) series = odd == 13 ? 2.0f / odd : series * z + 2.0f / odd;
    return at_least<f32>(x, 0) + s * series;
}

// exp(x) - 1 for x at most 0.
FN f32 elu_tail(f32 x) {
    const f32 near = x + x * x * (0.5f + x * (0.16666578f + x * (0.041666944f + x * (0.008363147f + x * 0.0013893835f))));
    const f32 far = quick_exp(x) - 1;
    return x > -0.3467f ? near : far;
}

FN f32 tanh_softplus(f32 x) {
    const f32 e = quick_exp(at_most<f32>(x, 20)), n = e * (e + 2);
    return n * fast_reciprocal(n + 2);
}

// sigmoid(x) (1 - sigmoid(x)), without the cancellation. It keeps subnormal values, since tanh's slope is four times as large.
FN f32 sigmoid_slope(f32 x) {
    const f32 e = exp2f(fabsf(x) * -1.44269504f);
    return e * fast_reciprocal((1 + e) * (1 + e));
}

// ---- By mode

template <class Real> FN Real activate(Mode mode, Real x, const f32 (&parameters)[3]) {
    const Real a = parameters[0], b = parameters[1], g = parameters[2];
    switch (mode) {
    case Mode::sigmoid: return sigmoid(x);
    case Mode::tanh: return b * tanh(a * x);
    case Mode::relu: return at_least<Real>(x, 0);
    case Mode::softplus: return softplus(x);
    case Mode::abs: return fabs(x);
    case Mode::power: return a + b * x <= Real(1e-6) ? 0 : pow(a + b * x, g);
    case Mode::clipped_relu: return at_most(at_least<Real>(x, 0), a);
    case Mode::leaky_relu: return x > 0 ? x : a * x;
    case Mode::elu: return x > 0 ? x : a * elu_tail(x);
    case Mode::clamp: return at_least(at_most(x, b), a);
    case Mode::gelu: return x / 2 * erfc(x * Real(-0.7071067811865476));
    case Mode::gelu_tanh: return x * sigmoid(Real(1.5957691216057308) * (x + Real(0.044715) * x * x * x));
    case Mode::silu: return x * sigmoid(x);
    case Mode::mish: return x * tanh_softplus(x);
    case Mode::hardswish: return x * at_least<Real>(at_most<Real>(x + 3, 6), 0) * Real(1.0 / 6);
    default: return x;
    }
}

// dy times the function's slope at x.
FN f32 activation_gradient(Mode mode, f32 x, f32 dy, const f32 (&parameters)[3]) {
    const f32 a = parameters[0], b = parameters[1], g = parameters[2];
    switch (mode) {
    case Mode::sigmoid: return dy * sigmoid_slope(x);
    case Mode::tanh: return dy * (4 * a * b * sigmoid_slope(2 * a * x));
    case Mode::relu: return x <= 0 ? 0 : dy;
    case Mode::softplus: return dy * sigmoid(x);
    case Mode::abs: return x > 0 ? dy : -dy;
    case Mode::power: return a + b * x <= 1e-6f ? 0 : dy * (g * b * (powf(a + b * x, g) / (a + b * x)));
    case Mode::clipped_relu: return x <= 0 || x > a ? 0 : dy;
    case Mode::leaky_relu: return x > 0 ? dy : a * dy;
    case Mode::elu: return x > 0 ? dy : dy * (a * quick_exp(x));
    case Mode::clamp: return x <= a || x > b ? 0 : dy;
    case Mode::gelu: return dy * (0.5f * erfcf(x * -0.70710678f) + 0.39894228f * x * quick_exp(-0.5f * x * x));
    case Mode::gelu_tanh: {
        const f32 near = at_least<f32>(at_most<f32>(x, 20), -20), square = 0.044715f * near * near;
        const f32 inner = 1.59576912f * near * (1 + square);
        return dy * (sigmoid(inner) + 1.59576912f * near * (1 + 3 * square) * sigmoid_slope(inner));
    }
    case Mode::silu: return dy * (sigmoid(x) + x * sigmoid_slope(x));
    case Mode::mish: {
        const f32 near = at_most<f32>(x, 20), e = quick_exp(near), n = e * (e + 2), inverse = fast_reciprocal(n + 2);
        return dy * (inverse * (n + 4 * near * e * (e + 1) * inverse));
    }
    case Mode::hardswish: return x <= -3 ? 0 : x >= 3 ? dy : dy * (x * (1.0f / 3) + 0.5f);
    default: return dy;
    }
}

// The right result for an argument that is only known to within its slack.
FN Expected expect_activation(Mode mode, Expected x, const f32 (&parameters)[3]) {
    const f64 value = activate(mode, x.value, parameters);
    const bool selects = mode == Mode::identity || mode == Mode::relu || mode == Mode::abs || mode == Mode::clipped_relu || mode == Mode::clamp;
    const f64 reach = x.slack + (selects ? 0 : 4 * ROUNDOFF * (1 + fabs(x.value)));
    const f64 moved = fmax(fabs(activate(mode, x.value + reach, parameters) - value), fabs(activate(mode, x.value - reach, parameters) - value));
    return {value, moved + (selects ? 0 : 16 * ROUNDOFF * fabs(value))};
}
