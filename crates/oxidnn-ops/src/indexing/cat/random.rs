//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::DType;

use super::*;
use crate::engines::map::random::{RandomLayouts, shape};
use crate::random::pick;

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let mut shape = shape(rng, 1);
    let layouts = RandomLayouts::new(rng);
    let backward = rng.bool();
    let axis = rng.usize(..shape.len());
    let dtype = pick(rng, &[DType::F32, DType::F16, DType::BF16, DType::U8]);
    let usual = shape[axis];
    let mut parts = Vec::new();
    for _ in 0..pick(rng, &[1, 2, 2, 3, 3, 10]) {
        shape[axis] = pick(rng, &[usual, usual, usual, 0, 1, 5]);
        parts.push(layouts.tensor(rng, dtype, &shape, !backward)?);
    }
    let whole = layouts.tensor(rng, dtype, &Cat::output_shape(&parts, axis)?, backward)?;
    Ok(Case::new(Cat::new(backward, axis, &parts, &whole)?))
}
