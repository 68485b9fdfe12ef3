//! The flags that describe a convolution's layer, for `conv` and the fusions.

use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_matmul::conv::{ConvOptions, Layer, Pass};
use oxidnn_matmul::conv_formats::Format;

use crate::Result;
use crate::bases::post_ops::parse::layer_types;
use crate::driver::{Flag, Flags, float, integer, text};

pub const SHAPE: &[Flag] = &[
    integer("spatial_dim", '_', "2", "Spatial axes: 1 (width), 2 (and height) or 3 (and depth)"),
    integer("batchsize", 'n', "100", "Batch size"),
    integer("in_channels", 'c', "3", "Input channels, over all groups"),
    integer("out_channels", 'k', "32", "Output channels, over all groups"),
    integer("group_count", 'g', "1", "Groups"),
    integer("in_d", '!', "32", "Input depth"),
    integer("in_h", 'H', "32", "Input height"),
    integer("in_w", 'W', "32", "Input width"),
    integer("fil_d", '@', "3", "Filter depth"),
    integer("fil_h", 'y', "3", "Filter height"),
    integer("fil_w", 'x', "3", "Filter width"),
    integer("conv_stride_d", '#', "1", "Stride along the depth"),
    integer("conv_stride_h", 'u', "1", "Stride along the height"),
    integer("conv_stride_w", 'v', "1", "Stride along the width"),
    integer("dilation_d", '^', "1", "Dilation along the depth"),
    integer("dilation_h", 'l', "1", "Dilation along the height"),
    integer("dilation_w", 'j', "1", "Dilation along the width"),
    integer("pad_d", '$', "0", "Padding along the depth"),
    integer("pad_h", 'p', "0", "Padding along the height"),
    integer("pad_w", 'q', "0", "Padding along the width"),
    integer("pad_end_d", ' ', "", "Padding after the depth, if not --pad_d"),
    integer("pad_end_h", ' ', "", "Padding after the height, if not --pad_h"),
    integer("pad_end_w", ' ', "", "Padding after the width, if not --pad_w"),
    text("pad_mode", 'z', "default", "default, valid, or same (symmetric and rounded down, as in MIOpen)"),
    text("in_layout", 'I', "", "NCHW, NHWC, NCDHW, NDHWC or any other order [default: channels first]"),
    text("fil_layout", 'f', "", "The filter's layout"),
    text("out_layout", 'O', "", "The output's layout"),
    text("in_strides", ' ', "", "The input's strides in N, C, (D,) (H,) W order, joined by x"),
    text("fil_strides", ' ', "", "The filter's strides"),
    text("out_strides", ' ', "", "The output's strides"),
    integer("in_align", ' ', "", "The input's alignment in bytes [default: 16]"),
    integer("fil_align", ' ', "", "The filter's alignment"),
    integer("out_align", ' ', "", "The output's alignment"),
    integer("winograd", ' ', "0", "1, or no value: allow Winograd's method on a CPU"),
    float("pad_val", 'r', "0", "padding is always zeros").ignored(),
];

/// The settings, and the shapes of x and w.
pub fn geometry(flags: &Flags) -> Result<(ConvOptions, Vec<usize>, Vec<usize>)> {
    let axes = &["d", "h", "w"][3 - flags.within("spatial_dim", 1..=3)?..];
    let each = |stem: &str, least| {
        axes.iter().map(|axis| flags.at_least(&format!("{stem}_{axis}"), least)).collect::<Result<Vec<_>>>()
    };
    let image = each("in", 1)?;
    let filter = each("fil", 1)?;
    let stride = each("conv_stride", 1)?;
    let dilation = each("dilation", 1)?;
    let transposed = match flags.text("mode") {
        "conv" => false,
        "trans" => true,
        _ => return Err(flags.refuse("mode", "conv or trans")),
    };

    let mut before = each("pad", 0)?;
    let undilated = dilation.iter().all(|&d| d == 1) || filter.iter().all(|&f| f == 1);
    match flags.text("pad_mode") {
        "default" => {}
        mode @ ("same" | "valid") if transposed || !undilated => {
            flags.notice(format!("as in MIOpenDriver, -z {mode} does nothing to a transposed or dilated convolution"));
        }
        "valid" => before.fill(0),
        "same" => {
            before = (0..axes.len()).map(|i| filter[i].saturating_sub((image[i] - 1) % stride[i] + 1) / 2).collect()
        }
        other => flags.notice(format!("as in MIOpenDriver, the unknown -z {other} means default")),
    }
    let end = |(axis, &start)| {
        Some(format!("pad_end_{axis}"))
            .filter(|flag| flags.given(flag))
            .map_or(Ok(start), |flag| flags.at_least(&flag, 0))
    };
    let after = axes.iter().zip(&before).map(end).collect::<Result<Vec<_>>>()?;

    let mut output_padding = each("trans_output_pad", 0)?;
    if !transposed && output_padding.iter().any(|&pad| pad != 0) {
        flags.notice("output padding has no effect without -m trans");
        output_padding.fill(0);
    }
    if flags.integer("group_count") < 1 {
        flags.notice("as in MIOpenDriver, a group count below 1 counts as 1");
    }
    let groups = flags.integer("group_count").max(1) as usize;
    let channels = flags.at_least("in_channels", 1)?;
    let filters = flags.at_least("out_channels", 1)?;
    if !channels.is_multiple_of(groups) || !filters.is_multiple_of(groups) {
        return Err(flags.refuse(
            "group_count",
            format_args!("a divisor of the {channels} input and the {filters} output channels"),
        ));
    }
    let tf32 = flags.dtype == DType::F32 && (flags.switches.tf32 || flags.text("math_type") == "0");
    let options =
        ConvOptions::new().stride(&stride[..]).dilation(&dilation[..]).asymmetric_padding(&before[..], &after[..]);
    let options = options.groups(groups).transposed(transposed).output_padding(&output_padding[..]).allow_tf32(tf32);
    let winograd = if flags.given("winograd") { flags.is_on("winograd") } else { flags.switches.winograd };
    let options = options.allow_winograd(winograd);
    let w = if transposed { [channels, filters / groups] } else { [filters, channels / groups] };
    Ok((options, [&[flags.at_least("batchsize", 0)?, channels], &image[..]].concat(), [&w, &filter[..]].concat()))
}

/// The layer for a pass, whose written tensor has the type `written`. A tensor in a vector layout counts as NCHW.
pub fn layer(
    flags: &Flags,
    (options, x, w): &(ConvOptions, Vec<usize>, Vec<usize>),
    pass: Pass,
    written: DType,
    formats: [Format; 3],
) -> Result<Layer> {
    let types = layer_types(flags, pass.written(), written)?;
    let tensor = |index: usize, shape: &[usize]| {
        let name = ["in", "fil", "out"][index];
        let strides = format!("{name}_strides");
        match formats[index].layout {
            None => flags.placed(name, types[index], shape),
            Some(layout) if flags.given(&strides) => Err(flags.refuse(&strides, format_args!("left out for {layout}"))),
            Some(_) => flags.aligned(name, TensorDesc::new(types[index], shape)?),
        }
    };
    let layer = Layer::new(&tensor(0, x)?, &tensor(1, w)?, options)?;
    Ok(layer.with_output(&tensor(2, layer.y().shape())?)?)
}
