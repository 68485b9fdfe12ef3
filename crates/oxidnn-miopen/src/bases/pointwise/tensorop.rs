//! `tensorop`.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_ops::pointwise::tensor_op::TensorOp;
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::{Line, suffix_type};

pub fn print(problem: &TensorOp, tensors: &Tensors, scalars: &Scalars) -> String {
    let kind = problem.settings().kind;
    let [a, c] = kind.names();
    let [a, b] = [a, "b"].map(|name| tensors.exactly(name));
    let c = &tensors[c];
    let usual = suffix_type(c.dtype());
    let mut line = Line::new("tensorop", usual);
    line.nchw(c).unless_default("--out_type", c.dtype(), usual).flag("-o", kind as usize);
    line.optional_tensor("--a", a.filter(|a| a != c), usual).optional_tensor("--b", b.filter(|b| b != c), usual);
    let defaults = problem.scalars();
    for (name, flag) in [("value", "-v"), ("alpha", "-A"), ("alpha1", "-A"), ("alpha2", "-B"), ("beta", "-G")] {
        if let Some((value, default)) = scalars.get(name).zip(defaults.get(name)) {
            line.unless_default(flag, value, default);
        }
    }
    line.switch("--in_place", a.is_none() && b.is_some()).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_ops::pointwise::tensor_op::{Kind, TensorOp};

    use crate::Result;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, NCHW, Syntax, float, integer, placement, text};
    use crate::wording::Wording;

    pub const BASE: Base = Base {
        name: "tensorop",
        about: "Filling, scaling, combining and copying tensors",
        syntax: Syntax::Coded(&[FLAGS, NCHW, placement!("in")], build),
        edge_cases: &[EdgeCases {
            op: "tensor_op",
            empty: &["tensorop --shape 3x0 --b 3x1 -o 2"],
            huge: &["tensoropbfp16 --shape 524300x4096 --a 524300x1 --b 4096 -o 2"],
        }],
        from_logger: |_| {
            vec![
                "MIOpen does not log b's shape, and logs a transform as an add: b is taken to be like c (see --b)"
                    .into(),
            ]
        },
    };

    const FLAGS: &[Flag] = &[
        integer("batchsize", 'n', "64", "Batch size"),
        integer("forw", 'F', "1", "there is only one pass").ignored(),
        integer("tensor_op", 'o', "0", "0 set, 1 scale, 2 add, 3 mul, 4 min, 5 max, 6 transform, 7 sub, 8 div"),
        float("tensor_val", 'v', "1", "What to set or to scale by"),
        float("alpha1", 'A', "1", "Multiplies a"),
        float("alpha2", 'B', "1", "Multiplies b"),
        float("beta", 'G', "0", "Adds this multiple of the old c"),
        text("a", ' ', "", "The first input, as LENGTHS[,STRIDES|,LAYOUT][,TYPE][,alignN] [default: like c]"),
        text("b", ' ', "", "The second input, likewise"),
        text("out_type", ' ', "", "The type of c, if not that of the base"),
        integer("in_place", ' ', "0", "1: c is a"),
    ];

    const WORDING: Wording = Wording {
        name: "Tensor Op",
        timing: &[
            "GPU Kernel Min Time {name} Elapsed: {ms} ms",
            "GPU Kernel Avg Time {name} Elapsed: {ms} ms, for {iterations} iterations.",
            "stats: name, bytesRead, bytesWritten, GB/s, timeMs",
            "stats: tensor op, {read}, {written}, {GB/s}, {ms}",
        ],
        success: "{name} verifies on CPU and GPU",
    };

    fn build(flags: &Flags) -> Result<Job> {
        let kind = Kind::ALL[flags.within("tensor_op", 0..=Kind::ALL.len() - 1)?];
        let c = flags.placed("in", flags.named("out_type")?.unwrap_or(flags.dtype), flags.nchw()?.shape())?;
        let binary = ![Kind::Set, Kind::Scale, Kind::Transform].contains(&kind);
        let has_a = kind == Kind::Transform || (binary && !flags.is_on("in_place"));
        let a = flags.optional_tensor("a", flags.dtype)?.or(has_a.then_some(c));
        let b = flags.optional_tensor("b", flags.dtype)?.or(binary.then_some(c));
        let step = WORDING.step(flags, true, TensorOp::new(kind, a.as_ref(), b.as_ref(), &c)?)?;
        Ok(Job::from_steps(vec![step.with_renamed_scalars(flags, &[("value", "tensor_val"), ("alpha", "alpha1")])?]))
    }
}
