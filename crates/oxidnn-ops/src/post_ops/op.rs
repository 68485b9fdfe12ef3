//! One post-op, and its name in settings and on command lines.

use std::fmt;
use std::str::FromStr;

use crate::engines::activation::Mode;
use oxidnn_core::{Error, Result, invalid};
use serde::{Deserialize, Serialize};

/// One step from a sum to its output element. It takes the value `v` that the step before it left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum PostOp {
    /// `v scale`
    Scale,
    /// `v + bias`
    Bias,
    /// `v + residual_scale residual`
    Residual,
    /// `f(v)`
    Activation(Mode),
    /// `v f'(activation_x)`
    ActivationGradient(Mode),
    /// `a f(b)`, where a and b are the first and the second half of v's columns.
    Gate(Mode),
    /// Writes v to `saved`, a second output.
    Save,
    /// Raises `amax` to the largest magnitude of any v.
    Amax,
    /// Writes to `sum` the sums of the stored output, along the axes on which `sum` has one element.
    Sum,
    /// Likewise its means, to `mean`.
    Mean,
    /// Likewise its biased variances, to `variance`.
    Variance,
}

impl PostOp {
    /// The post-ops that take a tensor and no function.
    const PLAIN: [Self; 8] =
        [Self::Scale, Self::Bias, Self::Residual, Self::Save, Self::Amax, Self::Sum, Self::Mean, Self::Variance];

    /// What its tensor is called the first time that it occurs in a list, the second time, and so on.
    pub fn tensor_names(self) -> &'static [&'static str] {
        match self {
            Self::Scale => &["scale", "scale.2", "scale.3"],
            Self::Bias => &["bias", "bias.2", "bias.3"],
            Self::Residual => &["residual"],
            Self::ActivationGradient(_) => &["activation_x"],
            Self::Save => &["saved"],
            Self::Amax => &["amax"],
            Self::Sum => &["sum"],
            Self::Mean => &["mean"],
            Self::Variance => &["variance"],
            Self::Activation(_) | Self::Gate(_) => &[],
        }
    }

    /// Its name without its function, as `epilogue.cuh` has it too.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Scale => "scale",
            Self::Bias => "bias",
            Self::Residual => "residual",
            Self::Activation(_) => "activation",
            Self::ActivationGradient(_) => "gradient",
            Self::Gate(_) => "gate",
            Self::Save => "save",
            Self::Amax => "amax",
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Variance => "variance",
        }
    }

    /// Its function f, if it has one.
    pub fn mode(self) -> Option<Mode> {
        match self {
            Self::Activation(mode) | Self::ActivationGradient(mode) | Self::Gate(mode) => Some(mode),
            _ => None,
        }
    }

    /// Whether it sums the output as it is stored, and changes no value.
    pub fn is_reduction(self) -> bool {
        matches!(self, Self::Sum | Self::Mean | Self::Variance)
    }

    /// Whether it writes its tensor.
    pub fn writes(self) -> bool {
        matches!(self, Self::Save | Self::Amax) || self.is_reduction()
    }

    /// Whether it only multiplies or adds a tensor.
    pub fn is_affine(self) -> bool {
        matches!(self, Self::Scale | Self::Bias | Self::Residual)
    }
}

/// Prints `bias`, `gelu`, `gelu_gradient`, `gelu_gate` and so on.
impl fmt::Display for PostOp {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (self, self.mode()) {
            (Self::Activation(_), Some(mode)) => write!(formatter, "{mode}"),
            (_, Some(mode)) => write!(formatter, "{mode}_{}", self.kind()),
            (_, None) => formatter.write_str(self.kind()),
        }
    }
}

impl FromStr for PostOp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let forms = |&mode: &Mode| [Self::Activation(mode), Self::ActivationGradient(mode), Self::Gate(mode)];
        let mut all = Self::PLAIN.into_iter().chain(Mode::ALL.iter().flat_map(forms));
        all.find(|op| op.to_string().eq_ignore_ascii_case(text)).ok_or_else(|| {
            let plain = Self::PLAIN.map(Self::kind).join(", ");
            let modes = Mode::NAMES.join(", ");
            invalid("a post-op", format_args!("{plain}, or F, F_gradient or F_gate with F one of {modes}"), text)
        })
    }
}

impl From<PostOp> for String {
    fn from(op: PostOp) -> Self {
        op.to_string()
    }
}

impl TryFrom<String> for PostOp {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
