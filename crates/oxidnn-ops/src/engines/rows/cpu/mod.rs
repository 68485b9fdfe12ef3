//! Rows on a CPU, a block of neighbouring elements at a time.
//!
//! Vectors run *along* a row if its elements are neighbours in memory, and else *across* a tile of rows, a step of all
//! of them at a time. A tile is mapped as soon as it is reduced, while it is still in the cache. If there are few tiles,
//! each is cut into parts; the cut depends only on the shape, so results do not depend on the number of threads.

mod blocks;
mod formula;
mod totals;
mod worker;

use std::ops::Range;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Scalars, Solution};
use oxidnn_core::{Result, memory};
use oxidnn_cpu::CpuInfo;

pub use self::blocks::{BLOCK, Matrix, Reader, Writer};
pub use self::formula::{Block, Formula, Spare, Summary, for_each_element};
use self::formula::{Lanes, Loops};
pub use self::totals::{Exponentials, Moments, Pair, State, Sums, Total};
use self::worker::Worker;
use super::{OUTPUT, Rows, SLOTS, SUMMARIES};

/// Shorter runs than this are not worth a block each.
const SHORT_RUN: usize = 64;
/// A task has about this many elements, which is some microseconds of work.
const TASK_ELEMENTS: usize = 1 << 15;
/// Enough tasks for the threads of a large machine.
const ENOUGH_TASKS: usize = 32;

/// How the rows are cut up.
struct Sweep {
    rows: Rows,
    cpu: CpuInfo,
    count: usize,
    length: usize,
    matrices: [Option<Matrix>; SLOTS],
    /// If a block crosses rows, how many neighbours in it belong to each. Short rows are one step each.
    across: Option<usize>,
    /// The rows in a tile, and the blocks in it.
    tile: usize,
    steps: usize,
    parts: usize,
}

/// The one way to run `rows`, with the formula that `make` gives for a run's scalars.
pub fn solution<F: Formula + 'static>(
    rows: Rows,
    cpu: &CpuInfo,
    make: impl Fn(&Scalars) -> F + Send + Sync + 'static,
) -> Vec<Box<dyn Solution>> {
    vec![Box::new(SweepSolution { sweep: Sweep::new(rows, cpu), make_formula: make })]
}

impl Rows {
    /// What a solver costs that has loops of its own for these rows. It is half of what the general sweep costs.
    pub fn cost_in_one_pass(&self, cpu: &CpuInfo) -> Cost {
        cpu.parallel((self.count() * self.length()).div_ceil(TASK_ELEMENTS), 0.75 * TASK_ELEMENTS as f64)
    }
}

impl Sweep {
    fn new(rows: Rows, cpu: &CpuInfo) -> Self {
        let count = rows.count();
        let length = rows.length();
        let run = rows.run().max(1);
        let kept = rows.order(false);
        let reduced = rows.order(true);
        let across = (if run < length { run < SHORT_RUN } else { run <= BLOCK / 4 }).then_some(run);
        let (outer, inner) = reduced.split_at(reduced.len() - rows.inner_axes().len());
        let matrices = std::array::from_fn(|slot| match across {
            _ if SUMMARIES.contains(&slot) => Matrix::of_summary(&rows, slot),
            None => Matrix::of_rows(&rows, slot),
            Some(_) => rows.desc(slot).map(|desc| {
                let is_the_same_for_each_row = kept.iter().all(|&axis| desc.strides()[axis] == 0);
                Matrix::new(desc, outer, &[&kept, inner].concat()).periodic_if(is_the_same_for_each_row)
            }),
        });
        let (tile, steps) = across.map_or((1, length.div_ceil(BLOCK)), |run| (BLOCK / run, length / run));
        let wanted =
            ENOUGH_TASKS.div_ceil(count.div_ceil(tile).max(1)).min(tile.min(count) * length / (4 * TASK_ELEMENTS));
        let parts = wanted.clamp(1, steps.max(1));
        Self { rows, cpu: *cpu, count, length, matrices, across, tile, steps, parts }
    }

    fn rows_of(&self, tile: usize) -> Range<usize> {
        tile * self.tile..self.count.min((tile + 1) * self.tile)
    }

    /// # Safety
    /// As for [`Solution::run`].
    unsafe fn run(&self, call: &Call, loops: &dyn Loops) -> Result<()> {
        let tiles = self.count.div_ceil(self.tile);
        let parts = self.parts;
        // SAFETY: the caller vouches for the tensors, and each task below writes its own tiles or its own part of one.
        let with_worker = |work: &mut dyn FnMut(&mut Worker)| unsafe { Worker::with(self, call, loops, work) };
        if parts == 1 {
            let tiles_per_task = TASK_ELEMENTS.div_ceil(self.tile * self.length.max(1));
            call.pool().for_each_range(tiles, tiles_per_task, |tiles| {
                with_worker(&mut |worker| {
                    for rows in tiles.clone().map(|tile| self.rows_of(tile)) {
                        worker.gather(&rows, 0..self.steps);
                        worker.summarise(&rows, true);
                        worker.map(&rows, 0..self.steps);
                    }
                });
            });
            return Ok(());
        }

        let steps_of = |task: usize| self.steps * (task % parts) / parts..self.steps * (task % parts + 1) / parts;
        let partial = call.pool().try_map(tiles * parts, |task| {
            let mut totals = Ok(Vec::new());
            with_worker(&mut |worker| {
                worker.gather(&self.rows_of(task / parts), steps_of(task));
                totals = memory::collect(worker.totals.iter().copied());
            });
            totals
        })?;
        let mapped_parts = if self.matrices[OUTPUT].is_some() { parts } else { 1 };
        call.pool().for_each(tiles * mapped_parts, |task| {
            let tile = task / mapped_parts;
            let part = task % mapped_parts;
            let rows = self.rows_of(tile);
            let partial = &partial[tile * parts..][..parts];
            with_worker(&mut |worker| {
                let total = |row: usize| partial.iter().fold(loops.empty(), |total, it| loops.merge(total, it[row]));
                worker.totals = (0..rows.len()).map(total).collect();
                worker.summarise(&rows, part == 0);
                worker.map(&rows, steps_of(part));
            });
        });
        Ok(())
    }
}

struct SweepSolution<Make> {
    sweep: Sweep,
    make_formula: Make,
}

impl<F: Formula, Make: Fn(&Scalars) -> F + Send + Sync> Solution for SweepSolution<Make> {
    fn config(&self) -> String {
        if self.sweep.across.is_some() { "across" } else { "along" }.into()
    }

    fn cost(&self) -> Cost {
        self.sweep
            .cpu
            .parallel((self.sweep.count * self.sweep.length).div_ceil(TASK_ELEMENTS), 1.5 * TASK_ELEMENTS as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.sweep.run(call, &(self.make_formula)(call.scalars)) }
    }
}
