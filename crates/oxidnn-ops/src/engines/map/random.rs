//! Random shapes and strides for element-wise ops.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::tensor::{DType, Layout, TensorDesc};

use crate::random::{one_in, pick, view};

/// A shape of a few thousand elements at most, with at least `least_rank` axes. Now and then it is empty.
pub fn shape(rng: &mut Rng, least_rank: usize) -> Vec<usize> {
    let mut room = 9000;
    let mut shape: Vec<_> = (0..pick(rng, &[0, 1, 2, 2, 3, 4, 4, 4, 5]).max(least_rank))
        .map(|_| {
            let length = pick(rng, &[1, 2, 3, 8, 8, 16, 21, 40, 1203]);
            let length = if length > room { room.min(3) } else { length };
            room /= length;
            length
        })
        .collect();
    if !shape.is_empty() && one_in(rng, 30) {
        shape[0] = 0;
    }
    rng.shuffle(&mut shape);
    shape
}

/// A shape that broadcasts to `shape`.
pub fn broadcasting(rng: &mut Rng, shape: &[usize]) -> Vec<usize> {
    let kept = &shape[if one_in(rng, 4) { rng.usize(..=shape.len()) } else { 0 }..];
    kept.iter().map(|&length| if one_in(rng, 3) { 1 } else { length }).collect()
}

/// Draws the layouts of the tensors of one problem: mostly alike, so that the vector paths get their share.
#[derive(Clone, Copy)]
pub struct RandomLayouts(Option<Layout>);

impl RandomLayouts {
    pub fn new(rng: &mut Rng) -> Self {
        Self(pick(rng, &[Some(Layout::ChannelsFirst), Some(Layout::ChannelsFirst), Some(Layout::ChannelsLast), None]))
    }

    pub fn tensor(self, rng: &mut Rng, dtype: DType, shape: &[usize], is_input: bool) -> Result<TensorDesc> {
        match self.0.filter(|_| !one_in(rng, 8)) {
            Some(layout) => TensorDesc::packed(dtype, shape, layout),
            None => view(rng, dtype, shape, is_input),
        }
    }
}
