//! Activation functions and their gradients: one formula each for the reference, the CPU and the GPU.
//!
//! A problem holds the [`Mode`]. Its parameters a, b and g are the run arguments named in [`PARAMETERS`].

mod function;
#[cfg(feature = "reference")]
mod reference;

use oxidnn_core::gpu::SourceFile;
use oxidnn_core::plan::Scalars;
use oxidnn_core::{named_enum, source_file};

#[cfg(all(feature = "pointwise", target_arch = "x86_64"))]
pub(crate) use function::Elements;
pub use function::Function;

/// The functions on a GPU.
pub static SOURCE: SourceFile = source_file!("activation.cuh");

/// The scalars that hold a, b and g.
pub const PARAMETERS: [&str; 3] = ["activation_alpha", "activation_beta", "activation_gamma"];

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
        /// min(6, max(0, x + 3)) / 6
        HardSigmoid = "hardsigmoid",
    }
}

impl Mode {
    /// The default of an op's setting: no activation.
    pub fn none() -> Self {
        Self::Identity
    }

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
    pub fn declare(self, scalars: Scalars) -> Scalars {
        self.declare_as(PARAMETERS, scalars)
    }

    /// Likewise, under other names.
    pub fn declare_as(self, names: [&'static str; 3], scalars: Scalars) -> Scalars {
        names.iter().zip(self.defaults()).fold(scalars, |scalars, (name, &default)| scalars.with(name, default))
    }

    /// The function with the parameters of one run, rounded to f32 as every kernel takes them.
    pub fn with(self, scalars: &Scalars) -> Function {
        self.with_named(PARAMETERS, scalars)
    }

    /// Likewise, if the parameters have other names.
    pub fn with_named(self, names: [&str; 3], scalars: &Scalars) -> Function {
        let taken = self.defaults().len();
        let parameter = |index: usize| if index < taken { scalars.float(names[index]) as f32 } else { 0.0 };
        Function { mode: self, parameters: std::array::from_fn(parameter) }
    }
}
