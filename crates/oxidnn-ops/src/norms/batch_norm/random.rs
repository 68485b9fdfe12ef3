//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, Layout, TensorDesc};

use super::{BatchNorm, Layer, Pass, Running, Statistics};
use crate::engines::activation::Mode;
use crate::random::{one_in, pick, view};

/// The choices that select a kernel come from a short list, which keeps compiling them all quick: the type of x, whether
/// y is fp32, whether the pass is backward, the activation, whether there is a residual, and whether strides are free.
const RECIPES: [(DType, bool, bool, Mode, bool, bool); 9] = [
    (DType::F16, false, false, Mode::Identity, false, false),
    (DType::F16, false, true, Mode::Identity, false, false),
    (DType::F32, false, false, Mode::Relu, true, false),
    (DType::F32, false, true, Mode::Relu, true, false),
    (DType::BF16, true, true, Mode::Identity, true, false),
    (DType::BF16, true, false, Mode::Silu, true, true),
    (DType::F32, false, true, Mode::Tanh, true, true),
    (DType::F16, false, true, Mode::Identity, false, true),
    (DType::BF16, false, true, Mode::ClippedRelu, true, true),
];

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let (dtype, widens, backward, activation, has_residual, strided) = pick(rng, &RECIPES);
    let channels = if strided { pick(rng, &[1, 3, 8, 37]) } else { pick(rng, &[8, 8, 16, 24, 72]) };
    let mut shape = vec![pick(rng, &[0, 1, 2, 2, 3, 3, 7, 7]), channels];
    match rng.usize(..=3) {
        0 => shape[0] *= rng.usize(1..40),
        1 if one_in(rng, 2) => shape.push(8 * rng.usize(1..100)),
        rank => shape.extend((0..rank).map(|_| rng.usize(1..=[200, 14, 5][rank - 1]))),
    }
    let layout = pick(rng, &[Layout::ChannelsFirst, Layout::ChannelsLast]);
    let mut tensor = |dtype, is_input| match strided {
        true => view(rng, dtype, &shape, is_input),
        false => TensorDesc::packed(dtype, &shape, layout),
    };
    let written = if widens { DType::F32 } else { dtype };
    let x = tensor(dtype, true)?;
    let y = tensor(written, backward)?;
    let dx = tensor(written, false)?;
    let residual = has_residual.then(|| tensor(dtype, true)).transpose()?;
    let [scale_type, statistics_type] = [(); 2].map(|()| pick(rng, &[dtype, DType::F32, DType::F32]));
    let per_activation = one_in(rng, 4) && x.len() < 2000 * shape[0];
    let layer = Layer { x, y, dx, residual, per_activation, scale_type, statistics_type, activation };

    let pass = if backward {
        use Statistics::*;
        Pass::Backward(pick(rng, &[Batch, Batch, Saved, Saved, Running, RunningInverse]))
    } else if one_in(rng, 3) {
        Pass::Inference { inverse: rng.bool() }
    } else {
        Pass::Training { saves: rng.bool(), running: pick(rng, &[None, Some(Running::InPlace), Some(Running::Apart)]) }
    };
    let mut problem = BatchNorm::new(layer, pass)?;
    if !backward && one_in(rng, 4) {
        problem = problem.saving(DType::F32)?;
    }
    if matches!(pass, Pass::Training { .. }) && one_in(rng, 4) {
        problem = problem.with_batch_statistics()?;
    }
    let mut case = Case::new(problem);
    for (name, values) in
        [("epsilon", [1e-5, 0.125, 1e-36]), ("momentum", [0.1, 1.0, 0.5]), ("activation_alpha", [1.0, 0.5, 2.0])]
    {
        if case.scalars.get(name).is_some() {
            case.scalars.set(name, pick(rng, &values))?;
        }
    }
    Ok(case)
}
