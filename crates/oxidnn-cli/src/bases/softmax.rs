//! `softmax`.

use oxidnn_ops::norms::softmax::SoftmaxProblem;

use crate::Result;
use crate::driver::wording::{PLAIN, WITH_ERROR, Wording};
use crate::driver::{Base, Flag, Flags, Job, NCHW, float, integer, placement, text};

pub const BASE: Base = Base {
    name: "softmax",
    about: "Softmax and log-softmax",
    flags: &[FLAGS, NCHW, placement!("in")],
    build,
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
