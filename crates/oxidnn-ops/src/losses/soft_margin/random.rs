//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::TensorDesc;

use super::*;
use crate::losses::LossReduction;
use crate::random::{FLOATS, one_in, pick, view};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let mut shape = Vec::from_iter((0..rng.usize(1..=3)).map(|_| pick(rng, &[1, 3, 8, 40])));
    shape[0] *= if one_in(rng, 15) { 0 } else { pick(rng, &[1, 5]) };
    let dtype = pick(rng, &FLOATS);
    let reduction = pick(rng, LossReduction::ALL);
    let packed = rng.bool();
    let backward = rng.bool();
    let y_shape = if backward && one_in(rng, 4) { &shape } else { reduction.shape(&shape) };
    let mut tensor =
        |shape, is_input| if packed { TensorDesc::new(dtype, shape) } else { view(rng, dtype, shape, is_input) };
    let x = tensor(&shape, true)?;
    let target = tensor(&shape, true)?;
    let y = tensor(y_shape, backward)?;
    let dx = tensor(&shape, false)?;
    Ok(Case::new(SoftMargin::new(&x, &target, &y, backward.then_some(&dx), reduction)?))
}
