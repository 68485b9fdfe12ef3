//! Each mode's formula and its gradient in f64, and how far fp32 may stray from them.

use std::f64::consts::FRAC_1_SQRT_2;

use oxidnn_core::plan::Expected;
use oxidnn_cpu::math::clamp;

use super::function::{GELU_CUBE, GELU_SCALE, NORMAL_PEAK, POWER_FLOOR};
use super::{Function, Mode};

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn softplus(x: f64) -> f64 {
    clamp(x, 0.0, f64::INFINITY) + (-x.abs()).exp().ln_1p()
}

/// The most that `function` differs from `value` within `reach` of `x`.
fn movement(function: impl Fn(f64) -> f64, x: f64, value: f64, reach: f64) -> f64 {
    if reach == 0.0 { 0.0 } else { (function(x + reach) - value).abs().max((function(x - reach) - value).abs()) }
}

/// How far rounding inside a formula may move its argument.
fn blur(x: f64) -> f64 {
    4.0 * Expected::ROUNDOFF * (1.0 + x.abs())
}

impl Function {
    /// The definition.
    pub fn exact(self, x: f64) -> f64 {
        let [a, b, g] = self.parameters.map(f64::from);
        match self.mode {
            Mode::Identity => x,
            Mode::Sigmoid => sigmoid(x),
            Mode::Tanh => b * (a * x).tanh(),
            Mode::Relu => clamp(x, 0.0, f64::INFINITY),
            Mode::Softplus => softplus(x),
            Mode::Abs => x.abs(),
            Mode::Power if a + b * x <= POWER_FLOOR => 0.0,
            Mode::Power => (a + b * x).powf(g),
            Mode::ClippedRelu => clamp(clamp(x, 0.0, f64::INFINITY), f64::NEG_INFINITY, a),
            Mode::LeakyRelu | Mode::Elu if x > 0.0 => x,
            Mode::LeakyRelu => a * x,
            Mode::Elu => a * x.exp_m1(),
            Mode::Clamp => clamp(x, a, b),
            Mode::Gelu => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
            Mode::GeluTanh => x * sigmoid(GELU_SCALE * (x + GELU_CUBE * x * x * x)),
            Mode::Silu => x * sigmoid(x),
            Mode::Mish => x * softplus(x).tanh(),
            Mode::HardSwish => x * clamp(x + 3.0, 0.0, 6.0) / 6.0,
            Mode::HardSigmoid => clamp(x + 3.0, 0.0, 6.0) / 6.0,
        }
    }

    /// `dy` times the slope at `x`. At a corner, MIOpen's modes take the slope on its left.
    pub fn exact_gradient(self, x: f64, dy: f64) -> f64 {
        let [a, b, g] = self.parameters.map(f64::from);
        let sigmoid_slope = |x: f64| sigmoid(x) * sigmoid(-x);
        let slope = match self.mode {
            Mode::Relu | Mode::ClippedRelu if x <= 0.0 => return 0.0,
            Mode::ClippedRelu if x > a => return 0.0,
            Mode::Clamp if x <= a || x > b => return 0.0,
            Mode::Power if a + b * x <= POWER_FLOOR => return 0.0,
            Mode::HardSwish if x <= -3.0 => return 0.0,
            Mode::Identity | Mode::Relu | Mode::ClippedRelu | Mode::Clamp => 1.0,
            Mode::Abs | Mode::LeakyRelu | Mode::Elu if x > 0.0 => 1.0,
            Mode::Abs => -1.0,
            Mode::LeakyRelu => a,
            Mode::Elu => a * x.exp(),
            Mode::Sigmoid => sigmoid_slope(x),
            Mode::Tanh => 4.0 * a * b * sigmoid_slope(2.0 * a * x),
            Mode::Softplus => sigmoid(x),
            Mode::Power => g * b * (a + b * x).powf(g - 1.0),
            Mode::Gelu => 0.5 * libm::erfc(-x * FRAC_1_SQRT_2) + NORMAL_PEAK * x * (-0.5 * x * x).exp(),
            Mode::GeluTanh => {
                let inner = GELU_SCALE * (x + GELU_CUBE * x * x * x);
                sigmoid(inner) + GELU_SCALE * x * (1.0 + 3.0 * GELU_CUBE * x * x) * sigmoid_slope(inner)
            }
            Mode::Silu => sigmoid(x) + x * sigmoid_slope(x),
            Mode::Mish => softplus(x).tanh() + x * sigmoid(x) / softplus(x).cosh().powi(2),
            Mode::HardSwish if x >= 3.0 => 1.0,
            Mode::HardSwish => x / 3.0 + 0.5,
            Mode::HardSigmoid if x.abs() < 3.0 => 1.0 / 6.0,
            Mode::HardSigmoid => return 0.0,
        };
        dy * slope
    }

