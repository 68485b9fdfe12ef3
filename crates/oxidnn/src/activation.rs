//! Activation functions.

use oxidnn_core::plan::Scalars;
use oxidnn_ops::engines::activation::{Mode, PARAMETERS};

use crate::Result;

/// A function of each element. NaN passes through every one.
///
/// The parameters are only defaults: a run can change them, in the order given here, through the scalars
/// `activation_alpha`, `activation_beta` and `activation_gamma`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// x
    #[default]
    Identity,
    /// 1 / (1 + exp(-x))
    Sigmoid,
    /// tanh(x)
    Tanh,
    /// `ScaledTanh(a, b)` is b tanh(a x).
    ScaledTanh(f32, f32),
    /// max(0, x)
    Relu,
    /// log(1 + exp(x))
    Softplus,
    /// |x|
    Abs,
    /// `Power(a, b, g)` is (a + b x)^g, and zero where that base is 1e-6 or less.
    Power(f32, f32, f32),
    /// `ClippedRelu(ceiling)` is min(ceiling, max(0, x)).
    ClippedRelu(f32),
    /// `LeakyRelu(slope)` is x if positive, else slope x.
    LeakyRelu(f32),
    /// `Elu(a)` is x if positive, else a (exp(x) - 1).
    Elu(f32),
    /// `Clamp(low, high)` is max(low, min(high, x)).
    Clamp(f32, f32),
    /// x times the normal distribution function of x
    Gelu,
    /// GELU by its tanh approximation
    GeluTanh,
    /// x sigmoid(x)
    Silu,
    /// x tanh(softplus(x))
    Mish,
    /// x min(6, max(0, x + 3)) / 6
    HardSwish,
    /// min(6, max(0, x + 3)) / 6
    HardSigmoid,
}

impl Activation {
    fn parts(self) -> (Mode, [f32; 3]) {
        match self {
            Self::Identity => (Mode::Identity, [0.0; 3]),
            Self::Sigmoid => (Mode::Sigmoid, [0.0; 3]),
            Self::Tanh => (Mode::Tanh, [1.0; 3]),
            Self::ScaledTanh(a, b) => (Mode::Tanh, [a, b, 0.0]),
            Self::Relu => (Mode::Relu, [0.0; 3]),
            Self::Softplus => (Mode::Softplus, [0.0; 3]),
            Self::Abs => (Mode::Abs, [0.0; 3]),
            Self::Power(a, b, g) => (Mode::Power, [a, b, g]),
            Self::ClippedRelu(ceiling) => (Mode::ClippedRelu, [ceiling; 3]),
            Self::LeakyRelu(slope) => (Mode::LeakyRelu, [slope; 3]),
            Self::Elu(a) => (Mode::Elu, [a; 3]),
            Self::Clamp(low, high) => (Mode::Clamp, [low, high, 0.0]),
            Self::Gelu => (Mode::Gelu, [0.0; 3]),
            Self::GeluTanh => (Mode::GeluTanh, [0.0; 3]),
            Self::Silu => (Mode::Silu, [0.0; 3]),
            Self::Mish => (Mode::Mish, [0.0; 3]),
            Self::HardSwish => (Mode::HardSwish, [0.0; 3]),
            Self::HardSigmoid => (Mode::HardSigmoid, [0.0; 3]),
        }
    }

    pub(crate) fn mode(self) -> Mode {
        self.parts().0
    }

    /// Makes the parameters the defaults of a problem that has this activation.
    pub(crate) fn set_defaults(self, scalars: &mut Scalars) -> Result<()> {
        self.set_defaults_of(PARAMETERS, scalars)
    }

    /// Likewise, if the problem has other names for them.
    pub(crate) fn set_defaults_of(self, names: [&str; 3], scalars: &mut Scalars) -> Result<()> {
        let (mode, values) = self.parts();
        names
            .iter()
            .zip(values)
            .take(mode.defaults().len())
            .try_for_each(|(name, value)| scalars.set(name, f64::from(value)))
    }
}
