//! The forward pass and the data gradient as an indirect GEMM, for any type, strides and settings.
//!
//! GEMM     M counts the pixels of a phase, N a group's output channels, and K its taps times its input channels.
//! Task     One region by some columns, whose accumulators stay in L2 while the channels go by in chunks.
//! A        It is read in place, or staged a chunk at a time, once for all taps.
//! B        A chunk of a panel fits in L1. A task's panels either stay in L2 while rows stream by, or are prefetched.
//! Groups   A task stages and stores several small groups together. Each overwrites the padding of the one before.
//! Order    The chunks do not depend on the tasks, so results repeat bit for bit at any thread count. Where K is very
//!          long, the accumulators are carried into totals now and then, so the error does not grow with K.
//! int8     A chunk's sum is at most 2^24 and so exact in f32. Chunks are added as integers.

mod blocking;

use std::ops::Range;

use oxidnn_core::cost::{CPU_CYCLE, Cost};
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Decline, Packing, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::gemm::{self, Block, LoopOrder, OffsetTables, Schedule};
use oxidnn_cpu::sums::{self, LONGEST_CHAIN};
use oxidnn_cpu::{CpuInfo, PrefetchRegion, try_with_scratch};

pub(super) use self::blocking::Blocking;
use super::blocks::{table, table_floats};
use super::epilogue::Epilogue;
use super::panels::{self, Filter, Panels, Piece};
use super::split::{Partition, Region, lengths, packed_strides, within};
use super::stage::Window;
use super::{correlation, floats, odd_pitch};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, Phase, digits};

/// The most terms that the microkernel adds in one chain. A sum of this many int8 products is exact in f32.
const LONGEST_K: usize = 2 * LONGEST_CHAIN;

struct Igemm {
    problem: Correlation,
    cpu: CpuInfo,
    blocking: Blocking,
    elapsed_cycles: f64,
}

pub fn solve(conv: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let problem = correlation(conv);
    Decline::require(problem.kind != Kind::Weights, "a forward pass or a data gradient", problem.kind)?;
    let solution = |(elapsed_cycles, blocking)| Igemm { problem: problem.clone(), cpu: *cpu, blocking, elapsed_cycles };
    boxed(Blocking::best(&problem, cpu).into_iter().map(solution))
}

/// What the tasks of one run share.
struct Run<'a> {
    call: &'a Call<'a>,
    epilogue: Epilogue<'a>,
    packed: Address,
}

/// One task's part of the output. With more than one group, it has all of their columns.
struct Task {
    phase: Phase,
    region: Region,
    groups: Range<usize>,
    columns: Range<usize>,
}

impl Task {
    /// From the first group's part of `range` to the last group's, if each group has `count`.
    fn in_groups(&self, range: &Range<usize>, count: usize) -> Range<usize> {
        self.groups.start * count + range.start..(self.groups.end - 1) * count + range.end
    }

    /// The taps, less the rows of the filter that meet only padding. With a large dilation those are many.
    fn live_taps(&self, problem: &Correlation) -> Range<usize> {
        let [depth, height, width] = &self.phase;
        let axis = &problem.axes[1];
        let rows = &self.region[2];
        let read =
            |row: usize, tap: usize| (row * axis.stride) as isize + height.first_input + tap as isize * axis.input_step;
        let mut live =
            (0..height.taps).filter(|&tap| read(rows.end - 1, tap) >= 0 && read(rows.start, tap) < axis.input as isize);
        match (depth.taps, live.next()) {
            (1, Some(first)) => first * width.taps..(live.next_back().unwrap_or(first) + 1) * width.taps,
            (_, None) => 0..0,
            _ => 0..panels::taps(&self.phase),
        }
    }
}

