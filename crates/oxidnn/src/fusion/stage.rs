//! The parts of a chain that are one operation each.

use oxidnn_core::tensor::{Dims, Layout};
use oxidnn_core::{Result, require};
use oxidnn_matmul::conv::{ConvProblem, Layer, Pass};
use oxidnn_matmul::conv_norm::{ConvNorm, Norm};
use oxidnn_matmul::post_ops::PostOps;

use crate::{Activation, BatchNorm, Binary, Operation, TensorDesc};

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "chains are short")]
pub enum Stage {
    Conv(ConvStage),
    Norm(BatchNorm, NormPass),
    Add {
        name: &'static str,
        term: TensorDesc,
        x: TensorDesc,
        y: TensorDesc,
    },
    /// With an argument, the gradient there.
    Activation {
        activation: Activation,
        argument: Option<TensorDesc>,
        x: TensorDesc,
        y: TensorDesc,
    },
}

#[derive(Clone, Debug)]
pub struct ConvStage {
    pub layer: Layer,
    pub bias: Option<TensorDesc>,
    pub norm: Option<BatchNorm>,
    pub residual: Option<TensorDesc>,
    pub activation: Activation,
}

#[derive(Clone, Copy, Debug)]
pub enum NormPass {
    Training,
    Inference,
    Backward,
}

impl ConvStage {
    /// Whether a batch norm that comes next can be folded in, along with the bias.
    pub fn takes_norm(&self) -> bool {
        let folds =
            |bias: TensorDesc| bias.shape() == &self.layer.y().shape()[1..2] && bias.is_packed(Layout::ChannelsFirst);
        self.norm.is_none()
            && self.residual.is_none()
            && self.activation == Activation::Identity
            && self.bias.is_none_or(folds)
    }

    fn operation(&self, constant: bool) -> Result<Operation> {
        let &Self { layer, bias, residual, .. } = self;
        let activation = self.activation.mode();
        let mut operation = match &self.norm {
            None => {
                let epilogue = PostOps::usual([None, bias, residual], activation);
                Operation::new(ConvProblem::new(layer, Pass::Forward, epilogue, constant)?)
            }
            Some(BatchNorm { layer: it, inverse, epsilon, .. }) => {
                let per_activation = it.per_activation;
                let scale_type = it.scale_type;
                let statistics_type = it.statistics_type;
                let bias = bias.map(|bias| bias.dtype());
                let inverse = *inverse;
                let norm = Norm { bias, per_activation, scale_type, statistics_type, inverse, residual, activation };
                let mut operation = Operation::new(ConvNorm::new(layer, norm, constant)?);
                if !inverse {
                    operation.scalars.set("epsilon", *epsilon)?;
                }
                operation
            }
        };
        self.activation.set_defaults(&mut operation.scalars).map(|()| operation)
    }
}

impl BatchNorm {
    pub(super) fn takes_residual(&self, residual: &TensorDesc) -> bool {
        let x = &self.layer.x;
        let is_open = self.layer.residual.is_none() && self.activation == Activation::Identity;
        is_open && residual.shape() == x.shape() && residual.dtype() == x.dtype()
    }
}

/// `term` with the rank of `x`. A vector has a value for each channel.
fn broadcast(name: &str, term: &TensorDesc, x: &TensorDesc) -> Result<TensorDesc> {
    let mut axes: Vec<_> = term.axes().collect();
    if axes.len() == 1 && x.rank() > 1 {
        axes.insert(0, (1, 0));
        axes.resize(x.rank(), (1, 0));
    }
    let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
    let fits = shape.len() == x.rank() && shape.iter().zip(x.shape()).all(|(&ours, &full)| ours == full || ours == 1);
    let expected = format_args!("one value for each channel, or {} with any of its lengths set to 1", Dims(x.shape()));
    require(fits, format_args!("the shape of {name}"), expected, Dims(term.shape()))?;
    Ok(TensorDesc::strided(term.dtype(), &shape, &strides)?.aligned_to(term.alignment()))
}

impl Stage {
    pub fn output(&self) -> &TensorDesc {
        match self {
            Self::Conv(conv) => conv.layer.y(),
            Self::Norm(norm, NormPass::Backward) => &norm.layer.dx,
            Self::Norm(norm, _) => &norm.layer.y,
            Self::Add { y, .. } | Self::Activation { y, .. } => y,
        }
    }

    pub fn with_output(mut self, output: &TensorDesc) -> Result<Self> {
        let shape = self.output().shape();
        require(output.shape() == shape, "the shape of y", Dims(shape), Dims(output.shape()))?;
        match &mut self {
            Self::Conv(conv) => {
                // A norm for each activation has parameters that are laid out like its input.
                let keeps = |norm: &BatchNorm| !norm.layer.per_activation || norm.layer.x.layout() == output.layout();
                require(conv.norm.as_ref().is_none_or(keeps), "y", "laid out like the norm's parameters", output)?;
                conv.layer = conv.layer.with_output(output)?;
            }
            Self::Norm(norm, NormPass::Backward) => norm.layer.dx = *output,
            Self::Norm(norm, _) => *norm = norm.clone().output(output)?,
            Self::Add { y, .. } | Self::Activation { y, .. } => *y = *output,
        }
        Ok(self)
    }

    /// The operation. With `constant`, a convolution takes its weights packed.
    pub fn lower(&self, constant: bool) -> Result<Operation> {
        match self {
            Self::Conv(conv) => conv.operation(constant),
            Self::Norm(norm, NormPass::Training) => norm.training(),
            Self::Norm(norm, NormPass::Inference) => norm.inference(),
            Self::Norm(norm, NormPass::Backward) => norm.backward(),
            Self::Add { name, term, x, y } => Binary::Add.forward(x, &broadcast(name, term, x)?, y),
            Self::Activation { activation, argument: None, x, y } => activation.forward(x, y),
            Self::Activation { activation, argument: Some(argument), x, y } => activation.backward(x, argument, y),
        }
    }

    /// What the chain calls an operand of the operation, and how its user describes it. `x` and `y` are the stage's ends.
    pub fn outside(&self, operand: &'static str, desc: TensorDesc) -> (&'static str, TensorDesc) {
        let name = match (self, operand) {
            (Self::Add { name, term, .. }, "b") => return (name, *term),
            (_, "a" | "dy") => "x",
            (_, "c" | "dx") => "y",
            (Self::Activation { argument: Some(_), .. }, "x") => "activation_x",
            (Self::Norm(_, NormPass::Backward), "x") => "norm_x",
            (Self::Norm(..), "scale") => "norm_scale",
            (Self::Norm(..), "bias") => "norm_bias",
            (_, "dscale") => "norm_dscale",
            (_, "dbias") => "norm_dbias",
            _ => operand,
        };
        (name, desc)
    }
}
