//! The norms by their settings and named tensors.

use oxidnn_core::plan::Scalars;
use oxidnn_core::{Result, named_enum, require};

use super::{Kind, NormLayer, NormProblem, Pass};
use crate::engines::activation::Mode;
use crate::post_ops::{PostOp, PostOps};
use crate::registration::{Registered, Tensors};
use crate::{register, settings};

// One problem type, which is checked under two names, each with its own generator.
register!(LAYER_NORM = "layer_norm", NormProblem, super::random::layer_norm);
register!(GROUP_NORM = "group_norm", NormProblem, super::random::group_norm);

named_enum! {
    /// What is computed.
    pub enum NormPass as "the pass" {
        /// y.
        Forward = "forward",
        /// y, and the statistics that the backward pass reads.
        Training = "training",
        /// The gradients.
        Backward = "backward",
    }
}

named_enum! {
    /// The name of a [`Kind`].
    pub enum NormKind as "the kind of norm" {
        /// Layer norm.
        Layer = "layer",
        /// RMS norm.
        Rms = "rms",
        /// Group norm.
        Group = "group",
    }
}

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub pass: NormPass,
        /// Which elements are normalised together.
        pub kind: NormKind,
        /// The number of groups of a group norm, and the first normalised axis of the others.
        pub extent: usize,
        /// Follows the weight and the bias.
        #[serde(default = "Mode::none")]
        pub activation: Mode,
        /// What follows that, going forward.
        #[serde(default)]
        pub post_ops: Vec<PostOp>,
    }
}

impl Registered for NormProblem {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let &Settings { pass, kind, extent, activation, ref post_ops } = settings;
        let kind = match kind {
            NormKind::Layer => Kind::Layer(extent),
            NormKind::Rms => Kind::Rms(extent),
            NormKind::Group => Kind::Group(extent),
        };
        let x = tensors.required("x")?;
        let y = tensors.or_like("y", &x)?;
        let [residual, weight, bias] = ["residual", "weight", "bias"].map(|name| tensors.optional(name));
        let pass = match pass {
            NormPass::Backward => Pass::Backward { dy: y, dx: tensors.or_like("dx", &x)? },
            _ => Pass::Forward { y, saves_statistics: pass == NormPass::Training },
        };
        let layer = NormLayer { kind, x, residual, weight, bias, activation };
        Self::with_post_ops(layer, pass, PostOps::AFTER_NORM.then_all(post_ops, tensors)?)
    }

    fn settings(&self) -> Settings {
        let pass = match self.pass {
            Pass::Forward { saves_statistics: false, .. } => NormPass::Forward,
            Pass::Forward { saves_statistics: true, .. } => NormPass::Training,
            Pass::Backward { .. } => NormPass::Backward,
        };
        let (kind, extent) = match self.layer.kind {
            Kind::Layer(axis) => (NormKind::Layer, axis),
            Kind::Rms(axis) => (NormKind::Rms, axis),
            Kind::Group(groups) => (NormKind::Group, groups),
        };
        Settings { pass, kind, extent, activation: self.layer.activation, post_ops: self.post_ops().ops().collect() }
    }

    fn check_scalars(scalars: &Scalars) -> Result<()> {
        scalars.get("eps").map_or(Ok(()), |epsilon| require(epsilon >= 0.0, "epsilon", "at least 0", epsilon))
    }
}