impl Igemm {
    fn panels(&self) -> Panels<'_> {
        Panels { problem: &self.problem, isa: self.cpu.isa, chunks: self.blocking.chunks }
    }

    fn task(&self, index: usize) -> Option<Task> {
        let Blocking { groups, regions, columns, .. } = &self.blocking;
        let [region, group, phase, part] = digits(index, [groups.parts, self.problem.phase_count(), columns.parts]);
        let phase = self.problem.phase(phase);
        if region >= regions.count() {
            return None;
        }
        let region = within(regions.region(region), &phase)?;
        Some(Task { phase, region, groups: groups.part(group), columns: columns.part(part) })
    }

    /// What to prefetch of a task's input, for these channels.
    fn fetch(&self, run: &Run, task: &Task, channels: Range<usize>) -> PrefetchRegion {
        let window = Window::new(&self.problem.a, &self.problem.axes, &task.phase, &task.region);
        window.fetch(floats(run.call, &self.problem.a), task.in_groups(&channels, self.problem.channels))
    }

    /// A block with only B set, and the order in which to read it.
    ///
    /// # Safety
    /// As for `run_task`. If each task packs for itself, `task_panels` must have room for the piece.
    unsafe fn filter(&self, run: &Run, piece: &Piece, task_panels: &mut [f32]) -> (Block, LoopOrder) {
        let panels = self.panels();
        let b_step = panels.width();
        let (b, b_panel, next) = if self.blocking.filter == Filter::PerTask {
            let pitch = piece.taps.len() * piece.channels.len() * b_step;
            // SAFETY: the caller's promise.
            unsafe { panels.pack(floats(run.call, &self.problem.b), piece, task_panels.as_mut_ptr(), pitch) };
            (task_panels.as_ptr(), pitch, task_panels.as_ptr())
        } else {
            let b = run.packed.cast::<f32>().cast_const().wrapping_add(panels.offset(piece));
            (b, panels.panel_floats(), b.wrapping_add(self.problem.taps() * piece.channels.len() * b_step))
        };
        let n = piece.columns.len();
        let k = piece.taps.len() * piece.channels.len();
        let order = if self.blocking.resident { LoopOrder::RowsOuter } else { LoopOrder::PanelsOuter(next) };
        (Block { b, b_panel, b_step, n, k, ..Block::EMPTY }, order)
    }

    /// # Safety
    /// As for `run`. Unless each task packs for itself, the run must hold all panels.
    unsafe fn run_task(&self, run: &Run, index: usize) -> Result<()> {
        let Some(task @ Task { phase, region, groups, columns }) = &self.task(index) else { return Ok(()) };
        let problem = &self.problem;
        let isa = self.cpu.isa;
        let Blocking { chunks, filter, resident, .. } = self.blocking;
        let input = floats(run.call, &problem.a);
        let window = Window::new(&problem.a, &problem.axes, phase, region);
        let shape = lengths(region);
        let live = task.live_taps(problem);
        let is_int8 = problem.a.dtype == DType::I8;
        let m = shape.iter().product::<usize>();
        let out_columns = task.in_groups(columns, problem.gemm_n);
        let tap_runs = Partition::at_most(panels::taps(phase), 1, LONGEST_K / chunks.longest());
        let is_long = !is_int8 && chunks.parts * tap_runs.parts > LONGEST_CHAIN;

        let padding = columns.len().next_multiple_of(gemm::column_unit(isa)) - columns.len();
        let can_store_directly = padding == 0 && !is_int8 && !is_long && !live.is_empty();
        let out = run.epilogue.in_place(phase, region, out_columns.start).filter(|_| can_store_directly);
        let pitch = odd_pitch(out_columns.len() + padding);
        let task_panels =
            tap_runs.longest() * chunks.longest() * columns.len().next_multiple_of(gemm::panel_width(isa));
        let sizes = [
            window.floats(groups.len() * chunks.longest(), 1),
            if filter == Filter::PerTask { task_panels } else { 0 },
            if out.is_none() { m * pitch } else { 0 },
            if is_int8 || is_long { m * pitch } else { 0 },
            table_floats(m),
            table_floats(tap_runs.length * chunks.longest()),
            table_floats(m),
        ];
        // SAFETY: each scratch slice was sized above, and the tables list this window and this task's own accumulators.
        try_with_scratch(sizes, |[staged, task_panels, accumulators, totals, a_rows, a_steps, c_rows]| unsafe {
            let (c, c_strides) = out.unwrap_or((accumulators.as_mut_ptr(), packed_strides(shape, pitch)));
            let c_rows = table(c_rows, shape, c_strides);
            let mut accumulate = false;
            let mut blocks = 0;
            totals.fill(0.0);
            for (chunk, channels) in chunks.iter().enumerate().filter(|_| !live.is_empty()) {
                let input_channels = task.in_groups(&channels, problem.channels);
                let in_place = window.in_place(input, input_channels.start);
                let is_last = chunk + 1 == chunks.parts;
                let next_input = if resident && in_place.is_some() {
                    // The microkernel itself prefetches the rows ahead of it.
                    None
                } else if is_last {
                    // Threads claim tasks in order, so this one's next task is likely to be this far on.
                    self.task(index + self.cpu.threads).map(|next| self.fetch(run, &next, chunks.part(0)))
                } else {
                    Some(self.fetch(run, task, chunks.part(chunk + 1)))
                };
                let output = (is_last && out.is_none()).then(|| run.epilogue.fetch(region, out_columns.clone()));
                let mut later = [next_input, output];

                let placed = in_place.unwrap_or_else(|| window.stage(isa, input, input_channels, 1, staged));
                let a_rows = table(a_rows, shape, placed.positions);
                let a_steps =
                    table(a_steps, [phase[0].taps, phase[1].taps, phase[2].taps, channels.len()], placed.taps);
                let live_runs = tap_runs.iter().map(|taps| taps.start.max(live.start)..taps.end.min(live.end));
                for taps in live_runs.filter(|taps| !taps.is_empty()) {
                    let tables = OffsetTables { a_rows, a_steps: &a_steps[taps.start * channels.len()..], c_rows };
                    for (nth, group) in groups.clone().enumerate() {
                        let piece = Piece {
                            group,
                            phase,
                            taps: taps.clone(),
                            channels: channels.clone(),
                            columns: columns.clone(),
                        };
                        let (block, order) = self.filter(run, &piece, task_panels);
                        let a = placed.data.wrapping_add(nth * problem.channels);
                        let c = c.add(nth * problem.gemm_n);
                        // Only the first block of a chunk prefetches.
                        let later = later.each_mut().map(|region| region.take().unwrap_or(PrefetchRegion::NOTHING));
                        let schedule = Schedule { order, later };
                        gemm::multiply_indirect(isa, &Block { a, c, m, accumulate, ..block }, tables, schedule);
                    }
                    accumulate = !is_int8;
                    blocks += 1;
                    if is_int8 {
                        self.add_as_integers(totals, accumulators);
                    } else if is_long && blocks % LONGEST_CHAIN == 0 {
                        sums::carry(totals, accumulators);
                    }
                }
            }
            if is_int8 {
                // An int32 output takes the bits as they are.
                let is_float = problem.out.dtype != DType::I32;
                for (accumulator, &total) in accumulators.iter_mut().zip(&*totals) {
                    *accumulator = if is_float { total.to_bits() as i32 as f32 } else { total };
                }
            } else if live.is_empty() {
                accumulators.fill(0.0);
            } else if is_long {
                sums::add(accumulators, totals);
            }
            if out.is_none() {
                run.epilogue.store_region(phase, region, out_columns, accumulators, c_strides);
            }
        })
    }

    /// `totals` hold the bits of int32 values.
    fn add_as_integers(&self, totals: &mut [f32], accumulators: &[f32]) {
        dispatch!(self.cpu.isa, |_simd| for (total, &sum) in totals.iter_mut().zip(accumulators) {
            // The padding between rows may hold anything.
            let sum = if sum.abs() <= (1 << 24) as f32 { sum } else { 0.0 };
            // SAFETY: it is finite, and well within the range of i32.
            *total = f32::from_bits(total.to_bits().wrapping_add_signed(unsafe { sum.to_int_unchecked() }));
        });
    }
}

