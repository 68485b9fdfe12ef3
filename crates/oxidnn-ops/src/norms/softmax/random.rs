//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;

use super::*;
use crate::engines::rows::{self};
use crate::random::{FLOATS, pick};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let (shape, axis) = rows::random::shape(rng);
    let axes = axis..pick(rng, &[axis + 1, axis + 1, shape.len()]);
    let dtype = pick(rng, &FLOATS);
    let [input, y, output] = rows::random::tensors(rng, dtype, &shape)?;
    let problem = SoftmaxProblem { input, y: rng.bool().then_some(y), output, axes, log: rng.bool() };
    let mut case = Case::new(problem.validated()?);
    case.scalars.set("alpha", pick(rng, &[1.0, 1.0, -0.5]))?;
    case.scalars.set("beta", pick(rng, &[0.0, 0.0, 2.0]))?;
    Ok(case)
}
