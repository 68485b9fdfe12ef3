//! Awkward tensors for random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, Layout, TensorDesc};

use crate::engines::activation::PARAMETERS;

/// The types that every op takes.
pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// One of `choices`.
pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// True once in `n` times.
pub fn one_in(rng: &mut Rng, n: usize) -> bool {
    rng.usize(..n) == 0
}

/// A tensor in any axis order, with gaps, and perhaps misaligned. An input may also repeat along an axis.
pub fn view(rng: &mut Rng, dtype: DType, shape: &[usize], is_input: bool) -> Result<TensorDesc> {
    let gap = pick(rng, &[0, 1, 3, 8]);
    let outer: Vec<_> = shape.iter().map(|length| length + gap * rng.usize(..2)).collect();
    let parent = match rng.usize(..3) {
        0 => TensorDesc::packed(dtype, &outer, Layout::ChannelsFirst)?,
        1 => TensorDesc::packed(dtype, &outer, Layout::ChannelsLast)?,
        _ => {
            let mut order: Vec<_> = (0..shape.len()).collect();
            rng.shuffle(&mut order);
            TensorDesc::ordered(dtype, &outer, &order)?
        }
    };
    let spread = pick(rng, &[1, 1, 1, 2]);
    let mut strides: Vec<_> = parent.strides().iter().map(|stride| stride * spread).collect();
    if is_input && !shape.is_empty() && one_in(rng, 8) {
        strides[rng.usize(..shape.len())] = 0;
    }
    Ok(TensorDesc::strided(dtype, shape, &strides)?.aligned_to(pick(rng, &[1, 8, 16, 16])))
}

/// Gives a case's activation parameters other values.
pub fn vary_parameters(rng: &mut Rng, case: &mut Case) {
    for (name, values) in PARAMETERS.into_iter().zip([[0.5, -0.25], [1.5, 0.75], [2.0, -0.5]]) {
        // The mode may not take this one.
        let _ = case.scalars.set(name, pick(rng, &values));
    }
}
