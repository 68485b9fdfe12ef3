//! `lrn`.

use oxidnn_ops::norms::lrn::{Lrn, LrnMode};

use crate::Result;
use crate::driver::wording::{PLAIN, WITH_ERROR, Wording};
use crate::driver::{Base, Flag, Flags, Job, NCHW, float, integer, placement, text};

pub const BASE: Base = Base {
    name: "lrn",
    about: "Local response normalisation and its gradient",
    flags: &[FLAGS, NCHW, placement!("in"), placement!("out"), placement!("dout"), placement!("din")],
    build,
    from_logger: |_| Vec::new(),
};

const FLAGS: &[Flag] = &[
    integer("forw", 'F', "0", "0 both passes, 1 forward, 2 backward"),
    text("mode", 'm', "within", "within or cross; MIOpen logs them as 0 and 1"),
    integer("lrnN", 'N', "5", "The window's size"),
    float("alpha", 'A', "0.001", "Multiplies the mean of the squares"),
    float("beta", 'B', "0.75", "The exponent"),
    float("lrnK", 'K', "1", "Is added to that"),
    integer("printconv", 'P', "1", "the output is always the same").idle(),
];

const WORDING: Wording = Wording { name: "LRN", timing: PLAIN, success: WITH_ERROR };

fn build(flags: &Flags) -> Result<Job> {
    let mode = match flags.text("mode") {
        "0" | "1" => LrnMode::ALL[flags.within("mode", 0..=1)?],
        _ => flags.named("mode")?.unwrap_or(LrnMode::WithinChannel),
    };
    let x = flags.nchw()?;
    let placed = |tensor| flags.placed(tensor, flags.dtype, x.shape());
    Job::both_ways(flags, |forward| {
        let (dy, result) = if forward { (None, placed("out")?) } else { (Some(placed("dout")?), placed("din")?) };
        let mut step =
            WORDING.step(flags, forward, Lrn::new(&x, dy.as_ref(), &result, mode, flags.at_least("lrnN", 1)?)?)?;
        step.case.scalars.set("k", flags.float("lrnK"))?;
        Ok(step)
    })
}
