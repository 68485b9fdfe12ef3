//! `activ`.

use oxidnn_ops::pointwise::activation::{Activate, Mode, PARAMETERS};

use crate::Result;
use crate::driver::wording::{ON_CPU_AND_GPU, Wording};
use crate::driver::{Base, Flag, Flags, Job, NCHW, float, integer, placement, text};

pub const BASE: Base = Base {
    name: "activ",
    about: "An activation and its gradient",
    flags: &[NCHW, FLAGS, placement!("in"), placement!("out"), placement!("din")],
    build,
    from_logger: |_| Vec::new(),
};

const FLAGS: &[Flag] = &[
    integer("forw", 'F', "0", "0: both passes; 1: forward; 2: backward"),
    text("mode", 'm', "3", "MIOpen's 0 to 10, then gelu, gelu_tanh, silu, mish, hardswish: a number or a name"),
    float("alpha", 'A', "1", "The first parameter"),
    float("beta", 'B', "1", "The second"),
    float("gamma", 'G', "1", "The third"),
    integer("in_place", ' ', "0", "1: overwrite x going forward, and dy going backward"),
];

const WORDING: Wording = Wording {
    name: "Activation",
    timing: &[
        "GPU Kernel Min Time {D} {name} Elapsed: {ms} ms",
        "GPU Kernel Avg Time {D} {name} Elapsed: {ms} ms, for {iterations} iterations.",
        "stats: name, bytesRead, bytesWritten, GB/s, timeMs",
        "stats: {dir}-activ, {read}, {written}, {GB/s}, {ms}",
    ],
    success: ON_CPU_AND_GPU,
};

fn build(flags: &Flags) -> Result<Job> {
    let mode = match flags.text("mode").parse::<i64>() {
        Ok(_) => Mode::ALL[flags.within("mode", 0..=Mode::ALL.len() - 1)?],
        Err(_) => flags.named("mode")?.unwrap_or(Mode::Relu),
    };
    let x = flags.nchw()?;
    let y = flags.placed("out", x.dtype(), x.shape())?;
    let dx = flags.placed("din", x.dtype(), x.shape())?;
    let parameters = Vec::from_iter(PARAMETERS.into_iter().zip(["alpha", "beta", "gamma"]));
    Job::both_ways(flags, |forward| {
        let (dy, result) = if forward { (None, &y) } else { (Some(&y), &dx) };
        let problem = Activate::new(mode, &x, dy, Some(result).filter(|_| !flags.is_on("in_place")))?;
        WORDING.step(flags, forward, problem)?.with_renamed_scalars(flags, &parameters)
    })
}
