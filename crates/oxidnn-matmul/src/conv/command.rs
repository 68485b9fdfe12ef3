//! A problem as a driver line.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_core::tensor::{DType, Dims, TensorDesc, VECTOR_BYTES};

use super::{AxisGeometry, ConvProblem, Layer};
use oxidnn_ops::pointwise::activation::Mode;
use oxidnn_ops::spelling::Line;

impl ConvProblem {
    /// Every flag but the choice of passes. MIOpen's own come in the order of its logger.
    pub fn line(&self, scalars: &Scalars) -> Line {
        let Layer { x, w, y, groups, transposed, allow_tf32, .. } = &self.layer;
        let dtypes = self.tensors().map(|(_, desc)| desc.dtype());
        let input = dtypes[(self.pass.written() + 1) % 3];
        let output = dtypes[self.pass.written()];
        let axes = self.layer.axes();
        let named = |names: [&'static str; 3]| names.into_iter().skip(3 - axes.len());

        let mut line = Line::new("conv", input);
        let lengths = |line: &mut Line, names, desc: &TensorDesc| {
            named(names).zip(&desc.shape()[2..]).for_each(|(name, length)| _ = line.flag(name, length));
        };
        lengths(line.flag("-n", x.shape()[0]).flag("-c", x.shape()[1]), ["--in_d", "-H", "-W"], x);
        lengths(line.flag("-k", y.shape()[1]), ["--fil_d", "-y", "-x"], w);
        let mut settings = |names, value: fn(&AxisGeometry) -> Option<usize>| {
            named(names)
                .zip(axes)
                .filter_map(|(name, axis)| Some((name, value(axis)?)))
                .for_each(|(name, value)| _ = line.flag(name, value));
        };
        settings(["--pad_d", "-p", "-q"], |axis| Some(axis.pad_before));
        settings(["--conv_stride_d", "-u", "-v"], |axis| Some(axis.stride));
        settings(["--dilation_d", "-l", "-j"], |axis| Some(axis.dilation));
        settings(["--pad_end_d", "--pad_end_h", "--pad_end_w"], |axis| {
            Some(axis.pad_after).filter(|&pad| pad != axis.pad_before)
        });
        settings(["--trans_output_pad_d", "-Y", "-X"], |axis| Some(axis.output_padding).filter(|&pad| pad != 0));

        line.unless_default("--spatial_dim", axes.len(), 2).placement("in", x).placement("fil", w).placement("out", y);
        line.flag("-m", if *transposed { "trans" } else { "conv" }).flag("-g", groups);
        line.unless_default("--out_type", output, if input == DType::I8 { DType::I32 } else { input });
        line.unless_default("-M", u8::from(!allow_tf32), 1).unless_default(
            "--packed_weights",
            u8::from(self.packed_weights),
            0,
        );
        line.unless_default("--winograd", u8::from(self.layer.allow_winograd), 0);
        for (name, desc) in self.epilogue.tensors() {
            if let Some(desc) = desc {
                line.flag(format_args!("--epilogue_{name}"), epilogue_tensor(&desc, y));
            }
        }
        line.unless_default("--activation", self.epilogue.activation, Mode::Identity).scalars(scalars, &self.scalars());
        line
    }

    /// The same problem with Winograd's method allowed.
    pub(crate) fn with_winograd(&self) -> Self {
        let mut problem = self.clone();
        problem.layer.allow_winograd = true;
        problem
    }
}

/// A problem's line as tuning databases of the first release have it, given its line `with_winograd`. There no flag
/// meant that Winograd's method was allowed, and `--winograd 0` that it was not.
pub(crate) fn first_release_line(with_winograd: &str, is_allowed: bool) -> String {
    with_winograd.replace(" --winograd 1", if is_allowed { "" } else { " --winograd 0" })
}

/// `channel`, `full` or `LENGTHS,STRIDES`, then the type and the alignment where they are not the defaults.
fn epilogue_tensor(desc: &TensorDesc, y: &TensorDesc) -> String {
    let channels = y.shape()[1];
    let mut text = match desc.broadcast_strides()[1] {
        1 if desc.shape()[1] == channels && desc.len() == channels => "channel".into(),
        _ if desc.shape() == y.shape() && desc.strides() == y.strides() => "full".into(),
        _ => format!("{},{}", Dims(desc.shape()), Dims(desc.strides())),
    };
    if desc.dtype() != y.dtype() {
        text += &format!(",{}", desc.dtype());
    }
    if desc.alignment() != VECTOR_BYTES {
        text += &format!(",align{}", desc.alignment());
    }
    text
}
