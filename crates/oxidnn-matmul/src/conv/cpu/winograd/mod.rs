//! The forward pass and the data gradient of 3x3 filters by Winograd's F(4x4, 3x3): a quarter of the products.
//!
//! GEMM     36 of them, one for each point: rows = tiles, columns = a group's output channels, depth = channels.
//! Task     One region of tiles x some columns. It transforms its source once. Then, for a strip of columns at a time,
//!          it multiplies and transforms the sums back, so nothing that is transformed leaves the core's caches for long.
//! Filter   Transformed, it is four times as large. A small one is *stored* that way. A large one would come from
//!          memory more slowly than it is transformed, so tasks transform it *afresh*, a chunk of a panel at a time.
//! Order    Which of the two, and so the chunks, does not depend on the thread count.

pub(super) mod tiles;
pub(super) mod transforms;

use std::ops::Range;

use oxidnn_core::Result;
use oxidnn_core::cost::{CPU_CYCLE, Cost};
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Decline, Packing, Solution, Solutions, boxed};
use oxidnn_cpu::gemm::{self, Batch, Block, LoopOrder, Schedule};
use oxidnn_cpu::{CpuInfo, PrefetchRegion, try_with_scratch};

use self::tiles::{Tiles, point_pitch};
use self::transforms::{POINTS, SIDE, Squares, TILE, transform};
use super::epilogue::Epilogue;
use super::igemm::within;
use super::panels::{self, Filter, Panels, Piece};
use super::split::{Load, Partition, Regions, best_of_each};
use super::{correlation, fits_workspace, floats, odd_pitch};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, digits};

/// The most that a task keeps of its transformed source.
const INPUT_BYTES: usize = 4 << 20;
/// The largest transformed filter that is stored: one that an L3 cache keeps.
const STORED_BYTES: usize = 10 << 20;

/// With fewer pixels, a run that stored the filter would hardly read it twice.
const STORING_PIXELS: usize = 1024;

/// How the work is cut.
#[derive(Clone, Copy)]
pub(super) struct Blocking {
    chunks: Partition,
    regions: Regions,
    columns: Partition,
    /// The columns whose sums are kept at once.
    strip: usize,
    filter: Filter,
    /// Whether the filter is kept in its transformed form.
    stored: bool,
}

struct Winograd {
    problem: Correlation,
    cpu: CpuInfo,
    blocking: Blocking,
    elapsed_cycles: f64,
}

pub fn solve(conv: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let problem = correlation(conv);
    Decline::unless(problem.kind != Kind::Weights, "a forward pass or a data gradient")?;
    tiles::accepts(&problem)?;
    let solution =
        |(elapsed_cycles, blocking)| Winograd { problem: problem.clone(), cpu: *cpu, blocking, elapsed_cycles };
    boxed(Blocking::best(&problem, cpu).into_iter().map(solution))
}

impl Blocking {
    pub(super) fn best(problem: &Correlation, cpu: &CpuInfo) -> Vec<(f64, Self)> {
        let l2 = cpu.caches.l2 / size_of::<f32>();
        let width = gemm::panel_width(cpu.isa);
        let most_tiles = (INPUT_BYTES / size_of::<f32>() / POINTS / problem.channels).min(128);
        let bytes =
            problem.groups * problem.gemm_n.next_multiple_of(width) * problem.channels * POINTS * size_of::<f32>();
        let worth_storing = problem.packed_weights
            || (fits_workspace(problem, bytes + bytes / 8) && problem.pixels() >= STORING_PIXELS);
        let stored = bytes <= STORED_BYTES && worth_storing;
        let (chunk, filter) = match stored {
            true => (256, Filter::Workspace),
            false => ((l2 * 3 / 10 / POINTS / width).clamp(48, 128), Filter::PerTask),
        };
        let chunks = Partition::at_most(problem.channels, 16, chunk);
        let filter = if problem.packed_weights { Filter::Packed } else { filter };
        let mut choices = Vec::new();
        for regions in Regions::choices(most_tiles, |most| tiles::regions(problem, most)) {
            for columns in Partition::choices(problem.gemm_n, width, usize::MAX) {
                let fitting = l2 / 3 / POINTS / regions.largest().max(1) / width * width;
                let strip = fitting.clamp(width, 256).min(columns.longest().next_multiple_of(width));
                let blocking = Self { chunks, regions, columns, strip, filter, stored };
                choices.push((regions.largest().clamp(8, 64).ilog2(), blocking.elapsed_cycles(problem, cpu), blocking));
            }
        }
        best_of_each(choices)
    }

