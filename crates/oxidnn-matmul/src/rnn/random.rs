//! Random problems, at sizes that leave every tile ragged.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;

use super::{RnnCell, RnnOptions, RnnPass, RnnProblem, RnnStates, RnnWeightLayout, SequenceLayout, Sequences};
use oxidnn_ops::random::{FLOATS, pick};

/// Settles one option after another, each time giving an index below the number of its values.
pub(super) struct Chooser<'a>(pub &'a mut dyn FnMut(usize) -> usize);

impl Chooser<'_> {
    fn among<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.0(values.len())]
    }

    fn flag(&mut self) -> bool {
        self.among(&[false, true])
    }
}

/// The sizes to choose among.
pub(super) struct Sizes<'a> {
    pub hidden: &'a [usize],
    pub batch: &'a [usize],
    pub steps: &'a [usize],
}

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    // Long and wide at once would take the emulator minutes.
    let long = Sizes { hidden: &[8], batch: &[0, 1, 3, 17], steps: &[0, 1, 3, 23] };
    let wide = Sizes { hidden: &[67], batch: &[1, 3, 17], steps: &[1, 3, 11] };
    let cell = pick(rng, RnnCell::ALL);
    let sizes = pick(rng, &[&long, &wide]);
    let mut choices = rng.fork();
    case(cell, sizes, Chooser(&mut |count| choices.usize(..count)), rng)
}

/// Asks about the same options, in the same order, whatever the answers.
pub(super) fn case(cell: RnnCell, sizes: &Sizes, mut choose: Chooser, rng: &mut Rng) -> Result<Case> {
    let hidden = choose.among(sizes.hidden);
    let skip_input = choose.flag();
    let input = choose.among(&[13, 17, 31, hidden]);
    let options = RnnOptions::new(cell, if skip_input { hidden } else { input }, hidden)
        .skip_input(skip_input)
        .layers(choose.among(&[1, 3]))
        .bidirectional(choose.flag())
        .bias(choose.flag())
        .projection(if choose.flag() && cell == RnnCell::Lstm { hidden / 2 + 1 } else { 0 })
        .weight_layout(choose.among(RnnWeightLayout::ALL));

    let layout = choose.among(SequenceLayout::ALL);
    let batch = choose.among(sizes.batch);
    let steps = choose.among(sizes.steps);
    let shortest = choose.among(&[0, steps.div_ceil(2), steps]);
    let mut lengths: Vec<_> = (0..batch).map(|_| rng.usize(shortest..=steps)).collect();
    if layout == SequenceLayout::Packed {
        lengths.sort_by(|a, b| b.cmp(a));
    }

    let states = RnnStates { initial: [choose.flag(), choose.flag()], last: [choose.flag(), choose.flag()] };
    let sequences = Sequences::new(layout, steps, &lengths)?;
    let dtype = choose.among(&FLOATS);
    let mut case =
        Case::new(RnnProblem::new(&options, &sequences, dtype, states, choose.flag(), choose.among(RnnPass::ALL))?);
    if case.scalars.get("dropout").is_some() {
        case.scalars.set("dropout", pick(rng, &[0.25, 0.5]))?;
        case.scalars.set("seed", rng.u64(..))?;
    }
    Ok(case)
}
