//! Random poolings.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, Layout, TensorDesc};

use super::{IndexMode, PoolMode, PoolProblem, Pooling, Window};
use crate::random::{FLOATS, one_in, pick, view};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    // The small 2-D windows of real networks have kernels of their own.
    let common = one_in(rng, 5);
    let axes = if common { 2 } else { rng.usize(1..=3) };
    let adaptive = !common && one_in(rng, 4);
    let mut x = vec![pick(rng, &[0, 1, 1, 1, 2, 2, 2, 3, 3]), pick(rng, &[1, 3, 8, 8, 40])];
    let mut y = x.clone();
    let mut windows = Vec::new();
    for _ in 0..axes {
        let size = if common { pick(rng, &[2, 3, 3, 5]) } else { rng.usize(1..=[40, 7, 3][axes - 1]) };
        let window = Window {
            size,
            stride: rng.usize(1..=if common { size.min(3) } else { 5 }),
            dilation: if common { 1 } else { pick(rng, &[1, 1, 2]) },
            pad_before: rng.usize(..size + usize::from(!common)),
            pad_after: rng.usize(..size),
        };
        // Some inputs are smaller than the window, and some outputs have another size than the one that fits.
        let least = if one_in(rng, 8) { 1 } else { window.extent() };
        let input = least + rng.usize(..[100, 20, 5][axes - 1].min(20 * least));
        let (window, fitting) = window.place("axis", input, rng.bool())?;
        let output = if one_in(rng, 6) { rng.usize(1..=fitting + 2) } else { fitting };
        x.push(input);
        y.push(if adaptive { pick(rng, &[1, 1, 2, 5, 7]) } else { output });
        windows.extend((!adaptive).then_some(window));
    }

    let dtype = pick(rng, &FLOATS);
    let backward = rng.bool();
    let layout = pick(rng, &[None, Some(Layout::ChannelsFirst), Some(Layout::ChannelsLast)]);
    let tensor = |rng: &mut Rng, dtype, shape: &[usize], is_input| match layout {
        Some(layout) => TensorDesc::packed(dtype, shape, layout),
        None => view(rng, dtype, shape, is_input),
    };
    let mode = pick(rng, &[PoolMode::Max, PoolMode::Max, PoolMode::Average, PoolMode::AverageWithPadding]);
    let image = tensor(rng, dtype, &x, !backward)?;
    let pooled = tensor(rng, dtype, &y, backward)?;
    let mut pooling = Pooling::new(&image, &pooled, mode, &windows)?;
    if mode == PoolMode::Max && (backward || !one_in(rng, 4)) {
        let mode = pick(rng, IndexMode::ALL);
        let types = [DType::I64, DType::U16, DType::U32, DType::U64, DType::U8, DType::U8, DType::U8];
        let index_type = pick(rng, &types[..if pooling.names(mode) < 256 { 7 } else { 4 }]);
        pooling = pooling.with_indices(&tensor(rng, index_type, &y, backward)?, mode)?;
    }
    // Small integers make ties, of which the first must win.
    let exact = mode == PoolMode::Max && !backward && rng.bool();
    let problem = if backward { PoolProblem::backward(pooling)? } else { PoolProblem::forward(pooling) };
    Ok(Case { exact, ..Case::new(problem) })
}
