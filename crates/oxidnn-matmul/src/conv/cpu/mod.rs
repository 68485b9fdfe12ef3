//! Convolution on the CPU.
//!
//! A task takes a box of pixels. It stages the source under that box as f32, channels last and with its padding, unless
//! it already lies that way. Kernels then reach pixels and taps through tables of offsets, so one kernel serves every
//! type, layout, stride and dilation, and no matrix of patches is built.

mod blocks;
pub mod depthwise;
mod epilogue;
pub mod igemm;
mod panels;
mod split;
mod stage;
#[cfg(test)]
mod tests;
pub mod weights;
pub mod winograd;

use oxidnn_core::plan::Call;
use oxidnn_cpu::Floats;

use super::ConvProblem;
use super::correlation::{Axis, Correlation, Kind, View};

/// What a solution may keep in the workspace, beyond the size of the problem's tensors.
const SPARE_BYTES: usize = 2 << 20;

fn floats(call: &Call, view: &View) -> Floats {
    Floats { data: call.tensor(view.name), dtype: view.dtype }
}

fn fits_workspace(problem: &Correlation, bytes: usize) -> bool {
    bytes <= problem.a.bytes() + problem.b.bytes() + problem.out.bytes() + SPARE_BYTES
}

/// A row pitch of at least `length` floats. Long ones are an odd number of cache lines, so that rows use all cache sets.
fn odd_pitch(length: usize) -> usize {
    if length <= 48 { length } else { (length.div_ceil(16) | 1) * 16 }
}

/// The problem, with a pointwise layer's pixels in as long rows as the strides allow. That makes it a plain GEMM.
fn correlation(conv: &ConvProblem) -> Correlation {
    let mut problem = Correlation::new(conv);
    let is_pointwise = |axis: &Axis| {
        (axis.taps, axis.stride, axis.phases, axis.reach().0) == (1, 1, 1, 0) && axis.input == axis.output
    };
    if !problem.axes.iter().all(is_pointwise) || problem.batch() == 0 {
        return problem;
    }
    let Correlation { kind, a, b, out, epilogue, .. } = &mut problem;
    let mut shape = a.shape;
    let mut views = vec![a, if *kind == Kind::Weights { b } else { out }];
    views.extend(epilogue.iter_mut().flatten());
    for axis in [3, 2, 0] {
        let length = shape[axis];
        let row = shape[4];
        if length > 1 && (row == 1 || views.iter().all(|view| view.strides[axis] == view.strides[4] * row)) {
            (shape[axis], shape[4]) = (1, length * row);
            for view in &mut views {
                view.strides[4] = view.strides[if row == 1 { axis } else { 4 }];
                (view.strides[axis], view.shape[axis], view.shape[4]) = (0, 1, length * row);
            }
        }
    }
    problem.axes = [2, 3, 4].map(|axis| Axis::pointwise(shape[axis]));
    problem
}
