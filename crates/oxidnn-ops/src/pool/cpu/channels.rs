//! Any pooling, one pixel at a time: a few vectors of neighbouring channels stay in registers through all their taps.
//!
//! Conversions get their count through `black_box`: if it is known, they are unrolled before they can be vectorised.

use std::hint::black_box;
use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, Floats};
use pulp::Simd;

use super::taps::{AxisTaps, Tap};
use super::totals::CompensatedSums;
use super::{NO_ELEMENT, Row, Tensors, blocks, gathered_terms, update_maxima, written_lengths};
use crate::pool::{PoolMode, PoolProblem};

const VECTORS: usize = 4;
/// The channels in those vectors on the widest instruction set.
const MOST_LANES: usize = VECTORS * 16;
/// Channels that do not fill those vectors go through a buffer, which takes as long as this many whole steps.
const RAGGED_STEPS: usize = 4;
/// The channels of one task. More would leave a global pooling of one image to one thread.
const CHANNELS_PER_TASK: usize = 256;

struct ChannelsSolution {
    problem: PoolProblem,
    cpu: CpuInfo,
    axes: [AxisTaps; 3],
}

pub fn solve(problem: &PoolProblem, cpu: &CpuInfo) -> Solutions {
    boxed([ChannelsSolution { problem: problem.clone(), cpu: *cpu, axes: AxisTaps::for_each_axis(&problem.pooling) }])
}

/// One row of the result.
#[derive(Clone, Copy)]
struct Task<'a> {
    tensors: Tensors,
    is_max: bool,
    /// The taps along the depth and the height, combined.
    rows: &'a [Tap],
    columns: &'a AxisTaps,
    /// The reciprocal of a mean's divisor along those two axes.
    reciprocal: f32,
}

