//! The parts of a chain that are one operation each.

use oxidnn_core::plan::Scalars;
use oxidnn_core::tensor::Dims;
use oxidnn_core::{Result, require};
use oxidnn_matmul::fusion;
use oxidnn_ops::norms::batch_norm::Pass;

use crate::tensor::packed_like;
use crate::{Activation, Binary, Operation, PostOp, TensorDesc};

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "chains are short")]
pub enum Stage {
    /// A product or a norm with the ops that it took, and the defaults that those gave its scalars.
    Fused(fusion::Stage, Vec<Scalars>),
    /// A scale, a bias or a residual by itself.
    Binary { op: Binary, name: &'static str, term: TensorDesc, channel_axis: usize, x: TensorDesc, y: TensorDesc },
    /// With an argument, the gradient there.
    Activation { activation: Activation, argument: Option<TensorDesc>, x: TensorDesc, y: TensorDesc },
}

/// `term` with the rank of `x`. A vector has a value for each channel.
fn broadcast(name: &str, term: &TensorDesc, x: &TensorDesc, channel_axis: usize) -> Result<TensorDesc> {
    let mut axes: Vec<_> = term.axes().collect();
    if axes.len() == 1 && x.rank() > 1 {
        axes.splice(..0, vec![(1, 0); channel_axis]);
        axes.resize(x.rank(), (1, 0));
    } else if channel_axis + 1 == x.rank() {
        axes.splice(..0, vec![(1, 0); x.rank().saturating_sub(term.rank())]);
    }
    let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
    let fits = shape.len() == x.rank() && shape.iter().zip(x.shape()).all(|(&ours, &full)| ours == full || ours == 1);
    let expected = format_args!("one value for each channel, or {} with any of its lengths set to 1", Dims(x.shape()));
    require(fits, format_args!("the shape of {name}"), expected, Dims(term.shape()))?;
    Ok(TensorDesc::strided(term.dtype(), &shape, &strides)?.aligned_to(term.alignment()))
}

impl Stage {
    /// A post-op on `x` as a stage of its own, if it can be one.
    pub fn alone(post_op: PostOp, x: TensorDesc, channel_axis: usize) -> Result<Option<Self>> {
        let y = packed_like(&x)?;
        let binary = |op, name, term| Some(Self::Binary { op, name, term, channel_axis, x, y });
        Ok(match post_op {
            PostOp::Scale(term) => binary(Binary::Mul, "scale", term),
            PostOp::Bias(term) => binary(Binary::Add, "bias", term),
            PostOp::Residual(term) => binary(Binary::Add, "residual", term),
            PostOp::Activation(activation) => Some(Self::Activation { activation, argument: None, x, y }),
            PostOp::ActivationGradient(activation, at) => {
                Some(Self::Activation { activation, argument: Some(at), x, y })
            }
            _ => None,
        })
    }

    pub fn output(&self) -> &TensorDesc {
        match self {
            Self::Fused(fused, _) => fused.output(),
            Self::Binary { y, .. } | Self::Activation { y, .. } => y,
        }
    }

    pub fn with_output(mut self, output: &TensorDesc) -> Result<Self> {
        let shape = self.output().shape();
        require(output.shape() == shape, "the shape of y", Dims(shape), Dims(output.shape()))?;
        match &mut self {
            Self::Fused(fused, _) => *fused = fused.clone().with_output(output)?,
            Self::Binary { y, .. } | Self::Activation { y, .. } => *y = *output,
        }
        Ok(self)
    }

    /// The operation. With `constant`, a product takes its weights packed.
    pub fn lower(&self, constant: bool) -> Result<Operation> {
        match self {
            Self::Fused(fused, defaults) => {
                let mut case = fused.case(constant)?;
                for (name, value) in defaults.iter().flat_map(Scalars::iter) {
                    if case.scalars.get(name).is_some() {
                        case.scalars.set(name, value)?;
                    }
                }
                Ok(Operation::from_case(case))
            }
            Self::Binary { op, name, term, channel_axis, x, y } => {
                op.forward(x, &broadcast(name, term, x, *channel_axis)?, y)
            }
            Self::Activation { activation, argument: None, x, y } => activation.forward(x, y),
            Self::Activation { activation, argument: Some(argument), x, y } => activation.backward(x, argument, y),
        }
    }

    /// What the chain calls an operand of the operation, and how its user describes it. `x` and `y` are the stage's ends.
    pub fn outside(&self, operand: &'static str, desc: TensorDesc) -> (&'static str, TensorDesc) {
        use fusion::Stage::{BatchNorm, Norm};
        let name = match (self, operand) {
            (Self::Binary { name, term, .. }, "b") => return (name, *term),
            (_, "a" | "dy") => "x",
            (_, "c" | "dx") => "y",
            (Self::Activation { argument: Some(_), .. }, "x") => "activation_x",
            (Self::Fused(BatchNorm(_, Pass::Backward(_)), _), "x") => "norm_x",
            (Self::Fused(BatchNorm(..), _), "scale") | (_, "weight") => "norm_scale",
            (Self::Fused(BatchNorm(..) | Norm { .. }, _), "bias") => "norm_bias",
            (_, "dscale") => "norm_dscale",
            (_, "dbias") => "norm_dbias",
            // The chain numbers its names over all stages.
            _ => operand.split_once('.').map_or(operand, |(stem, _)| stem),
        };
        (name, desc)
    }
}
