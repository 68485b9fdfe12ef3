//! A layer, and one pass of it.

use oxidnn_core::plan::{Access, NanPolicy, Operand, Problem, Scalars, Work};
use oxidnn_core::tensor::{DType, Dims, Fill, Layout, TensorDesc, Walk};
use oxidnn_core::{Result, require};

use crate::engines::activation::Mode;

/// What all passes of a layer share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layer {
    /// `[batch, channels, spatial...]`
    pub x: TensorDesc,
    /// And dy.
    pub y: TensorDesc,
    /// And dresidual. It has the type of dy.
    pub dx: TensorDesc,
    /// Added before the activation.
    pub residual: Option<TensorDesc>,
    /// Whether each position of each channel is a feature, rather than each channel.
    pub per_activation: bool,
    /// The type of the scale, the bias and their gradients.
    pub scale_type: DType,
    /// The type of all means, variances and inverse deviations.
    pub statistics_type: DType,
    /// Comes last.
    pub activation: Mode,
}

impl Layer {
    /// A spatial layer with fp32 parameters, whose results are packed and laid out like `x`.
    pub fn new(x: &TensorDesc) -> Result<Self> {
        Self::check_input(x)?;
        let y = TensorDesc::packed(x.dtype(), x.shape(), x.layout())?;
        let scale_type = DType::F32;
        let statistics_type = DType::F32;
        let activation = Mode::Identity;
        Ok(Self { x: *x, y, dx: y, residual: None, per_activation: false, scale_type, statistics_type, activation })
    }

    /// A tensor with a value for each feature: `[channels]`, or `[1, channels, spatial...]` packed in x's layout.
    pub fn parameter(&self, dtype: DType) -> Result<TensorDesc> {
        let desc = match self.x.shape() {
            [_, rest @ ..] if self.per_activation && rest.len() > 1 => {
                TensorDesc::packed(dtype, &[&[1], rest].concat(), self.x.layout())
            }
            shape => TensorDesc::new(dtype, &shape[1..2]),
        };
        Ok(desc?.aligned_to(1))
    }

    fn check_input(x: &TensorDesc) -> Result<()> {
        require((2..=5).contains(&x.rank()), "the rank of x", "from 2 to 5 (batch, channels, spatial axes)", x.rank())?;
        require(x.dtype().is_common_float(), "the type of x", "fp32, fp16 or bf16", x.dtype())
    }

    fn validate(&self) -> Result<()> {
        Self::check_input(&self.x)?;
        let x = self.x.dtype();
        let y = self.y.dtype();
        for (name, desc) in [("y", Some(self.y)), ("dx", Some(self.dx)), ("residual", self.residual)] {
            let shape = desc.as_ref().unwrap_or(&self.x).shape();
            require(shape == self.x.shape(), format_args!("the shape of {name}"), Dims(self.x.shape()), Dims(shape))?;
        }
        for (name, dtype) in [("y", y), ("scale and bias", self.scale_type), ("the statistics", self.statistics_type)] {
            require([x, DType::F32].contains(&dtype), format_args!("the type of {name}"), "that of x, or fp32", dtype)?;
        }
        require(self.dx.dtype() == y, "the type of dx", format_args!("that of dy, {y}"), self.dx.dtype())?;
        let residual = self.residual.map_or(x, |desc| desc.dtype());
        require(residual == x, "the type of residual", format_args!("that of x, {x}"), residual)
    }
}

/// Where the mean and the deviation come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Statistics {
    /// They are measured from x.
    Batch,
    /// They are x's own, as training saved them.
    Saved,
    /// They are constants: a running mean and variance.
    Running,
    /// Likewise, with the inverse deviation in place of the variance.
    RunningInverse,
}

impl Statistics {
    /// The operands that hold the mean and the spread.
    pub fn names(self) -> Option<[&'static str; 2]> {
        match self {
            Self::Batch => None,
            Self::Saved => Some(SAVED),
            Self::Running => Some(RUNNING),
            Self::RunningInverse => Some([RUNNING[0], "running_inv_std"]),
        }
    }

    /// Whether the spread is given as an inverse deviation.
    pub(super) fn is_inverse(self) -> bool {
        matches!(self, Self::Saved | Self::RunningInverse)
    }

    /// Whether they do not depend on x.
    pub(super) fn is_frozen(self) -> bool {
        matches!(self, Self::Running | Self::RunningInverse)
    }
}

pub(super) const SAVED: [&str; 2] = ["saved_mean", "saved_inv_std"];
const BATCH: [&str; 2] = ["batch_mean", "batch_variance"];
pub(super) const RUNNING: [&str; 2] = ["running_mean", "running_variance"];

