//! What a convolution does to its input as it loads it: a norm in inference, and an activation.
//!
//! ```text
//! x' = input_activation(input_scale x + input_bias)
//! ```
//!
//! x' is rounded to the type of x, and padding comes after it. A main loop that cannot do this in its loader runs after a
//! [`ProloguePass`], which writes x' to the workspace.

mod pass;

use oxidnn_core::plan::{Access, Operand, Scalars};
use oxidnn_core::tensor::{Dims, TensorDesc};
use oxidnn_core::{Result, require};

pub use self::pass::ProloguePass;
use crate::engines::activation::{Function, Mode};
use crate::engines::map::require_float;
use crate::registration::Tensors;

/// The names of the scale and the bias.
pub const TENSORS: [&str; 2] = ["input_scale", "input_bias"];
/// The scalars that hold the activation's parameters.
pub const PARAMETERS: [&str; 3] = ["input_activation_alpha", "input_activation_beta", "input_activation_gamma"];

/// Any of its three parts may be left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Prologue {
    /// The scale and the bias. Each is a vector with a value for each channel.
    pub vectors: [Option<TensorDesc>; 2],
    /// Comes last.
    pub activation: Mode,
}

impl Prologue {
    /// It leaves x as it is.
    pub const NONE: Self = Self { vectors: [None; 2], activation: Mode::Identity };

    /// The activation, after those of the vectors that are given.
    pub fn from_settings(activation: Mode, tensors: &Tensors) -> Self {
        Self { vectors: TENSORS.map(|name| tensors.exactly(name)), activation }
    }

    /// Whether it leaves x as it is.
    pub fn is_empty(&self) -> bool {
        *self == Self::NONE
    }

    /// Fails unless it suits this input.
    pub fn check(&self, x: &TensorDesc) -> Result<()> {
        if !self.is_empty() {
            require_float("x with a prologue", x)?;
        }
        let channels = &x.shape()[1..2];
        self.operands().try_for_each(|Operand { name, desc, .. }| {
            require_float(name, &desc)?;
            require(desc.shape() == channels, format_args!("the shape of {name}"), Dims(channels), Dims(desc.shape()))
        })
    }

    /// Its tensors as a problem lists them.
    pub fn operands(&self) -> impl Iterator<Item = Operand> {
        let named = TENSORS.into_iter().zip(self.vectors);
        named.filter_map(|(name, desc)| Some(Operand::new(name, &desc?, Access::Read)))
    }

    /// Adds its activation's parameters to a problem's scalars.
    pub fn declare(&self, scalars: Scalars) -> Scalars {
        self.activation.declare_as(PARAMETERS, scalars)
    }

    /// Its activation, with the parameters of one run.
    pub fn function(&self, scalars: &Scalars) -> Function {
        self.activation.with_named(PARAMETERS, scalars)
    }
}
