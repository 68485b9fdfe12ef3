//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;

use super::{Dropout, Generator, Mask};
use crate::engines::map::random::{RandomLayouts, broadcasting, shape};
use crate::random::{FLOATS, one_in, pick};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    // The long one takes a few batches of rows, even with the fewest states.
    let shape = if one_in(rng, 6) { vec![rng.usize(2..=5), 20_011] } else { shape(rng, 1) };
    let dtype = pick(rng, &FLOATS);
    let layouts = RandomLayouts::new(rng);
    let backward = one_in(rng, 3);
    let in_place = one_in(rng, 5);
    let from = layouts.tensor(rng, dtype, &shape, !in_place)?;
    let to = (!in_place).then(|| layouts.tensor(rng, dtype, &shape, false)).transpose()?;
    let noise = if one_in(rng, 3) { broadcasting(rng, &shape) } else { shape };
    let mask = pick(
        rng,
        &[Mask::Absent, Mask::Absent, Mask::Given, Mask::Stored, Mask::Stored][..if backward { 3 } else { 5 }],
    );
    let generator = match rng.bool() {
        true => Generator::Philox { counter: one_in(rng, 3) },
        false => Generator::Xorwow { states: pick(rng, &[256, 256, 600]), advance: rng.bool() },
    };
    let mut case = Case::new(Dropout::new(backward, (&from, to.as_ref()), &noise, mask, generator)?);
    case.scalars.set("rate", pick(rng, &[0.0, 0.1, 0.1, 0.5, 0.5, 0.75, 1.0]))?;
    if case.scalars.get("seed").is_some() {
        case.scalars.set("seed", rng.u64(..))?;
        case.scalars.set("offset", rng.u64(..))?;
    }
    Ok(case)
}
