//! For tensors whose rows are contiguous: vectors run along a row.
//!
//! Task     Chunks of rows of the result. A chunk and what it reads of a row stay in the cache, whatever the row's length.
//! Loops    The whole chunk takes one tap at a time. A mean over wide windows takes one window at a time instead.
//! Order    The chunks depend on the problem alone, so results repeat bit for bit at any thread count.
//!
//! A *position* in this file counts from the start of the padding: tap `t` of output `o` is at `o * stride + t`.

use std::hint::select_unpredictable;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, with_scratch};

use super::taps::AxisTaps;
use super::totals::CompensatedSums;
use super::{NO_ELEMENT, Row, Tensors, blocks, gathered_terms, update_maximum, written_lengths};
use crate::pool::axis::{Axis, divide, divide_up};
use crate::pool::{PoolMode, PoolProblem, Window};

/// The most elements of a row of the result, and the most taps of a window's row, that are taken at a time.
const CHUNK: usize = 2048;
/// The partial sums of one window's row. A window of at least this width is wide.
const LANES: usize = 16;

struct RowsSolution {
    problem: PoolProblem,
    cpu: CpuInfo,
    axes: [AxisTaps; 3],
    /// Whether vectors run along a window, rather than over neighbouring outputs.
    by_window: bool,
}

pub fn solve(problem: &PoolProblem, cpu: &CpuInfo) -> Solutions {
    let pooling = &problem.pooling;
    let Axis { window, uneven, output, .. } = pooling.axes[2];
    Decline::unless(!uneven, "evenly spaced windows along the width, which these adaptive ones are not")?;
    Decline::unless_at_most("the dilation along the width", window.dilation, 1)?;
    let by_window = pooling.mode != PoolMode::Max && window.size >= LANES && (window.stride > 2 || output < LANES);
    boxed([RowsSolution { problem: problem.clone(), cpu: *cpu, axes: AxisTaps::for_each_axis(pooling), by_window }])
}

/// Where the windows of some outputs meet some positions. Neither range is empty.
struct Overlap {
    outputs: Range<usize>,
    positions: Range<usize>,
    stride: usize,
}

impl Overlap {
    /// The taps, of a window with `size` of them, outside which none of the outputs meets the positions.
    #[inline(always)]
    fn taps(&self, size: usize) -> Range<usize> {
        let first = self.positions.start.saturating_sub((self.outputs.end - 1) * self.stride);
        first..self.positions.end.saturating_sub(self.outputs.start * self.stride).min(size)
    }

    /// The outputs for which one of those taps is among the positions. Only the borders need a division.
    #[inline(always)]
    fn outputs_of(&self, tap: usize) -> Range<usize> {
        let Self { outputs, positions, stride } = self;
        let first = match outputs.start * stride + tap >= positions.start {
            true => outputs.start,
            false => divide_up(positions.start - tap, *stride),
        };
        let end = match (outputs.end - 1) * stride + tap < positions.end {
            true => outputs.end,
            false => divide_up(positions.end - tap, *stride),
        };
        first..end
    }

    /// The part of the positions that these taps of one output cover, counted from the first position.
    #[inline(always)]
    fn window(&self, output: usize, taps: &Range<usize>) -> Range<usize> {
        let Range { start, end } = self.positions;
        let place = |tap: usize| (output * self.stride + tap).max(start).min(end) - start;
        place(taps.start)..place(taps.end)
    }
}

/// The sum of at most a chunk, whose chains are `CHUNK / LANES` long.
#[inline(always)]
fn sum_of(values: &[f32]) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for vector in vectors {
        for (sum, value) in sums.iter_mut().zip(vector) {
            *sum += value;
        }
    }
    sums.iter().sum::<f32>() + rest.iter().sum::<f32>()
}

/// The reciprocals of the divisors along the width, for the outputs that were last asked for.
struct Reciprocals<'a> {
    outputs: Range<usize>,
    values: &'a mut [f32],
}

impl Reciprocals<'_> {
    /// Divides a value for each of `outputs` by its divisor. `reciprocal` stands for the other two axes.
    #[inline(always)]
    fn scale(&mut self, columns: &AxisTaps, outputs: &Range<usize>, reciprocal: f32, values: &mut [f32]) {
        if self.outputs != *outputs {
            self.outputs = outputs.clone();
            columns.fill_reciprocals(outputs.clone(), self.values);
        }
        for (value, column) in values.iter_mut().zip(&*self.values) {
            *value *= reciprocal * column;
        }
    }
}

