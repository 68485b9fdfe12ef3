// Activation functions: the twin of mod.rs, in f32 for kernels and in f64 for references.
#pragma once
#include "prelude.cuh"

enum class Mode {
    identity, sigmoid, tanh, relu, softplus, abs, power, clipped_relu, leaky_relu, elu, clamp,
    gelu, gelu_tanh, silu, mish, hardswish,
};

// Comparisons rather than fmin and fmax, which would drop a NaN.
template <class Real> FN Real at_least(Real x, Real low) { return x < low ? low : x; }
template <class Real> FN Real at_most(Real x, Real high) { return x > high ? high : x; }
template <class Real> FN Real sigmoid(Real x) { return 1 / (1 + exp(-x)); }
template <class Real> FN Real softplus(Real x) { return at_least<Real>(x, 0) + log1p(exp(-fabs(x))); }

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
    case Mode::elu: return x > 0 ? x : a * expm1(x);
    case Mode::clamp: return at_least(at_most(x, b), a);
    case Mode::gelu: return x / 2 * erfc(x * Real(-0.7071067811865476));
    case Mode::gelu_tanh: return x * sigmoid(Real(1.5957691216057308) * (x + Real(0.044715) * x * x * x));
    case Mode::silu: return x * sigmoid(x);
    case Mode::mish: return x * tanh(softplus(x));
    case Mode::hardswish: return x * at_least<Real>(at_most<Real>(x + 3, 6), 0) * Real(1.0 / 6);
    default: return x;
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