    /// Whether it only chooses among values, and so never rounds.
    fn selects(self) -> bool {
        matches!(self.mode, Mode::Identity | Mode::Relu | Mode::Abs | Mode::ClippedRelu | Mode::Clamp)
    }

    /// The right result for an inexact argument: as far as the function moves within its slack, plus its own rounding.
    pub fn expect(self, x: Expected) -> Expected {
        let value = self.exact(x.value);
        let (blur, own) = if self.selects() { (0.0, 0.0) } else { (blur(x.value), 16.0 * Expected::ROUNDOFF) };
        Expected { value, slack: movement(|x| self.exact(x), x.value, value, x.slack + blur) + own * value.abs() }
    }

    /// The right gradient likewise. If a corner is within the slack of `x`, the slope on either side is right.
    pub fn expect_gradient(self, x: Expected, dy: Expected) -> Expected {
        let slope = |x| self.exact_gradient(x, 1.0);
        let has_corners =
            self.selects() || matches!(self.mode, Mode::LeakyRelu | Mode::Elu | Mode::HardSwish | Mode::HardSigmoid);
        let reach = x.slack + if has_corners { 0.0 } else { blur(x.value) };
        let at_x = slope(x.value);
        let roundings = match self.mode {
            _ if self.selects() => 0.0,
            // These slopes are sums of terms of order one, which cancel.
            Mode::Gelu | Mode::GeluTanh | Mode::Silu | Mode::Mish | Mode::HardSwish => 16.0 * at_x.abs() + 4.0,
            Mode::Elu => (16.0 + 4.0 * x.value.min(0.0).abs()) * at_x.abs(),
            _ => 16.0 * at_x.abs(),
        };
        let error = movement(slope, x.value, at_x, reach) + roundings * Expected::ROUNDOFF;
        let slack = error * (dy.value.abs() + dy.slack) + at_x.abs() * dy.slack;
        Expected { value: self.exact_gradient(x.value, dy.value), slack }
    }
}

#[test]
fn the_cpu_formulas_meet_the_references_far_from_zero_too() {
    let mut arguments: Vec<_> = (-4000..4000).map(|i| (i as f32 / 700.0).sinh()).collect();
    // Here a sigmoid underflows before its product with x does.
    arguments.extend((0..400).flat_map(|i| [-80.0 - i as f32 / 16.0, -9.5 - i as f32 / 400.0]));
    arguments.extend([3.0, -3.0, 1e-30, 1e10, -1e10, f32::NAN]);
    for &mode in Mode::ALL {
        let function = Function { mode, parameters: [0.5, 1.5, 2.5] };
        let mut values = arguments.clone();
        let mut gradients = vec![-0.75; arguments.len()];
        function.apply(&mut values);
        function.apply_gradient(&arguments, &mut gradients);
        for ((&x, y), dx) in arguments.iter().zip(values).zip(gradients) {
            let exact = Expected::exactly(x.into());
            let dy = Expected::exactly(-0.75);
            for (got, Expected { value, slack }) in
                [(y, function.expect(exact)), (dx, function.expect_gradient(exact, dy))]
            {
                let close = (f64::from(got) - value).abs() <= slack + f64::from(f32::MIN_POSITIVE);
                assert!(close || (got.is_nan() && value.is_nan()), "{mode} at {x}: {got}, not {value}");
            }
        }
    }
}