/// What one thread needs for a chunk.
struct Worker<'a> {
    tensors: &'a Tensors,
    axes: &'a [AxisTaps; 3],
    width: Axis,
    is_max: bool,
    by_window: bool,
    /// What the index of a given tap grows by from one output to the next, and its value for the first tap of all.
    argmax_step: i32,
    first_argmax: i32,
    /// A chunk of a row of x, of y and of the indices.
    image: &'a mut [f32],
    pooled: &'a mut [f32],
    argmaxes: &'a mut [i32],
    reciprocals: Reciprocals<'a>,
    totals: &'a mut [f32],
}

impl Worker<'_> {
    /// # Safety
    /// These outputs of the row must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn forward(&mut self, row: Row, outputs: Range<usize>, stride: usize) {
        let Tensors { image, pooled, indices, strides: [x, y, index_strides] } = *self.tensors;
        let [(plane, _), (_, to), (_, index_to)] = self.tensors.offsets(row);
        let [depths, heights, columns] = self.axes;
        let Window { size, pad_before, .. } = self.width.window;
        let inside = Overlap { outputs: outputs.clone(), positions: pad_before..pad_before + self.width.input, stride };
        let results = &mut self.pooled[..outputs.len()];
        let argmaxes = &mut self.argmaxes[..outputs.len()];
        results.fill(if self.is_max { f32::NEG_INFINITY } else { 0.0 });
        argmaxes.fill(NO_ELEMENT);
        let mut totals = CompensatedSums::new(self.totals);

        let live_taps = inside.taps(size);
        let height_taps = heights.taps(row.height);
        for outer in depths.taps(row.depth).iter() {
            for inner in height_taps.iter() {
                let source = outer.combine(inner);
                for taps in blocks(live_taps.clone(), CHUNK) {
                    let first = inside.positions.start.max(outputs.start * stride + taps.start);
                    let end = inside.positions.end.min((outputs.end - 1) * stride + taps.end);
                    let overlap = Overlap { outputs: outputs.clone(), positions: first..end, stride };
                    let staged = &mut self.image[..end - first];
                    // SAFETY: taps lead only to rows of x, and these positions lie inside one.
                    unsafe { image.read(plane + source.offset + (first - pad_before) * x[4], x[4], staged) };
                    if self.by_window {
                        totals.make_room(results, 1);
                        for (output, sum) in outputs.clone().zip(&mut *results) {
                            *sum += sum_of(&staged[overlap.window(output, &taps)]);
                        }
                        continue;
                    }
                    for tap in taps {
                        let reached = overlap.outputs_of(tap);
                        let own = reached.start - outputs.start..reached.end - outputs.start;
                        let values = staged.as_ptr().wrapping_add(reached.start * stride + tap - first);
                        // SAFETY: this tap of each output that is reached lies among the staged positions.
                        let value = |index: usize| unsafe { *values.add(index * stride) };
                        if self.is_max {
                            let first_argmax = source.argmax.wrapping_add(self.first_argmax + tap as i32);
                            let mut argmax =
                                first_argmax.wrapping_add(self.argmax_step.wrapping_mul(reached.start as i32));
                            let maxima = results[own.clone()].iter_mut().zip(&mut argmaxes[own]);
                            for (index, (largest, winner)) in maxima.enumerate() {
                                update_maximum(largest, winner, value(index), argmax);
                                argmax = argmax.wrapping_add(self.argmax_step);
                            }
                        } else {
                            totals.make_room(results, 1);
                            for (index, sum) in results[own].iter_mut().enumerate() {
                                *sum += value(index);
                            }
                        }
                    }
                }
            }
        }
        if !self.is_max {
            totals.finish(results);
            self.reciprocals.scale(
                columns,
                &outputs,
                depths.reciprocal(row.depth) * heights.reciprocal(row.height),
                results,
            );
        }
        // SAFETY: the caller's promise.
        unsafe {
            pooled.write(to + outputs.start * y[4], y[4], results);
            indices.write(index_to + outputs.start * index_strides[4], index_strides[4], argmaxes);
        }
    }

    /// # Safety
    /// These elements of a row of dx must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn backward(&mut self, row: Row, inputs: Range<usize>, stride: usize) {
        let Tensors { image, pooled, indices, strides: [x, y, index_strides] } = *self.tensors;
        let [(_, to), (plane, _), (index_plane, _)] = self.tensors.offsets(row);
        let [depths, heights, columns] = self.axes;
        let Window { size, pad_before, .. } = self.width.window;
        let positions = inputs.start + pad_before..inputs.end + pad_before;
        let first_output = divide_up((positions.start + 1).saturating_sub(size), stride);
        let covering = first_output..self.width.output.min(divide(positions.end - 1, stride) + 1);
        // A block of outputs gives an element no more terms than it has outputs, or than windows hold one element.
        let most_terms = divide_up(size, stride);
        let block = if most_terms > LONGEST_CHAIN { LONGEST_CHAIN } else { self.pooled.len() };
        let sums = &mut self.image[..inputs.len()];
        sums.fill(0.0);
        let mut totals = CompensatedSums::new(self.totals);

        for outer in depths.windows(row.depth) {
            for inner in heights.windows(row.height) {
                let source = outer.combine(inner);
                for outputs in blocks(covering.clone(), block) {
                    let gradients = &mut self.pooled[..outputs.len()];
                    let argmaxes = &mut self.argmaxes[..outputs.len()];
                    let index_offset = index_plane + source.index_offset + outputs.start * index_strides[4];
                    // SAFETY: taps lead only to rows of dy and the indices, and these outputs lie inside one.
                    unsafe {
                        pooled.read(plane + source.offset + outputs.start * y[4], y[4], gradients);
                        indices.read(index_offset, index_strides[4], argmaxes);
                    }
                    totals.make_room(sums, most_terms.min(outputs.len()));
                    let overlap = Overlap { outputs, positions: positions.clone(), stride };
                    if self.is_max {
                        let argmax_of_taps = [source.argmax.wrapping_add(self.first_argmax), self.argmax_step];
                        scatter_maxima(&overlap, size, argmax_of_taps, gradients, argmaxes, sums);
                    } else {
                        self.reciprocals.scale(columns, &overlap.outputs, source.reciprocal, gradients);
                        spread_means(&overlap, size, self.by_window, gradients, sums);
                    }
                }
            }
        }
        totals.finish(sums);
        // SAFETY: the caller's promise.
        unsafe { image.write(to + inputs.start * x[4], x[4], sums) };
    }
}

