//! Maxima of f32 over small windows, with channels first: a vector of neighbouring outputs stays in registers through
//! all of its taps.
//!
//! Traffic  x is read in place, each row once for each window that holds it, from L1. Masks stand for the padding.
//! Task     Some rows of y, a block of columns at a time.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::element::Element;
use oxidnn_cpu::vector::{Mask, Vector};
use oxidnn_cpu::{CpuInfo, Isa, items_per_task, runs, with_scratch};
use pulp::Simd;

use super::taps::{AxisTaps, WindowTaps};
use super::{Row, Tensors, accepts_boxes, blocks, meets_input, update_maxima};
use crate::pool::axis::Axis;
use crate::pool::{PoolMode, PoolProblem};

/// The columns of a block: whole vectors.
const BLOCK: usize = 2048;

struct PlaneMaxima {
    problem: PoolProblem,
    cpu: CpuInfo,
    heights: AxisTaps,
}

pub fn solve(problem: &PoolProblem, cpu: &CpuInfo) -> Solutions {
    let pooling = &problem.pooling;
    let width = &pooling.axes[2];
    Decline::unless(pooling.mode == PoolMode::Max && !problem.backward, "a maximum, going forward")?;
    accepts_boxes(problem)?;
    // A masked load may start before the tensor, which only an instruction can do.
    Decline::unless(!matches!(cpu.isa, Isa::Portable(_)), "vector instructions")?;
    let [x, y, _] = pooling.strides();
    Decline::unless(x[4] == 1 && y[4] == 1, "rows without gaps")?;
    Decline::unless(!width.uneven, "evenly spaced windows along the width, which these adaptive ones are not")?;
    Decline::unless_at_most("the stride along the width", width.window.stride, 2)?;
    meets_input(pooling)?;
    Decline::unless_at_most("the window's width", width.window.size, 4 * width.input)?;
    let [_, heights, _] = AxisTaps::for_each_axis(pooling);
    boxed([PlaneMaxima { problem: problem.clone(), cpu: *cpu, heights }])
}

/// The elements of a row of `length` from `start` on, with minus infinity for those outside it.
///
/// # Safety
/// The row must be readable.
#[inline(always)]
unsafe fn load<S: Simd>(simd: S, row: *const f32, length: usize, start: isize, is_inside: bool) -> Vector<S> {
    let from = row.wrapping_offset(start);
    // SAFETY: the caller's promise, and the mask keeps to the row.
    unsafe {
        if is_inside {
            return Vector::load(simd, from);
        }
        let mask = Mask::within(simd, start, length);
        mask.select(mask.load(from), f32::NEG_INFINITY)
    }
}

/// Finds the maxima of a vector of windows, of which the first starts at `start` in each of `rows` of a plane. `indices`
/// name each window's first element, as if it started at column 0.
///
/// # Safety
/// Those rows must be readable.
#[inline(always)]
unsafe fn maxima<S: Simd, const STRIDE: usize>(
    simd: S,
    (plane, rows): (*const f32, WindowTaps),
    &Axis { input, window, .. }: &Axis,
    (start, is_inside): (isize, bool),
    indices: &mut S::u32s,
) -> Vector<S> {
    let mut largest = Vector::splat(simd, f32::NEG_INFINITY);
    for source in rows.iter() {
        let row = plane.wrapping_add(source.offset);
        for tap in 0..window.size {
            let start = start + tap as isize;
            // SAFETY: the caller's promise.
            let values = unsafe {
                let first = load(simd, row, input, start, is_inside);
                match STRIDE {
                    1 => first,
                    _ => first.even_lanes(load(simd, row, input, start + S::F32_LANES as isize, is_inside)),
                }
            };
            update_maxima(simd, &mut largest.lanes, indices, values.lanes, source.argmax.wrapping_add(tap as i32));
        }
    }
    largest
}

