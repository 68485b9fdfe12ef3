//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_ops::random::{FLOATS, one_in, pick, view};

use super::*;

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let mut shape = vec![pick(rng, &[0, 1, 2, 2, 5, 5]), pick(rng, &[1, 3, 32, 70])];
    let rank = rng.usize(1..=3);
    shape.extend((0..rank).map(|_| rng.usize(1..=[2000, 50, 12][rank - 1])));
    let dtype = pick(rng, &FLOATS);
    let db = TensorDesc::new(pick(rng, &[dtype, DType::F32]), &shape[1..2])?;
    let is_linear = one_in(rng, 3);
    if is_linear {
        shape[1..].rotate_left(1);
        shape.drain(..rng.usize(..shape.len()));
    }
    let problem = BiasGradient::checked(&view(rng, dtype, &shape, true)?, &db, is_linear)?;
    let mut case = Case { exact: rng.bool(), ..Case::new(problem) };
    case.scalars.set("alpha", pick(rng, &[1.0, -0.5]))?;
    case.scalars.set("beta", pick(rng, &[0.0, 2.0]))?;
    Ok(case)
}