/// Adds each output's gradient to the position that its index names, if that is among `sums`. Tap `t` of output `o` has
/// the index `first_argmax + o * argmax_step + t`. The gradients and the indices are overwritten.
#[inline(always)]
fn scatter_maxima(
    Overlap { outputs, positions, stride }: &Overlap,
    size: usize,
    [first_argmax, argmax_step]: [i32; 2],
    gradients: &mut [f32],
    indices: &mut [i32],
    sums: &mut [f32],
) {
    let mut argmax = first_argmax.wrapping_add(argmax_step.wrapping_mul(outputs.start as i32));
    let mut window_start = (outputs.start * stride) as i32 - positions.start as i32;
    let last = sums.len() as i32 - 1;
    // Vectors turn each index into a place in the sums. One that names another row or chunk adds zero nearby.
    for (gradient, index) in gradients.iter_mut().zip(&mut *indices) {
        let tap = index.wrapping_sub(argmax);
        let place = window_start.wrapping_add(tap);
        let is_here = ((tap as u32) < size as u32) & (place as u32 <= last as u32);
        *gradient = select_unpredictable(is_here, *gradient, 0.0);
        *index = select_unpredictable(is_here, place, window_start.min(last).max(0));
        argmax = argmax.wrapping_add(argmax_step);
        window_start = window_start.wrapping_add(*stride as i32);
    }
    for (&place, gradient) in indices.iter().zip(&*gradients) {
        sums[place as usize] += gradient;
    }
}

