//! Which inputs the `wgmma` kernels read in place, and which they repack into a form that TMA can read.

use std::mem;

use super::BLOCK;
use super::load::{LoadMode, wgmma_can_transpose};
use super::maps::matrix_map;
use crate::conv::correlation::{Axis, Correlation, Kind};
use crate::conv::gpu::rewrites::{Precision, Repacked, Staging};

/// The copy of B, unless `mode` can read B in its own layout. The outer `None` means that not even a copy would do.
fn b_copy(problem: &Correlation, precision: Precision, mode: LoadMode) -> Option<Option<Staging>> {
    // Only 16-bit operands can be transposed, so any other B must be K-major.
    Some(match problem.kind {
        _ if precision == Precision::Bf16x3 => Some(Staging::plain(&problem.b, precision)),
        Kind::Data if !wgmma_can_transpose(problem) => {
            Some(Staging::plain(&problem.b.with_first_axes_swapped(), precision))
        }
        Kind::Weights if mode == LoadMode::Planes || mode.is_copied() => None,
        Kind::Weights if !wgmma_can_transpose(problem) => Some(Staging::as_one_plane(&problem.b)?),
        Kind::Weights => matrix_map(&problem.b, BLOCK).is_none().then(|| Staging::plain(&problem.b, precision)),
        _ => mode.b_map(problem, BLOCK).is_none().then(|| Staging::plain(&problem.b, precision)),
    })
}

/// Takes this copy of A, and the copy of B that `mode` needs.
fn with_a(problem: &Correlation, mode: LoadMode, a: Option<Staging>) -> Option<(Repacked, LoadMode)> {
    let b = b_copy(problem, Precision::AsStored, mode)?;
    Some((Repacked::new(problem, Precision::AsStored, [a, b]), mode))
}

/// For a pointwise layer whose A is channels-first, which is read in place. A strided weight gradient copies the pixels of
/// A that it needs, so that it can read B in place.
pub fn planes(problem: &Correlation) -> Option<(Repacked, LoadMode)> {
    let mut problem = problem.clone();
    let mut copy = None;
    let only_skips = |axis: &Axis| axis.reach() == (0, 0) && axis.span(axis.output) <= axis.input;
    let is_planar = problem.a.shape[2] == 1 && problem.a.is_fastest(4);
    if problem.kind == Kind::Weights && is_planar && !problem.is_pointwise() && problem.axes.iter().all(only_skips) {
        for (i, axis) in problem.axes.iter_mut().enumerate() {
            problem.a.shape[2 + i] = axis.output;
            problem.a.strides[2 + i] *= axis.stride;
            *axis = Axis::pointwise(axis.output);
        }
        let planes = Staging::as_planes(&problem.a);
        problem.a = planes.to;
        copy = Some(planes);
    }
    let (planar, mode) = LoadMode::as_planes(&problem)?;
    with_a(&planar, mode, copy)
}

/// For a batch of GEMMs whose A is M-major, and is read in place.
pub fn batched_planes(problem: &Correlation) -> Option<(Repacked, LoadMode)> {
    let mode = LoadMode::Planes;
    let suits_tma = problem.a.is_fastest(4) && problem.a.dtype.size() > 1 && mode.a_map(problem, BLOCK).is_some();
    with_a(problem, mode, None).filter(|_| suits_tma)
}

/// For producer warps to transpose A as they load it. A pointwise weight gradient is symmetric, so there they take the
/// larger input, and the copy is of the smaller.
pub fn transposed(problem: &Correlation) -> Option<(Repacked, LoadMode)> {
    let mut problem = problem.clone();
    if problem.kind == Kind::Weights
        && problem.is_pointwise()
        && problem.groups == 1
        && problem.gemm_n > problem.channels
    {
        mem::swap(&mut problem.a, &mut problem.b);
        mem::swap(&mut problem.channels, &mut problem.gemm_n);
        problem.out = problem.out.with_first_axes_swapped();
    }
    with_a(&problem, LoadMode::transposed(&problem)?, None)
}

/// Makes A channels-last, unless TMA can read it as it is.
pub fn channels_last(problem: &Correlation, precision: Precision) -> Option<Repacked> {
    let mode = LoadMode::Im2col { halo: 0 };
    let b = b_copy(problem, precision, mode)?;
    if precision == Precision::AsStored && mode.a_map(problem, BLOCK).is_some() {
        return Some(Repacked::new(problem, precision, [None, b]));
    }
    Some(Repacked::channels_last(problem, precision, b))
}

/// Folds the filter's height and width into the channels, if that is possible and could pay.
pub fn folded(problem: &Correlation, precision: Precision) -> Option<Repacked> {
    let gradient = if problem.kind == Kind::Weights { b_copy(problem, precision, LoadMode::Matrix)? } else { None };
    Repacked::folded(problem, precision, gradient)
}
