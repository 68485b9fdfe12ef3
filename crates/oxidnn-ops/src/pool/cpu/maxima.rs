//! Maxima of f32 over one or two axes, a window at a time.
//!
//! Forward   With channels last. A few vectors of channels stay in registers through a window, and the last is masked.
//! Backward  Each gradient is added where its index points, which is as little work for a large window as for a small one.
//!           A task clears and fills whole planes, so the order of the additions is fixed.

use std::ops::Range;

use bytemuck::cast_slice;
use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::vector::{Mask, Vector};
use oxidnn_cpu::{CpuInfo, items_per_task, runs};
use pulp::Simd;

use super::{NO_ELEMENT, Tensors, accepts_boxes, blocks, window};
use crate::pool::{PoolMode, PoolProblem};

const VECTORS: usize = 4;
/// The indices that are read at a time, and with channels last the channels that are cleared and filled together.
const RUN: usize = 128;

struct Maxima {
    problem: PoolProblem,
    cpu: CpuInfo,
}

pub fn solve(problem: &PoolProblem, cpu: &CpuInfo) -> Solutions {
    let pooling = &problem.pooling;
    let [_, height, width] = &pooling.axes;
    Decline::unless(pooling.mode == PoolMode::Max, "a maximum")?;
    accepts_boxes(problem)?;
    Decline::unless(pooling.indices.is_none() || pooling.names_by_image(), "indices that point into the image")?;
    let [x, y, _] = pooling.strides();
    let is_last = pooling.channels_are_fastest() && x[1] == 1;
    if problem.backward {
        Decline::unless(is_last || (x[4] == 1 && !pooling.channels_are_fastest()), "channels or rows without gaps")?;
        Decline::unless(height.input == 1 || x[3] == width.input * x[4], "evenly spaced pixels")?;
        let terms = height.most_covering() * width.most_covering();
        Decline::unless_at_most("the windows that hold an element", terms, LONGEST_CHAIN)?;
    } else {
        Decline::unless(is_last && y[1] == 1, "channels that are the fastest in memory")?;
    }
    boxed([Maxima { problem: problem.clone(), cpu: *cpu }])
}

/// What the tasks of a run share.
struct Run {
    tensors: Tensors,
    /// The windows along the height and along the width, and the width of x.
    rows: Vec<Range<usize>>,
    columns: Vec<Range<usize>>,
    width: usize,
    area: usize,
}

/// An element of y: its sample, channel, row and column.
type At = [usize; 4];

#[inline(always)]
fn offset([sample, channel, _, row, column]: [usize; 5], at: At) -> usize {
    at[0] * sample + at[1] * channel + at[2] * row + at[3] * column
}

impl Run {
    /// Writes `count` channels of one pixel of y, which take `N` vectors.
    ///
    /// # Safety
    /// Those elements must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn forward<S: Simd, const N: usize>(&self, simd: S, at @ [sample, channel, row, column]: At, count: usize) {
        let Tensors { image, pooled, indices, strides: [x, y, index_strides] } = self.tensors;
        let [rows, columns] = [self.rows[row].clone(), self.columns[column].clone()];
        let last = Mask::first(simd, count - (N - 1) * S::F32_LANES);
        let mask = |vector: usize| (vector + 1 == N).then_some(last);
        let is_empty = rows.is_empty() || columns.is_empty();
        let first = if is_empty { NO_ELEMENT as u32 } else { (rows.start * self.width + columns.start) as u32 };
        let mut maxima = [Vector::splat(simd, f32::NEG_INFINITY); N];
        let mut argmaxes = [simd.splat_u32s(first); N];
        // SAFETY: windows lie in x, and the caller vouches for these channels.
        unsafe {
            for row in rows {
                for column in columns.clone() {
                    let from = image.data.cast::<f32>().add(offset(x, [sample, channel, row, column]));
                    let index = simd.splat_u32s((row * self.width + column) as u32);
                    for vector in 0..N {
                        // This is `update_maximum` on vectors.
                        let value = Vector::load_if(simd, mask(vector), from.add(vector * S::F32_LANES)).lanes;
                        let is_nan = simd.not_m32s(simd.equal_f32s(value, value));
                        let wins = simd.or_m32s(simd.greater_than_f32s(value, maxima[vector].lanes), is_nan);
                        maxima[vector].lanes = simd.select_f32s(wins, value, maxima[vector].lanes);
                        argmaxes[vector] = simd.select_u32s(wins, index, argmaxes[vector]);
                    }
                }
            }
            for (vector, maximum) in maxima.into_iter().enumerate() {
                maximum.store_if(mask(vector), pooled.data.cast::<f32>().add(offset(y, at) + vector * S::F32_LANES));
            }
            let spilled = argmaxes;
            indices.write(offset(index_strides, at), index_strides[1], &cast_slice(&spilled)[..count]);
        }
    }

    /// Writes some pixels of y, which are counted through all samples.
    ///
    /// # Safety
    /// Those pixels must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn forward_pixels<S: Simd>(&self, simd: S, pixels: Range<usize>, channels: usize) {
        for (line, part) in runs(&pixels, self.columns.len()) {
            let [sample, row] = [line / self.rows.len(), line % self.rows.len()];
            let first = pixels.start + part.start - line * self.columns.len();
            for column in first..first + part.len() {
                for block in blocks(0..channels, VECTORS * S::F32_LANES) {
                    let at = [sample, block.start, row, column];
                    // SAFETY: the caller's promise.
                    unsafe {
                        match block.len().div_ceil(S::F32_LANES) {
                            1 => self.forward::<S, 1>(simd, at, block.len()),
                            2 => self.forward::<S, 2>(simd, at, block.len()),
                            3 => self.forward::<S, 3>(simd, at, block.len()),
                            _ => self.forward::<S, VECTORS>(simd, at, block.len()),
                        }
                    }
                }
            }
        }
    }

    /// Writes some planes of a sample of dx: at most a run of them, and only one unless the channels are last.
    ///
    /// # Safety
    /// Those planes must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn backward(&self, sample: usize, channels: Range<usize>, is_last: bool, indices: &mut [i32; RUN]) {
        let Tensors { image, pooled, strides: [x, y, index_strides], .. } = self.tensors;
        let dx = image.data.cast::<f32>().wrapping_add(offset(x, [sample, channels.start, 0, 0]));
        let width = Divisor::new(self.width);
        // SAFETY: the caller's promise, and an index is used only if it lies in its window, and so in the plane.
        unsafe {
            if x[4] == channels.len() {
                dx.write_bytes(0, self.area * channels.len());
            } else {
                (0..self.area).for_each(|pixel| dx.add(pixel * x[4]).write_bytes(0, channels.len()));
            }
            let send = |index: i32, [rows, columns]: [&Range<usize>; 2], from: *const f32, to: *mut f32| {
                // Anything before the window, or negative, wraps around.
                let distance = (index as u32).wrapping_sub((rows.start * self.width + columns.start) as u32);
                if index >= 0
                    && (distance as usize) < rows.len() * self.width
                    && width.remainder(distance) < columns.len()
                {
                    *to.add(index as usize * x[4]) += *from;
                }
            };
            for (row, rows) in self.rows.iter().enumerate() {
                for part in blocks(0..self.columns.len(), if is_last { 1 } else { RUN }) {
                    let at = [sample, channels.start, row, part.start];
                    let dy = pooled.data.cast::<f32>().add(offset(y, at));
                    if is_last {
                        let indices = &mut indices[..channels.len()];
                        self.tensors.indices.read(offset(index_strides, at), index_strides[1], indices);
                        let window = [&rows.clone(), &self.columns[part.start].clone()];
                        for (channel, &index) in indices.iter().enumerate() {
                            send(index, window, dy.add(channel * y[1]), dx.add(channel));
                        }
                    } else {
                        let indices = &mut indices[..part.len()];
                        self.tensors.indices.read(offset(index_strides, at), index_strides[4], indices);
                        for (column, (&index, columns)) in indices.iter().zip(&self.columns[part]).enumerate() {
                            send(index, [rows, columns], dy.add(column * y[4]), dx);
                        }
                    }
                }
            }
        }
    }
}

