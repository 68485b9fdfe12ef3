//! Activation functions, as epilogues use them: one formula each for the reference, the CPU and the GPU.
//!
//! A problem holds the [`Mode`]. Its parameters a, b and g are the run arguments named in [`PARAMETERS`].

use oxidnn_core::gpu::SourceFile;
use oxidnn_core::plan::{Expected, Scalars};
use oxidnn_core::{named_enum, source_file};

pub(crate) static SOURCE: SourceFile = source_file!("activation.cuh");

/// The scalars that hold a, b and g.
pub const PARAMETERS: [&str; 3] = ["activation_alpha", "activation_beta", "activation_gamma"];

/// `Power` is zero for a base at or below this, as in MIOpen's fp32 kernels.
const POWER_FLOOR: f64 = 1e-6;

named_enum! {
    /// The first eleven are MIOpen's, in its order. NaN passes through all of them.
    pub enum Mode as "the activation" {
        /// x
        Identity = "identity",
        /// 1 / (1 + exp(-x))
        Sigmoid = "sigmoid",
        /// b tanh(a x)
        Tanh = "tanh",
        /// max(0, x)
        Relu = "relu",
        /// log(1 + exp(x))
        Softplus = "softplus",
        /// |x|
        Abs = "abs",
        /// (a + b x)^g
        Power = "power",
        /// min(a, max(0, x))
        ClippedRelu = "clipped_relu",
        /// x if positive, else a x
        LeakyRelu = "leaky_relu",
        /// x if positive, else a (exp(x) - 1)
        Elu = "elu",
        /// max(a, min(b, x))
        Clamp = "clamp",
        /// x times the normal distribution function of x
        Gelu = "gelu",
        /// GELU by its tanh approximation
        GeluTanh = "gelu_tanh",
        /// x sigmoid(x)
        Silu = "silu",
        /// x tanh(softplus(x))
        Mish = "mish",
        /// x min(6, max(0, x + 3)) / 6
        HardSwish = "hardswish",
    }
}

impl Mode {
    /// The default of each parameter that this mode takes.
    pub fn defaults(self) -> &'static [f64] {
        match self {
            Self::Tanh => &[1.0, 1.0],
            Self::Power => &[1.0, 1.0, 1.0],
            Self::ClippedRelu => &[6.0],
            Self::LeakyRelu => &[0.01],
            Self::Elu => &[1.0],
            Self::Clamp => &[-1.0, 1.0],
            _ => &[],
        }
    }

    /// Adds this mode's parameters to a problem's scalars.
    pub(crate) fn declare(self, scalars: Scalars) -> Scalars {
        PARAMETERS.iter().zip(self.defaults()).fold(scalars, |scalars, (name, &default)| scalars.with(name, default))
    }

    /// The function with the parameters of one run, rounded to f32 as every kernel takes them.
    pub(crate) fn with(self, scalars: &Scalars) -> Function {
        Function { mode: self, parameters: PARAMETERS.map(|name| scalars.float(name) as f32) }
    }
}

/// A mode and its parameters.
#[derive(Clone, Copy)]
pub(crate) struct Function {
    mode: Mode,
    pub parameters: [f32; 3],
}

/// Unlike `f64::clamp`, this takes bounds in either order, the lower one winning.
fn clamp<T: PartialOrd>(x: T, low: T, high: T) -> T {
    let x = if x > high { high } else { x };
    if x < low { low } else { x }
}

impl Function {
    /// The definition.
    pub fn exact(self, x: f64) -> f64 {
        let [a, b, g] = self.parameters.map(f64::from);
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let softplus = |x: f64| clamp(x, 0.0, f64::INFINITY) + (-x.abs()).exp().ln_1p();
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
            Mode::Gelu => 0.5 * x * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2),
            Mode::GeluTanh => x * sigmoid((8.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x * x * x)),
            Mode::Silu => x * sigmoid(x),
            Mode::Mish => x * softplus(x).tanh(),
            Mode::HardSwish => x * clamp(x + 3.0, 0.0, 6.0) / 6.0,
        }
    }

    /// The right result for an inexact argument: as far as the function moves within its slack, plus its own rounding.
    pub fn expect(self, x: Expected) -> Expected {
        let value = self.exact(x.value);
        let (reach, own) = match self.mode {
            Mode::Identity | Mode::Relu | Mode::Abs | Mode::ClippedRelu | Mode::Clamp => (x.slack, 0.0),
            _ => (x.slack + 4.0 * Expected::ROUNDOFF * (1.0 + x.value.abs()), 16.0 * Expected::ROUNDOFF * value.abs()),
        };
        let moved = |by: f64| (self.exact(x.value + by) - value).abs();
        Expected { value, slack: moved(reach).max(moved(-reach)) + own }
    }

    /// Applies the function in place.
    #[inline(always)]
    pub fn apply(self, values: &mut [f32]) {
        let [a, b, _] = self.parameters;
        match self.mode {
            Mode::Identity => {}
            Mode::Relu => values.iter_mut().for_each(|x| *x = if *x < 0.0 { 0.0 } else { *x }),
            Mode::Clamp => values.iter_mut().for_each(|x| *x = clamp(*x, a, b)),
            Mode::LeakyRelu => values.iter_mut().for_each(|x| *x = if *x > 0.0 { *x } else { a * *x }),
            Mode::HardSwish => values.iter_mut().for_each(|x| *x *= clamp(*x + 3.0, 0.0, 6.0) / 6.0),
            _ => values.iter_mut().for_each(|x| *x = self.exact(f64::from(*x)) as f32),
        }
    }
}
