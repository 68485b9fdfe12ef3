//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::DType;

use super::*;
use crate::engines::map::random::{RandomLayouts, broadcasting, shape};
use crate::random::{FLOATS, pick};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let mut shape = shape(rng, 1);
    let dtype = pick(rng, &FLOATS);
    let layouts = RandomLayouts::new(rng);
    shape.iter_mut().rev().take(1).for_each(|last| *last *= 2);
    let table = broadcasting(rng, &shape);
    let table_type = pick(rng, &[dtype, dtype, DType::F32]);
    let cos = layouts.tensor(rng, table_type, &table, true)?;
    let sin = layouts.tensor(rng, table_type, &table, true)?;
    let from = layouts.tensor(rng, dtype, &shape, true)?;
    let to = layouts.tensor(rng, dtype, &shape, false)?;
    Ok(Case::new(Rope { backward: rng.bool(), tensors: [from, cos, sin, to] }))
}
