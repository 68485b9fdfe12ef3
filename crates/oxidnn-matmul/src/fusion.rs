//! The rules on what fuses: which ops of a chain become one problem.
//!
//! A [`Stage`] starts as a product or a norm, and takes the ops that follow for as long as its kernels can apply them.
//! The public `Fusion` and the command's fusion modes both build their problems this way, and hold no rules of their own.

use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{Dims, Layout, TensorDesc};
use oxidnn_core::{Result, invalid, require};
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::norms::batch_norm::{self, BatchNorm};
use oxidnn_ops::norms::layer_norm::{self, NormLayer, NormProblem};

use crate::conv::{self, ConvProblem, Pass};
use crate::conv_norm::{ConvNorm, Norm};
use crate::linear::Linear;
use crate::post_ops::{PostOp, PostOps};

/// Ops that are one problem.
#[derive(Clone, Debug)]
pub enum Stage {
    /// A convolution and its post-ops.
    Conv(conv::Layer, PostOps),
    /// A convolution into which a batch norm folds.
    ConvNorm(conv::Layer, Norm),
    /// A linear layer's x, w and y, and its post-ops.
    Linear([TensorDesc; 3], PostOps),
    /// A pass of a batch norm.
    BatchNorm(batch_norm::Layer, batch_norm::Pass),
    /// A layer, RMS or group norm going forward.
    Norm {
        /// The layer.
        layer: NormLayer,
        /// Its output.
        y: TensorDesc,
        /// Whether it writes its statistics.
        saves_statistics: bool,
        /// What follows it.
        post_ops: PostOps,
    },
}

impl Stage {
    /// The stage with one more post-op, or why it cannot take that.
    pub fn then(mut self, op: PostOp, tensor: Option<TensorDesc>) -> Result<Self> {
        match &mut self {
            // A bias that comes first joins alpha in one multiply-add.
            Self::Conv(_, list) if op == PostOp::Bias && list.ops().eq([PostOp::Residual]) => {
                *list = PostOps::usual([None, tensor, list.tensor("residual")], Mode::Identity);
            }
            Self::Conv(_, list) | Self::Norm { post_ops: list, .. } => *list = list.clone().then(op, tensor)?,
            Self::Linear([x, w, y], list) => {
                *list = list.clone().then(op, tensor)?;
                if list.gate().is_some() {
                    *y = Linear::default_output(x, w, list)?.with_dtype(y.dtype())?;
                }
            }
            Self::BatchNorm(_, batch_norm::Pass::Backward(_)) => {
                return Err(invalid("what follows a batch norm's gradient in its kernel", "nothing", op));
            }
            Self::ConvNorm(_, Norm { residual, activation, .. })
            | Self::BatchNorm(batch_norm::Layer { residual, activation, .. }, _) => match (op, *activation) {
                (PostOp::Residual, Mode::Identity) if residual.is_none() => *residual = tensor,
                (PostOp::Activation(mode), Mode::Identity) => *activation = mode,
                _ => {
                    return Err(invalid("what follows a batch norm in its kernel", "a residual and an activation", op));
                }
            },
        }
        self.checked()
    }

    /// The stage with a batch norm in inference folded into it, or why it cannot take that.
    pub fn then_batch_norm(self, norm: &batch_norm::Layer, inverse: bool) -> Result<Self> {
        let refusal =
            || invalid("what a batch norm folds into", "a convolution with at most a bias vector", "other ops");
        let Self::Conv(layer, list) = self else { return Err(refusal()) };
        let is_vector =
            |bias: &TensorDesc| bias.shape() == &layer.y().shape()[1..2] && bias.is_packed(Layout::ChannelsFirst);
        let bias = match list.entries() {
            [] => None,
            [(PostOp::Bias, Some((_, bias)))] if is_vector(bias) => Some(bias.dtype()),
            _ => return Err(refusal()),
        };
        let &batch_norm::Layer { y, residual, per_activation, scale_type, statistics_type, activation, .. } = norm;
        let norm = Norm { bias, per_activation, scale_type, statistics_type, inverse, residual, activation };
        Self::ConvNorm(layer.with_output(&y)?, norm).checked()
    }

    /// What it writes.
    pub fn output(&self) -> &TensorDesc {
        match self {
            Self::Conv(layer, _) | Self::ConvNorm(layer, _) => layer.y(),
            Self::Linear([.., y], _) | Self::Norm { y, .. } => y,
            Self::BatchNorm(layer, batch_norm::Pass::Backward(_)) => &layer.dx,
            Self::BatchNorm(layer, _) => &layer.y,
        }
    }

    /// The axis of its output that indexes a vector of the next op, such as a bias.
    pub fn channel_axis(&self) -> usize {
        match self {
            Self::Linear([.., y], _) => y.rank() - 1,
            Self::Norm { layer, .. } => layer.channel_axis(),
            _ => 1,
        }
    }

    /// The stage with other strides or another type for its output.
    pub fn with_output(mut self, output: &TensorDesc) -> Result<Self> {
        let shape = self.output().shape();
        require(output.shape() == shape, "the shape of y", Dims(shape), Dims(output.shape()))?;
        if let Self::ConvNorm(layer, Norm { per_activation: true, .. }) = &self {
            // Such a norm has parameters that are laid out like its input.
            require(layer.y().layout() == output.layout(), "y", "laid out like the norm's parameters", output)?;
        }
        match &mut self {
            Self::Conv(layer, _) | Self::ConvNorm(layer, _) => *layer = layer.with_output(output)?,
            Self::Linear([.., y], _) | Self::Norm { y, .. } => *y = *output,
            Self::BatchNorm(layer, batch_norm::Pass::Backward(_)) => layer.dx = *output,
            Self::BatchNorm(layer, _) => (layer.y, layer.dx) = (*output, layer.dx.with_dtype(output.dtype())?),
        }
        self.checked()
    }

    /// Its problem. With `constant`, a product takes its weights packed, and a norm is folded into them once.
    pub fn case(&self, constant: bool) -> Result<Case> {
        match self.clone() {
            Self::Conv(layer, list) => ConvProblem::new(layer, Pass::Forward, list, constant).map(Case::new),
            Self::ConvNorm(layer, norm) => ConvNorm::new(layer, norm, constant).map(Case::new),
            Self::Linear(tensors, list) => Linear::new(Pass::Forward, tensors, list, false, constant).map(Case::new),
            Self::BatchNorm(layer, pass) => BatchNorm::new(layer, pass).map(Case::new),
            Self::Norm { layer, y, saves_statistics, post_ops } => {
                NormProblem::with_post_ops(layer, layer_norm::Pass::Forward { y, saves_statistics }, post_ops)
                    .map(Case::new)
            }
        }
    }

    fn checked(self) -> Result<Self> {
        self.case(false).map(|_| self)
    }
}
