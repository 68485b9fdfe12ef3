//! `rope`.

use oxidnn_ops::pointwise::rope::Rope;

use crate::Result;
use crate::driver::wording::{OK_ON_REFERENCE, PLAIN_GENERAL, Wording};
use crate::driver::{Base, Flag, Flags, Job, integer, placement, text};

pub const BASE: Base = Base {
    name: "rope",
    about: "Rotary position embedding and its gradient",
    flags: &[FLAGS, placement!("in"), placement!("out")],
    build,
    from_logger,
};

const FLAGS: &[Flag] = &[
    integer("forw", 'F', "1", "0: both passes; 1: forward; 2: backward"),
    text("input", 'X', "100x3x32x32", "The input's lengths, joined by x"),
    text("cos", ' ', "", "The cosines, as LENGTHS[,STRIDES][,TYPE][,alignN] [default: the input's last three lengths]"),
    text("sin", ' ', "", "The sines, likewise"),
];

const WORDING: Wording = Wording { name: "RoPE", timing: PLAIN_GENERAL, success: OK_ON_REFERENCE };

fn from_logger(words: &mut [String]) -> Vec<String> {
    words.iter_mut().filter(|word| *word == "-input").for_each(|word| word.insert(0, '-'));
    vec!["MIOpen logs both passes of rope as -F 1: the forward one is run".into()]
}

fn build(flags: &Flags) -> Result<Job> {
    let x = flags.placed_tensor("input", "in")?;
    let y = flags.placed("out", x.dtype(), x.shape())?;
    let usual = Rope::usual_table(&x)?;
    let table = |flag| flags.optional_tensor(flag, x.dtype()).map(|given| given.unwrap_or(usual));
    let cos = table("cos")?;
    let sin = table("sin")?;
    Job::both_ways(flags, |forward| {
        let tensors = if forward { [&x, &cos, &sin, &y] } else { [&y, &cos, &sin, &x] };
        WORDING.step(flags, forward, Rope::new(!forward, tensors)?)
    })
}
