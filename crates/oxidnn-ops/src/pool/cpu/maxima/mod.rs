//! Maxima of f32 over one or two axes.
//!
//! Forward   With channels last, a few vectors of channels stay in registers through a window, and the last is masked. For
//!           channels first, see [`lines`].
//! Backward  In either layout; see [`gradient`].

mod gradient;
mod lines;

use std::ops::Range;

use bytemuck::cast_slice;
use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::vector::{Mask, Vector};
use oxidnn_cpu::{CpuInfo, items_per_task, runs};
use pulp::Simd;

use super::taps::AxisTaps;
use super::{NO_ELEMENT, Tensors, accepts_boxes, blocks, meets_input, update_maxima, window};
use crate::pool::axis::Axis;
use crate::pool::{PoolMode, PoolProblem};

const VECTORS: usize = 4;

struct Maxima {
    problem: PoolProblem,
    cpu: CpuInfo,
}

pub fn solve(problem: &PoolProblem, cpu: &CpuInfo) -> Solutions {
    let pooling = &problem.pooling;
    let [_, height, width] = &pooling.axes;
    Decline::unless(pooling.mode == PoolMode::Max, "a maximum")?;
    accepts_boxes(problem)?;
    let most_elements = pooling.taps().max(height.input * width.input);
    Decline::unless_at_most("the elements of a plane and of a window", most_elements, i32::MAX as usize)?;
    let [x, y, _] = pooling.strides();
    let is_last = pooling.channels_are_fastest() && x[1] == 1;
    if problem.backward {
        Decline::unless(is_last || (x[4] == 1 && !pooling.channels_are_fastest()), "channels or rows without gaps")?;
        Decline::unless(height.input == 1 || x[3] == width.input * x[4], "evenly spaced pixels")?;
        let terms = height.most_covering() * width.most_covering();
        Decline::unless_at_most("the windows that hold an element", terms, LONGEST_CHAIN)?;
    } else if pooling.channels_are_fastest() {
        Decline::unless(is_last && y[1] == 1, "channels without gaps")?;
    } else {
        Decline::unless(x[4] == 1, "rows without gaps")?;
        Decline::unless_at_most("the window's width", width.window.size, lines::WIDEST_WINDOW)?;
        meets_input(pooling)?;
    }
    boxed([Maxima { problem: problem.clone(), cpu: *cpu }])
}

/// The part of a window that lies in the input, along one axis.
#[derive(Clone, Copy)]
struct Span {
    start: i32,
    length: i32,
    /// This axis's part of the index of its first element.
    argmax: i32,
}

/// The spans along an axis, in arrays that vectors can read.
struct Spans([Vec<i32>; 3]);

impl Spans {
    fn new(axis: &Axis, taps: &AxisTaps) -> Result<Self> {
        let mut arrays = [(); 3].map(|()| Vec::new());
        for array in &mut arrays {
            *array = memory::with_capacity(axis.output)?;
        }
        for output in 0..axis.output {
            let window = window(axis, output);
            arrays[0].push(window.start as i32);
            arrays[1].push(window.len() as i32);
            arrays[2].push(taps.taps(output).get(0).argmax);
        }
        Ok(Self(arrays))
    }

    fn len(&self) -> usize {
        self.0[0].len()
    }

    #[inline(always)]
    fn get(&self, output: usize) -> Span {
        Span { start: self.0[0][output], length: self.0[1][output], argmax: self.0[2][output] }
    }
}

/// What the tasks of a run share.
struct Run {
    tensors: Tensors,
    rows: Spans,
    columns: Spans,
    /// The width of x.
    width: usize,
    /// What a row adds to an index.
    pitch: i32,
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
        let [rows, columns] = [self.rows.get(row), self.columns.get(column)];
        let last = Mask::first(simd, count - (N - 1) * S::F32_LANES);
        // A masked load that misses the cache is slow, even if it has all lanes.
        let is_ragged = count < N * S::F32_LANES;
        let mask = |vector: usize| (vector + 1 == N && is_ragged).then_some(last);
        let is_empty = rows.length == 0 || columns.length == 0;
        let first = if is_empty { NO_ELEMENT } else { rows.argmax + columns.argmax };
        let corner = offset(x, [sample, channel, rows.start as usize, columns.start as usize]);
        let mut maxima = [Vector::splat(simd, f32::NEG_INFINITY); N];
        let mut argmaxes = [simd.splat_u32s(first as u32); N];
        // SAFETY: windows lie in x, and the caller vouches for these channels.
        unsafe {
            for row in 0..rows.length {
                for column in 0..columns.length {
                    let from = image.data.cast::<f32>().add(corner + row as usize * x[3] + column as usize * x[4]);
                    let argmax = first + row * self.pitch + column;
                    for vector in 0..N {
                        let values = Vector::load_if(simd, mask(vector), from.add(vector * S::F32_LANES)).lanes;
                        update_maxima(simd, &mut maxima[vector].lanes, &mut argmaxes[vector], values, argmax);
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
}

impl Solution for Maxima {
    fn config(&self) -> String {
        "windows".into()
    }

    fn cost(&self) -> Cost {
        let pooling = &self.problem.pooling;
        let channels = pooling.x.shape()[1];
        let cycles = match self.problem.backward {
            true => 0.1 * pooling.x.len() as f64 + 2.5 * pooling.y.len() as f64,
            false if !pooling.channels_are_fastest() => lines::cycles(pooling, &self.cpu),
            false => {
                (pooling.y.len() / channels * channels.div_ceil(self.cpu.isa.lanes())) as f64 * pooling.taps() as f64
            }
        };
        self.cpu.parallel(1, cycles / self.cpu.threads as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let pooling = &self.problem.pooling;
        let [_, height, width] = &pooling.axes;
        let [_, heights, widths] = &AxisTaps::for_each_axis(pooling);
        let run = Run {
            tensors: Tensors::new(&self.problem, call),
            rows: Spans::new(height, heights)?,
            columns: Spans::new(width, widths)?,
            width: width.input,
            pitch: pooling.name_pitches()[1] as i32,
        };
        if self.problem.backward {
            // SAFETY: the caller's promise.
            unsafe { gradient::run(&run, pooling, &self.cpu, call) };
            return Ok(());
        }
        if !pooling.channels_are_fastest() {
            // SAFETY: the caller's promise, and `solve` has checked the windows.
            return unsafe { lines::run(&run, pooling, &self.cpu, call) };
        }
        let area = height.input * width.input;
        let [samples, channels] = [0, 1].map(|axis| pooling.x.shape()[axis]);
        let pixels = samples * height.output * width.output;
        let per_task = items_per_task(&self.cpu, pixels, channels * pooling.taps().min(area).div_ceil(2));
        call.pool().for_each_range(pixels, per_task, |pixels| {
            // SAFETY: the caller's promise, and the ranges do not overlap.
            dispatch!(self.cpu.isa, |simd| unsafe { run.forward_pixels(simd, pixels, channels) });
        });
        Ok(())
    }
}
