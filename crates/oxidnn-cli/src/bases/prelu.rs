//! `prelu`.

use oxidnn_ops::pointwise::prelu::Prelu;

use crate::Result;
use crate::driver::wording::{OK_ON_REFERENCE, PLAIN_GENERAL, Wording};
use crate::driver::{Base, Flag, Flags, Job, integer, placement, text};

pub const BASE: Base = Base {
    name: "prelu",
    about: "PReLU and its gradients",
    flags: &[FLAGS, placement!("in"), placement!("out"), placement!("din"), placement!("dweight")],
    build,
    from_logger,
};

const FLAGS: &[Flag] = &[
    integer("forw", 'F', "1", "0: both passes; 1: forward; 2: backward"),
    integer("verify", 'V', "0", "1: compare with the reference"),
    text("input", 'D', "256x4x1x1x8723", "The input's lengths, joined by x"),
    text("NumParameters", 'P', "1", "The weights: 1 or the channels; then [,STRIDE][,TYPE][,alignN] if need be"),
];

const FORWARD: Wording = Wording { name: "PReLU", timing: PLAIN_GENERAL, success: OK_ON_REFERENCE };
const BACKWARD: Wording = Wording {
    success: "{D} {name} Input Gradient Verifies OK on CPU reference ({error:g} < {limit:g})\n\
        {D} {name} Weight Gradient Verifies OK on CPU reference ({error:g} < {limit:g})",
    ..FORWARD
};

/// The logger writes `--input {a,b} --weight {n}`, and only ever for the gradients, which are all that MIOpen has.
fn from_logger(words: &mut [String]) -> Vec<String> {
    let Some(weight) = words.iter().position(|word| word == "--weight") else { return Vec::new() };
    words[weight] = "-P".into();
    for at in 1..words.len() {
        words[at] =
            if words[at - 1] == "-F" { "2".into() } else { words[at].replace(['{', '}'], "").replace(',', "x") };
    }
    Vec::new()
}

fn build(flags: &Flags) -> Result<Job> {
    let x = flags.placed_tensor("input", "in")?;
    let weight = flags.tensor("NumParameters", flags.dtype)?;
    let y = flags.placed("out", x.dtype(), x.shape())?;
    let dx = flags.placed("din", x.dtype(), x.shape())?;
    let dweight = flags.placed("dweight", weight.dtype(), weight.shape())?;
    Job::both_ways(flags, |forward| {
        let problem = Prelu::new(&x, &weight, &y, (!forward).then_some([&dx, &dweight]))?;
        if forward { FORWARD } else { BACKWARD }.step(flags, forward, problem)
    })
}
