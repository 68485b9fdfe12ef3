//! A convolution as a line.

use oxidnn_core::plan::{Operand, Problem, Scalars};
use oxidnn_core::tensor::{DType, Dims, TensorDesc, VECTOR_BYTES};
use oxidnn_matmul::bias_gradient::BiasGradient;
use oxidnn_matmul::conv::{ConvProblem, Pass};
use oxidnn_matmul::conv_formats::{ConvFormats, Format};
use oxidnn_matmul::post_ops::default_output_type;
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::registration::{Registered, Tensors};

use crate::bases::post_ops;
use crate::line::{Line, tensor_value};

/// What a base that takes a convolution's flags calls itself, and those flags whose letters it may need for others.
pub struct Dialect {
    pub base: &'static str,
    pub mode: &'static str,
    pub math_type: &'static str,
}

pub const CONV: Dialect = Dialect { base: "conv", mode: "-m", math_type: "-M" };

/// The flags of the layout and of the cast type, for each of x, w and y.
pub const FORMAT_FLAGS: [(&str, &str); 3] =
    [("in_layout", "in_cast_type"), ("fil_layout", "wei_cast_type"), ("out_layout", "out_cast_type")];

/// What a line without `--winograd` means.
#[derive(Clone, Copy)]
pub enum Winograd {
    OffByDefault = 0,
    /// As in the tuning databases of the first release.
    OnByDefault = 1,
}

/// A pass's bit in `-F`.
pub fn pass_bit(pass: Pass) -> u32 {
    1 << pass as u32
}

pub fn print(problem: &ConvProblem, _: &Tensors, scalars: &Scalars) -> String {
    layer_line(problem, scalars, &CONV, Winograd::OffByDefault).flag("-F", pass_bit(problem.settings().pass)).finish()
}

pub fn tuning_alias(problem: &ConvProblem, _: &Tensors, scalars: &Scalars) -> String {
    layer_line(problem, scalars, &CONV, Winograd::OnByDefault).flag("-F", pass_bit(problem.settings().pass)).finish()
}

pub fn print_formats(problem: &ConvFormats, _: &Tensors, scalars: &Scalars) -> String {
    let settings = problem.settings();
    let mut line = layer_line(problem.described(), scalars, &CONV, Winograd::OffByDefault);
    add_formats(&mut line, settings.formats).flag("-F", pass_bit(settings.conv.pass)).finish()
}

/// Adds the formats of x, w and y.
pub fn add_formats(line: &mut Line, formats: [Format; 3]) -> &mut Line {
    for ((layout_flag, cast_flag), Format { layout, cast }) in FORMAT_FLAGS.into_iter().zip(formats) {
        if let Some(layout) = layout {
            line.flag(format_args!("--{layout_flag}"), layout);
        }
        if let Some(cast) = cast {
            line.flag(format_args!("--{cast_flag}"), cast);
        }
    }
    line
}

