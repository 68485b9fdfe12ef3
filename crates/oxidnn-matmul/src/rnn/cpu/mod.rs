//! The recurrence on a CPU: one parallel region for a whole layer.
//!
//! Work     Directions, and groups of samples, never need each other: each is a *recurrence* of its own. Threads that
//!          are left over split a recurrence's hidden units into *parts*, which meet at a barrier after every stage.
//!          That also splits the weights, so that each thread's share can stay in its own cache.
//! Stage    A part multiplies the *message*, which is what all parts wrote in the stage before, by its packed weights.
//!          It then runs its cells on the products while they are still in the cache.
//! Order    Every sum runs in the order of K on one thread, so results do not depend on the number of threads.

mod barrier;
mod cell;
mod part;

use oxidnn_core::cost::{CPU_FORK, Cost};
use oxidnn_core::device::{Address, Target};
use oxidnn_core::plan::{Call, Solutions};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::{CpuInfo, Floats, gemm, try_with_scratch};

use super::sweep::{Engine, Stage, Sweep, Transfer};
use super::{RnnPass, RnnProblem, schedule};
use barrier::StealingBarrier;
use part::{Phase, Recurrence, StagePartition};

/// The size of the weights that a core's own cache is assumed to hold.
const CACHED_BYTES: usize = 512 << 10;

struct CpuEngine {
    cpu: CpuInfo,
    /// The samples of one recurrence.
    samples: usize,
    recurrences: usize,
    parts: usize,
    partitions: Vec<StagePartition>,
    /// The floats of one message, and of all the scratch of one recurrence.
    message_floats: usize,
    recurrence_floats: usize,
    sweep_cost: Cost,
}

pub fn solve(problem: &RnnProblem, cpu: &CpuInfo) -> Solutions {
    let batch = problem.sequences.batch().max(1);
    let directions = problem.options.directions;
    let threads = cpu.threads.div_ceil(directions);
    let most_parts = problem.options.state_width().div_ceil(32);
    // Each split is a number of groups of samples, and of parts: by samples alone, by both, and by units alone.
    let mut splits = vec![(threads.min(batch), 1), (threads.min(batch), (threads / batch).max(1)), (1, threads)];
    for (_, parts) in &mut splits {
        *parts = most_parts.min(*parts);
    }
    splits.dedup();
    splits.truncate(if problem.pass == RnnPass::BackwardWeights { 1 } else { 3 });
    let engines = splits.into_iter().map(|(groups, parts)| CpuEngine::new(problem, cpu, batch.div_ceil(groups), parts));
    schedule::solutions(problem, Target::Cpu(*cpu), engines.collect())
}

impl CpuEngine {
    fn new(problem: &RnnProblem, cpu: &CpuInfo, samples: usize, parts: usize) -> Self {
        let stages = if problem.pass == RnnPass::BackwardWeights { Vec::new() } else { Stage::all(problem) };
        let partitions: Vec<_> =
            stages.into_iter().map(|stage| StagePartition::new(stage, cpu.isa, samples, parts)).collect();
        let recurrences = problem.options.directions * problem.sequences.batch().div_ceil(samples);
        let message_floats = (samples * problem.options.gate_width()).next_multiple_of(16);
        let recurrence_floats =
            2 * message_floats + parts * partitions.iter().map(StagePartition::floats).sum::<usize>();

        let cycles = |partition: &StagePartition| {
            let bytes = partition.columns * partition.stage.depth * size_of::<f32>();
            let streaming = bytes as f64 / if bytes > CACHED_BYTES { 16.0 } else { 32.0 };
            let cells = (samples * partition.units * problem.options.gates() * 16 / cpu.isa.lanes()) as f64;
            let barrier = if parts > 1 { 1200.0 + (samples * partition.stage.depth) as f64 } else { 0.0 };
            gemm::cycles(cpu.isa, samples, partition.columns, partition.stage.depth).max(streaming) + cells + barrier
        };
        let sweep_cycles = problem.sequences.steps() as f64 * partitions.iter().map(cycles).sum::<f64>();
        let sweep_cost = cpu.parallel(recurrences * parts, sweep_cycles);
        Self { cpu: *cpu, samples, recurrences, parts, partitions, message_floats, recurrence_floats, sweep_cost }
    }
}