/// Adds each output's gradient to every position of its window that is among `sums`.
#[inline(always)]
fn spread_means(overlap: &Overlap, size: usize, by_window: bool, gradients: &[f32], sums: &mut [f32]) {
    let Overlap { outputs, positions, stride } = overlap;
    if by_window {
        for (output, gradient) in outputs.clone().zip(gradients) {
            for sum in &mut sums[overlap.window(output, &(0..size))] {
                *sum += gradient;
            }
        }
        return;
    }
    assert_eq!(sums.len(), positions.len());
    for tap in overlap.taps(size) {
        let reached = overlap.outputs_of(tap);
        let first = reached.start * stride + tap - positions.start;
        let gradients = &gradients[reached.start - outputs.start..reached.end - outputs.start];
        for (index, gradient) in gradients.iter().enumerate() {
            // SAFETY: this tap of each output that is reached lies among the positions, and each has a sum.
            *unsafe { sums.get_unchecked_mut(first + index * stride) } += gradient;
        }
    }
}

impl Solution for RowsSolution {
    fn config(&self) -> String {
        "rows".into()
    }

    fn cost(&self) -> Cost {
        let pooling = &self.problem.pooling;
        let Axis { output, window, .. } = pooling.axes[2];
        let loop_cycles = if self.by_window { 40.0 / window.size as f64 } else { 8.0 / output as f64 };
        // Each term of a maximum updates a value and an index in memory, and with a stride it is loaded by itself.
        let finds_maxima = pooling.mode == PoolMode::Max && !self.problem.backward;
        let index_cycles = if finds_maxima { 2.0 * window.stride.min(2) as f64 } else { 0.0 };
        let cycles = if pooling.channels_are_fastest() { 2.0 } else { 0.4 } + loop_cycles + index_cycles;
        self.cpu.parallel(1, gathered_terms(&self.problem) * cycles / self.cpu.threads as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let problem @ PoolProblem { pooling, backward } = &self.problem;
        let tensors = &Tensors::new(problem, call);
        let width @ Axis { window, .. } = pooling.axes[2];
        let [depth, height, length] = written_lengths(problem);
        // Going forward, the windows of a chunk start within two chunks' length of each other.
        let chunk = if *backward { CHUNK } else { (2 * CHUNK / window.stride).clamp(1, CHUNK) };
        let inputs = width.input.min(3 * CHUNK);
        let outputs = width.output.min(2 * CHUNK);
        let scratch = [inputs, outputs, outputs, outputs, length.min(chunk)];
        let (argmax_step, first_argmax) =
            if pooling.names_by_image() { (window.stride as i32, -(window.pad_before as i32)) } else { (0, 0) };
        let samples = pooling.x.shape()[0];
        let channels = pooling.x.shape()[1];
        // The chunk changes slowest, so that neighbouring tasks have the same divisors along the width.
        let count = length.div_ceil(chunk) * samples * channels * depth * height;

        call.pool().for_each_range(count, count.div_ceil(8 * self.cpu.threads), |tasks| {
            with_scratch(scratch, |[image, pooled, argmaxes, reciprocals, totals]| {
                let mut worker = Worker {
                    tensors,
                    axes: &self.axes,
                    width,
                    is_max: pooling.mode == PoolMode::Max,
                    by_window: self.by_window,
                    argmax_step,
                    first_argmax,
                    image,
                    pooled,
                    argmaxes: cast_slice_mut(argmaxes),
                    reciprocals: Reciprocals { outputs: 0..0, values: reciprocals },
                    totals,
                };
                dispatch!(self.cpu.isa, |_simd| for slice in tasks.start / height..tasks.end.div_ceil(height) {
                    let plane = slice / depth;
                    let depth = slice % depth;
                    let image = plane / channels;
                    let channel = plane % channels;
                    let start = image / samples * chunk;
                    let sample = image % samples;
                    let first = slice * height;
                    for task in tasks.start.max(first)..tasks.end.min(first + height) {
                        let row = Row { sample, channel, depth, height: task - first };
                        let columns = start..length.min(start + chunk);
                        // SAFETY: the caller vouches for the tensors, and no other task has this chunk of this row. Only
                        // a constant stride is vectorised.
                        unsafe {
                            match (backward, window.stride) {
                                (false, 1) => worker.forward(row, columns, 1),
                                (false, 2) => worker.forward(row, columns, 2),
                                (false, stride) => worker.forward(row, columns, stride),
                                (true, 1) => worker.backward(row, columns, 1),
                                (true, stride) => worker.backward(row, columns, stride),
                            }
                        }
                    }
                });
            });
        });
        Ok(())
    }
}
