//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, TensorDesc};

use super::*;
use crate::random::{FLOATS, pick, view};
use crate::reductions::reduce::reduced_shape;

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let mut shape = Vec::from_iter((0..rng.usize(1..=3)).map(|_| pick(rng, &[1, 2, 3, 5])));
    let axis = rng.usize(..shape.len());
    let dtype = pick(rng, &FLOATS);
    shape[axis] = pick(rng, &[1, 2, 13, 100, 1000, 4096]);
    let x = if rng.bool() { TensorDesc::new(dtype, &shape)? } else { view(rng, dtype, &shape, true)? };
    let reduced = reduced_shape(&x, &[axis])?;
    let index_type = pick(rng, &[DType::I32, DType::I64]);
    let y = view(rng, dtype, &reduced, false)?;
    let indices = view(rng, index_type, &reduced, false)?;
    Ok(Case { exact: rng.bool(), ..Case::new(KthValue::new(&x, &y, &indices, axis, rng.usize(1..=shape[axis]))?) })
}
