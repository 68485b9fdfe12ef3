//! The shapes of a convolution, checked once.

use oxidnn_core::tensor::{Dims, Layout, TensorDesc};
use oxidnn_core::{Result, require};

use super::ConvOptions;
use super::options::Padding;
use crate::post_ops::default_output_type;

/// Every length and setting is below this, padding included, so that kernels keep coordinates in 32 bits.
const LONGEST: usize = 1 << 30;
/// Minutes of work for the fastest GPU, and low enough that no solver's counts can overflow.
const MOST_PRODUCTS: f64 = (1u64 << 54) as f64;

/// The settings of one spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AxisGeometry {
    /// Between the filter's positions.
    pub stride: usize,
    /// Between its taps.
    pub dilation: usize,
    /// Zeros before the first element.
    pub pad_before: usize,
    /// Zeros after the last.
    pub pad_after: usize,
    /// Added to a transposed convolution's output.
    pub output_padding: usize,
}

/// An input, a filter and an output that fit each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layer {
    pub(super) x: TensorDesc,
    pub(super) w: TensorDesc,
    pub(super) y: TensorDesc,
    /// Depth, height and width. The axes that the layer lacks come first, and do nothing.
    pub(super) axes: [AxisGeometry; 3],
    pub(super) groups: usize,
    pub(super) transposed: bool,
    pub(super) allow_tf32: bool,
    pub(super) allow_winograd: bool,
}

fn in_range(name: impl std::fmt::Display, value: usize, least: usize) -> Result<usize> {
    require(value >= least, &name, format_args!("at least {least}"), value)?;
    require(value < LONGEST, &name, "below 2^30", value).map(|()| value)
}

impl Layer {
    /// Checks the shapes. The output is packed, in the layout and the type of `x`, or int32 for int8 and bf16 for fp8.
    pub fn new(x: &TensorDesc, w: &TensorDesc, options: &ConvOptions) -> Result<Self> {
        let rank = x.rank();
        require((3..=5).contains(&rank), "the input's rank", "3, 4 or 5 (batch, channels, spatial axes)", rank)?;
        require(w.rank() == rank, "the filter's rank", format_args!("the input's, {rank}"), w.rank())?;
        let mut y_shape = vec![in_range("the batch size", x.shape()[0], 0)?, output_channels(x, w, options)?];

        let idle = AxisGeometry { stride: 1, dilation: 1, pad_before: 0, pad_after: 0, output_padding: 0 };
        let mut axes = [idle; 3];
        for axis in 0..rank - 2 {
            let (geometry, length) = resolve_axis(x, w, axis, options)?;
            axes[5 - rank + axis] = geometry;
            y_shape.push(length);
        }

        // An input with one channel or one pixel fits both layouts, and then the filter decides.
        let ambiguous = x.is_packed(Layout::ChannelsFirst)
            && x.layout() == Layout::ChannelsFirst
            && x.is_packed(Layout::ChannelsLast);
        let layout = if ambiguous { w.layout() } else { x.layout() };
        let y = TensorDesc::packed(default_output_type(x.dtype(), false), &y_shape, layout)?;
        let products = (x.len() / x.shape()[1]).max(y.len() / y_shape[1]).max(1) as f64 * w.len() as f64;
        require(
            products < MOST_PRODUCTS,
            "the pixels times the filter's elements",
            "below 2^54",
            format_args!("{products:.1e}"),
        )?;
        let &ConvOptions { groups, transposed, allow_tf32, allow_winograd, .. } = options;
        Ok(Self { x: *x, w: *w, y, axes, groups, transposed, allow_tf32, allow_winograd })
    }

    /// The same layer with other strides or another type for its output.
    pub fn with_output(self, y: &TensorDesc) -> Result<Self> {
        require(y.shape() == self.y.shape(), "the output's shape", Dims(self.y.shape()), Dims(y.shape()))?;
        Ok(Self { y: *y, ..self })
    }

    /// The same filter on at most two small images. Each length keeps its remainder modulo 8, which selects kernels.
    pub(super) fn miniature(&self) -> Option<Self> {
        let mut x_shape = self.x.shape().to_vec();
        let mut y_shape = self.y.shape().to_vec();
        x_shape[0] = x_shape[0].min(2);
        y_shape[0] = x_shape[0];
        // The strided side loses a whole stride for each element that the other loses.
        let (image, feature) =
            if self.transposed { (&mut y_shape, &mut x_shape) } else { (&mut x_shape, &mut y_shape) };
        for (axis, geometry) in (2..).zip(self.axes()) {
            let cut = feature[axis].min(image[axis] / geometry.stride).saturating_sub(16) / 8 * 8;
            feature[axis] -= cut;
            image[axis] -= cut * geometry.stride;
        }
        Some(Self { x: reshaped(&self.x, &x_shape)?, y: reshaped(&self.y, &y_shape)?, ..*self })
    }