    /// From one point's part of a transformed chunk of a panel to the next.
    fn filter_pitch(&self, width: usize) -> usize {
        point_pitch(self.chunks.longest(), width)
    }

    fn stored_panel(&self, width: usize) -> usize {
        self.chunks.parts * POINTS * self.filter_pitch(width)
    }

    fn stored_bytes(&self, problem: &Correlation, width: usize) -> usize {
        problem.groups * problem.gemm_n.div_ceil(width) * self.stored_panel(width) * size_of::<f32>()
    }

    fn tasks(&self, problem: &Correlation) -> usize {
        problem.groups * self.regions.count() * self.columns.parts
    }

    /// The tiles times the columns of each task.
    #[cfg(test)]
    pub(super) fn task_sizes(&self, problem: &Correlation) -> Vec<usize> {
        super::tests::task_sizes(&self.regions, problem.groups, self.columns)
    }

    fn elapsed_cycles(&self, problem: &Correlation, cpu: &CpuInfo) -> f64 {
        let isa = cpu.isa;
        let tiles = self.regions.largest();
        let columns = self.columns.longest();
        let lanes = isa.lanes() as f64;
        let channels = problem.channels as f64;
        let multiply =
            POINTS as f64 * gemm::cycles(isa, tiles.max(4), columns, problem.channels + 6 * self.chunks.parts);
        let window = Tiles::new(problem, isa, self.regions.region(0)).input_window();
        // Transforms wait for the cache when what they write overflows it.
        let spills = POINTS * tiles * (problem.channels + self.strip) * size_of::<f32>() > cpu.caches.l2 * 5 / 8;
        let input = window.cycles(problem.channels)
            + tiles as f64 * channels * (100.0 / lanes + if spills { 8.0 } else { 0.0 });
        let accumulators =
            (tiles * columns) as f64 * (70.0 / lanes + 16.0 * (0.2 + Epilogue::cycles(problem, self.strip, 1)));

        let packing = 9.0 * Panels { problem, isa, chunks: self.chunks }.cycles();
        let filter = match self.filter {
            _ if self.stored => 2.5,
            Filter::PerTask => 60.0 / lanes + packing,
            _ => 60.0 / lanes,
        };
        let cycles =
            multiply + input + accumulators + channels * columns as f64 * filter + 6000.0 + 400.0 * tiles as f64;
        let load =
            Load { tasks: self.tasks(problem), cycles, evenness: self.regions.evenness() * self.columns.evenness() };
        let storing = if self.filter == Filter::Workspace {
            (problem.groups * problem.gemm_n) as f64 * channels * (20.0 + packing)
        } else {
            0.0
        };
        load.elapsed_cycles(cpu) + storing / cpu.threads as f64
    }
}

