//! `glu`.

use oxidnn_ops::pointwise::activation::Mode;
use oxidnn_ops::pointwise::glu::Glu;

use crate::Result;
use crate::driver::wording::{OK_ON_REFERENCE, PLAIN_GENERAL, Wording};
use crate::driver::{Base, Flag, Flags, Job, float, integer, placement, text};

pub const BASE: Base = Base {
    name: "glu",
    about: "A gated linear unit and its gradient",
    flags: &[FLAGS, placement!("in"), placement!("out"), placement!("din")],
    build,
    from_logger: |_| Vec::new(),
};

const FLAGS: &[Flag] = &[
    integer("forw", 'F', "1", "0: both passes; 1: forward; 2: backward"),
    text("dim_lengths", 'D', "256x512", "The input's lengths, joined by x"),
    integer("dim_to_split", 'R', "0", "The axis to halve; a negative one counts from the end"),
    text("gate", ' ', "sigmoid", "The activation of the second half: silu for SwiGLU, gelu for GeGLU, or any other"),
    float("activation_alpha", ' ', "", "The gate's first parameter"),
    float("activation_beta", ' ', "", "Its second"),
    float("activation_gamma", ' ', "", "Its third"),
];

const WORDING: Wording = Wording { name: "GLU", timing: PLAIN_GENERAL, success: OK_ON_REFERENCE };

fn build(flags: &Flags) -> Result<Job> {
    let x = flags.placed_tensor("dim_lengths", "in")?;
    let axis = flags.axis("dim_to_split", x.rank())?;
    let gate = flags.named("gate")?.unwrap_or(Mode::Sigmoid);
    let y = flags.placed("out", x.dtype(), &Glu::output_shape(&x, axis)?)?;
    let dx = flags.placed("din", x.dtype(), x.shape())?;
    Job::both_ways(flags, |forward| {
        WORDING.step(flags, forward, Glu::new(gate, axis, &x, &y, (!forward).then_some(&dx))?)
    })
}
