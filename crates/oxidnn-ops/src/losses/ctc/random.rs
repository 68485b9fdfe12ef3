//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, TensorDesc};

use super::*;
use crate::random::{FLOATS, one_in, pick, view};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let shape @ [steps, samples, classes] =
        [pick(rng, &[0, 1, 4, 4, 20, 20, 90]), pick(rng, &[1, 3, 6]), pick(rng, &[1, 2, 5, 32, 300])];
    let dtype = pick(rng, &FLOATS);
    let integer = pick(rng, &[DType::I32, DType::I64]);
    let packed = rng.bool();
    // Some samples get more labels than their steps can give, or than a vector holds.
    let longest = rng.usize(..=steps / 2 + 1);
    let labels = if rng.bool() { vec![samples, longest] } else { vec![samples * longest * 2 / 3] };
    let blank = pick(rng, &[0, classes - 1]);
    let input = pick(rng, CtcInput::ALL);
    let infeasible = pick(rng, Infeasible::ALL);
    let with_gradient = !one_in(rng, 4);
    let each = [samples];
    let mut tensor =
        |dtype, shape, is_input| if packed { TensorDesc::new(dtype, shape) } else { view(rng, dtype, shape, is_input) };
    Ok(Case::new(Ctc::new(Setup {
        x: tensor(dtype, &shape, true)?,
        labels: tensor(integer, &labels, true)?,
        label_lengths: tensor(integer, &each, true)?,
        input_lengths: tensor(integer, &each, true)?,
        y: tensor(dtype, &each, false)?,
        dx: Some(tensor(dtype, &shape, false)?).filter(|_| with_gradient),
        longest,
        blank,
        input,
        infeasible,
    })?))
}