impl Winograd {
    fn panels(&self) -> Panels<'_> {
        Panels { problem: &self.problem, isa: self.cpu.isa, chunks: self.blocking.chunks }
    }

    fn width(&self) -> usize {
        self.panels().width()
    }

    /// Transforms a chunk of one panel, which is taken from `packed` panels or else goes through `own`. Returns where the
    /// next chunk lies in `packed`.
    ///
    /// # Safety
    /// The call must hold the filter, and `to` must have room for all points.
    unsafe fn transform_filter(
        &self,
        call: &Call,
        packed: bool,
        piece: &Piece,
        own: &mut [f32],
        to: *mut f32,
    ) -> *const f32 {
        let panels = self.panels();
        let width = self.width();
        let filter = floats(call, &self.problem.b);
        let tap = piece.channels.len() * width;
        // SAFETY: the caller's promise; either way, `first` starts nine taps of these channels.
        unsafe {
            let first = match packed {
                true => filter.data.cast::<f32>().add(panels.offset(piece)),
                false => {
                    panels.pack(filter, piece, own[..9 * tap].as_mut_ptr(), 0);
                    own.as_mut_ptr()
                }
            };
            let from = match self.problem.axes[2].input_step {
                1 => Squares { data: first, strides: [0, 3 * tap, tap] },
                _ => Squares { data: first.add(8 * tap), strides: [0, (3 * tap).wrapping_neg(), tap.wrapping_neg()] },
            };
            transform::<3, SIDE>(
                self.cpu.isa,
                from,
                Squares::by_point(to, self.blocking.filter_pitch(width), 0),
                1,
                tap,
            );
            first.add(9 * tap)
        }
    }

    /// Transforms the whole filter into `[group][panel][chunk][point][channel][column]`, on all threads.
    ///
    /// # Safety
    /// The call must hold the filter, and `to` must have room.
    unsafe fn store_filter(&self, call: &Call, to: Address) -> Result<()> {
        let problem = &self.problem;
        let width = self.width();
        let chunks = self.blocking.chunks;
        let panels = problem.gemm_n.div_ceil(width);
        let phase = &problem.phase(0);
        call.pool().try_for_each(problem.groups * panels * chunks.parts, |task| {
            let [_, group, panel, chunk] = digits(task, [problem.groups, panels, chunks.parts]);
            let columns = panel * width..problem.gemm_n.min((panel + 1) * width);
            let piece = Piece { group, phase, taps: 0..9, channels: chunks.part(chunk), columns };
            let to = to.cast::<f32>().wrapping_add(task * POINTS * self.blocking.filter_pitch(width));
            // SAFETY: this chunk of this panel is this task's alone, and the caller vouches for the rest.
            try_with_scratch([9 * chunks.longest() * width], |[own]| unsafe {
                self.transform_filter(call, false, &piece, own, to);
            })
        })
    }

    /// # Safety
    /// As for `run`. If the filter is stored, `stored` must hold it.
    unsafe fn run_task(&self, call: &Call, epilogue: &Epilogue, stored: Address, task: usize) -> Result<()> {
        let problem = &self.problem;
        let isa = self.cpu.isa;
        let width = self.width();
        let Blocking { chunks, regions, columns, strip, .. } = self.blocking;
        let [_, group, region, part] = digits(task, [problem.groups, regions.count(), columns.parts]);
        let tiles = Tiles::new(problem, isa, regions.region(region));
        let columns = columns.part(part);
        let phase = &problem.phase(0);
        let Some(region) = &within(tiles.positions.clone(), phase) else { return Ok(()) };
        let rows = tiles.count();
        let window = tiles.input_window();
        let last_column = columns.end;
        // Threads take turns, so this one's next task is likely to be this far on.
        let next = match (task + self.cpu.threads) / self.blocking.columns.parts {
            next if next >= regions.count() => PrefetchRegion::NOTHING,
            next => Tiles::new(problem, isa, regions.region(next))
                .input_window()
                .fetch(floats(call, &problem.a), 0..problem.channels),
        };

        let a_row = chunks.longest().next_multiple_of(isa.lanes());
        let c_row = strip;
        let a_pitch = point_pitch(rows, a_row);
        let b_pitch = self.blocking.filter_pitch(width);
        let c_pitch = point_pitch(rows, c_row);
        let on_the_fly = usize::from(!self.blocking.stored);
        let sizes = [
            window.floats(chunks.longest(), isa.lanes()).max(rows * TILE * TILE * odd_pitch(strip)),
            chunks.parts * POINTS * a_pitch,
            POINTS * c_pitch,
            on_the_fly * POINTS * b_pitch,
            on_the_fly * 9 * chunks.longest() * width,
        ];
        // SAFETY: each scratch slice was sized above for what is written to it, and this block of the output is ours alone.
        try_with_scratch(sizes, |[pixels, input, accumulators, fresh, own]| unsafe {
            let input = input.as_mut_ptr();
            let accumulators = accumulators.as_mut_ptr();
            let in_group = |range: &Range<usize>, count: usize| group * count + range.start..group * count + range.end;
            for (chunk, channels) in chunks.iter().enumerate() {
                let to = Squares::by_point(input.add(chunk * POINTS * a_pitch), a_pitch, a_row);
                let from = (&window, floats(call, &problem.a));
                tiles.transform_window::<SIDE>(from, in_group(&channels, problem.channels), isa.lanes(), pixels, to);
            }
            let batch = Batch { count: POINTS, strides: [a_pitch, b_pitch, c_pitch] };
            let shape = Block { a_row, a_step: 1, b_step: width, c_row, m: rows, ..Block::EMPTY };
            for strip in columns.clone().step_by(strip).map(|first| first..columns.end.min(first + strip)) {
                // A stored filter is multiplied for the whole strip at once, and a fresh one panel by panel.
                let step = if self.blocking.stored { strip.len() } else { width };
                for columns in strip.clone().step_by(step).map(|first| first..strip.end.min(first + step)) {
                    for (chunk, channels) in chunks.iter().enumerate() {
                        let a = input.add(chunk * POINTS * a_pitch);
                        let c = accumulators.add(columns.start - strip.start);
                        let block = Block { a, c, n: columns.len(), k: channels.len(), accumulate: chunk > 0, ..shape };
                        let mut later = [PrefetchRegion::NOTHING; 2];
                        if chunk + 1 == chunks.parts && columns.end == strip.end {
                            later[0] = epilogue.fetch(region, in_group(&strip, problem.gemm_n));
                            later[1] = if strip.end == last_column { next } else { PrefetchRegion::NOTHING };
                        }
                        if self.blocking.stored {
                            let panel = group * problem.gemm_n.div_ceil(width) + columns.start / width;
                            let b_panel = self.blocking.stored_panel(width);
                            let b = stored.cast::<f32>().add(panel * b_panel + chunk * POINTS * b_pitch);
                            let schedule =
                                Schedule { order: LoopOrder::PanelsOuter(b.wrapping_add(POINTS * b_pitch)), later };
                            gemm::multiply_batch(isa, &Block { b, b_panel, ..block }, batch, schedule);
                        } else {
                            let piece = Piece { group, phase, taps: 0..9, channels, columns: columns.clone() };
                            let next =
                                self.transform_filter(call, problem.packed_weights, &piece, own, fresh.as_mut_ptr());
                            let schedule = Schedule {
                                order: LoopOrder::Prefetching(next, if problem.packed_weights { own.len() } else { 0 }),
                                later,
                            };
                            gemm::multiply_batch(isa, &Block { b: fresh.as_ptr(), ..block }, batch, schedule);
                        }
                    }
                }
                let strides =
                    tiles.transform_accumulators(Squares::by_point(accumulators, c_pitch, c_row), strip.len(), pixels);
                epilogue.store_region(phase, region, in_group(&strip, problem.gemm_n), pixels, strides);
            }
        })
    }
}