impl Engine for CpuEngine {
    fn config(&self) -> String {
        format!("samples{}-parts{}", self.samples, self.parts)
    }

    fn sweep_cost(&self) -> Cost {
        self.sweep_cost.clone()
    }

    fn copy_cost(&self) -> Cost {
        CPU_FORK.once()
    }

    fn scratch(&self) -> usize {
        self.recurrences * self.recurrence_floats * size_of::<f32>()
    }

    unsafe fn transfer(&self, problem: &RnnProblem, call: &Call, transfer: &Transfer) -> Result<()> {
        let Transfer { dropout, shape, .. } = transfer;
        let [read, written] = shape.are_wide.map(|is_wide| if is_wide != 0 { DType::F32 } else { problem.dtype });
        let from = Floats { data: transfer.from, dtype: read };
        let to = Floats { data: transfer.to, dtype: written };
        let columns = shape.columns;
        let period = shape.columns.min(shape.from_pitch);
        call.pool().try_for_each_range(shape.count, 8192usize.div_ceil(columns), |rows| {
            try_with_scratch([columns, period], |[sums, values]| {
                // SAFETY: rows of the two matrices, and no other task has these rows.
                dispatch!(self.cpu.isa, |_simd| unsafe {
                    for row in rows {
                        sums.fill(0.0);
                        if !problem.sequences.is_padding(row) {
                            if shape.adds != 0 {
                                to.read(row * columns, 1, sums);
                            }
                            for block in 0..shape.fold {
                                from.read(row * shape.from_pitch + block * columns, 1, values);
                                sums.chunks_mut(period).for_each(|sums| cell::add(sums, values));
                            }
                            if dropout.rate.scale != 1.0 {
                                dropout.draws.mask(dropout.rate, (row * columns) as u64, 1, values);
                                for (sum, kept) in sums.iter_mut().zip(&*values) {
                                    *sum *= kept * dropout.rate.scale;
                                }
                            }
                        }
                        to.write(row * columns, 1, sums);
                    }
                });
            })
        })
    }

    unsafe fn sweep(&self, problem: &RnnProblem, call: &Call, sweep: &Sweep, scratch: Address) -> Result<()> {
        let stages = self.partitions.len();
        let steps = problem.sequences.steps();
        let barriers: Vec<_> = (0..self.recurrences).map(|_| StealingBarrier::new(self.parts)).collect();
        call.pool().for_each(self.recurrences * self.parts, |task| {
            let index = task / self.parts;
            let directions = problem.options.directions;
            let floats = |offset: usize| scratch.cast::<f32>().wrapping_add(index * self.recurrence_floats + offset);
            let first = index / directions * self.samples;
            let samples = first..problem.sequences.batch().min(first + self.samples);
            let recurrence = Recurrence { problem, sweep, isa: self.cpu.isa, direction: index % directions, samples };

            barriers[index].run_phases(task % self.parts, (steps + 2) * stages, |count, part| {
                let stage = count % stages;
                let round = count / stages;
                let phase = match round {
                    0 => Phase::Begin,
                    _ if round > steps => Phase::End,
                    _ => Phase::Step(round - 1),
                };
                let earlier: usize = self.partitions[..stage].iter().map(StagePartition::floats).sum();
                let own = 2 * self.message_floats + earlier * self.parts + part * self.partitions[stage].floats();
                // The two buffers for messages take turns at being read and written.
                let messages = [count, count + 1].map(|count| floats(count % 2 * self.message_floats));
                // SAFETY: the caller vouches for the sweep and the scratch. The barrier gives each part of a phase to one
                // thread, once the phase before is over, and parts write only their own units.
                unsafe { self.partitions[stage].run(&recurrence, part, phase, floats(own), messages) };
            });
        });
        Ok(())
    }
}
