//! Means over large windows that lie side by side, as a reduction. That can share one window among many blocks.

use oxidnn_core::Result;
use oxidnn_core::gpu::GpuInfo;
use oxidnn_core::plan::{Decline, Solutions};
use oxidnn_core::tensor::TensorDesc;

use crate::pool::axis::Axis;
use crate::pool::{PoolMode, PoolProblem, Pooling};
use crate::reductions::reduce::{self, NanMode, Reduce, ReduceOp};

/// Smaller windows are many enough to fill the GPU, or else too little work to share.
const FEWEST_TAPS: usize = 256;

pub fn solve(problem: &PoolProblem, gpu: &GpuInfo) -> Solutions {
    let PoolProblem { pooling, backward } = problem;
    Decline::require(!backward, "the forward pass", "the gradient")?;
    Decline::require(pooling.mode != PoolMode::Max, "a mean", "a maximum")?;
    let taps = pooling.taps();
    Decline::require(taps >= FEWEST_TAPS, "windows of at least 256 elements", taps)?;
    for axis @ Axis { window, output, .. } in &pooling.axes {
        let interior = axis.interior();
        let are_apart = *output == 1 || window.stride >= window.extent();
        Decline::require(
            interior.start == 0 && interior.end >= *output && are_apart,
            "windows of one size that neither overlap nor reach into the padding",
            format_args!("{output} windows of {} over {} elements", window.extent(), axis.input),
        )?;
    }
    let mean = as_reduction(pooling).map_err(|why| Decline::needs("a valid reduction", why))?;
    reduce::gpu::solve(&mean, gpu)
}

/// It sees each spatial axis as two: the windows, and the taps of one.
fn as_reduction(pooling: &Pooling) -> Result<Reduce> {
    let [x_strides, y_strides, _] = pooling.strides();
    let mut x_axes = Vec::from_iter(pooling.x.axes().take(2));
    let mut y_axes = Vec::from_iter(pooling.y.axes().take(2));
    for (index, Axis { window, output, .. }) in pooling.axes.iter().enumerate() {
        let stride = x_strides[2 + index];
        let [between_windows, between_taps] = [window.stride, window.dilation].map(|it| it.saturating_mul(stride));
        x_axes.extend([(*output, between_windows), (window.size, between_taps)]);
        y_axes.extend([(*output, y_strides[2 + index]), (1, 1)]);
    }
    let view = |desc: &TensorDesc, axes: Vec<(usize, usize)>| {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        TensorDesc::strided(desc.dtype(), &shape, &strides).map(|view| view.aligned_to(desc.alignment()))
    };
    Reduce::new(&view(&pooling.x, x_axes)?, Some(&view(&pooling.y, y_axes)?), None, ReduceOp::Mean, NanMode::Propagate)
}