/// Takes remainders with two multiplications (Lemire, Kaser and Kurz, "Faster remainder by direct computation").
#[derive(Clone, Copy)]
struct Divisor {
    value: u64,
    inverse: u64,
}

impl Divisor {
    fn new(value: usize) -> Self {
        Self { value: value as u64, inverse: (u64::MAX / value as u64).wrapping_add(1) }
    }

    #[inline(always)]
    fn remainder(self, dividend: u32) -> usize {
        ((u128::from(self.inverse.wrapping_mul(dividend.into())) * u128::from(self.value)) >> 64) as usize
    }
}

impl Solution for Maxima {
    fn config(&self) -> String {
        "windows".into()
    }

    fn cost(&self) -> Cost {
        let pooling = &self.problem.pooling;
        let channels = pooling.x.shape()[1];
        let cycles = match self.problem.backward {
            true => 0.1 * pooling.x.len() as f64 + 4.0 * pooling.y.len() as f64,
            false => {
                (pooling.y.len() / channels * channels.div_ceil(self.cpu.isa.lanes())) as f64 * pooling.taps() as f64
            }
        };
        self.cpu.parallel(1, cycles / self.cpu.threads as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let pooling = &self.problem.pooling;
        let [_, height, width] = &pooling.axes;
        let [rows, columns] = [height, width].map(|axis| memory::collect((0..axis.output).map(|at| window(axis, at))));
        let tensors = Tensors::new(&self.problem, call);
        let run = Run { tensors, rows: rows?, columns: columns?, width: width.input, area: height.input * width.input };
        let [samples, channels] = [0, 1].map(|axis| pooling.x.shape()[axis]);
        if !self.problem.backward {
            let pixels = samples * height.output * width.output;
            let per_task = items_per_task(&self.cpu, pixels, channels * pooling.taps().min(run.area).div_ceil(2));
            call.pool().for_each_range(pixels, per_task, |pixels| {
                // SAFETY: the caller's promise, and the ranges do not overlap.
                dispatch!(self.cpu.isa, |simd| unsafe { run.forward_pixels(simd, pixels, channels) });
            });
            return Ok(());
        }
        let is_last = pooling.channels_are_fastest();
        let together = if is_last { RUN } else { 1 };
        let parts = channels.div_ceil(together);
        let per_task = items_per_task(&self.cpu, samples * parts, together.min(channels) * run.area);
        call.pool().for_each_range(samples * parts, per_task, |items| {
            let indices = &mut [0; RUN];
            dispatch!(self.cpu.isa, |_simd| for item in items {
                let first = item % parts * together;
                // SAFETY: the caller's promise, and each item has planes of its own.
                unsafe { run.backward(item / parts, first..channels.min(first + together), is_last, indices) };
            });
        });
        Ok(())
    }
}
