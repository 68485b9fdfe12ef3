//! `conv`.

use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, Dims, TensorDesc};
use oxidnn_matmul::bias_gradient::BiasGradient;
use oxidnn_matmul::conv::{ConvProblem, Epilogue, Layer, Pass};
use oxidnn_ops::pointwise::activation::{Mode, PARAMETERS};

use super::conv_layer::{SHAPE, geometry, layer};
use super::conv_lines::{BiasLines, ConvLines};
use crate::Result;
use crate::driver::{Base, Flag, Flags, Job, Step, float, integer, text};

pub const BASE: Base =
    Base { name: "conv", about: "Convolution and its gradients", flags: &[SHAPE, MIOPEN, OURS], build, from_logger };

const MIOPEN: &[Flag] = &[
    integer("forw", 'F', "0", "The passes, added up: 1 forward, 2 data gradient, 4 weight gradient; 0 is all"),
    text("mode", 'm', "conv", "conv or trans"),
    integer("trans_output_pad_d", '%', "0", "With trans: output padding along the depth"),
    integer("trans_output_pad_h", 'Y', "0", "With trans: output padding along the height"),
    integer("trans_output_pad_w", 'X', "0", "With trans: output padding along the width"),
    integer("bias", 'b', "0", "1: add a bias going forward, and compute its gradient going backward"),
    text(
        "solution",
        'S',
        "-1",
        "Force a solver by its name, its id or NAME:CONFIGURATION; 0 lists them and takes the best estimate",
    ),
    integer("search", 's', "0", "1: as --tune"),
    integer("math_type", 'M', "-1", "0: as --tf32; 1 or -1: exact fp32"),
    text("in_data", 'd', "", "A file with the input"),
    text("weights", 'e', "", "A file with the filter"),
    text("in_bias", 'a', "", "A file with the bias"),
    text("dout_data", 'D', "", "A file with the output's gradient"),
    integer("dump_output", 'o', "0", "1: write the tensors to dump_*.bin"),
    integer("tensor_vect", 'Z', "0", "Must be 0: vector layouts are not supported"),
    integer("vector_length", 'L', "1", "Must be 1"),
    text("in_cast_type", 'U', "-1", "Must be -1 or the data's type: casts are not supported"),
    text("wei_cast_type", 'R', "-1", "Likewise"),
    text("out_cast_type", 'T', "-1", "Likewise"),
    integer("gpualloc", 'G', "0", "inputs are always made on the device").idle(),
    text("verification_cache", 'C', "", "reference results are not stored").idle(),
    integer("printconv", 'P', "1", "the output is always the same").idle(),
    integer("init_output_nan", 'N', "0", "outputs always start as NaN").idle(),
    integer("tuning_policy", '&', "0", "use -s 1 or --tune").idle(),
    integer("gpubuffer_check", '~', "0", "verification always checks guard bands").idle(),
    integer("use_hip_graph", 'J', "0", "GPU times always come from a graph").idle(),
];

const OURS: &[Flag] = &[
    text("out_type", ' ', "", "The type of the tensor that a pass writes: fp32 for 16-bit or int8 inputs"),
    float("alpha", ' ', "1", "Multiplies the result"),
    float("beta", ' ', "0", "Adds this multiple of the old output"),
    text(
        "epilogue_scale",
        ' ',
        "",
        "Multiplies forward sums: channel, position, full or LENGTHS,STRIDES; then ,TYPE and ,alignN if need be",
    ),
    text("epilogue_bias", ' ', "", "Is added to forward sums; likewise"),
    text("epilogue_residual", ' ', "", "Is added times --residual_scale; likewise"),
    float("residual_scale", ' ', "1", "Multiplies the residual"),
    text("activation", ' ', "identity", "Ends the forward pass: relu, gelu, silu and so on"),
    float("activation_alpha", ' ', "", "The activation's first parameter"),
    float("activation_beta", ' ', "", "Its second"),
    float("activation_gamma", ' ', "", "Its third"),
    integer("packed_weights", ' ', "0", "1: as --prepack, for the data gradient too"),
    integer("only_bias_gradient", ' ', "0", "1: compute the bias gradient and no other pass"),
];

