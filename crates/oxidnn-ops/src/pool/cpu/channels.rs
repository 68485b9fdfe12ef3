//! Any pooling, one pixel at a time: a few vectors of neighbouring channels stay in registers through all their taps.
//!
//! Conversions get their count through `black_box`: if it is known, they are unrolled before they can be vectorised.

use std::hint::black_box;
use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Problem, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, Floats};
use pulp::Simd;

use super::links::{Link, Links};
use super::totals::Totals;
use super::{NO_ELEMENT, Row, Tensors, blocks, written_lengths};
use crate::pool::{PoolMode, PoolProblem};

const VECTORS: usize = 4;
/// The channels in those vectors on the widest instruction set.
const MOST_LANES: usize = VECTORS * 16;
/// The channels of one task. More would leave a global pooling of one image to one thread.
const BAND: usize = 256;

struct Channels {
    problem: PoolProblem,
    cpu: CpuInfo,
    links: [Links; 3],
}

pub fn solve(problem: &PoolProblem, cpu: &CpuInfo) -> Solutions {
    boxed([Channels { problem: problem.clone(), cpu: *cpu, links: Links::of(&problem.pooling) }])
}

/// One row of the result.
#[derive(Clone, Copy)]
struct Task<'a> {
    tensors: Tensors,
    is_max: bool,
    /// The links along the depth and the height, combined.
    rows: &'a [Link],
    columns: &'a Links,
    /// The reciprocal of a mean's divisor along those two axes.
    share: f32,
}

impl Task<'_> {
    /// # Safety
    /// The `count` channels from `row`'s must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn forward<S: Simd>(&self, simd: S, row: Row, column: usize, count: usize, mut totals: Totals) {
        let Tensors { image, pooled, indices, strides: [x, y, index_strides] } = self.tensors;
        let [(plane, _), (_, to), (_, index_to)] = self.tensors.offsets(row);
        let taps = self.columns.taps(column);
        let first = self.rows.first().zip(taps.links().next()).map_or(NO_ELEMENT, |(a, b)| a.and(b).name);
        let mut results = [simd.splat_f32s(if self.is_max { f32::NEG_INFINITY } else { 0.0 }); VECTORS];
        let mut names = [simd.splat_u32s(first as u32); VECTORS];
        for above in self.rows {
            for block in blocks(0..taps.count, LONGEST_CHAIN) {
                if !self.is_max {
                    results = make_room::<S>(&mut totals, results, block.len());
                }
                for tap in block {
                    let link = above.and(taps.link(tap));
                    // SAFETY: links lead only to elements of x.
                    let values = unsafe { read::<S>(image, plane + link.offset, x[1], count) };
                    for ((result, name), value) in results.iter_mut().zip(&mut names).zip(values) {
                        if self.is_max {
                            // As `keep_larger`.
                            let is_nan = simd.not_m32s(simd.equal_f32s(value, value));
                            let wins = simd.or_m32s(simd.greater_than_f32s(value, *result), is_nan);
                            *result = simd.select_f32s(wins, value, *result);
                            *name = simd.select_u32s(wins, simd.splat_u32s(link.name as u32), *name);
                        } else {
                            *result = simd.add_f32s(*result, value);
                        }
                    }
                }
            }
        }
        results = finish::<S>(totals, results);
        let share = simd.splat_f32s(if self.is_max { 1.0 } else { self.share * self.columns.share(column) });
        let named = names;
        for result in &mut results {
            *result = simd.mul_f32s(*result, share);
        }
        // SAFETY: the caller's promise.
        unsafe {
            write::<S>(pooled, to + column * y[4], y[1], results, count);
            indices.write(
                index_to + column * index_strides[4],
                index_strides[1],
                &cast_slice(&named)[..black_box(count)],
            );
        }
    }

    /// # Safety
    /// Likewise.
    #[inline(always)]
    unsafe fn backward<S: Simd>(&self, simd: S, row: Row, column: usize, count: usize, mut totals: Totals) {
        let Tensors { image, pooled, indices, strides: [x, y, index_strides] } = self.tensors;
        let [(_, to), (plane, _), (index_plane, _)] = self.tensors.offsets(row);
        let zero = simd.splat_f32s(0.0);
        let mut sums = [zero; VECTORS];
        let mut names = [simd.splat_u32s(0); VECTORS];
        for beside in self.columns.windows(column) {
            for block in blocks(0..self.rows.len(), LONGEST_CHAIN) {
                sums = make_room::<S>(&mut totals, sums, block.len());
                for above in &self.rows[block] {
                    let link = above.and(beside);
                    // SAFETY: links lead only to elements of dy and the indices.
                    let values = unsafe {
                        let names = &mut cast_slice_mut(&mut names)[..black_box(count)];
                        indices.read(index_plane + link.index_offset, index_strides[1], names);
                        read::<S>(pooled, plane + link.offset, y[1], count)
                    };
                    for ((sum, name), value) in sums.iter_mut().zip(names).zip(values) {
                        let term = match self.is_max {
                            true => {
                                simd.select_f32s(simd.equal_u32s(name, simd.splat_u32s(link.name as u32)), value, zero)
                            }
                            false => simd.mul_f32s(simd.splat_f32s(link.share), value),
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
    /// Likewise, for `channels` of every column.
    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S, backward: bool, row: Row, channels: Range<usize>, width: usize) {
        // Whole vectors of neighbouring f32 get loops of their own, in which all that is constant, and the mode too.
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
            match self.is_max {
                true => {
                    Self { is_max: true, ..dense }.sweep::<S, true>(simd, backward, row, channels.start..end, width)
                }
                false => {
                    Self { is_max: false, ..dense }.sweep::<S, true>(simd, backward, row, channels.start..end, width)
                }
            }
            self.sweep::<S, false>(simd, backward, row, end..channels.end, width);
        }
    }

    /// # Safety
    /// Likewise. With `WHOLE`, the channels must fill their vectors.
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
                        self.backward(simd, row, column, count, Totals::new(&mut totals))
                    } else {
                        self.forward(simd, row, column, count, Totals::new(&mut totals))
                    }
                }
            }
        }
    }
}