    /// The input, or its gradient.
    pub fn x(&self) -> &TensorDesc {
        &self.x
    }

    /// The filter, or its gradient.
    pub fn w(&self) -> &TensorDesc {
        &self.w
    }

    /// The output, or its gradient.
    pub fn y(&self) -> &TensorDesc {
        &self.y
    }

    /// x, w and y.
    pub fn tensors(&self) -> [TensorDesc; 3] {
        [self.x, self.w, self.y]
    }

    /// The settings of each spatial axis, outermost first.
    pub fn axes(&self) -> &[AxisGeometry] {
        &self.axes[5 - self.x.rank()..]
    }
}

/// A packed tensor of another shape, with the type, the layout and the alignment of `desc`.
pub(super) fn reshaped(desc: &TensorDesc, shape: &[usize]) -> Option<TensorDesc> {
    Some(TensorDesc::packed(desc.dtype(), shape, desc.layout()).ok()?.aligned_to(desc.alignment()))
}

fn output_channels(x: &TensorDesc, w: &TensorDesc, options: &ConvOptions) -> Result<usize> {
    let groups = in_range("the group count", options.groups, 1)?;
    let channels = in_range("the number of input channels", x.shape()[1], 1)?;
    let divides = |count: usize, what| {
        require(
            count.is_multiple_of(groups),
            "the group count",
            format_args!("a divisor of the {count} {what}"),
            groups,
        )
    };
    divides(channels, "input channels")?;
    let &[first, second, ..] = w.shape() else { unreachable!("the rank was checked") };
    if options.transposed {
        let expected = format_args!("the input's {channels} channels");
        require(first == channels, "a transposed filter's first axis", expected, first)?;
        return in_range("the number of output channels", second.saturating_mul(groups), 1);
    }
    let expected = format_args!("{}, the input's channels in one group", channels / groups);
    require(second == channels / groups, "the filter's second axis", expected, second)?;
    divides(first, "output channels")?;
    in_range("the number of output channels", first, 1)
}

/// The settings of a spatial axis, and the output's length on it.
fn resolve_axis(x: &TensorDesc, w: &TensorDesc, axis: usize, options: &ConvOptions) -> Result<(AxisGeometry, usize)> {
    let count = x.rank() - 2;
    let name = ["depth", "height", "width"][3 - count + axis];
    let setting = |values: &oxidnn_core::tensor::PerAxis, what, least| {
        in_range(format_args!("{what} along the {name}"), values.on(axis, count, what)?, least)
    };
    let input = in_range(format_args!("the input's {name}"), x.shape()[axis + 2], 1)?;
    let taps = in_range(format_args!("the filter's {name}"), w.shape()[axis + 2], 1)?;
    let stride = setting(&options.stride, "the stride", 1)?;
    let dilation = setting(&options.dilation, "the dilation", 1)?;
    let mut output_padding = setting(&options.output_padding, "the output padding", 0)?;
    let extent = (taps - 1) * dilation + 1;

    let (limit, rule) = match (options.transposed, &options.padding) {
        (true, Padding::Explicit { .. }) => (stride.max(dilation), "below the stride or the dilation"),
        _ => (1, "0 unless the convolution is transposed, with explicit padding"),
    };
    require(output_padding < limit, format_args!("the output padding along the {name}"), rule, output_padding)?;

    let halves = |total: usize| (total / 2, total - total / 2);
    let (pad_before, pad_after) = match &options.padding {
        Padding::Explicit { before, after } => (setting(before, "the padding", 0)?, setting(after, "the padding", 0)?),
        Padding::Same if options.transposed => {
            output_padding = stride.saturating_sub(extent);
            halves(extent.saturating_sub(stride))
        }
        Padding::Same => halves(((input.div_ceil(stride) - 1) * stride + extent).saturating_sub(input)),
    };

    let padding = pad_before + pad_after;
    let output = if options.transposed {
        let full = in_range(format_args!("the output's {name}"), (input - 1) * stride + extent + output_padding, 1)?;
        let expected = format_args!("below the unpadded output's {full}");
        require(padding < full, format_args!("the total padding along the {name}"), expected, padding)?;
        full - padding
    } else {
        let padded = in_range(format_args!("the padded input's {name}"), input + padding, 1)?;
        let expected = format_args!("at most the padded input's {padded}");
        require(extent <= padded, format_args!("the filter's {name}, dilation included,"), expected, extent)?;
        (padded - extent) / stride + 1
    };
    Ok((AxisGeometry { stride, dilation, pad_before, pad_after, output_padding }, output))
}
