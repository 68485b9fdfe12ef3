//! Activation functions.

use oxidnn_core::plan::Scalars;
use oxidnn_ops::pointwise::activation::{Activate, Mode, PARAMETERS};

use crate::tensor::packed_like;
use crate::{Args, Operation, Result, Tensor, TensorDesc, View, ViewMut};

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
}

impl Activation {
    /// `y = f(x)`. Input: `x`. Output: `y`. They share a shape and a type, fp32, fp16 or bf16, and have any strides.
    pub fn forward(self, x: &TensorDesc, y: &TensorDesc) -> Result<Operation> {
        self.operation(x, None, Some(y))
    }

    /// `x = f(x)`. Output: `x`.
    pub fn forward_in_place(self, x: &TensorDesc) -> Result<Operation> {
        self.operation(x, None, None)
    }

    /// `dx = dy f'(x)`. Inputs: `dy`, `x`. Output: `dx`.
    pub fn backward(self, dy: &TensorDesc, x: &TensorDesc, dx: &TensorDesc) -> Result<Operation> {
        self.operation(x, Some(dy), Some(dx))
    }

    /// `dy = dy f'(x)`. Input: `x`. Output: `dy`.
    pub fn backward_in_place(self, dy: &TensorDesc, x: &TensorDesc) -> Result<Operation> {
        self.operation(x, Some(dy), None)
    }

    fn operation(self, x: &TensorDesc, dy: Option<&TensorDesc>, result: Option<&TensorDesc>) -> Result<Operation> {
        let mut operation = Operation::new(Activate::new(self.mode(), x, dy, result)?);
        self.set_defaults(&mut operation.scalars).map(|()| operation)
    }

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
        }
    }

    pub(crate) fn mode(self) -> Mode {
        self.parts().0
    }

    /// Makes the parameters the defaults of a problem that has this activation.
    pub(crate) fn set_defaults(self, scalars: &mut Scalars) -> Result<()> {
        let (mode, values) = self.parts();
        PARAMETERS
            .iter()
            .zip(values)
            .take(mode.defaults().len())
            .try_for_each(|(name, value)| scalars.set(name, f64::from(value)))
    }
}

/// Applies an activation to each element.
///
/// ```
/// use oxidnn::{Activation, Device, Tensor};
///
/// let mut x = Tensor::from_slice(&Device::auto()?, &[3], &[-2.0f32, 0.0, 3.0])?;
/// let leaky = Activation::LeakyRelu(0.25);
/// assert_eq!(oxidnn::activate(&x, leaky)?.to_vec::<f32>()?, [-0.5, 0.0, 3.0]);
/// assert_eq!(oxidnn::activate_backward(&x, &x, leaky)?.to_vec::<f32>()?, [-0.5, 0.0, 3.0]);
/// oxidnn::activate_in_place(&mut x, Activation::Abs)?;
/// assert_eq!(x.to_vec::<f32>()?, [2.0, 0.0, 3.0]);
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn activate<'a>(x: impl Into<View<'a>>, activation: Activation) -> Result<Tensor> {
    let x = x.into();
    let operation = activation.forward(x.desc(), &packed_like(x.desc())?)?;
    operation.evaluate(x.device(), Args::new().input("x", x), ["y"]).map(|[y]| y)
}

/// Replaces each element by its activation.
pub fn activate_in_place<'a>(x: impl Into<ViewMut<'a>>, activation: Activation) -> Result<()> {
    let x = x.into();
    activation.forward_in_place(x.desc())?.evaluate(x.device(), Args::new().output("x", x), []).map(|[]| ())
}

/// The gradient of an activation's input `x`.
pub fn activate_backward<'a>(
    dy: impl Into<View<'a>>,
    x: impl Into<View<'a>>,
    activation: Activation,
) -> Result<Tensor> {
    let dy = dy.into();
    let x = x.into();
    let operation = activation.backward(dy.desc(), x.desc(), &packed_like(x.desc())?)?;
    operation.evaluate(dy.device(), Args::new().input("dy", dy).input("x", x), ["dx"]).map(|[dx]| dx)
}