/// Every flag but the choice of passes. MIOpen's own come in the order of its logger.
pub fn layer_line(problem: &ConvProblem, scalars: &Scalars, dialect: &Dialect, winograd: Winograd) -> Line {
    let settings = problem.settings();
    let layer = problem.layer();
    let [x, w, y] = &layer.tensors();
    let input = if settings.pass == Pass::BackwardData { y.dtype() } else { x.dtype() };
    let (_, output) = problem.output();
    let axes = layer.axes();
    let per_axis = |line: &mut Line, flags: [&str; 3], values: &[usize]| {
        for (flag, value) in flags[3 - axes.len()..].iter().zip(values) {
            line.flag(flag, value);
        }
    };

    let mut line = Line::new(dialect.base, input);
    line.flag("-n", x.shape()[0]).flag("-c", x.shape()[1]);
    per_axis(&mut line, ["--in_d", "-H", "-W"], &x.shape()[2..]);
    line.flag("-k", y.shape()[1]);
    per_axis(&mut line, ["--fil_d", "-y", "-x"], &w.shape()[2..]);
    per_axis(&mut line, ["--pad_d", "-p", "-q"], &settings.padding);
    per_axis(&mut line, ["--conv_stride_d", "-u", "-v"], &settings.stride);
    per_axis(&mut line, ["--dilation_d", "-l", "-j"], &settings.dilation);
    for (flag, axis) in ["--pad_end_d", "--pad_end_h", "--pad_end_w"][3 - axes.len()..].iter().zip(axes) {
        line.unless_default(flag, axis.pad_after, axis.pad_before);
    }
    for (flag, axis) in ["--trans_output_pad_d", "-Y", "-X"][3 - axes.len()..].iter().zip(axes) {
        line.unless_default(flag, axis.output_padding, 0);
    }

    line.unless_default("--spatial_dim", axes.len(), 2).placement("in", x).placement("fil", w).placement("out", y);
    line.flag(dialect.mode, if settings.transposed { "trans" } else { "conv" }).flag("-g", settings.groups);
    line.unless_default("--out_type", output.dtype(), default_output_type(input, false));
    if settings.pass != Pass::BackwardWeights {
        line.unless_default("--weight_type", w.dtype(), input);
    }
    line.unless_default(dialect.math_type, u8::from(!settings.allow_tf32), 1);
    line.switch("--packed_weights", settings.packed_weights);
    line.unless_default("--winograd", u8::from(settings.allow_winograd), winograd as u8);
    let prologue = problem.prologue();
    for Operand { name, desc, .. } in prologue.operands() {
        line.flag(format_args!("--{name}"), tensor_value(&desc, input));
    }
    line.unless_default("--input_activation", prologue.activation, Mode::Identity);
    let list = problem.post_ops();
    let spell_out = !list.is_usual() || settings.pass != Pass::Forward;
    post_ops::print_with(&mut line, list, output.dtype(), spell_out, |desc, usual| {
        epilogue_tensor(desc, usual, &output)
    });
    line.scalars(scalars, &problem.scalars());
    line
}

/// `channel`, `full` or `LENGTHS,STRIDES`, then the type and the alignment where they are not the defaults.
fn epilogue_tensor(desc: &TensorDesc, usual: DType, y: &TensorDesc) -> String {
    let channels = y.shape()[1];
    let mut text = match desc.broadcast_strides()[1] {
        1 if desc.shape()[1] == channels && desc.len() == channels => "channel".into(),
        _ if desc.shape() == y.shape() && desc.strides() == y.strides() => "full".into(),
        _ => format!("{},{}", Dims(desc.shape()), Dims(desc.strides())),
    };
    if desc.dtype() != usual {
        text += &format!(",{}", desc.dtype());
    }
    if desc.alignment() != VECTOR_BYTES {
        text += &format!(",align{}", desc.alignment());
    }
    text
}

/// The driver only has a bias gradient as part of a convolution, so this is a pointwise one whose output is dy.
pub fn print_bias_gradient(problem: &BiasGradient, tensors: &Tensors, scalars: &Scalars) -> String {
    #[cfg(feature = "gemm")]
    if problem.settings().is_linear {
        return crate::bases::linear::print_bias_gradient(problem, tensors, scalars);
    }
    let dy = &tensors["dy"];
    let shape = dy.shape();
    let mut line = Line::new("conv", dy.dtype());
    line.flag("-n", shape[0]).flag("-c", 1).flag("-k", shape[1]).unless_default("--spatial_dim", shape.len() - 2, 2);
    for (length, (image, filter)) in shape[2..].iter().rev().zip([("-W", "-x"), ("-H", "-y"), ("--in_d", "--fil_d")]) {
        line.flag(image, length).flag(filter, 1);
    }
    line.placement("out", dy).unless_default("--out_type", tensors["db"].dtype(), dy.dtype());
    line.scalars(scalars, &problem.scalars()).flag("--only_bias_gradient", 1).finish()
}
