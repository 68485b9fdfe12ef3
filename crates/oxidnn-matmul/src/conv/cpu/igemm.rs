//! The forward pass and the data gradient as an indirect GEMM, for any type, strides and settings.
//!
//! GEMM     rows = the pixels of a phase, columns = a group's output channels, depth = taps x channels.
//! Task     One region x some columns, whose sums stay in L2 while the channels go by in chunks.
//! Source   Read where it lies, or staged a chunk at a time: once for all taps.
//! Filter   A chunk of a panel fits in L1. A task's panels either stay in L2 while rows stream by, or are prefetched.
//! Groups   A task stages and stores several small groups together. Each overwrites the padding of the one before.
//! Order    The chunks do not depend on the cut, so results repeat bit for bit at any thread count. A very deep
//!          sum is carried into totals now and then, so its error does not grow with its depth.
//! int8     A chunk's sum is at most 2^24 and so exact in f32; chunks are added as integers.

use std::ops::Range;

use oxidnn_core::cost::{CPU_CYCLE, Cost};
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Decline, Packing, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::gemm::{self, Block, LoopOrder, OffsetTables, Schedule, TILE_ROWS};
use oxidnn_cpu::sums::{self, LONGEST_CHAIN};
use oxidnn_cpu::{CpuInfo, PrefetchRegion, try_with_scratch};

use super::blocks::{table, table_floats};
use super::epilogue::Epilogue;
use super::panels::{self, Filter, Panels, Piece};
use super::split::{Load, Partition, Region, Regions, best_of_each, lengths, packed_strides};
use super::stage::Window;
use super::{correlation, fits_workspace, floats, odd_pitch};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, Phase, digits};

/// The most terms that the matrix kernel adds in one chain. A sum of this many int8 products is exact in f32.
const DEEPEST: usize = 2 * LONGEST_CHAIN;
/// A task takes enough small groups to use whole cache lines of the source and of the output.
const FEWEST_CHANNELS: usize = 64;

/// How the work is cut.
#[derive(Clone, Copy)]
pub(super) struct Blocking {
    chunks: Partition,
    groups: Partition,
    regions: Regions,
    columns: Partition,
    filter: Filter,
    /// Whether a task's panels stay in L2, so that the source and the output are each passed over once.
    resident: bool,
}

struct Igemm {
    problem: Correlation,
    cpu: CpuInfo,
    blocking: Blocking,
    elapsed_cycles: f64,
}

pub fn solve(conv: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let problem = correlation(conv);
    Decline::unless(problem.kind != Kind::Weights, "a forward pass or a data gradient")?;
    let solution = |(elapsed_cycles, blocking)| Igemm { problem: problem.clone(), cpu: *cpu, blocking, elapsed_cycles };
    boxed(Blocking::best(&problem, cpu).into_iter().map(solution))
}

/// The depth of a panel that fills most of L1. The wide panels of AVX-512 stream from L2 instead.
fn panel_depth(cpu: &CpuInfo) -> usize {
    (cpu.caches.l1 * 5 / 8 / size_of::<f32>() / gemm::panel_width(cpu.isa)).clamp(288, DEEPEST)
}

impl Blocking {
    pub(super) fn best(problem: &Correlation, cpu: &CpuInfo) -> Vec<(f64, Self)> {
        let l2 = cpu.caches.l2 / size_of::<f32>();
        let width = gemm::panel_width(cpu.isa);
        let per_chunk = panel_depth(cpu) / problem.most_taps_in_phase();
        let chunks = Partition::at_most(problem.channels, if per_chunk >= 16 { 16 } else { 8 }, per_chunk);
        // Groups share their sums' padding, so each must be summed in one go.
        let in_one_go = problem.channels <= per_chunk && chunks.parts == 1 && problem.a.dtype != DType::I8;
        let groups = Partition::at_most(
            problem.groups,
            1,
            if in_one_go { FEWEST_CHANNELS / problem.channels.max(problem.gemm_n) } else { 1 },
        );
        let together = groups.longest();
        let filters: &[_] = match problem.packed_weights {
            true => &[Filter::Packed],
            false if fits_workspace(problem, Panels { problem, isa: cpu.isa, chunks }.bytes()) => {
                &[Filter::PerTask, Filter::Workspace]
            }
            false => &[Filter::PerTask],
        };
        // Wide tiles ask twice the bandwidth of L2, and get it only from a small part of it.
        let most_resident = if cpu.isa.lanes() > 8 { l2 / 16 } else { l2 / 2 };
        let mut choices = Vec::new();
        for regions in Regions::choices(l2 / 64, |most| Regions::of(problem, most)) {
            let window = Window::largest(&problem.a, &problem.axes, regions.longest());
            for columns in
                Partition::choices(problem.gemm_n, width, 1024).take(if together > 1 { 1 } else { usize::MAX })
            {
                let rows = regions.largest();
                let count = columns.longest();
                let held = window.floats(together * chunks.longest(), 1) + rows * together * count;
                let small =
                    count * problem.most_taps_in_phase() * chunks.longest() <= most_resident && rows > 4 * TILE_ROWS;
                for resident in [false, true].into_iter().filter(|&resident| small || !resident) {
                    for &filter in filters.iter().filter(|_| held <= l2 * 3 / 4 || rows <= 1) {
                        let blocking = Self { chunks, groups, regions, columns, filter, resident };
                        choices.push(((filter, resident), blocking.elapsed_cycles(problem, cpu, &window), blocking));
                    }
                }
            }
        }
        best_of_each(choices)
    }

