//! For tensors whose rows are contiguous: a whole row of the result takes one tap at a time.

use std::ops::Range;
use std::sync::OnceLock;

use oxidnn_core::cpu::{CpuInfo, with_scratch};
use oxidnn_core::plan::{Call, Decline, Problem, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};

use super::{Link, Links, NO_ELEMENT, Row, Tensors, keep_larger, written_lengths};
use crate::pool::axis::Axis;
use crate::pool::{PoolMode, PoolProblem, Window};

struct Rows {
    problem: PoolProblem,
    cpu: CpuInfo,
    tables: OnceLock<Tables>,
}

struct Tables {
    links: [Links; 3],
    /// For each tap along the width, the outputs for which it lies in the input.
    reaches: Vec<Range<usize>>,
}

pub fn solve(problem: &PoolProblem, cpu: &CpuInfo) -> Solutions {
    let Axis { window, uneven, input, .. } = problem.pooling.axes[2];
    Decline::unless(!uneven && window.dilation == 1, "evenly spaced windows, not dilated along the width")?;
    Decline::unless_at_most("the window's width", window.size, 4 * input)?;
    boxed([Rows { problem: problem.clone(), cpu: *cpu, tables: OnceLock::new() }])
}

impl Tables {
    fn new(problem: &PoolProblem) -> Self {
        let Axis { input, output, window, .. } = problem.pooling.axes[2];
        let reach = |tap| {
            let outputs_before = |at: usize| (at + window.pad_before).saturating_sub(tap).div_ceil(window.stride);
            outputs_before(0).min(output)..outputs_before(input).min(output)
        };
        Self { links: [0, 1, 2].map(|axis| Links::new(problem, axis)), reaches: (0..window.size).map(reach).collect() }
    }
}

/// What one thread needs for a row.
struct Worker<'a> {
    tensors: &'a Tensors,
    tables: &'a Tables,
    width: Axis,
    is_max: bool,
    /// What the index of a given tap grows by from one output to the next, and its value for the first tap of all.
    name_step: i32,
    first_name: i32,
    /// A row of x with its padding, and a row of y and of the indices.
    padded: &'a mut [f32],
    pooled: &'a mut [f32],
    names: &'a mut [i32],
}