impl Task<'_> {
    /// # Safety
    /// The `count` channels from `row`'s must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn forward<S: Simd>(&self, simd: S, row: Row, column: usize, count: usize, mut totals: CompensatedSums) {
        let Tensors { image, pooled, indices, strides: [x, y, index_strides] } = self.tensors;
        let [(plane, _), (_, to), (_, index_to)] = self.tensors.offsets(row);
        let taps = self.columns.taps(column);
        let first = self.rows.first().zip(taps.iter().next()).map_or(NO_ELEMENT, |(a, b)| a.combine(b).argmax);
        let mut results = [simd.splat_f32s(if self.is_max { f32::NEG_INFINITY } else { 0.0 }); VECTORS];
        let mut argmaxes = [simd.splat_u32s(first as u32); VECTORS];
        for outer in self.rows {
            for block in blocks(0..taps.count, LONGEST_CHAIN) {
                if !self.is_max {
                    results = make_room::<S>(&mut totals, results, block.len());
                }
                for tap in block {
                    let source = outer.combine(taps.get(tap));
                    // SAFETY: taps lead only to elements of x.
                    let values = unsafe { read::<S>(image, plane + source.offset, x[1], count) };
                    for ((result, argmax), value) in results.iter_mut().zip(&mut argmaxes).zip(values) {
                        if self.is_max {
                            update_maxima(simd, result, argmax, value, source.argmax);
                        } else {
                            *result = simd.add_f32s(*result, value);
                        }
                    }
                }
            }
        }
        results = finish::<S>(totals, results);
        let reciprocal =
            simd.splat_f32s(if self.is_max { 1.0 } else { self.reciprocal * self.columns.reciprocal(column) });
        let spilled_argmaxes = argmaxes;
        for result in &mut results {
            *result = simd.mul_f32s(*result, reciprocal);
        }
        // SAFETY: the caller's promise.
        unsafe {
            write::<S>(pooled, to + column * y[4], y[1], results, count);
            indices.write(
                index_to + column * index_strides[4],
                index_strides[1],
                &cast_slice(&spilled_argmaxes)[..black_box(count)],
            );
        }
    }

    /// # Safety
    /// As for [`forward`](Self::forward).
    #[inline(always)]
    unsafe fn backward<S: Simd>(&self, simd: S, row: Row, column: usize, count: usize, mut totals: CompensatedSums) {
        let Tensors { image, pooled, indices, strides: [x, y, index_strides] } = self.tensors;
        let [(_, to), (plane, _), (index_plane, _)] = self.tensors.offsets(row);
        let zero = simd.splat_f32s(0.0);
        let mut sums = [zero; VECTORS];
        let mut argmaxes = [simd.splat_u32s(0); VECTORS];
        for inner in self.columns.windows(column) {
            for block in blocks(0..self.rows.len(), LONGEST_CHAIN) {
                sums = make_room::<S>(&mut totals, sums, block.len());
                for outer in &self.rows[block] {
                    let source = outer.combine(inner);
                    // SAFETY: taps lead only to elements of dy and the indices.
                    let values = unsafe {
                        let argmaxes = &mut cast_slice_mut(&mut argmaxes)[..black_box(count)];
                        indices.read(index_plane + source.index_offset, index_strides[1], argmaxes);
                        read::<S>(pooled, plane + source.offset, y[1], count)
                    };
                    for ((sum, argmax), value) in sums.iter_mut().zip(argmaxes).zip(values) {
                        let term = match self.is_max {
                            true => simd.select_f32s(
                                simd.equal_u32s(argmax, simd.splat_u32s(source.argmax as u32)),
                                value,
                                zero,
                            ),
                            false => simd.mul_f32s(simd.splat_f32s(source.reciprocal), value),
                        };
                        *sum = simd.add_f32s(*sum, term);
                    }
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe { write::<S>(image, to + column * x[4], x[1], finish::<S>(totals, sums), count) };
    }

    /// # Safety
    /// As for [`forward`](Self::forward), for `channels` of every column.
    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S, backward: bool, row: Row, channels: Range<usize>, width: usize) {
        // Whole vectors of contiguous f32 get loops of their own. Assigning the type, the strides and the mode here makes
        // them constants in those loops.
        let lanes = VECTORS * S::F32_LANES;
        let mut dense = self;
        let Tensors { image, pooled, strides: [x, y, indices], .. } = &mut dense.tensors;
        let is_dense = image.dtype == DType::F32 && [x[1], y[1], indices[1]] == [1; 3];
        image.dtype = DType::F32;
        pooled.dtype = DType::F32;
        x[1] = 1;
        y[1] = 1;
        indices[1] = 1;
        let end = channels.start + if is_dense { channels.len() / lanes * lanes } else { 0 };
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_max {
                Self { is_max: true, ..dense }.sweep::<S, true>(simd, backward, row, channels.start..end, width);
            } else {
                Self { is_max: false, ..dense }.sweep::<S, true>(simd, backward, row, channels.start..end, width);
            }
            self.sweep::<S, false>(simd, backward, row, end..channels.end, width);
        }
    }

    /// # Safety
    /// As for [`run`](Self::run). With `WHOLE`, the channels must fill their vectors.
    #[inline(always)]
    unsafe fn sweep<S: Simd, const WHOLE: bool>(
        self,
        simd: S,
        backward: bool,
        row: Row,
        channels: Range<usize>,
        width: usize,
    ) {
        let lanes = VECTORS * S::F32_LANES;
        if channels.is_empty() {
            return;
        }
        let mut totals = [0.0; MOST_LANES];
        for column in 0..width {
            for channel in channels.clone().step_by(lanes) {
                let row = Row { channel, ..row };
                let count = if WHOLE { lanes } else { lanes.min(channels.end - channel) };
                // SAFETY: the caller's promise.
                unsafe {
                    if backward {
                        self.backward(simd, row, column, count, CompensatedSums::new(&mut totals))
                    } else {
                        self.forward(simd, row, column, count, CompensatedSums::new(&mut totals))
                    }
                }
            }
        }
    }
}

/// [`CompensatedSums::make_room`], on a copy so that the sums can stay in registers.
#[inline(always)]
fn make_room<S: Simd>(totals: &mut CompensatedSums, sums: [S::f32s; VECTORS], terms: usize) -> [S::f32s; VECTORS] {
    if !totals.must_spill_before(terms) {
        return sums;
    }
    let mut spilled = sums;
    totals.spill(cast_slice_mut(&mut spilled));
    spilled
}

