//! Convolution by its settings and named tensors.

use oxidnn_core::Result;
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::prologue::Prologue;
use oxidnn_ops::registration::{Registered, Tensors};
use oxidnn_ops::{register, settings};

use super::{AxisGeometry, ConvOptions, ConvProblem, Layer, Pass};
use crate::post_ops::{PostOp, PostOps};

register!("conv", ConvProblem, super::random::random);

settings! {
    /// What selects a kernel, besides the tensors. A list has one value for all spatial axes, or one for each.
    pub struct Settings {
        /// What is computed.
        pub pass: Pass,
        /// Between the filter's positions.
        pub stride: Vec<usize>,
        /// Between its taps.
        pub dilation: Vec<usize>,
        /// Zeros before the first element.
        pub padding: Vec<usize>,
        /// Zeros after the last.
        pub padding_after: Vec<usize>,
        /// Whether to pad as [`ConvOptions::same_padding`] does, in place of those two.
        #[serde(default)]
        pub same_padding: bool,
        /// Added to a transposed convolution's output.
        pub output_padding: Vec<usize>,
        /// The independent groups of channels.
        pub groups: usize,
        /// Whether it is a transposed convolution.
        pub transposed: bool,
        /// Whether fp32 inputs may be rounded to TF32.
        #[serde(default)]
        pub allow_tf32: bool,
        /// Whether Winograd's method may run.
        #[serde(default)]
        pub allow_winograd: bool,
        /// Applies to x, after the tensors `input_scale` and `input_bias` if those are given.
        #[serde(default = "Mode::none")]
        pub input_activation: Mode,
        /// Ends the pass.
        #[serde(default = "Mode::none")]
        pub activation: Mode,
        /// The post-ops, if they are other than a scale, a bias, a residual and that activation.
        #[serde(default)]
        pub post_ops: Vec<PostOp>,
        /// Whether runs take w from `Plan::pack`.
        #[serde(default)]
        pub packed_weights: bool,
    }
}

impl Settings {
    /// The layer of the tensors `x`, `w` and `y`, or of their gradients.
    pub(crate) fn layer(&self, tensors: &Tensors) -> Result<Layer> {
        let options = ConvOptions::new()
            .stride(&self.stride[..])
            .dilation(&self.dilation[..])
            .asymmetric_padding(&self.padding[..], &self.padding_after[..])
            .output_padding(&self.output_padding[..])
            .groups(self.groups)
            .transposed(self.transposed)
            .allow_tf32(self.allow_tf32)
            .allow_winograd(self.allow_winograd);
        let options = if self.same_padding { options.same_padding() } else { options };
        let layer = Layer::new(&tensors.required("x")?, &tensors.required("w")?, &options)?;
        tensors.optional("y").map_or(Ok(layer), |y| layer.with_output(&y))
    }
}

impl Registered for ConvProblem {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let post_ops = PostOps::from_settings(settings.activation, &settings.post_ops, tensors)?;
        Self::new(settings.layer(tensors)?, settings.pass, post_ops, settings.packed_weights)?
            .with_prologue(Prologue::from_settings(settings.input_activation, tensors))
    }

    fn settings(&self) -> Settings {
        let Layer { groups, transposed, allow_tf32, allow_winograd, .. } = self.layer;
        let each = |value: fn(&AxisGeometry) -> usize| self.layer.axes().iter().map(value).collect();
        let (activation, post_ops) = self.post_ops.settings();
        Settings {
            pass: self.pass,
            stride: each(|axis| axis.stride),
            dilation: each(|axis| axis.dilation),
            padding: each(|axis| axis.pad_before),
            padding_after: each(|axis| axis.pad_after),
            same_padding: false,
            output_padding: each(|axis| axis.output_padding),
            groups,
            transposed,
            allow_tf32,
            allow_winograd,
            input_activation: self.prologue.activation,
            activation,
            post_ops,
            packed_weights: self.packed_weights,
        }
    }
}