/// How training updates the running statistics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Running {
    /// It overwrites them.
    InPlace,
    /// It writes a second pair of tensors.
    Apart,
}

impl Running {
    /// The operands that receive the new mean and variance.
    pub(super) fn written(self) -> [&'static str; 2] {
        if self == Self::InPlace { RUNNING } else { ["next_running_mean", "next_running_variance"] }
    }
}

/// What is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// y, with the batch's own statistics.
    Training {
        /// Whether it writes them out for the backward pass.
        saves: bool,
        /// Whether and how it moves running statistics towards them.
        running: Option<Running>,
    },
    /// y, with running statistics.
    Inference {
        /// Whether those hold the inverse deviation rather than the variance.
        inverse: bool,
    },
    /// dx, dscale, dbias and dresidual.
    Backward(Statistics),
}

/// One pass of a valid layer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BatchNorm {
    pub(super) layer: Layer,
    pub(super) pass: Pass,
    /// Like the scale, and like the mean.
    parameters: [TensorDesc; 2],
    /// Like the saved statistics, if the pass writes them.
    saved: Option<TensorDesc>,
    /// Like the batch's own statistics, if training is given those.
    given: Option<TensorDesc>,
    /// The axes that tell features apart, in a parameter's memory order.
    pub(super) feature_axes: Vec<usize>,
    /// The other axes, in the memory order of x.
    pub(super) value_axes: Vec<usize>,
}

impl BatchNorm {
    /// Checks the shapes and the types.
    pub fn new(layer: Layer, pass: Pass) -> Result<Self> {
        layer.validate()?;
        let x = &layer.x;
        let parameters = [layer.parameter(layer.scale_type)?, layer.parameter(layer.statistics_type)?];
        let mut feature_axes: Vec<_> = (1..if layer.per_activation { x.rank() } else { 2 }).collect();
        if x.layout() == Layout::ChannelsLast {
            feature_axes.rotate_left(1);
        }
        let value_axes = x.memory_order().into_iter().take(x.rank()).filter(|it| !feature_axes.contains(it)).collect();
        let saved = matches!(pass, Pass::Training { saves: true, .. }).then_some(parameters[1]);
        Ok(Self { layer, pass, parameters, saved, given: None, feature_axes, value_axes })
    }

    /// Makes a forward pass save the statistics that it used, in a type that may differ from the running ones'. PyTorch's
    /// GPU kernels return them in fp32, in inference too.
    pub fn saving(mut self, dtype: DType) -> Result<Self> {
        require(!self.is_backward(), "the pass that saves statistics", "a forward one", "a backward one")?;
        let fits = [self.layer.x.dtype(), DType::F32].contains(&dtype);
        require(fits, "the type of the saved statistics", "that of x, or fp32", dtype)?;
        if let Pass::Training { saves, .. } = &mut self.pass {
            *saves = true;
        }
        Ok(Self { saved: Some(self.layer.parameter(dtype)?), ..self })
    }

    /// Makes training read the batch's mean and biased variance, in fp32, and not measure them.
    pub fn with_batch_statistics(self) -> Result<Self> {
        let is_training = matches!(self.pass, Pass::Training { .. });
        require(is_training, "the pass that is given the batch's statistics", "training", "another")?;
        Ok(Self { given: Some(self.layer.parameter(DType::F32)?), ..self })
    }

    /// The type of the statistics that it saves, if it saves any.
    pub fn saved_type(&self) -> Option<DType> {
        self.saved.map(|desc| desc.dtype())
    }

    /// The layer.
    pub fn layer(&self) -> &Layer {
        &self.layer
    }

    /// The pass.
    pub fn pass(&self) -> Pass {
        self.pass
    }

    pub(super) fn is_backward(&self) -> bool {
        matches!(self.pass, Pass::Backward(_))
    }

    pub(super) fn statistics(&self) -> Statistics {
        match self.pass {
            Pass::Training { .. } => Statistics::Batch,
            Pass::Inference { inverse: false } => Statistics::Running,
            Pass::Inference { inverse: true } => Statistics::RunningInverse,
            Pass::Backward(statistics) => statistics,
        }
    }

    pub(super) fn measures(&self) -> bool {
        self.statistics() == Statistics::Batch && self.given.is_none()
    }

    /// The sweeps that end in a sum over each feature.
    pub(super) fn reductions(&self) -> usize {
        usize::from(self.measures()) + usize::from(self.is_backward())
    }

