//! `ctc`.

use oxidnn_core::plan::Scalars;
use oxidnn_core::tensor::DType;
use oxidnn_ops::losses::ctc::{Ctc, Settings};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::Line;

pub fn print(problem: &Ctc, tensors: &Tensors, _: &Scalars) -> String {
    let Settings { gradient, longest, blank, input, infeasible } = problem.settings();
    let dtype = tensors["x"].dtype();
    let mut line = Line::new("ctc", dtype);
    line.tensor("--input", &tensors["x"], dtype).tensor("--output", &tensors["y"], dtype);
    line.optional_tensor("--dinput", tensors.exactly("dx"), dtype).unless_default("--gradient", u8::from(gradient), 1);
    for name in ["labels", "label_lengths", "input_lengths"] {
        line.tensor(format_args!("--{name}"), &tensors[name], DType::I32);
    }
    line.flag("--longest", longest).flag("-b", blank).flag("-m", input as u8).flag("--infeasible", infeasible).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_core::tensor::{DType, TensorDesc};
    use oxidnn_ops::losses::ctc::{Ctc, CtcInput, Infeasible, Setup};

    use crate::Result;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, Syntax, integer, text};
    use crate::wording::Wording;

    pub const BASE: Base = Base {
        name: "ctc",
        about: "The CTC loss and its gradient",
        syntax: Syntax::Coded(&[FLAGS], build),
        edge_cases: &[EdgeCases {
            op: "ctc",
            empty: &["ctc -n 0", "ctc -n 2 -k 0 -l 0"],
            huge: &["ctcbfp16 --input 256x257x32768 --labels 257x8 --longest 8 -m 0 --infeasible zero"],
        }],
        from_logger: |_| Vec::new(),
    };

    const FLAGS: &[Flag] = &[
        integer("forw", 'F', "1", "one pass gives the loss and its gradient").ignored(),
        integer("batchsize", 'n', "4", "Samples"),
        text("input_len", 'k', "20", "Each sample's steps, joined by commas; the last repeats"),
        text("label_len", 'l', "5", "Each sample's labels, likewise"),
        integer("num_class", 'c', "9", "Classes, the blank not counted"),
        integer("blank_label_id", 'b', "0", "The blank's class"),
        integer("apply_softmax_layer", 'm', "1", "1: the input holds logits, 0: log probabilities"),
        integer("ctcalgo", 'a', "0", "results always repeat").ignored(),
        integer("verify_path", 'v', "1", "there is one reference").ignored(),
        integer("dump_output", 'o', "0", "1: write the tensors to dump_*.bin"),
        text("infeasible", ' ', "error", "What labels that cannot be aligned give: error, infinite or zero"),
        integer("gradient", ' ', "1", "0: only the loss"),
        text("input", ' ', "", "LENGTHS[,STRIDES][,alignN] in place of -n, -k and -c; the lengths are then random"),
        integer("longest", ' ', "", "The most labels that a sample may have [default: from -l]"),
        text("labels", ' ', "", "Their tensor, padded or as one vector [default: one vector of int32]"),
        text("label_lengths", ' ', "", "The tensor of their counts"),
        text("input_lengths", ' ', "", "The tensor of the steps"),
        text("output", ' ', "", "The tensor of the losses"),
        text("dinput", ' ', "", "The tensor of the gradient"),
    ];

    const WORDING: Wording = Wording {
        name: "CTC",
        timing: &["GPU Kernel Time Forward Conv. Elapsed: {ms} ms (average)"],
        success: "CTC loss Verifies on CPU and GPU\nCTC gradient Verifies on CPU and GPU",
    };

    /// A length for each sample.
    fn lengths(flags: &Flags, flag: &str, samples: usize) -> Result<Vec<usize>> {
        let lengths = flags.list_of(flag, samples)?;
        if lengths.iter().any(|&length| length >= 1 << 28) {
            Err(flags.refuse(flag, "below 2^28"))
        } else {
            Ok(lengths)
        }
    }

    fn build(flags: &Flags) -> Result<Job> {
        let samples = flags.within("batchsize", 0..=1 << 20)?;
        let steps = lengths(flags, "input_len", samples)?;
        let counts = lengths(flags, "label_len", samples)?;
        let largest = |lengths: &[usize]| lengths.iter().copied().max().unwrap_or(0);
        let x =
            flags.tensor_or("input", flags.dtype, &[largest(&steps), samples, flags.at_least("num_class", 0)? + 1])?;
        let each = x.shape().get(1..2).unwrap_or_default();
        let infeasible = flags.named("infeasible")?.unwrap_or(Infeasible::Error);
        let setup = Setup {
            x,
            labels: flags.tensor_or("labels", DType::I32, &[counts.iter().sum()])?,
            label_lengths: flags.tensor_or("label_lengths", DType::I32, each)?,
            input_lengths: flags.tensor_or("input_lengths", DType::I32, each)?,
            y: flags.tensor_or("output", flags.dtype, each)?,
            dx: flags.is_on("gradient").then(|| flags.tensor_or("dinput", flags.dtype, x.shape())).transpose()?,
            longest: if flags.given("longest") { flags.at_least("longest", 0)? } else { largest(&counts) },
            blank: flags.at_least("blank_label_id", 0)?,
            input: CtcInput::ALL[flags.within("apply_softmax_layer", 0..=1)?],
            infeasible,
        };
        let step = WORDING.step(flags, true, Ctc::new(setup)?)?;
        let mut job = Job::from_steps(vec![
            step.with_files(flags, &[("x", "", "in"), ("y", "", "loss"), ("dx", "", "gradients")])?,
        ]);
        if flags.given("input") && !flags.given("input_len") {
            return Ok(job);
        }

        if infeasible == Infeasible::Error && counts.iter().zip(&steps).any(|(labels, steps)| labels > steps) {
            return Err(
                flags.refuse("label_len", "at most each sample's --input_len, unless --infeasible is infinite or zero")
            );
        }
        let lists = [("input_lengths", setup.input_lengths, steps), ("label_lengths", setup.label_lengths, counts)];
        for (name, desc, lengths) in lists {
            if desc != TensorDesc::new(DType::I32, &[samples])? {
                return Err(flags.refuse(name, "a packed vector of -n int32 values if lengths are listed"));
            }
            let bytes = move || lengths.iter().flat_map(|&length| (length as i32).to_ne_bytes()).collect();
            job.steps[0].data.push((name, Box::new(bytes)));
        }
        job.command += &format!(" -n {samples} -k {} -l {}", flags.text("input_len"), flags.text("label_len"));
        Ok(job)
    }
}
