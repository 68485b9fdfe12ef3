//! `multimarginloss`.

use oxidnn_core::tensor::DType;
use oxidnn_ops::losses::LossReduction;
use oxidnn_ops::losses::multi_margin::{MultiMargin, Setup};

use super::soft_margin::LOSS;
use crate::Result;
use crate::driver::wording::{OK_ON_REFERENCE, PLAIN_GENERAL, Wording};
use crate::driver::{Base, Flag, Flags, Job, float, integer, text};

pub const BASE: Base = Base {
    name: "multimarginloss",
    about: "The multi-class margin loss and its gradient",
    flags: &[FLAGS, LOSS],
    build,
    from_logger: |_| Vec::new(),
};

const FLAGS: &[Flag] = &[
    text("dim", 'D', "41x4", "Samples and classes: LENGTHS[,STRIDES][,alignN]"),
    integer("power", ' ', "1", "1 or 2"),
    float("margin", ' ', "1", "The margin"),
    text("weight", ' ', "", "A factor for each class, as LENGTH[,STRIDE] [default: none]"),
];

const WORDING: Wording = Wording { name: "MultiMarginLoss", timing: PLAIN_GENERAL, success: OK_ON_REFERENCE };

fn build(flags: &Flags) -> Result<Job> {
    let x = flags.transposed_unless("contiguous", flags.tensor("dim", flags.dtype)?)?;
    let samples = &x.shape()[..x.rank().min(1)];
    let reduction = flags.named("reduce")?.unwrap_or(LossReduction::None);
    Job::both_ways(flags, |forward| {
        let setup = Setup {
            x,
            target: flags.tensor_or("target", DType::I64, samples)?,
            weight: flags.optional_tensor("weight", flags.dtype)?,
            y: flags.tensor_or("output", flags.dtype, reduction.shape(samples))?,
            dx: (!forward).then(|| flags.tensor_or("dinput", flags.dtype, x.shape())).transpose()?,
            power: flags.within("power", 1..=2)?,
            reduction,
        };
        WORDING.step(flags, forward, MultiMargin::new(setup)?)
    })
}
