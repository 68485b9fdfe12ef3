//! Random shapes and placements that reach every way of running rows.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::tensor::{DType, Layout, TensorDesc};

use crate::random::{one_in, pick, view};

/// A shape, and the axis of it that may be long.
pub fn shape(rng: &mut Rng) -> (Vec<usize>, usize) {
    let rank = rng.usize(1..=4);
    let long = pick(rng, &[1, 5, 24, 96, 250, 768, 1031, 4096, 9000, 40_000, 300_000]);
    let mut shape = vec![long; rank];
    let axis = rng.usize(..rank);
    let mut room = if one_in(rng, 4) { 300_000 } else { 30_000 } / long;
    for other in (0..rank).rev().filter(|&other| other != axis) {
        shape[other] = pick(rng, &[1, 2, 3, 8, 13, 40, 200]).min(room.max(1));
        room /= shape[other];
    }
    if one_in(rng, 25) {
        shape[rng.usize(..rank)] = 0;
    }
    (shape, axis)
}

/// Inputs, and last an output: mostly all packed alike, as wide accesses need.
pub fn tensors<const N: usize>(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Result<[TensorDesc; N]> {
    let layout = pick(rng, &[Layout::ChannelsFirst, Layout::ChannelsLast]);
    let mut tensors = [TensorDesc::packed(dtype, shape, layout)?; N];
    // Gaps on every axis would make a long one take too much memory.
    if one_in(rng, 3) && shape.iter().all(|&length| length < 2000) {
        for (index, tensor) in tensors.iter_mut().enumerate() {
            let dtype = pick(rng, &[dtype, dtype, DType::F32]);
            *tensor = view(rng, dtype, shape, index + 1 < N)?;
        }
    }
    Ok(tensors)
}
