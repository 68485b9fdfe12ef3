//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{Layout, TensorDesc};

use super::*;
use crate::random::{FLOATS, pick, view};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let shape =
        [pick(rng, &[0, 1, 1, 1, 2, 2]), pick(rng, &[1, 3, 8, 24]), pick(rng, &[1, 4, 11]), pick(rng, &[1, 3, 7])];
    let dtype = pick(rng, &FLOATS);
    let layout = pick(rng, &[None, Some(Layout::ChannelsFirst), Some(Layout::ChannelsLast)]);
    let mode = pick(rng, LrnMode::ALL);
    let size = pick(rng, &[1, 4, 5, 5, 10]);
    let backward = rng.bool();
    let mut tensor = |is_input| {
        layout.map_or_else(|| view(rng, dtype, &shape, is_input), |it| TensorDesc::packed(dtype, &shape, it))
    };
    let x = tensor(true)?;
    let dy = tensor(true)?;
    let result = tensor(false)?;
    let mut case = Case::new(Lrn::new(&x, backward.then_some(&dy), &result, mode, size)?);
    for (name, choices) in [("alpha", [0.5, 3.0]), ("beta", [0.75, 1.5]), ("k", [1.0, 0.25])] {
        case.scalars.set(name, pick(rng, &choices))?;
    }
    Ok(case)
}