/// Each operand, the flag that names its file, and the name of its dump.
const FILES: &[(&str, &str, &str)] = &[
    ("x", "in_data", "in"),
    ("w", "weights", "wei"),
    ("bias", "in_bias", "bias"),
    ("dy", "dout_data", "dout"),
    ("y", "", "fwd_out"),
    ("dx", "", "bwd_din"),
    ("dw", "", "bwd_dwei"),
    ("db", "", "bwd_db"),
];

/// The logger prints a transposed convolution's `-k` for one group, and the driver reads it as the total.
fn from_logger(words: &mut [String]) -> Vec<String> {
    let place =
        |flag: &str| words.iter().rposition(|word| word == flag).map(|at| at + 1).filter(|&at| at < words.len());
    let number = |flag| place(flag).and_then(|at| words[at].parse::<u64>().ok());
    let mut notices = vec!["MIOpen does not log a convolution's strides, alpha or beta, and logs fp8 and fp64 as fp32: such lines run packed, with alpha 1 and beta 0, in the type that they name".to_owned()];
    if place("-m").is_none_or(|at| words[at] != "trans") {
        return notices;
    }
    if ["-u", "-v", "--conv_stride_d"].iter().any(|flag| number(flag) > Some(1)) {
        notices.push(
            "MIOpen does not log a transposed convolution's output padding: 0 is assumed (add -Y and -X to set it)"
                .into(),
        );
    }
    if let (Some(at), Some(filters), Some(groups @ 2..)) = (place("-k"), number("-k"), number("-g")) {
        words[at] = filters.saturating_mul(groups).to_string();
        notices.push(format!(
            "MIOpen logs a transposed convolution's -k for one group: -k {filters} with -g {groups} is run as -k {}",
            words[at]
        ));
    }
    notices
}

fn refuse_unsupported(flags: &Flags) -> Result<()> {
    for (flag, plain) in [("tensor_vect", 0), ("vector_length", 1)] {
        if flags.integer(flag) != plain {
            return Err(flags.refuse(flag, format_args!("{plain} (vector layouts are not supported)")));
        }
    }
    let is_cast = |flag: &&str| !["-1", flags.dtype.name()].contains(&flags.text(flag));
    match ["in_cast_type", "wei_cast_type", "out_cast_type"].into_iter().find(is_cast) {
        Some(flag) => Err(flags.refuse(flag, "-1 (casts to fp8 and other types are not supported)")),
        None => Ok(()),
    }
}

/// A tensor of the epilogue, spelled as its flag's help says.
fn epilogue_tensor(flags: &Flags, flag: &str, spelling: &str, y: &TensorDesc) -> Result<Option<TensorDesc>> {
    let mut parts = spelling.split(',');
    let mut desc = match parts.next().unwrap_or("") {
        "" => return Ok(None),
        "channel" => TensorDesc::new(y.dtype(), &y.shape()[1..2])?,
        "position" => TensorDesc::packed(y.dtype(), &[&[1], &y.shape()[1..]].concat(), y.layout())?,
        "full" => y.aligned_to(0),
        lengths => TensorDesc::strided(
            y.dtype(),
            &flags.lengths(flag, lengths)?,
            &flags.lengths(flag, parts.next().unwrap_or(""))?,
        )?,
    };
    let mut alignment = 0;
    for part in parts {
        match part.strip_prefix("align").map(str::parse) {
            Some(bytes) => alignment = bytes.map_err(|_| flags.refuse(flag, "followed by a number after align"))?,
            None => desc = desc.with_dtype(part.parse()?)?,
        }
    }
    Ok(Some(desc.aligned_to(alignment)))
}

fn epilogue(flags: &Flags, y: &TensorDesc) -> Result<Epilogue> {
    let tensor =
        |flag, otherwise| epilogue_tensor(flags, flag, if flags.given(flag) { flags.text(flag) } else { otherwise }, y);
    let activation = flags.named("activation")?.unwrap_or(Mode::Identity);
    if let Some(spare) = PARAMETERS[activation.defaults().len()..].iter().find(|name| flags.given(name)) {
        flags.notice(format!("--{spare} has no effect on the activation {activation}"));
    }
    let bias = tensor("epilogue_bias", if flags.is_on("bias") { "channel" } else { "" })?;
    Ok(Epilogue { scale: tensor("epilogue_scale", "")?, bias, residual: tensor("epilogue_residual", "")?, activation })
}

