//! A convolution followed by batch norm in inference, as one convolution.
//!
//! ```text
//! y = activation(norm_scale (conv(x, w) + bias - mean) inv_std + norm_bias + residual)
//! ```
//!
//! The norm and the bias *fold* into a multiplier and an offset for each feature, in fp32, which the convolution's
//! epilogue applies. Constant parameters are folded once, when the weights are packed. Others are folded on each run.

mod fold;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;
mod solution;

use std::sync::Arc;

use oxidnn_core::device::Target;
use oxidnn_core::plan::{Access, NanPolicy, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{DType, Fill, TensorDesc};
use oxidnn_core::{Result, require};

use crate::conv::{self, ConvProblem};
use crate::post_ops::PostOps;
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::norms::batch_norm::{self, BatchNorm, Statistics};
use oxidnn_ops::registration::{Registered, Tensors};
use oxidnn_ops::{register, settings};

/// What follows the convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Norm {
    /// The type of the convolution's own bias, a packed vector, if it has one.
    pub bias: Option<DType>,
    /// Whether each position of each channel is a feature, rather than each channel.
    pub per_activation: bool,
    /// The type of `norm_scale` and `norm_bias`.
    pub scale_type: DType,
    /// The type of the running statistics.
    pub statistics_type: DType,
    /// Whether those hold the inverse deviation rather than the variance.
    pub inverse: bool,
    /// Is added before the activation.
    pub residual: Option<TensorDesc>,
    /// Comes last.
    pub activation: Mode,
}

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvNorm {
    norm: Norm,
    /// Whether the weights, the bias and the norm are read only when packing.
    constant: bool,
    /// The convolution alone, and with the folded epilogue.
    plain: ConvProblem,
    fused: ConvProblem,
    /// Like the multiplier and the offset.
    folded: TensorDesc,
    /// Like the bias, the norm's scale and its statistics.
    parameters: (Option<TensorDesc>, TensorDesc, TensorDesc),
}

impl ConvNorm {
    /// Checks the types.
    pub fn new(layer: conv::Layer, norm: Norm, constant: bool) -> Result<Self> {
        let Norm { per_activation, scale_type, statistics_type, residual, activation, inverse, .. } = norm;
        let alone =
            batch_norm::Layer { per_activation, scale_type, statistics_type, ..batch_norm::Layer::new(layer.y())? };
        BatchNorm::new(alone, batch_norm::Pass::Inference { inverse })?;
        let bias = norm.bias.map(|dtype| {
            require(dtype.is_common_float(), "the type of bias", "fp32, fp16 or bf16", dtype)?;
            TensorDesc::new(dtype, &layer.y().shape()[1..2]).map(|desc| desc.aligned_to(1))
        });
        let parameters = (bias.transpose()?, alone.parameter(scale_type)?, alone.parameter(statistics_type)?);
        let folded = alone.parameter(DType::F32)?.aligned_to(0);
        let epilogue = PostOps::usual([Some(folded), Some(folded), residual], activation);
        let plain = ConvProblem::new(layer, conv::Pass::Forward, PostOps::NONE, false)?;
        let fused = ConvProblem::new(layer, conv::Pass::Forward, epilogue, constant)?;
        Ok(Self { norm, constant, plain, fused, folded, parameters })
    }

    /// The convolution alone.
    pub fn plain(&self) -> &ConvProblem {
        &self.plain
    }

    /// What follows it.
    pub fn norm(&self) -> &Norm {
        &self.norm
    }

    /// The operands that fold: the bias, the norm's scale and bias, its mean and its spread.
    fn folding(&self) -> [Option<(&'static str, TensorDesc)>; 5] {
        let (bias, scale, statistic) = self.parameters;
        let statistics = if self.norm.inverse { Statistics::RunningInverse } else { Statistics::Running };
        let [mean, spread] = statistics.names().map_or([None; 2], |names| names.map(|name| Some((name, statistic))));
        [bias.map(|desc| ("bias", desc)), Some(("norm_scale", scale)), Some(("norm_bias", scale)), mean, spread]
    }
}

register!("conv_norm", ConvNorm, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// The convolution. Its activation follows the norm, and packing its weights folds the norm too.
        pub conv: conv::Settings,
        /// Whether each position of each channel is a feature, rather than each channel.
        #[serde(default)]
        pub per_activation: bool,
    }
}

impl Registered for ConvNorm {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let Settings { conv, per_activation } = settings;
        require(conv.pass == conv::Pass::Forward, "the pass of a convolution with a norm", "forward", conv.pass)?;
        let input_activation = conv.input_activation;
        require(
            input_activation == Mode::Identity,
            "the input's activation before a norm",
            "identity",
            input_activation,
        )?;
        let norm = Norm {
            bias: tensors.exactly("bias").map(|bias| bias.dtype()),
            per_activation: *per_activation,
            scale_type: tensors.required("norm_scale")?.dtype(),
            statistics_type: tensors.required("running_mean")?.dtype(),
            inverse: tensors.has("running_inv_std"),
            residual: tensors.exactly("residual"),
            activation: conv.activation,
        };
        Self::new(conv.layer(tensors)?, norm, conv.packed_weights)
    }

    fn settings(&self) -> Settings {
        Settings { conv: self.fused.settings(), per_activation: self.norm.per_activation }
    }
}

impl Op for ConvNorm {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "folded_gpu", |problem, gpu| solution::solve(problem, &Target::Gpu(gpu.clone()))),
        Solver::cpu(1002, "folded_cpu", |problem, cpu| solution::solve(problem, &Target::Cpu(*cpu))),
    ];
}

impl Problem for ConvNorm {
    fn operands(&self) -> Vec<Operand> {
        let mut operands = self.fused.operands();
        operands.retain(|operand| !["scale", "bias"].contains(&operand.name));
        operands.iter_mut().filter(|operand| operand.is_output()).for_each(|y| y.access = Access::Write);
        let access = if self.constant { Access::Folded } else { Access::Read };
        operands.extend(self.folding().iter().flatten().map(|(name, desc)| Operand::new(name, desc, access)));
        operands.last_mut().into_iter().for_each(|spread| spread.fill = Fill::between(0.25, 2.0));
        operands
    }

    /// Epsilon's default is MIOpenDriver's.
    fn scalars(&self) -> Scalars {
        let scalars = if self.norm.inverse { Scalars::default() } else { Scalars::default().with("epsilon", 1e-6) };
        self.norm.activation.declare(scalars)
    }

    fn miniature(&self) -> Option<Arc<dyn Problem>> {
        let fused = self.fused.shrunk()?;
        let norm = Norm { residual: fused.post_ops().tensor("residual"), ..self.norm };
        Some(Arc::new(Self::new(*fused.layer(), norm, self.constant).ok()?))
    }

    fn work(&self) -> Work {
        self.fused.work()
    }

    fn opts_in(&self) -> bool {
        self.plain.opts_in()
    }

    /// The norm is folded into one factor and one offset, whose infinities cancel.
    /// Without packing, the folded coefficients have nowhere else to go.
    fn always_needs_workspace(&self) -> bool {
        !self.constant
    }

    fn nan_policy(&self, input: &str) -> NanPolicy {
        if ["x", "w", "residual"].contains(&input) { self.fused.nan_policy(input) } else { NanPolicy::Infinities }
    }
}
