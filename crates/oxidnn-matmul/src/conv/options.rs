//! A convolution's settings, as users give them.

use oxidnn_core::tensor::PerAxis;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Padding {
    Explicit { before: PerAxis, after: PerAxis },
    Same,
}

/// How a filter moves over its input. The default is stride 1, dilation 1, one group and no ("valid") padding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct ConvOptions {
    pub(super) stride: PerAxis,
    pub(super) dilation: PerAxis,
    pub(super) padding: Padding,
    pub(super) output_padding: PerAxis,
    pub(super) groups: usize,
    pub(super) transposed: bool,
    pub(super) allow_tf32: bool,
    pub(super) allow_winograd: bool,
}

impl Default for ConvOptions {
    fn default() -> Self {
        Self {
            stride: 1.into(),
            dilation: 1.into(),
            padding: Padding::Explicit { before: 0.into(), after: 0.into() },
            output_padding: 0.into(),
            groups: 1,
            transposed: false,
            allow_tf32: false,
            allow_winograd: false,
        }
    }
}

impl ConvOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between the filter's positions.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// The distance between the filter's taps.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// Zeros on both sides of each axis.
    pub fn padding(self, padding: impl Into<PerAxis>) -> Self {
        let padding = padding.into();
        self.asymmetric_padding(padding.clone(), padding)
    }

    /// Zeros before and after each axis.
    pub fn asymmetric_padding(self, before: impl Into<PerAxis>, after: impl Into<PerAxis>) -> Self {
        Self { padding: Padding::Explicit { before: before.into(), after: after.into() }, ..self }
    }

    /// Pads so that each output length is the input's divided by the stride, rounded up; an odd zero goes after.
    ///
    /// This is TensorFlow's `SAME`, and at stride 1, the only one that PyTorch allows, its `"same"` too. When transposed,
    /// each output length is the input's times the stride.
    pub fn same_padding(self) -> Self {
        Self { padding: Padding::Same, ..self }
    }

    /// Splits the channels into independent groups. As many groups as channels is a depthwise convolution.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Makes this a transposed convolution, whose filter is `[input channels, output channels / groups, ...]`.
    pub fn transposed(self, transposed: bool) -> Self {
        Self { transposed, ..self }
    }

    /// Lengthens a transposed convolution's output at the far end. It must be below the stride or the dilation.
    pub fn output_padding(self, output_padding: impl Into<PerAxis>) -> Self {
        Self { output_padding: output_padding.into(), ..self }
    }

    /// Permits rounding fp32 inputs to TF32 where that is faster. Off by default.
    pub fn allow_tf32(self, allow_tf32: bool) -> Self {
        Self { allow_tf32, ..self }
    }

    /// Permits Winograd's method for 3x3 filters on a CPU, which is two to three times as fast. Off by default.
    ///
    /// Its error is within 2e-5 of the largest output rather than of each one, zeros and whole numbers do not come out
    /// exact, and a NaN or an infinity can spread to the outputs around it.
    pub fn allow_winograd(self, allow_winograd: bool) -> Self {
        Self { allow_winograd, ..self }
    }
}
