//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::DType;

use super::*;
use crate::engines::map::random::{RandomLayouts, broadcasting, shape};
use crate::random::{FLOATS, one_in, pick};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let shape = shape(rng, 0);
    let usual = pick(rng, &FLOATS);
    let layouts = RandomLayouts::new(rng);
    let kind = if one_in(rng, 3) { Kind::Transform } else { pick(rng, Kind::ALL) };
    let binary = ![Kind::Set, Kind::Scale, Kind::Transform].contains(&kind);
    let has_a = kind == Kind::Transform || (binary && !one_in(rng, 4));
    let mut tensor = |is_input: bool| {
        let others: &[DType] = if binary {
            &[usual, usual, DType::F32]
        } else {
            &[DType::F32, DType::I8, DType::U8, DType::F8E4M3, DType::F8E5M2]
        };
        let dtype = if one_in(rng, 3) { pick(rng, others) } else { usual };
        let shape = if is_input && one_in(rng, 3) { broadcasting(rng, &shape) } else { shape.clone() };
        if kind == Kind::Transform { RandomLayouts::new(rng) } else { layouts }.tensor(rng, dtype, &shape, is_input)
    };
    let a = has_a.then(|| tensor(true)).transpose()?;
    let b = binary.then(|| tensor(true)).transpose()?;
    let mut case = Case::new(TensorOp::new(kind, a.as_ref(), b.as_ref(), &tensor(false)?)?);
    for (name, _) in case.problem.scalars().iter() {
        if rng.bool() {
            case.scalars.set(name, pick(rng, &[-0.5, 3.25, 100.0]))?;
        }
    }
    Ok(case)
}
