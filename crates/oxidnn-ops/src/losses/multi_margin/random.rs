//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, TensorDesc};

use super::*;
use crate::losses::LossReduction;
use crate::random::{FLOATS, one_in, pick, view};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let shape = [pick(rng, &[0, 1, 5, 5, 41, 41, 300]), pick(rng, &[1, 2, 2, 7, 40, 1024])];
    let dtype = pick(rng, &FLOATS);
    let reduction = pick(rng, LossReduction::ALL);
    let packed = rng.bool();
    let backward = rng.bool();
    let target_type = pick(rng, &[DType::I32, DType::I64]);
    let power = rng.usize(1..=2);
    let weighted = !one_in(rng, 3);
    let mut tensor =
        |dtype, shape, is_input| if packed { TensorDesc::new(dtype, shape) } else { view(rng, dtype, shape, is_input) };
    let setup = Setup {
        x: tensor(dtype, &shape, true)?,
        target: tensor(target_type, &shape[..1], true)?,
        weight: Some(tensor(dtype, &shape[1..], true)?).filter(|_| weighted),
        y: tensor(dtype, reduction.shape(&shape[..1]), backward)?,
        dx: Some(tensor(dtype, &shape, false)?).filter(|_| backward),
        power,
        reduction,
    };
    // Small integers of either sign include targets that are out of range.
    let mut case =
        Case { exact: shape[1] == 2 && reduction != LossReduction::Mean, ..Case::new(MultiMargin::new(setup)?) };
    case.scalars.set("margin", pick(rng, &[1.0, 0.25]))?;
    Ok(case)
}