impl Worker<'_> {
    /// # Safety
    /// The row must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn forward(&mut self, row: Row, stride: usize) {
        let Tensors { image, pooled, indices, strides: [x, y, index_strides] } = *self.tensors;
        let ([(plane, _), (_, to), (_, index_to)], [depths, heights, columns]) =
            (self.tensors.offsets(row), &self.tables.links);
        let inside = self.width.window.pad_before..self.width.window.pad_before + self.width.input;
        self.pooled.fill(if self.is_max { f32::NEG_INFINITY } else { 0.0 });
        self.names.fill(NO_ELEMENT);
        for above in depths.of(row.depth) {
            for &beside in heights.of(row.height) {
                let link = above.and(beside);
                // SAFETY: links lead only to rows of x.
                unsafe { image.read(plane + link.offset, x[4], &mut self.padded[inside.clone()]) };
                for (tap, outputs) in self.tables.reaches.iter().enumerate() {
                    let name = link.name.wrapping_add(self.first_name + tap as i32);
                    let (results, names) = (&mut self.pooled[outputs.clone()], &mut self.names[outputs.clone()]);
                    // SAFETY: the padded row holds every tap of every output.
                    let value = |at: usize| unsafe { *self.padded.get_unchecked(at * stride + tap) };
                    if self.is_max {
                        for (at, (largest, index)) in (outputs.start..).zip(results.iter_mut().zip(names)) {
                            let name = name.wrapping_add(self.name_step.wrapping_mul(at as i32));
                            keep_larger(largest, index, value(at), name);
                        }
                    } else {
                        (outputs.start..).zip(results).for_each(|(at, sum)| *sum += value(at));
                    }
                }
            }
        }
        if !self.is_max {
            let share = depths.shares[row.depth] * heights.shares[row.height];
            self.pooled.iter_mut().zip(&columns.shares).for_each(|(sum, column)| *sum *= share * column);
        }
        // SAFETY: the caller's promise.
        unsafe {
            pooled.write(to, y[4], self.pooled);
            indices.write(index_to, index_strides[4], self.names);
        }
    }

    /// # Safety
    /// Likewise.
    #[inline(always)]
    unsafe fn backward(&mut self, row: Row, stride: usize) {
        let Tensors { image, pooled, indices, strides: [x, y, index_strides] } = *self.tensors;
        let ([(_, to), (plane, _), (index_plane, _)], [depths, heights, columns]) =
            (self.tensors.offsets(row), &self.tables.links);
        let Window { size, pad_before, .. } = self.width.window;
        self.padded.fill(0.0);
        for above in depths.of(row.depth) {
            for &beside in heights.of(row.height) {
                let Link { offset, index_offset, name, share } = above.and(beside);
                // SAFETY: links lead only to rows of dy and the indices.
                unsafe {
                    pooled.read(plane + offset, y[4], self.pooled);
                    indices.read(index_plane + index_offset, index_strides[4], self.names);
                }
                if self.is_max {
                    // Vectors turn each index into a place in this row. One that names another row adds zero.
                    let first = name.wrapping_add(self.first_name);
                    for (at, (gradient, index)) in (0i32..).zip(self.pooled.iter_mut().zip(&mut *self.names)) {
                        let tap = index.wrapping_sub(first).wrapping_sub(self.name_step.wrapping_mul(at));
                        let here = (tap as u32) < size as u32;
                        *gradient = std::hint::select_unpredictable(here, *gradient, 0.0);
                        *index = at.wrapping_mul(stride as i32).wrapping_add(if here { tap } else { 0 });
                    }
                    self.names.iter().zip(&*self.pooled).for_each(|(&at, value)| self.padded[at as usize] += value);
                } else {
                    self.pooled.iter_mut().zip(&columns.shares).for_each(|(value, column)| *value *= share * column);
                    for tap in 0..size {
                        for (at, gradient) in self.pooled.iter().enumerate() {
                            // SAFETY: the padded row holds every tap of every output.
                            *unsafe { self.padded.get_unchecked_mut(at * stride + tap) } += gradient;
                        }
                    }
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe { image.write(to, x[4], &self.padded[pad_before..pad_before + self.width.input]) };
    }
}

impl Solution for Rows {
    fn config(&self) -> String {
        "rows".into()
    }

    fn estimate_us(&self) -> f64 {
        let pooling = &self.problem.pooling;
        let cycles = if pooling.channels_are_fastest() { 2.0 } else { 0.4 } + 8.0 / pooling.axes[2].output as f64;
        self.cpu.parallel_us(1, self.problem.work().flops * cycles / self.cpu.threads as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let problem @ PoolProblem { pooling, backward } = &self.problem;
        let (tensors, tables) = (&Tensors::new(problem, call), self.tables.get_or_init(|| Tables::new(problem)));
        let (width @ Axis { window, .. }, [depth, height, _]) = (pooling.axes[2], written_lengths(problem));
        let padded = (window.pad_before + width.input).max((width.output - 1) * window.stride + window.size);
        let (name_step, first_name) =
            if pooling.names_by_image() { (window.stride as i32, -(window.pad_before as i32)) } else { (0, 0) };
        let (channels, is_max) = (pooling.x.shape()[1], pooling.mode == PoolMode::Max);
        let slices = pooling.x.shape()[0] * channels * depth;

        call.pool().for_each_range(slices * height, (slices * height).div_ceil(8 * self.cpu.threads), |lines| {
            with_scratch([padded, width.output, width.output], |[padded, pooled, names]| {
                let names = bytemuck::cast_slice_mut(names);
                let mut worker =
                    Worker { tensors, tables, width, is_max, name_step, first_name, padded, pooled, names };
                dispatch!(self.cpu.isa, |_simd| for slice in lines.start / height..lines.end.div_ceil(height) {
                    let (plane, first) = (slice / depth, slice * height);
                    let (sample, channel, depth) = (plane / channels, plane % channels, slice % depth);
                    for line in lines.start.max(first)..lines.end.min(first + height) {
                        let row = Row { sample, channel, depth, height: line - first };
                        // SAFETY: the caller vouches for the tensors, and no other task has this row. Only a constant
                        // stride is vectorised.
                        unsafe {
                            match (backward, window.stride) {
                                (false, 1) => worker.forward(row, 1),
                                (false, 2) => worker.forward(row, 2),
                                (false, stride) => worker.forward(row, stride),
                                (true, 1) => worker.backward(row, 1),
                                (true, stride) => worker.backward(row, stride),
                            }
                        }
                    }
                });
            });
        });
        Ok(())
    }
}