/// [`CompensatedSums::finish`], on a copy for the same reason.
#[inline(always)]
fn finish<S: Simd>(totals: CompensatedSums, sums: [S::f32s; VECTORS]) -> [S::f32s; VECTORS] {
    if !totals.is_used() {
        return sums;
    }
    let mut spilled = sums;
    totals.finish(cast_slice_mut(&mut spilled));
    spilled
}

/// # Safety
/// As for [`Floats::read`], for `count` elements.
#[inline(always)]
unsafe fn read<S: Simd>(from: Floats, offset: usize, stride: usize, count: usize) -> [S::f32s; VECTORS] {
    let mut values = [Zeroable::zeroed(); VECTORS];
    // SAFETY: the caller's promise.
    unsafe {
        if from.dtype == DType::F32 && stride == 1 && count == VECTORS * S::F32_LANES {
            return from.data.cast::<f32>().add(offset).cast::<[S::f32s; VECTORS]>().read_unaligned();
        }
        from.read(offset, stride, &mut cast_slice_mut(&mut values)[..black_box(count)]);
    }
    values
}

/// # Safety
/// As for [`Floats::write`], for `count` elements.
#[inline(always)]
unsafe fn write<S: Simd>(to: Floats, offset: usize, stride: usize, values: [S::f32s; VECTORS], count: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if to.dtype == DType::F32 && stride == 1 && count == VECTORS * S::F32_LANES {
            return to.data.cast::<f32>().add(offset).cast::<[S::f32s; VECTORS]>().write_unaligned(values);
        }
        let spilled = values;
        to.write(offset, stride, &cast_slice(&spilled)[..black_box(count)]);
    }
}

impl Solution for ChannelsSolution {
    fn config(&self) -> String {
        "channels".into()
    }

    fn cost(&self) -> Cost {
        let channels = self.problem.pooling.x.shape()[1].max(1);
        let cycles = if self.problem.pooling.channels_are_fastest() { 0.3 } else { 1.5 };
        let lanes = VECTORS * self.cpu.isa.lanes();
        let steps = channels / lanes + if channels.is_multiple_of(lanes) { 0 } else { RAGGED_STEPS };
        let padding = (steps * lanes) as f64 / channels as f64;
        self.cpu.parallel(1, gathered_terms(&self.problem) * cycles * padding / self.cpu.threads as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let problem @ PoolProblem { pooling, backward } = &self.problem;
        let [depths, heights, columns] = &self.axes;
        let tensors = Tensors::new(problem, call);
        let [depth, height, width] = written_lengths(problem);
        let channels = pooling.x.shape()[1];
        let channel_blocks = channels.div_ceil(CHANNELS_PER_TASK);
        let count = pooling.x.shape()[0] * depth * height * channel_blocks;
        let [most_depths, most_heights, _] =
            pooling.axes.map(|axis| if *backward { axis.most_covering() } else { axis.window.size.min(axis.input) });

        call.pool().try_for_each_range(count, count.div_ceil(8 * self.cpu.threads), |tasks| {
            let mut rows = memory::with_capacity(most_depths * most_heights)?;
            for task in tasks {
                let first = task % channel_blocks * CHANNELS_PER_TASK;
                let row_index = task / channel_blocks;
                let sample = row_index / height / depth;
                let depth = row_index / height % depth;
                let height = row_index % height;
                rows.clear();
                let mut reciprocal = 1.0;
                if *backward {
                    rows.extend(depths.windows(depth).flat_map(|a| heights.windows(height).map(move |b| a.combine(b))));
                } else {
                    let taps = heights.taps(height);
                    rows.extend(depths.taps(depth).iter().flat_map(|a| taps.iter().map(move |b| a.combine(b))));
                    reciprocal = depths.reciprocal(depth) * heights.reciprocal(height);
                }
                let task = Task { tensors, is_max: pooling.mode == PoolMode::Max, rows: &rows, columns, reciprocal };
                let row = Row { sample, channel: first, depth, height };
                let own_channels = first..channels.min(first + CHANNELS_PER_TASK);
                // SAFETY: the caller vouches for the tensors, and no other task has these channels of this row.
                dispatch!(self.cpu.isa, |simd| unsafe { task.run(simd, *backward, row, own_channels, width) });
            }
            Ok(())
        })
    }
}