impl PlaneMaxima {
    /// Writes a block of columns of some rows of y, which are counted through all planes.
    ///
    /// # Safety
    /// Those elements must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn write_block<S: Simd, const STRIDE: usize>(
        &self,
        simd: S,
        tensors: &Tensors,
        [rows, columns]: [Range<usize>; 2],
        [first_taps, origins, indices]: [&mut [u32]; 3],
    ) {
        let pooling = &self.problem.pooling;
        let [_, height, width] = &pooling.axes;
        let channels = pooling.x.shape()[1];
        let index_stride = tensors.strides[2][4];
        let names_by_image = pooling.names_by_image();
        for (column, (first_tap, origin)) in columns.clone().zip(first_taps.iter_mut().zip(&mut *origins)) {
            let start = width.start(column);
            *first_tap = (-start).max(0) as u32;
            *origin = if names_by_image { start as u32 } else { 0 };
        }
        let [first_taps, origins] = [first_taps, origins].map(|values| S::as_simd_u32s(values).0);
        let reach = (width.window.size - 1 + STRIDE * S::F32_LANES) as isize;
        for (plane, part) in runs(&rows, height.output) {
            let [sample, channel] = [plane / channels, plane % channels];
            let first = rows.start + part.start - plane * height.output;
            for row in first..first + part.len() {
                let [(from, _), (_, to), (_, index_to)] =
                    tensors.offsets(Row { sample, channel, depth: 0, height: row });
                let taps = self.heights.taps(row);
                let source = (tensors.image.data.cast::<f32>().wrapping_add(from).cast_const(), taps);
                let first_row = simd.splat_u32s(taps.get(0).argmax as u32);
                let to = tensors.pooled.data.cast::<f32>().wrapping_add(to);
                // SAFETY: taps lead only to rows of x, and the caller vouches for these outputs.
                unsafe {
                    for (vector, stored) in S::as_mut_simd_u32s(indices).0.iter_mut().enumerate() {
                        let column = columns.start + vector * S::F32_LANES;
                        let start = (column * STRIDE) as isize - width.window.pad_before as isize;
                        let mut winners = simd.add_u32s(first_row, first_taps[vector]);
                        let largest = match start >= 0 && start + reach <= width.input as isize {
                            true => maxima::<S, STRIDE>(simd, source, width, (start, true), &mut winners),
                            false => maxima::<S, STRIDE>(simd, source, width, (start, false), &mut winners),
                        };
                        f32::store(largest, to.add(column), columns.end - column);
                        *stored = simd.add_u32s(winners, origins[vector]);
                    }
                    let indices = cast_slice_mut(&mut indices[..columns.len()]);
                    tensors.indices.write(index_to + columns.start * index_stride, index_stride, indices);
                }
            }
        }
    }
}

impl Solution for PlaneMaxima {
    fn config(&self) -> String {
        "vectors".into()
    }

    fn cost(&self) -> Cost {
        let pooling = &self.problem.pooling;
        let width = pooling.axes[2].output;
        let each_row = 20.0 + 4.0 * (width.div_ceil(self.cpu.isa.lanes()) * pooling.taps()) as f64;
        self.cpu.parallel(1, (pooling.y.len() / width) as f64 * each_row / self.cpu.threads as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let pooling = &self.problem.pooling;
        let tensors = &Tensors::new(&self.problem, call);
        let Axis { output: width, window, .. } = pooling.axes[2];
        let rows = pooling.y.len() / width;
        let per_task = items_per_task(&self.cpu, rows, width.saturating_mul(pooling.taps()).min(pooling.x.len()));
        call.pool().for_each_range(rows, per_task, |rows| {
            for columns in blocks(0..width, BLOCK) {
                with_scratch([columns.len().next_multiple_of(self.cpu.isa.lanes()); 3], |arrays| {
                    let block = [rows.clone(), columns];
                    let arrays = arrays.map(cast_slice_mut);
                    // SAFETY: the caller's promise, and the ranges do not overlap.
                    dispatch!(self.cpu.isa, |simd| unsafe {
                        match window.stride {
                            1 => self.write_block::<_, 1>(simd, tensors, block, arrays),
                            _ => self.write_block::<_, 2>(simd, tensors, block, arrays),
                        }
                    });
                });
            }
        });
        Ok(())
    }
}
