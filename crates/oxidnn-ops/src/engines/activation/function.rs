//! Each mode's formula and its gradient in f32, for the CPU.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use oxidnn_core::dispatch;
use oxidnn_cpu::Isa;
use oxidnn_cpu::math::{self, clamp, select, sigmoid_slope};

use super::Mode;

/// `Power` is zero for a base at or below this, as in MIOpen's fp32 kernels.
pub(super) const POWER_FLOOR: f64 = 1e-6;
/// The peak of the normal density.
pub(super) const NORMAL_PEAK: f64 = FRAC_1_SQRT_2 * FRAC_2_SQRT_PI / 2.0;
/// GELU's approximation is x sigmoid(`GELU_SCALE` (x + `GELU_CUBE` x^3)).
pub(super) const GELU_SCALE: f64 = 4.0 * NORMAL_PEAK;
pub(super) const GELU_CUBE: f64 = 0.044715;

/// A mode and its parameters.
#[derive(Clone, Copy)]
pub struct Function {
    /// Which function.
    pub mode: Mode,
    /// Alpha, beta and gamma.
    pub parameters: [f32; 3],
}

/// Elements that a formula can replace: values, or gradients with their arguments. Mark `replace` `#[inline(always)]`.
pub(crate) trait Elements<Inputs> {
    fn replace(self, formula: impl Fn(Inputs) -> f32);
}

impl Elements<f32> for &mut [f32] {
    #[inline(always)]
    fn replace(self, formula: impl Fn(f32) -> f32) {
        for value in self {
            *value = formula(*value);
        }
    }
}

impl Elements<(f32, f32)> for (&[f32], &mut [f32]) {
    #[inline(always)]
    fn replace(self, formula: impl Fn((f32, f32)) -> f32) {
        for (&x, dy) in self.0.iter().zip(self.1) {
            *dy = formula((x, *dy));
        }
    }
}

/// Replaces each of `$elements` by `$result`. A plain closure would not reliably be inlined into `dispatch!`.
macro_rules! each {
    ($inputs:pat in $elements:ident => $result:expr) => {
        $elements.replace(
            #[inline(always)]
            |$inputs| $result,
        )
    };
}

/// For the CPU. The cheap modes are inlined into their callers. The others, which give the same bits on every
/// instruction set, are compiled once and use the widest.
impl Function {
    /// Applies the function in place.
    #[inline(always)]
    pub fn apply(self, values: &mut [f32]) {
        if self.is_cheap() { self.cheap_loops(values) } else { self.apply_costly(values) }
    }

    #[inline(always)]
    pub(crate) fn is_cheap(self) -> bool {
        matches!(
            self.mode,
            Mode::Identity | Mode::Relu | Mode::Clamp | Mode::LeakyRelu | Mode::HardSwish | Mode::HardSigmoid
        )
    }

    #[inline(always)]
    pub(crate) fn cheap_loops(self, values: impl Elements<f32>) {
        let [a, b, _] = self.parameters;
        match self.mode {
            Mode::Relu => each!(x in values => select(x <= 0.0, 0.0, x)),
            Mode::Clamp => each!(x in values => select(x > b, clamp(b, a, b), select(x < a, a, x))),
            Mode::LeakyRelu => each!(x in values => select(x > 0.0, x, a * x)),
            Mode::HardSwish => each!(x in values => x * clamp(x + 3.0, 0.0, 6.0) * (1.0 / 6.0)),
            Mode::HardSigmoid => each!(x in values => clamp(x + 3.0, 0.0, 6.0) * (1.0 / 6.0)),
            _ => {}
        }
    }

    fn apply_costly(self, values: &mut [f32]) {
        dispatch!(Isa::widest(), |_simd| self.costly_loops(values));
    }

