//! Any pooling, one pixel at a time: a few vectors of neighbouring channels stay in registers through all their taps.

use std::sync::OnceLock;

use oxidnn_core::cpu::CpuInfo;
use oxidnn_core::plan::{Call, Problem, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};

use super::{Link, Links, NO_ELEMENT, Row, Tensors, keep_larger, written_lengths};
use crate::pool::{PoolMode, PoolProblem};

const LANES: usize = 32;
/// The channels of one task. More would leave a global pooling of one image to one thread.
const BAND: usize = 8 * LANES;

struct Channels {
    problem: PoolProblem,
    cpu: CpuInfo,
    links: OnceLock<[Links; 3]>,
}

pub fn solve(problem: &PoolProblem, cpu: &CpuInfo) -> Solutions {
    boxed([Channels { problem: problem.clone(), cpu: *cpu, links: OnceLock::new() }])
}

/// One row of the result.
struct Task<'a> {
    tensors: &'a Tensors,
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
    unsafe fn forward(&self, row: Row, column: usize, count: usize) {
        let Tensors { image, pooled, indices, strides: [x, y, index_strides] } = *self.tensors;
        let [(plane, _), (_, to), (_, index_to)] = self.tensors.offsets(row);
        let mut results = [if self.is_max { f32::NEG_INFINITY } else { 0.0 }; LANES];
        let (mut names, mut values) = ([NO_ELEMENT; LANES], [0.0; LANES]);
        for above in self.rows {
            for &beside in self.columns.of(column) {
                let link = above.and(beside);
                // SAFETY: links lead only to elements of x.
                unsafe { image.read(plane + link.offset, x[1], &mut values[..count]) };
                if self.is_max {
                    for lane in 0..LANES {
                        keep_larger(&mut results[lane], &mut names[lane], values[lane], link.name);
                    }
                } else {
                    results.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
                }
            }
        }
        if !self.is_max {
            let share = self.share * self.columns.shares[column];
            results.iter_mut().for_each(|sum| *sum *= share);
        }
        // SAFETY: the caller's promise.
        unsafe {
            pooled.write(to + column * y[4], y[1], &results[..count]);
            indices.write(index_to + column * index_strides[4], index_strides[1], &names[..count]);
        }
    }

    /// # Safety
    /// Likewise.
    #[inline(always)]
    unsafe fn backward(&self, row: Row, column: usize, count: usize) {
        let Tensors { image, pooled, indices, strides: [x, y, index_strides] } = *self.tensors;
        let [(_, to), (plane, _), (index_plane, _)] = self.tensors.offsets(row);
        let (mut sums, mut names, mut values) = ([0.0; LANES], [0; LANES], [0.0; LANES]);
        for above in self.rows {
            for &beside in self.columns.of(column) {
                let link = above.and(beside);
                // SAFETY: links lead only to elements of dy and the indices.
                unsafe {
                    pooled.read(plane + link.offset, y[1], &mut values[..count]);
                    indices.read(index_plane + link.index_offset, index_strides[1], &mut names[..count]);
                }
                if self.is_max {
                    for lane in 0..LANES {
                        sums[lane] += if names[lane] == link.name { values[lane] } else { 0.0 };
                    }
                } else {
                    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += link.share * value);
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe { image.write(to + column * x[4], x[1], &sums[..count]) };
    }
}

impl Solution for Channels {
    fn config(&self) -> String {
        format!("lanes{LANES}")
    }

    fn estimate_us(&self) -> f64 {
        let channels = self.problem.pooling.x.shape()[1].max(1);
        let cycles = if self.problem.pooling.channels_are_fastest() { 0.3 } else { 1.5 };
        let padding = channels.next_multiple_of(LANES) as f64 / channels as f64;
        self.cpu.parallel_us(1, self.problem.work().flops * cycles * padding / self.cpu.threads as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let problem @ PoolProblem { pooling, backward } = &self.problem;
        let [depths, heights, columns] = self.links.get_or_init(|| [0, 1, 2].map(|axis| Links::new(problem, axis)));
        let (tensors, [depth, height, width]) = (&Tensors::new(problem, call), written_lengths(problem));
        let (channels, bands) = (pooling.x.shape()[1], pooling.x.shape()[1].div_ceil(BAND));
        let count = pooling.x.shape()[0] * depth * height * bands;

        call.pool().for_each_range(count, count.div_ceil(8 * self.cpu.threads), |tasks| {
            let mut rows = Vec::new();
            for task in tasks {
                let (first, line) = (task % bands * BAND, task / bands);
                let (sample, depth, height) = (line / height / depth, line / height % depth, line % height);
                rows.clear();
                rows.extend(depths.of(depth).iter().flat_map(|a| heights.of(height).iter().map(|&b| a.and(b))));
                let share = if *backward { 1.0 } else { depths.shares[depth] * heights.shares[height] };
                let task = Task { tensors, is_max: pooling.mode == PoolMode::Max, rows: &rows, columns, share };
                dispatch!(self.cpu.isa, |_simd| for column in 0..width {
                    for channel in (first..channels.min(first + BAND)).step_by(LANES) {
                        let row = Row { sample, channel, depth, height };
                        // SAFETY: the caller vouches for the tensors, and no other task has these channels of this row.
                        // A constant count is what keeps the lanes in registers.
                        unsafe {
                            match (backward, channels - channel) {
                                (false, LANES..) => task.forward(row, column, LANES),
                                (true, LANES..) => task.backward(row, column, LANES),
                                (false, rest) => task.forward(row, column, rest),
                                (true, rest) => task.backward(row, column, rest),
                            }
                        }
                    }
                });
            }
        });
        Ok(())
    }
}