/// The type that the passes write.
fn written_type(flags: &Flags) -> Result<DType> {
    let shaping = ["alpha", "beta", "epilogue_scale", "epilogue_bias", "epilogue_residual", "activation"];
    let shaped = flags.is_on("bias") || shaping.iter().any(|flag| flags.given(flag));
    match flags.named("out_type")? {
        Some(DType::I32) if shaped => {
            Err(flags.refuse("out_type", "fp32 where there is a bias, alpha, beta or an epilogue"))
        }
        Some(dtype) => Ok(dtype),
        None if flags.dtype == DType::I8 => Ok(if shaped { DType::F32 } else { DType::I32 }),
        None => Ok(flags.dtype),
    }
}

fn build(flags: &Flags) -> Result<Job> {
    refuse_unsupported(flags)?;
    if !(-1..=1).contains(&flags.integer("math_type")) {
        return Err(flags.refuse("math_type", "-1, 0 or 1"));
    }
    let geometry = geometry(flags)?;
    let written = written_type(flags)?;
    let asked = flags.within("forw", 0..=7)? as u32;
    let only_bias = flags.is_on("only_bias_gradient");
    let int8 = flags.dtype == DType::I8;
    let mask = if only_bias { 0 } else { (if asked == 0 { 7 } else { asked }) & if int8 { 1 } else { 7 } };
    let mut job = Job {
        closing_line: (int8 && asked != 1).then_some("Int8 Backward Convolution is not supported"),
        ..Default::default()
    };

    // The canonical line is that of the first pass: only the forward one has settings of its own.
    let problem = |pass: Pass| -> Result<ConvProblem> {
        let layer = layer(flags, &geometry, pass, written)?;
        let packed = pass != Pass::BackwardWeights && flags.is_on("packed_weights")
            || pass == Pass::Forward && flags.switches.prepack;
        Ok(ConvProblem::new(
            layer,
            pass,
            if pass == Pass::Forward { epilogue(flags, layer.y())? } else { Epilogue::NONE },
            packed,
        )?)
    };
    let passes: Vec<_> = Pass::ALL.iter().copied().filter(|pass| mask & pass.bit() != 0).collect();
    for &pass in &passes {
        let problem = problem(pass)?;
        let lines = ConvLines::new(&problem, pass, flags);
        job.steps
            .push(Step::new(pass.name(), Case::new(problem), lines).with_scalars(flags)?.with_files(flags, FILES)?);
    }
    let first = problem(passes.first().copied().unwrap_or(Pass::Forward))?;
    let with_bias_gradient = only_bias || (flags.is_on("bias") && mask & 6 != 0);
    if with_bias_gradient {
        let dy = flags.placed("out", flags.dtype, first.layer().y().shape())?;
        let case = Case::new(BiasGradient::new(&dy, &TensorDesc::new(written, &dy.shape()[1..2])?)?);
        job.steps.push(Step::new("backward_bias", case, BiasLines).with_scalars(flags)?.with_files(flags, FILES)?);
    }

    job.command = match job.steps.first() {
        Some(step) if only_bias => step.case.command(),
        step => {
            let mut line = first.line(&step.map(|step| step.case.scalars).unwrap_or_default());
            format!(
                "MIOpenDriver {}",
                line.unless_default("-b", u8::from(with_bias_gradient), 0)
                    .flag("-F", if mask == 0 { asked } else { mask % 7 })
                    .finish()
            )
        }
    };
    job.label = label(first.layer(), flags);
    Ok(job)
}

fn label(layer: &Layer, flags: &Flags) -> String {
    let mut label = format!(
        "{} {} {} k{} f{}",
        flags.text("mode"),
        flags.dtype,
        Dims(layer.x().shape()),
        layer.y().shape()[1],
        Dims(&layer.w().shape()[2..])
    );
    let (strides, dilations): (Vec<_>, Vec<_>) = layer.axes().iter().map(|axis| (axis.stride, axis.dilation)).unzip();
    for (letter, mut values) in
        [('s', strides), ('d', dilations), ('g', vec![flags.integer("group_count").max(1) as usize])]
    {
        if values.iter().all(|&value| value == values[0]) {
            values.truncate(1);
        }
        if values != [1] {
            label += &format!(" {letter}{}", Dims(&values));
        }
    }
    format!("{label} {}", flags.text("in_layout").to_uppercase()).trim_end().into()
}