impl Solution for Igemm {
    fn config(&self) -> String {
        let Blocking { regions, columns, filter, resident, .. } = self.blocking;
        let residency = if resident { "resident" } else { "streamed" };
        format!("{}x{}-{filter:?}-{residency}", regions.largest(), columns.longest()).to_lowercase()
    }

    fn cost(&self) -> Cost {
        CPU_CYCLE.times(self.elapsed_cycles)
    }

    fn workspace(&self) -> usize {
        if self.blocking.filter == Filter::Workspace { self.panels().bytes() } else { 0 }
    }

    fn packing(&self) -> Option<Packing> {
        Some(self.panels().packing())
    }

    unsafe fn pack(&self, call: &Call, to: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.panels().pack_all(call, to) };
        Ok(())
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let filter = self.blocking.filter;
        let packed = if filter == Filter::Packed { call.tensor(self.problem.b.name) } else { call.workspace };
        let run = Run { call, epilogue: Epilogue::new(&self.problem, self.cpu.isa, call), packed };
        // SAFETY: the caller's promise; the workspace has room for all panels, and is full before any task starts.
        unsafe {
            if filter == Filter::Workspace {
                self.panels().pack_all(call, packed);
            }
            call.pool().try_for_each(self.blocking.tasks(&self.problem), |task| self.run_task(&run, task))
        }
    }
}
