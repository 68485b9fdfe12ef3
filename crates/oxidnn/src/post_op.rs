//! What a product or a norm does to each value before it stores it.

use oxidnn_ops::post_ops::{self as ops, PostOps};

use crate::{Activation, Args, DType, Operation, Result, TensorDesc, View};

/// One step from a sum to its output element, for `then` of `Conv`, `Linear`, `Gemm`, `Norm` and `Fusion`.
///
/// A value v starts as `alpha` times its sum, passes through the post-ops in fp32, and is rounded once to the output's
/// type. `beta` times the old output joins it after the scales, biases and residual with which the list starts.
///
/// A tensor is a vector with a value for each channel, or broadcasts to the sums. A list may have three scales (`scale`,
/// `scale.2` and `scale.3`), three biases, one of each other kind, one activation in any form, and seven tensors in all.
/// [`Sum`](Self::Sum), [`Mean`](Self::Mean) and [`Variance`](Self::Variance) come last, and do not count among those.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum PostOp {
    /// Multiplies by the input `scale`.
    Scale(TensorDesc),
    /// Adds the input `bias`.
    Bias(TensorDesc),
    /// Adds the input `residual`, which may have 8 bits, times the scalar `residual_scale` (1).
    Residual(TensorDesc),
    /// Applies an activation.
    Activation(Activation),
    /// Multiplies by an activation's slope at the input `activation_x`.
    ActivationGradient(Activation, TensorDesc),
    /// Gives `a activation(b)`, where a and b are the first and the second half of a matrix's columns, and a has been
    /// rounded to the output's type. It comes last, halves the output, and leaves no `beta`.
    Gate(Activation),
    /// Writes v to the output `saved`, as training needs before an activation.
    Save(TensorDesc),
    /// Raises the output `amax`, one fp32 element, to the largest magnitude of any v.
    Amax,
    /// Writes to the output `sum` the sums of the result as it is stored: for each channel if this is a vector, and else
    /// along the axes on which it has one element. After a data gradient, that is the gradient of the bias before it.
    Sum(TensorDesc),
    /// Likewise writes the means to `mean`.
    Mean(TensorDesc),
    /// Likewise writes the biased variances to `variance`. They stay accurate however large the mean is.
    Variance(TensorDesc),
}

impl PostOp {
    pub(crate) fn activation(&self) -> Option<Activation> {
        match *self {
            Self::Activation(it) | Self::ActivationGradient(it, _) | Self::Gate(it) => Some(it),
            _ => None,
        }
    }

    /// Its kind, and its tensor if it has one.
    pub(crate) fn parts(&self) -> Result<(ops::PostOp, Option<TensorDesc>)> {
        Ok(match *self {
            Self::Scale(desc) => (ops::PostOp::Scale, Some(desc)),
            Self::Bias(desc) => (ops::PostOp::Bias, Some(desc)),
            Self::Residual(desc) => (ops::PostOp::Residual, Some(desc)),
            Self::Activation(it) => (ops::PostOp::Activation(it.mode()), None),
            Self::ActivationGradient(it, x) => (ops::PostOp::ActivationGradient(it.mode()), Some(x)),
            Self::Gate(it) => (ops::PostOp::Gate(it.mode()), None),
            Self::Save(desc) => (ops::PostOp::Save, Some(desc)),
            Self::Amax => (ops::PostOp::Amax, Some(TensorDesc::new(DType::F32, &[1])?)),
            Self::Sum(desc) => (ops::PostOp::Sum, Some(desc)),
            Self::Mean(desc) => (ops::PostOp::Mean, Some(desc)),
            Self::Variance(desc) => (ops::PostOp::Variance, Some(desc)),
        })
    }
}

/// A layer's post-ops.
#[derive(Clone, Debug, Default)]
pub(crate) struct List(pub Vec<PostOp>);

impl List {
    pub fn checked(&self) -> Result<PostOps> {
        self.after(PostOps::NONE)
    }

    /// Appends them to a list.
    pub fn after(&self, list: PostOps) -> Result<PostOps> {
        self.0.iter().try_fold(list, |list, op| op.parts().and_then(|(op, tensor)| list.then(op, tensor)))
    }

    /// Makes the parameters of its activation the defaults of the operation's scalars.
    pub fn set_defaults(&self, mut operation: Operation) -> Result<Operation> {
        for activation in self.0.iter().filter_map(PostOp::activation) {
            activation.set_defaults(&mut operation.scalars)?;
        }
        Ok(operation)
    }

    /// Biases and residuals leave the gradients as they are, but the other post-ops would not.
    pub fn check_linear(&self) -> Result<()> {
        let is_neutral = |op: &ops::PostOp| matches!(op, ops::PostOp::Bias | ops::PostOp::Residual) || op.writes();
        let expected = "without a scale or an activation (apply their gradients to dy first)";
        let got = match self.checked()?.ops().find(|op| !is_neutral(op)) {
            None => return Ok(()),
            Some(ops::PostOp::Scale) => "a scale".into(),
            Some(op) => op.to_string(),
        };
        Err(oxidnn_core::invalid("a layer whose gradient is taken", expected, got))
    }

    /// Its first bias.
    pub fn bias(&self) -> Option<TensorDesc> {
        self.0.iter().find_map(|op| if let PostOp::Bias(desc) = op { Some(*desc) } else { None })
    }
}

/// What [`conv_fused`](crate::conv_fused) and `linear_fused` do to each sum: `activation(scale sum + bias + residual)`.
///
/// Each tensor is a vector with a value for each channel, or broadcasts to the result.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Epilogue<'a> {
    scale: Option<View<'a>>,
    bias: Option<View<'a>>,
    residual: Option<View<'a>>,
    activation: Activation,
}

impl<'a> Epilogue<'a> {
    /// One that does nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies by a tensor.
    pub fn scale(self, scale: impl Into<View<'a>>) -> Self {
        Self { scale: Some(scale.into()), ..self }
    }

    /// Adds a tensor.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Adds one more.
    pub fn residual(self, residual: impl Into<View<'a>>) -> Self {
        Self { residual: Some(residual.into()), ..self }
    }

    /// Ends with an activation.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    pub(crate) fn list(&self) -> List {
        usual([self.scale, self.bias, self.residual].map(|view| view.map(|view| *view.desc())), self.activation)
    }

    /// Adds its tensors to a run's.
    pub(crate) fn bind(&self, args: Args<'a>) -> Args<'a> {
        args.optional("scale", self.scale).optional("bias", self.bias).optional("residual", self.residual)
    }
}

/// The list `activation(scale sum + bias + residual)`, with any part left out.
pub(crate) fn usual([scale, bias, residual]: [Option<TensorDesc>; 3], activation: Activation) -> List {
    let last = (activation != Activation::Identity).then_some(PostOp::Activation(activation));
    List(
        [scale.map(PostOp::Scale), bias.map(PostOp::Bias), residual.map(PostOp::Residual), last]
            .into_iter()
            .flatten()
            .collect(),
    )
}