impl Solution for Winograd {
    fn config(&self) -> String {
        let Blocking { regions, columns, stored, .. } = self.blocking;
        format!("{}x{}-{}", regions.largest(), columns.longest(), if stored { "stored" } else { "afresh" })
    }

    fn cost(&self) -> Cost {
        CPU_CYCLE.times(self.elapsed_cycles)
    }

    fn method_error(&self) -> f64 {
        tiles::ERROR
    }

    fn opt_in(&self) -> Option<&'static str> {
        Some(tiles::OPTION)
    }

    fn workspace(&self) -> usize {
        if self.blocking.filter == Filter::Workspace {
            self.blocking.stored_bytes(&self.problem, self.width())
        } else {
            0
        }
    }

    fn packing(&self) -> Option<Packing> {
        let width = self.width();
        let chunks = self.blocking.chunks.parts;
        let format = format!("Winograd panels of {width} in {chunks} chunks {}", panels::describe(&self.problem));
        let stored = Packing { format, bytes: self.blocking.stored_bytes(&self.problem, width) };
        Some(if self.blocking.stored { stored } else { self.panels().packing() })
    }

    unsafe fn pack(&self, call: &Call, to: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { if self.blocking.stored { self.store_filter(call, to)? } else { self.panels().pack_all(call, to) } };
        Ok(())
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let filter = self.blocking.filter;
        let stored = if filter == Filter::Packed { call.tensor(self.problem.b.name) } else { call.workspace };
        let epilogue = Epilogue::new(&self.problem, self.cpu.isa, call);
        // SAFETY: the caller's promise; the workspace has room for the filter, and is full before any task starts.
        unsafe {
            if filter == Filter::Workspace {
                self.store_filter(call, stored)?;
            }
            call.pool()
                .try_for_each(self.blocking.tasks(&self.problem), |task| self.run_task(call, &epilogue, stored, task))
        }
    }
}
