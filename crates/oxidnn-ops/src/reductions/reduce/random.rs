//! Random reductions.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, TensorDesc};

use super::{NanMode, Reduce, ReduceOp};
use crate::random::{one_in, pick, view};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let op = pick(rng, ReduceOp::ALL);
    let rank = rng.usize(1..=4);
    let lengths: [&[usize]; 4] = [&[1, 7, 5000, 40_000, 70_001], &[1, 5, 24, 264, 601], &[1, 3, 8, 40], &[1, 2, 5, 16]];
    let mut shape = Vec::from_iter((0..rank).map(|_| pick(rng, lengths[rank - 1])));
    if !op.is_extreme() && one_in(rng, 15) {
        shape[0] = 0;
    }
    let reduced = Vec::from_iter(shape.iter().map(|&length| if one_in(rng, 3) { length } else { 1 }));
    let dtype = pick(rng, &[DType::F32, DType::F16, DType::BF16, DType::F64]);
    let x = if rng.bool() { TensorDesc::new(dtype, &shape)? } else { view(rng, dtype, &shape, true)? };

    let [y_type, index_type] =
        [if dtype.size() == 2 && one_in(rng, 4) { DType::F32 } else { dtype }, pick(rng, &[DType::I32, DType::I64])];
    let indices = Some(view(rng, index_type, &reduced, false)?).filter(|_| op.is_extreme() && !one_in(rng, 3));
    let y = Some(view(rng, y_type, &reduced, false)?).filter(|_| indices.is_none() || !one_in(rng, 4));
    let mut case = Case::new(Reduce::new(&x, y.as_ref(), indices.as_ref(), op, pick(rng, NanMode::ALL))?);
    case.exact = (op.is_extreme() || matches!(op, ReduceOp::Sum | ReduceOp::Norm1)) && rng.bool();
    if y.is_some() {
        case.scalars.set("alpha", pick(rng, &[1.0, -0.5]))?;
        case.scalars.set("beta", pick(rng, &[0.0, 2.0]))?;
    }
    Ok(case)
}
