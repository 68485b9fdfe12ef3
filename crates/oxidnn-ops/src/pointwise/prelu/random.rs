//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::DType;

use super::*;
use crate::engines::map::random::{RandomLayouts, shape};
use crate::random::{FLOATS, one_in, pick};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    // The long ones are split between blocks.
    let shape = if one_in(rng, 5) { vec![3, pick(rng, &[3, 16]), pick(rng, &[1001, 2400])] } else { shape(rng, 0) };
    let dtype = pick(rng, &FLOATS);
    let layouts = RandomLayouts::new(rng);
    let backward = !one_in(rng, 3);
    let x = layouts.tensor(rng, dtype, &shape, true)?;
    let y = layouts.tensor(rng, dtype, &shape, backward)?;
    let weights = [shape.get(1).copied().filter(|_| !one_in(rng, 4)).unwrap_or(1)];
    let weight_type = pick(rng, &[dtype, dtype, DType::F32]);
    let weight = layouts.tensor(rng, weight_type, &weights, true)?;
    let dweight = layouts.tensor(rng, weight_type, &weights, false)?;
    let dx = layouts.tensor(rng, dtype, &shape, false)?;
    Ok(Case::new(Prelu::new(&x, &weight, &y, backward.then_some([&dx, &dweight]))?))
}