    /// Whether the activation's argument is computed. Going backward, the identity does without.
    pub(super) fn needs_argument(&self) -> bool {
        !self.is_backward() || self.layer.activation != Mode::Identity
    }

    /// The mean and the spread that are read, the saved pair that is written, the new running pair, and the batch's
    /// given pair: the names of each, and their description.
    pub(super) fn statistics_pairs(&self) -> [Option<([&'static str; 2], &TensorDesc)>; 4] {
        let (read, written) = match self.pass {
            Pass::Training { running, .. } => (running.map(|_| RUNNING), running.map(Running::written)),
            _ => (self.statistics().names(), None),
        };
        let like_the_mean = Some(&self.parameters[1]);
        let [saved, given] =
            [(SAVED, &self.saved), (BATCH, &self.given)].map(|(names, it)| Some(names).zip(it.as_ref()));
        [read.zip(like_the_mean), saved, written.zip(like_the_mean), given]
    }

    pub(super) fn features(&self) -> usize {
        self.parameters[0].len()
    }

    /// The values of one feature.
    pub(super) fn values(&self) -> usize {
        self.value_axes.iter().map(|&axis| self.layer.x.shape()[axis]).product()
    }

    /// The tensors shaped like x: three that are read (x, residual, dy), then two that are written (y or dx, dresidual).
    pub(super) fn tensors(&self) -> [Option<(&'static str, TensorDesc)>; 5] {
        let Layer { x, y, dx, residual, .. } = self.layer;
        let backward = self.is_backward();
        [
            Some(("x", x)),
            residual.filter(|_| self.needs_argument()).map(|desc| ("residual", desc)),
            backward.then_some(("dy", y)),
            Some(if backward { ("dx", dx) } else { ("y", y) }),
            residual.filter(|_| backward).map(|_| ("dresidual", dx)),
        ]
    }

    /// The layout of a tensor's features, and that of the values of one.
    pub(super) fn walks(&self, desc: &TensorDesc) -> [Walk; 2] {
        [&self.feature_axes, &self.value_axes].map(|axes| Walk::in_order(desc, axes))
    }
}

impl Problem for BatchNorm {
    fn operands(&self) -> Vec<Operand> {
        const POSITIVE: Fill = Fill::between(0.25, 2.0);
        let scale = &self.parameters[0];
        let large = |(index, tensor): (usize, Option<(_, TensorDesc)>)| {
            tensor.map(|(name, desc)| Operand::new(name, &desc, if index < 3 { Access::Read } else { Access::Write }))
        };
        let mut operands: Vec<_> = self.tensors().into_iter().enumerate().filter_map(large).collect();
        // Off centre, so that the mean matters.
        operands[0].fill = Fill::between(-0.5, 1.5);
        operands.push(Operand::new("scale", scale, Access::Read));
        operands.extend(self.needs_argument().then(|| Operand::new("bias", scale, Access::Read)));
        if self.is_backward() {
            operands.extend(["dscale", "dbias"].map(|name| Operand::new(name, scale, Access::Write)));
        }
        let [read, saved, written, given] = self.statistics_pairs();
        let mut pairs = match read == written {
            true => vec![(read, Access::Update), (saved, Access::Write)],
            false => vec![(read, Access::Read), (saved, Access::Write), (written, Access::Write)],
        };
        pairs.push((given, Access::Read));
        for (([mean, spread], statistic), access) in
            pairs.into_iter().filter_map(|(pair, access)| Some((pair?, access)))
        {
            operands.push(Operand::new(mean, statistic, access));
            operands.push(Operand::new(spread, statistic, access).filled(POSITIVE));
        }
        operands
    }

    fn scalars(&self) -> Scalars {
        let mut scalars = Scalars::default();
        if !self.statistics().is_inverse() {
            scalars = scalars.with("epsilon", 1e-5);
        }
        if matches!(self.pass, Pass::Training { running: Some(_), .. }) {
            scalars = scalars.with("momentum", 0.1);
        }
        self.layer.activation.declare(scalars)
    }

    fn work(&self) -> Work {
        let bytes: usize = self.operands().iter().map(|operand| operand.desc.bytes()).sum();
        Work { flops: (3 + 4 * self.reductions()) as f64 * self.layer.x.len() as f64, bytes: bytes as f64 }
    }

    /// An infinity is subtracted from itself, sooner or later.
    fn nan_policy(&self, _: &str) -> NanPolicy {
        NanPolicy::Infinities
    }

    /// The other passes do too, but only with statistics that belong to x, which random ones do not.
    fn takes_any_magnitude(&self, input: &str) -> bool {
        input == "x" && self.measures()
    }
}