    fn tasks(&self, problem: &Correlation) -> usize {
        self.regions.count() * self.groups.parts * problem.phase_count() * self.columns.parts
    }

    /// The outputs of each task.
    #[cfg(test)]
    pub(super) fn task_sizes(&self, problem: &Correlation) -> Vec<usize> {
        super::tests::task_sizes(&self.regions, self.groups.parts * problem.phase_count(), self.columns)
    }

    fn elapsed_cycles(&self, problem: &Correlation, cpu: &CpuInfo, window: &Window) -> f64 {
        let rows = self.regions.largest();
        let columns = self.columns.longest();
        let chunk = self.chunks.longest();
        let panels = Panels { problem, isa: cpu.isa, chunks: self.chunks };
        let depth = problem.taps() * problem.channels;
        let depth = depth.div_ceil(problem.phase_count());
        // Each chunk ends with a pass over the sums, and fewer than four rows leave the FMA pipes idle.
        let multiply = gemm::cycles(cpu.isa, rows.max(4), columns, depth + 4 * self.chunks.parts);
        let in_place = problem.taps() == 1 && problem.a.dtype == DType::F32 && problem.a.strides[1] == 1;
        let together = self.groups.longest();
        let input = if in_place { 0.1 * (rows * together * chunk) as f64 } else { window.cycles(together * chunk) };
        let fetch = match self.filter {
            Filter::PerTask => panels.cycles(),
            _ if panels.bytes() <= cpu.caches.l2 / 2 => 0.01,
            _ if self.resident => 0.15,
            _ => 0.08,
        };
        // Strided walks over the source and the output defeat the hardware's prefetchers.
        let strided = if self.resident { 0.0 } else { 0.05 * (rows * (columns + problem.channels)) as f64 };
        let group = multiply + (columns * depth) as f64 * fetch + strided + 300.0;
        let epilogue = (rows * together * columns) as f64
            * Epilogue::cycles(problem, together * columns, gemm::column_unit(cpu.isa));
        let cycles =
            together as f64 * group + self.chunks.parts as f64 * (input + 400.0) + epilogue + 4.0 * rows as f64 + 300.0;
        let evenness = self.regions.evenness() * self.columns.evenness() * self.groups.evenness();
        let load = Load { tasks: self.tasks(problem), cycles, evenness };
        let packing =
            if self.filter == Filter::Workspace { (panels.bytes() / 4) as f64 * (panels.cycles() + 0.2) } else { 0.0 };
        load.elapsed_cycles(cpu) + packing / cpu.threads as f64
    }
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
        let region = within((region < regions.count()).then(|| regions.region(region))?, &phase)?;
        Some(Task { phase, region, groups: groups.part(group), columns: columns.part(part) })
    }

    /// A task's source, as far as it has these channels.
    fn fetch(&self, run: &Run, task: &Task, channels: Range<usize>) -> PrefetchRegion {
        let window = Window::new(&self.problem.a, &self.problem.axes, &task.phase, &task.region);
        window.fetch(floats(run.call, &self.problem.a), task.in_groups(&channels, self.problem.channels))
    }

    /// A block with only B set, and the order in which to read it.
    ///
    /// # Safety
    /// As for `run_task`. If each task packs for itself, `own` must have room for the piece.
    unsafe fn filter(&self, run: &Run, piece: &Piece, own: &mut [f32]) -> (Block, LoopOrder) {
        let panels = self.panels();
        let b_step = self.panels().width();
        let (b, b_panel, next) = if self.blocking.filter == Filter::PerTask {
            let pitch = piece.taps.len() * piece.channels.len() * b_step;
            // SAFETY: the caller's promise.
            unsafe { panels.pack(floats(run.call, &self.problem.b), piece, own.as_mut_ptr(), pitch) };
            (own.as_ptr(), pitch, own.as_ptr())
        } else {
            let b = run.packed.cast::<f32>().cast_const().wrapping_add(panels.offset(piece));
            (b, panels.panel_floats(), b.wrapping_add(self.problem.taps() * piece.channels.len() * b_step))
        };
        let columns = piece.columns.len();
        let depth = piece.taps.len() * piece.channels.len();
        let order = if self.blocking.resident { LoopOrder::RowsOuter } else { LoopOrder::PanelsOuter(next) };
        (Block { b, b_panel, b_step, n: columns, k: depth, ..Block::EMPTY }, order)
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
        let integers = problem.a.dtype == DType::I8;
        let rows = shape.iter().product::<usize>();
        let out_columns = task.in_groups(columns, problem.gemm_n);
        let tap_runs = Partition::at_most(panels::taps(phase), 1, DEEPEST / chunks.longest());
        let is_long = !integers && chunks.parts * tap_runs.parts > LONGEST_CHAIN;

        let padding = columns.len().next_multiple_of(gemm::column_unit(isa)) - columns.len();
        let out = run
            .epilogue
            .in_place(phase, region, out_columns.start)
            .filter(|_| padding == 0 && !integers && !is_long && !live.is_empty());
        let pitch = odd_pitch(out_columns.len() + padding);
        let own = tap_runs.longest() * chunks.longest() * columns.len().next_multiple_of(gemm::panel_width(isa));
        let sizes = [
            window.floats(groups.len() * chunks.longest(), 1),
            if filter == Filter::PerTask { own } else { 0 },
            if out.is_none() { rows * pitch } else { 0 },
            if integers || is_long { rows * pitch } else { 0 },
            table_floats(rows),
            table_floats(tap_runs.length * chunks.longest()),
            table_floats(rows),
        ];
        // SAFETY: each scratch slice was sized above, and the tables list this window and this task's own sums.
        try_with_scratch(sizes, |[staged, own, accumulators, totals, a_rows, a_steps, c_rows]| unsafe {
            let (c, c_strides) = out.unwrap_or((accumulators.as_mut_ptr(), packed_strides(shape, pitch)));
            let c_rows = table(c_rows, shape, c_strides);
            let mut accumulate = false;
            let mut blocks = 0;
            totals.fill(0.0);
            for (chunk, channels) in chunks.iter().enumerate().filter(|_| !live.is_empty()) {
                let in_input = task.in_groups(&channels, problem.channels);
                let in_place = window.in_place(input, in_input.start);
                let is_last = chunk + 1 == chunks.parts;
                let next_input = match is_last {
                    _ if resident && in_place.is_some() => None, // The kernel itself fetches the rows ahead of it.
                    false => Some(self.fetch(run, task, chunks.part(chunk + 1))),
                    // Threads take turns, so this one's next task is likely to be this far on.
                    true => self.task(index + self.cpu.threads).map(|next| self.fetch(run, &next, chunks.part(0))),
                };
                let own_output = (is_last && out.is_none()).then(|| run.epilogue.fetch(region, out_columns.clone()));
                let mut later = [next_input, own_output];

                let placed = in_place.unwrap_or_else(|| window.stage(isa, input, in_input, 1, staged));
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
                        let (block, order) = self.filter(run, &piece, own);
                        let a = placed.data.wrapping_add(nth * problem.channels);
                        let c = c.add(nth * problem.gemm_n);
                        let schedule = Schedule {
                            order,
                            later: later.each_mut().map(|it| it.take().unwrap_or(PrefetchRegion::NOTHING)),
                        };
                        gemm::multiply_indirect(isa, &Block { a, c, m: rows, accumulate, ..block }, tables, schedule);
                    }
                    accumulate = !integers;
                    blocks += 1;
                    if integers {
                        self.add_as_integers(totals, accumulators);
                    } else if is_long && blocks % LONGEST_CHAIN == 0 {
                        sums::carry(totals, accumulators);
                    }
                }
            }
            if integers {
                let result =
                    |total: f32| if problem.out.dtype == DType::F32 { total.to_bits() as i32 as f32 } else { total };
                accumulators.iter_mut().zip(&*totals).for_each(|(sum, &total)| *sum = result(total));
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

/// The part of a region of the largest phase that another phase has too.
pub(super) fn within(mut region: Region, phase: &Phase) -> Option<Region> {
    region[1..].iter_mut().zip(phase).for_each(|(range, axis)| range.end = range.end.min(axis.positions));
    Some(region).filter(|region| !region.iter().any(Range::is_empty))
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
