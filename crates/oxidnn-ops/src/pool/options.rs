//! A pooling's settings, as users give them.

use oxidnn_core::tensor::TensorDesc;
use oxidnn_core::{Result, named_enum};

use super::problem::axis_names;
use super::{Pooling, Window};
use oxidnn_core::tensor::PerAxis;

named_enum! {
    /// What a window gives.
    #[non_exhaustive]
    pub enum PoolMode as "the pooling mode" {
        /// Its largest element, or NaN if it holds one. Padding is ignored.
        Max = "max",
        /// The mean of its elements, padding not counted.
        Average = "avg",
        /// The mean with the padding counted as zeros, which is PyTorch's default.
        AverageWithPadding = "avg_in",
    }
}

named_enum! {
    /// How an index names the element that was a window's maximum.
    #[non_exhaustive]
    pub enum IndexMode as "the index mode" {
        /// By its row-major place among the window's taps. A byte is enough for most windows.
        Window = "window",
        /// By its row-major place in its channel, as in PyTorch.
        Image = "image",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Size {
    Window(PerAxis),
    Output(PerAxis),
}

/// What a pooling computes, and how its window moves.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct PoolOptions {
    mode: PoolMode,
    size: Size,
    stride: Option<PerAxis>,
    dilation: PerAxis,
    padding: [PerAxis; 2],
    ceil_mode: bool,
    output_size: Option<PerAxis>,
}

impl PoolOptions {
    /// A window of this size. By default it moves by its own size, with no padding or dilation.
    ///
    /// A window that is larger than the padded input gives one output, as if the far padding were long enough.
    pub fn new(mode: PoolMode, window: impl Into<PerAxis>) -> Self {
        let size = Size::Window(window.into());
        let padding = [0.into(), 0.into()];
        Self { mode, size, stride: None, dilation: 1.into(), padding, ceil_mode: false, output_size: None }
    }

    /// An output of this size, whatever the input's: of `n` outputs, the `i`-th takes the elements from
    /// `floor(i input / n)` up to `ceil((i + 1) input / n)`. No other setting applies.
    pub fn adaptive(mode: PoolMode, output: impl Into<PerAxis>) -> Self {
        Self { size: Size::Output(output.into()), ..Self::new(mode, 1) }
    }

    /// One window over each whole channel.
    pub fn global(mode: PoolMode) -> Self {
        Self::adaptive(mode, 1)
    }

    /// The distance between the window's positions.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: Some(stride.into()), ..self }
    }

    /// The distance between the window's taps.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// Padding on both sides of each axis.
    pub fn padding(self, padding: impl Into<PerAxis>) -> Self {
        let padding = padding.into();
        self.asymmetric_padding(padding.clone(), padding)
    }

    /// Padding before and after each axis.
    pub fn asymmetric_padding(self, before: impl Into<PerAxis>, after: impl Into<PerAxis>) -> Self {
        Self { padding: [before.into(), after.into()], ..self }
    }

    /// Keeps a last window that hangs over the end, as long as it starts before the padding there.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Gives the window this many positions along each axis, in place of all that fit. The far padding grows to hold the
    /// last of them.
    pub fn output_size(self, size: impl Into<PerAxis>) -> Self {
        Self { output_size: Some(size.into()), ..self }
    }

    fn require_adaptive_only(&self) -> Result<()> {
        let plain = Self::global(self.mode);
        let settings = [
            ("a stride", self.stride != plain.stride),
            ("a dilation", self.dilation != plain.dilation),
            ("padding", self.padding != plain.padding),
            ("ceil mode", self.ceil_mode),
            ("a second output size", self.output_size.is_some()),
        ];
        let Some((setting, _)) = settings.into_iter().find(|&(_, is_set)| is_set) else { return Ok(()) };
        Err(oxidnn_core::invalid("an adaptive pooling", "given only its output's size", setting))
    }

    /// The pooling of `x`, into a packed tensor of its layout.
    #[doc(hidden)]
    pub fn resolve(&self, x: &TensorDesc) -> Result<Pooling> {
        let names = axis_names(x)?;
        let mut shape = x.shape().to_vec();
        let mut windows = Vec::new();
        for (axis, name) in names.iter().enumerate() {
            let on = |values: &PerAxis, what| values.on(axis, names.len(), what);
            shape[axis + 2] = match &self.size {
                Size::Output(output) => on(output, "the output's size")?,
                Size::Window(size) => {
                    let window = Window {
                        size: on(size, "the window")?,
                        stride: on(self.stride.as_ref().unwrap_or(size), "the stride")?,
                        dilation: on(&self.dilation, "the dilation")?,
                        pad_before: on(&self.padding[0], "the padding")?,
                        pad_after: on(&self.padding[1], "the padding")?,
                    };
                    let input = shape[axis + 2];
                    let (window, output) = match &self.output_size {
                        Some(size) => {
                            let output = on(size, "the output's size")?;
                            (window.padded_for(input, output), output)
                        }
                        None => window.place(name, input, self.ceil_mode)?,
                    };
                    windows.push(window);
                    output
                }
            };
        }
        if windows.is_empty() {
            self.require_adaptive_only()?;
        }
        Pooling::new(x, &TensorDesc::packed(x.dtype(), &shape, x.layout())?, self.mode, &windows)
    }
}