    // Apart from the closure, which would read its captured parameters from memory that the loops might write.
    #[inline(always)]
    pub(crate) fn costly_loops(self, values: impl Elements<f32>) {
        let [a, b, g] = self.parameters;
        let scale = GELU_SCALE as f32;
        let cube = GELU_CUBE as f32;
        match self.mode {
            Mode::Identity | Mode::Relu | Mode::Clamp | Mode::LeakyRelu | Mode::HardSwish | Mode::HardSigmoid => {}
            Mode::Sigmoid => each!(x in values => math::sigmoid(x)),
            Mode::Tanh => each!(x in values => b * math::tanh(a * x)),
            Mode::Softplus => each!(x in values => math::softplus(x)),
            Mode::Abs => each!(x in values => x.abs()),
            Mode::Power => each!(x in values => {
                let power = math::pow(a + b * x, g);
                select(a + b * x <= POWER_FLOOR as f32, 0.0, power)
            }),
            Mode::ClippedRelu => each!(x in values => select(x < 0.0, a.min(0.0), select(x > a, a, x))),
            Mode::Elu => each!(x in values => select(x > 0.0, x, a * math::exp_m1(x))),
            Mode::Gelu => each!(x in values => 0.5 * x * math::erfc(x * -FRAC_1_SQRT_2 as f32)),
            Mode::GeluTanh => each!(x in values => math::times_sigmoid(x, scale * (x + cube * x * x * x))),
            Mode::Silu => each!(x in values => math::times_sigmoid(x, x)),
            Mode::Mish => each!(x in values => {
                let e = math::exp(clamp(x, f32::NEG_INFINITY, 20.0));
                x * (e * (e + 2.0) / (e * (e + 2.0) + 2.0))
            }),
        }
    }

    /// Multiplies each of `gradients` by the slope at its argument.
    pub fn apply_gradient(self, arguments: &[f32], gradients: &mut [f32]) {
        dispatch!(Isa::widest(), |_simd| self.gradient_loops((arguments, gradients)));
    }

    #[inline(always)]
    pub(crate) fn gradient_loops(self, elements: impl Elements<(f32, f32)>) {
        let [a, b, g] = self.parameters;
        let scale = GELU_SCALE as f32;
        let cube = GELU_CUBE as f32;
        match self.mode {
            Mode::Identity => {}
            Mode::Sigmoid => each!((x, dy) in elements => dy * sigmoid_slope(x)),
            Mode::Tanh => each!((x, dy) in elements => dy * (4.0 * a * b * sigmoid_slope(2.0 * a * x))),
            Mode::Relu => each!((x, dy) in elements => select(x <= 0.0, 0.0, dy)),
            Mode::Softplus => each!((x, dy) in elements => dy * math::sigmoid(x)),
            Mode::Abs => each!((x, dy) in elements => select(x > 0.0, dy, -dy)),
            Mode::Power => each!((x, dy) in elements => {
                let dx = dy * (g * b * (math::pow(a + b * x, g) / (a + b * x)));
                select(a + b * x <= POWER_FLOOR as f32, 0.0, dx)
            }),
            Mode::ClippedRelu => each!((x, dy) in elements => select((x <= 0.0) | (x > a), 0.0, dy)),
            Mode::LeakyRelu => each!((x, dy) in elements => dy * select(x > 0.0, 1.0, a)),
            Mode::Elu => each!((x, dy) in elements => dy * select(x > 0.0, 1.0, a * math::exp(x))),
            Mode::Clamp => each!((x, dy) in elements => select((x <= a) | (x > b), 0.0, dy)),
            Mode::Gelu => each!((x, dy) in elements => {
                let density = NORMAL_PEAK as f32 * math::exp(-0.5 * x * x);
                dy * (0.5 * math::erfc(x * -FRAC_1_SQRT_2 as f32) + x * density)
            }),
            Mode::GeluTanh => each!((x, dy) in elements => {
                let x = clamp(x, -20.0, 20.0);
                let inner = scale * x * (1.0 + cube * x * x);
                dy * (math::sigmoid(inner) + scale * x * (1.0 + 3.0 * cube * x * x) * sigmoid_slope(inner))
            }),
            Mode::Silu => each!((x, dy) in elements => dy * (math::sigmoid(x) + x * sigmoid_slope(x))),
            Mode::Mish => each!((x, dy) in elements => {
                let x = clamp(x, f32::NEG_INFINITY, 20.0);
                let e = math::exp(x);
                let inverse = 1.0 / (e * (e + 2.0) + 2.0);
                dy * (inverse * (e * (e + 2.0) + 4.0 * x * e * (e + 1.0) * inverse))
            }),
            Mode::HardSwish => each!((x, dy) in elements => {
                let dx = dy * select(x >= 3.0, 1.0, x * (1.0 / 3.0) + 0.5);
                select(x <= -3.0, 0.0, dx)
            }),
            Mode::HardSigmoid => each!((x, dy) in elements => select(x.abs() < 3.0, dy * (1.0 / 6.0), 0.0)),
        }
    }
}
