//! Convolution on the CPU.
//!
//! A task takes a box of pixels. It stages the input under that box as f32, channels-last and with its padding, unless
//! the input has that layout already. Microkernels then reach pixels and taps through tables of offsets (an indirect
//! GEMM), so one kernel serves every type, layout, stride and dilation, and no im2col matrix is built.

mod blocks;
mod boxes;
pub mod depthwise;
pub mod dot;
mod epilogue;
pub mod igemm;
mod panels;
pub mod planar;
mod split;
mod stage;
#[cfg(test)]
mod tests;
mod tile_epilogue;
pub mod weights;
pub mod winograd;
mod words;

use oxidnn_core::plan::{Call, Decline};
use oxidnn_core::tensor::DType;
use oxidnn_cpu::{Floats, IS_OPTIMISED};

use super::ConvProblem;
use super::correlation::{Axis, Correlation, Kind, View};

/// What a solution may keep in the workspace, beyond the size of the problem's tensors.
const SPARE_BYTES: usize = 2 << 20;
/// The floats in a cache line.
const LINE_FLOATS: usize = 16;
/// A task takes enough small groups to have this many channels, so that it uses whole cache lines of both tensors.
const FEWEST_STAGED_CHANNELS: usize = 64;

fn floats(call: &Call, view: &View) -> Floats {
    Floats { data: call.tensor(view.name), dtype: view.dtype }
}

/// The condition of the solvers that read the filter in place.
fn accepts_unpacked(problem: &Correlation) -> Result<(), Decline> {
    Decline::require(problem.kind != Kind::Weights, "a forward pass or a data gradient", problem.kind)?;
    // Packed weights must serve plans of other sizes too, for which the indirect GEMM may be the better.
    Decline::unless(!problem.packed_weights, "weights that are not packed")?;
    Decline::unless(problem.a.dtype != DType::I8, "floating-point inputs")?;
    Decline::unless(
        [problem.a, problem.b, problem.out].iter().all(|view| view.bytes() > 0),
        "tensors that have elements",
    )?;
    Decline::unless(IS_OPTIMISED, "an optimised build")
}

fn fits_workspace(problem: &Correlation, bytes: usize) -> bool {
    bytes <= problem.a.bytes() + problem.b.bytes() + problem.out.bytes() + SPARE_BYTES
}

/// An exact sum of int8 products as an integer. Unlike a cast it vectorises. Padding, which may hold anything, gives zero.
#[inline(always)]
fn whole_number(sum: f32) -> i32 {
    let sum = if sum.abs() <= (1 << 24) as f32 { sum } else { 0.0 };
    // SAFETY: it is finite, and well within the range of i32.
    unsafe { sum.to_int_unchecked() }
}

/// A row pitch of at least `length` floats. Long ones are an odd number of cache lines, so that rows use all cache sets.
fn odd_pitch(length: usize) -> usize {
    if length <= 3 * LINE_FLOATS { length } else { (length.div_ceil(LINE_FLOATS) | 1) * LINE_FLOATS }
}

/// The problem, with a pointwise layer's pixels in as long rows as the strides allow. That makes it a plain GEMM.
fn correlation(conv: &ConvProblem) -> Correlation {
    let mut problem = Correlation::new(conv);
    if !problem.is_pointwise() || problem.batch() == 0 {
        return problem;
    }
    let Correlation { kind, a, b, out, epilogue, .. } = &mut problem;
    let mut shape = a.shape;
    let mut views = vec![a, if *kind == Kind::Weights { b } else { out }];
    views.extend(epilogue.views_mut());
    for axis in [3, 2, 0] {
        let length = shape[axis];
        let row = shape[4];
        let follows_row = row == 1 || views.iter().all(|view| view.strides[axis] == view.strides[4] * row);
        if length <= 1 || !follows_row {
            continue;
        }
        shape[axis] = 1;
        shape[4] = length * row;
        for view in &mut views {
            if row == 1 {
                view.strides[4] = view.strides[axis];
            }
            view.strides[axis] = 0;
            view.shape[axis] = 1;
            view.shape[4] = length * row;
        }
    }
    problem.axes = [2, 3, 4].map(|axis| Axis::pointwise(shape[axis]));
    problem
}
