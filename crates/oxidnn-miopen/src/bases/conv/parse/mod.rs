//! From the flags of `conv` to a job.

mod flags;
mod formats;
pub mod layer;
mod logger;
mod output;

use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_matmul::bias_gradient::BiasGradient;
use oxidnn_matmul::conv::{ConvProblem, Pass};
use oxidnn_matmul::conv_formats::ConvFormats;
use oxidnn_matmul::post_ops::PostOps;
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::prologue::{self, Prologue};

use self::flags::{FILES, MIOPEN, OURS};
use self::formats::formats;
use self::layer::{SHAPE, geometry, layer};
use self::logger::from_logger;
use self::output::{BiasLines, ConvLines, label};
use super::print::{CONV, Winograd, add_formats, layer_line, pass_bit};
use crate::Result;
use crate::bases::post_ops::parse::{self as post_ops, post_ops, written_type};
use crate::driver::{Base, EdgeCases, Flags, Job, Step, Syntax};

pub const BASE: Base = Base {
    name: "conv",
    about: "Convolution and its gradients",
    syntax: Syntax::Coded(&[SHAPE, MIOPEN, OURS, post_ops::FLAGS, post_ops::WEIGHT_TYPE], build),
    edge_cases: &[
        EdgeCases {
            op: "conv",
            empty: &[
                "conv -n 0 -c 8 -H 5 -W 5 -k 8",
                "convfp16 -n 0 -c 64 -H 8 -W 8 -k 64 -I NHWC -f NHWC -O NHWC --beta 2",
            ],
            huge: &[
                "convbfp16 -n 129 -c 64 -H 512 -W 512 -k 64 -y 3 -x 3 -p 1 -q 1 -I NHWC -f NHWC -O NHWC -F 2",
                "convbfp16 -n 129 -c 64 -H 512 -W 512 -k 8 -y 1 -x 1 -u 8 -v 8 -I NHWC -f NHWC -O NHWC -F 4",
                "convbfp16 -n 129 -c 64 -H 512 -W 512 -k 64 -g 64 -y 3 -x 3 -p 1 -q 1 -I NHWC -f NHWC -O NHWC -F 1",
            ],
        },
        EdgeCases {
            op: "conv_formats",
            empty: &["conv -n 0 -c 8 -H 5 -W 5 -k 8 -Z 1 -L 4 -R fp8"],
            huge: &["convbfp16 -n 129 -c 64 -H 512 -W 512 -k 8 -y 1 -x 1 -u 8 -v 8 -Z 1 -L 8 -F 1"],
        },
        EdgeCases {
            op: "bias_gradient",
            empty: &["conv -n 0 --only_bias_gradient 1"],
            huge: &["convbfp16 -n 129 -c 1 -H 512 -W 512 -k 64 -y 1 -x 1 --only_bias_gradient 1"],
        },
    ],
    from_logger,
};

fn prologue(flags: &Flags, x: &TensorDesc) -> Result<Prologue> {
    let vector = |flag: &str| {
        let text = flags.text(flag).replacen("channel", &x.shape()[1].to_string(), 1);
        (!text.is_empty()).then(|| flags.parse_tensor(flag, &text, x.dtype())).transpose()
    };
    let [scale, bias] = prologue::TENSORS.map(vector);
    Ok(Prologue { vectors: [scale?, bias?], activation: flags.named("input_activation")?.unwrap_or(Mode::Identity) })
}

fn build(flags: &Flags) -> Result<Job> {
    let formats = formats(flags)?;
    if !(-1..=1).contains(&flags.integer("math_type")) {
        return Err(flags.refuse("math_type", "-1, 0 or 1"));
    }
    let geometry = geometry(flags)?;
    let written = written_type(flags)?;
    let asked = flags.within("forw", 0..=7)? as u32;
    let only_bias = flags.is_on("only_bias_gradient");
    let int8 = flags.dtype == DType::I8;
    let all = if flags.dtype.is_fp8() { 1 } else { 7 };
    let mask = if only_bias { 0 } else { (if asked == 0 { all } else { asked }) & if int8 { 1 } else { 7 } };
    let mut job = Job {
        closing_line: (int8 && asked != 1).then_some("Int8 Backward Convolution is not supported"),
        ..Default::default()
    };

    // The canonical line is that of the first pass: only the forward one has settings of its own.
    let problem = |pass: Pass| -> Result<ConvProblem> {
        let layer = layer(flags, &geometry, pass, written, formats)?;
        let packed = pass != Pass::BackwardWeights && flags.is_on("packed_weights")
            || pass == Pass::Forward && flags.switches.prepack;
        // The post-ops belong to the forward pass, unless they are listed for the data gradient alone.
        let has_post_ops = pass == Pass::Forward || (mask == pass_bit(Pass::BackwardData) && flags.given("post_ops"));
        let list = if has_post_ops { post_ops(flags, &layer.tensors()[pass.written()], 1)? } else { PostOps::NONE };
        let prologue = if pass == Pass::Forward { prologue(flags, &layer.tensors()[0])? } else { Prologue::NONE };
        Ok(ConvProblem::new(layer, pass, list, packed)?.with_prologue(prologue)?)
    };
    let passes: Vec<_> = Pass::ALL.iter().copied().filter(|pass| mask & pass_bit(*pass) != 0).collect();
    for &pass in &passes {
        let problem = problem(pass)?;
        let lines = ConvLines::new(&problem, pass, flags);
        let case = ConvFormats::case(problem, formats)?;
        job.steps.push(Step::new(pass.name(), case, lines).with_scalars(flags)?.with_files(flags, FILES)?);
    }
    let first = problem(passes.first().copied().unwrap_or(Pass::Forward))?;
    let with_bias_gradient = only_bias || (flags.is_on("bias") && mask & 6 != 0);
    if with_bias_gradient {
        if formats[2].layout.is_some() {
            return Err(flags.refuse("out_layout", "a plain layout if there is a bias gradient"));
        }
        let dy = flags.placed("out", flags.dtype, first.layer().y().shape())?;
        let case = Case::new(BiasGradient::new(&dy, &TensorDesc::new(written, &dy.shape()[1..2])?)?);
        job.steps.push(Step::new("backward_bias", case, BiasLines).with_scalars(flags)?.with_files(flags, FILES)?);
    }

    job.command = match job.steps.first() {
        Some(step) if only_bias => step.command(),
        step => {
            let scalars = step.map(|step| step.case.scalars).unwrap_or_default();
            let mut line = layer_line(&first, &scalars, &CONV, Winograd::OffByDefault);
            add_formats(&mut line, formats);
            line.switch("-b", with_bias_gradient).flag("-F", if mask == 0 { asked } else { mask % 7 });
            format!("MIOpenDriver {}", line.finish())
        }
    };
    job.label = label(first.layer(), flags);
    Ok(job)
}