/// [`Totals::make_room`], on a copy so that the sums can stay in registers.
#[inline(always)]
fn make_room<S: Simd>(totals: &mut Totals, sums: [S::f32s; VECTORS], terms: usize) -> [S::f32s; VECTORS] {
    if !totals.must_spill_before(terms) {
        return sums;
    }
    let mut spilled = sums;
    totals.spill(cast_slice_mut(&mut spilled));
    spilled
}

/// [`Totals::finish`], likewise.
#[inline(always)]
fn finish<S: Simd>(totals: Totals, sums: [S::f32s; VECTORS]) -> [S::f32s; VECTORS] {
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

impl Solution for Channels {
    fn config(&self) -> String {
        "channels".into()
    }

    fn cost(&self) -> Cost {
        let channels = self.problem.pooling.x.shape()[1].max(1);
        let cycles = if self.problem.pooling.channels_are_fastest() { 0.3 } else { 1.5 };
        let padding = channels.next_multiple_of(VECTORS * self.cpu.isa.lanes()) as f64 / channels as f64;
        self.cpu.parallel(1, self.problem.work().flops * cycles * padding / self.cpu.threads as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let problem @ PoolProblem { pooling, backward } = &self.problem;
        let [depths, heights, columns] = &self.links;
        let tensors = Tensors::new(problem, call);
        let [depth, height, width] = written_lengths(problem);
        let channels = pooling.x.shape()[1];
        let bands = pooling.x.shape()[1].div_ceil(BAND);
        let count = pooling.x.shape()[0] * depth * height * bands;
        let [most_depths, most_heights, _] =
            pooling.axes.map(|axis| if *backward { axis.most_covering() } else { axis.window.size.min(axis.input) });

        call.pool().try_for_each_range(count, count.div_ceil(8 * self.cpu.threads), |tasks| {
            let mut rows = memory::with_capacity(most_depths * most_heights)?;
            for task in tasks {
                let first = task % bands * BAND;
                let line = task / bands;
                let sample = line / height / depth;
                let depth = line / height % depth;
                let height = line % height;
                rows.clear();
                let mut share = 1.0;
                if *backward {
                    rows.extend(depths.windows(depth).flat_map(|a| heights.windows(height).map(move |b| a.and(b))));
                } else {
                    let taps = heights.taps(height);
                    rows.extend(depths.taps(depth).links().flat_map(|a| taps.links().map(move |b| a.and(b))));
                    share = depths.share(depth) * heights.share(height);
                }
                let task = Task { tensors, is_max: pooling.mode == PoolMode::Max, rows: &rows, columns, share };
                let row = Row { sample, channel: first, depth, height };
                let band = first..channels.min(first + BAND);
                // SAFETY: the caller vouches for the tensors, and no other task has these channels of this row.
                dispatch!(self.cpu.isa, |simd| unsafe { task.run(simd, *backward, row, band, width) });
            }
            Ok(())
        })
    }
}
