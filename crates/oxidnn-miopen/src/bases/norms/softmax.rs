//! `softmax`.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_ops::norms::softmax::{Settings, SoftmaxProblem};
use oxidnn_ops::registration::{Registered, Tensors};

use crate::line::Line;

pub fn print(problem: &SoftmaxProblem, tensors: &Tensors, scalars: &Scalars) -> String {
    let Settings { pass, axes, log } = problem.settings();
    let (input, y, output) = match pass.is_backward() {
        true => (&tensors["dy"], Some(&tensors["y"]), &tensors["dx"]),
        false => (&tensors["x"], None, &tensors["y"]),
    };
    let mut line = Line::new("softmax", input.dtype());
    line.nchw(input).flag("-a", 1 + u8::from(log));
    match (axes.start, axes.end) {
        (1, 2) => line.flag("-m", 1),
        (1, end) if end == input.rank() => line.flag("-m", 0),
        (start, end) => line.flag("--axis", start).unless_default("--axis_count", end - start, 1),
    };
    line.unless_like("--y", y, input).unless_like("--out", Some(output), input);
    line.scalars(scalars, &problem.scalars()).direction(pass).finish()
}

#[cfg(feature = "parser")]
pub mod parse {
    use oxidnn_ops::norms::softmax::SoftmaxProblem;

    use crate::Result;
    use crate::driver::{Base, EdgeCases, Flag, Flags, Job, NCHW, Syntax, float, integer, placement, text};
    use crate::wording::{PLAIN, WITH_ERROR, Wording};

    pub const BASE: Base = Base {
        name: "softmax",
        about: "Softmax and log-softmax",
        syntax: Syntax::Coded(&[FLAGS, NCHW, placement!("in")], build),
        edge_cases: &[EdgeCases {
            op: "softmax",
            empty: &["softmax --shape 0x5", "softmax --shape 5x0"],
            huge: &["softmaxbfp16 --shape 524300x4096 -F 1"],
        }],
        from_logger: |_| Vec::new(),
    };

    const FLAGS: &[Flag] = &[
        integer("forw", 'F', "0", "0: both directions, 1: forward, 2: backward"),
        integer("algorithm", 'a', "1", "0 or 1: softmax, 2: log-softmax"),
        integer("mode", 'm', "1", "0: over each sample, 1: over the channels"),
        float("alpha", 'A', "1", "Scales the result"),
        float("beta", 'B', "0", "Scales what the output held"),
        text("layout", 'L', "", "NCHW, NHWC or any other order of the axes"),
        integer("axis", ' ', "", "The axis to normalise over, in place of --mode"),
        integer("axis_count", ' ', "1", "How many axes from --axis on"),
        text("y", ' ', "", "The y that the gradient reads, as LENGTHS[,STRIDES][,TYPE]"),
        text("out", ' ', "", "The output, likewise"),
    ];

    const WORDING: Wording = Wording { name: "Softmax", timing: PLAIN, success: WITH_ERROR };

    fn build(flags: &Flags) -> Result<Job> {
        let x = flags.laid_out(flags.nchw()?)?;
        let log = flags.within("algorithm", 0..=2)? == 2;
        let axes = if flags.given("axis") {
            let first = flags.axis("axis", x.rank())?;
            first..first + flags.within("axis_count", 1..=x.rank() - first)?
        } else {
            1..[x.rank(), 2][flags.within("mode", 0..=1)?]
        };
        let y = flags.tensor_like("y", &x)?;
        let out = flags.tensor_like("out", &x)?;
        Job::both_ways(flags, |forward| {
            let problem = match forward {
                true => SoftmaxProblem::forward(&x, &out, axes.clone(), log),
                false => SoftmaxProblem::backward(&x, &y, &out, axes.clone(), log),
            };
            WORDING.step(flags, forward, problem?)
        })
    }
}
