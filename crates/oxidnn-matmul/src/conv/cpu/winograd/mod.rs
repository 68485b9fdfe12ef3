//! The forward pass and the data gradient of 3x3 filters by Winograd's F(4x4, 3x3): a quarter of the products.
//!
//! GEMM     There are 36, one for each point. M counts tiles, N a group's output channels, and K its input channels.
//! Task     One region of tiles by some columns. It transforms its input once. Then, for a strip of columns at a time, it
//!          multiplies and transforms the accumulators back, so nothing that is transformed leaves the caches for long.
//! Filter   Transformed, it is four times as large. A small one is *stored* that way. A large one would come from memory
//!          more slowly than it is transformed, so tasks transform it on the fly, a chunk of a panel at a time.
//! Order    Neither that choice nor the chunks depend on the thread count, so results repeat bit for bit.

mod blocking;
pub(super) mod tiles;
pub(super) mod transforms;

use std::ops::Range;

use oxidnn_core::Result;
use oxidnn_core::cost::{CPU_CYCLE, Cost};
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Decline, Packing, Solution, Solutions, boxed};
use oxidnn_cpu::gemm::{self, Batch, Block, LoopOrder, Schedule};
use oxidnn_cpu::product::Word;
use oxidnn_cpu::{CpuInfo, PrefetchRegion, try_with_scratch};

pub(super) use self::blocking::Blocking;
use self::tiles::{Tiles, point_pitch};
use self::transforms::{POINTS, SIDE, Squares, TILE, transform};
use super::epilogue::Epilogue;
use super::panels::{self, Filter, Panels, Piece};
use super::split::within;
use super::{correlation, floats, odd_pitch};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, digits};

const TAPS: usize = 9;

struct Winograd {
    problem: Correlation,
    cpu: CpuInfo,
    blocking: Blocking,
    elapsed_cycles: f64,
}

pub fn solve(conv: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let problem = correlation(conv);
    Decline::require(problem.kind != Kind::Weights, "a forward pass or a data gradient", problem.kind)?;
    tiles::accepts(&problem)?;
    let solution =
        |(elapsed_cycles, blocking)| Winograd { problem: problem.clone(), cpu: *cpu, blocking, elapsed_cycles };
    boxed(Blocking::best(&problem, cpu).into_iter().map(solution))
}

impl Winograd {
    fn panels(&self) -> Panels<'_> {
        Panels { problem: &self.problem, isa: self.cpu.isa, chunks: self.blocking.chunks, word: Word::F32 }
    }

    fn width(&self) -> usize {
        self.panels().width()
    }

    /// Transforms a chunk of one panel, which is taken from `packed` panels or else goes through `task_panel`. Returns where the
    /// next chunk is in `packed`.
    ///
    /// # Safety
    /// The call must hold the filter, and `to` must have room for all points.
    unsafe fn transform_filter(
        &self,
        call: &Call,
        packed: bool,
        piece: &Piece,
        task_panel: &mut [f32],
        to: *mut f32,
    ) -> *const f32 {
        let panels = self.panels();
        let width = self.width();
        let filter = floats(call, &self.problem.b);
        let tap = piece.channels.len() * width;
        // SAFETY: the caller's promise; either way, `first` starts nine taps of these channels.
        unsafe {
            let first = if packed {
                filter.data.cast::<f32>().add(panels.offset(piece))
            } else {
                panels.pack(filter, piece, task_panel[..TAPS * tap].as_mut_ptr(), 0);
                task_panel.as_mut_ptr()
            };
            let from = if self.problem.axes[2].input_step == 1 {
                Squares { data: first, strides: [0, 3 * tap, tap] }
            } else {
                // A data gradient's taps run backwards.
                let last = first.add((TAPS - 1) * tap);
                Squares { data: last, strides: [0, (3 * tap).wrapping_neg(), tap.wrapping_neg()] }
            };
            let to = Squares::by_point(to, self.blocking.filter_pitch(width), 0);
            transform::<3, SIDE>(self.cpu.isa, from, to, 1, tap);
            first.add(TAPS * tap)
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
            let piece = Piece { group, phase, taps: 0..TAPS, channels: chunks.part(chunk), columns };
            let to = to.cast::<f32>().wrapping_add(task * POINTS * self.blocking.filter_pitch(width));
            // SAFETY: this chunk of this panel is this task's alone, and the caller vouches for the rest.
            try_with_scratch([TAPS * chunks.longest() * width], |[task_panel]| unsafe {
                self.transform_filter(call, false, &piece, task_panel, to);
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
        let m = tiles.count();
        let window = tiles.input_window();
        let last_column = columns.end;
        // Threads claim tasks in order, so this one's next task is likely to be this far on.
        let next_region = (task + self.cpu.threads) / self.blocking.columns.parts;
        let next = if next_region < regions.count() {
            let window = Tiles::new(problem, isa, regions.region(next_region)).input_window();
            window.fetch(floats(call, &problem.a), 0..problem.channels)
        } else {
            PrefetchRegion::NOTHING
        };

        let a_row = chunks.longest().next_multiple_of(isa.lanes());
        let c_row = strip;
        let a_pitch = point_pitch(m, a_row);
        let b_pitch = self.blocking.filter_pitch(width);
        let c_pitch = point_pitch(m, c_row);
        let on_the_fly = !self.blocking.stored;
        let sizes = [
            window.floats(chunks.longest(), isa.lanes()).max(m * TILE * TILE * odd_pitch(strip)),
            chunks.parts * POINTS * a_pitch,
            POINTS * c_pitch,
            if on_the_fly { POINTS * b_pitch } else { 0 },
            if on_the_fly { TAPS * chunks.longest() * width } else { 0 },
        ];
        // SAFETY: each scratch slice was sized above for what is written to it, and this block of the output is ours alone.
        try_with_scratch(sizes, |[pixels, input, accumulators, transformed, task_panel]| unsafe {
            let input = input.as_mut_ptr();
            let accumulators = accumulators.as_mut_ptr();
            let in_group = |range: &Range<usize>, count: usize| group * count + range.start..group * count + range.end;
            for (chunk, channels) in chunks.iter().enumerate() {
                let to = Squares::by_point(input.add(chunk * POINTS * a_pitch), a_pitch, a_row);
                let from = (&window, floats(call, &problem.a));
                tiles.transform_window::<SIDE>(from, in_group(&channels, problem.channels), isa.lanes(), pixels, to);
            }
            let batch = Batch { count: POINTS, strides: [a_pitch, b_pitch, c_pitch] };
            let shape = Block { a_row, a_step: 1, b_step: width, c_row, m, ..Block::EMPTY };
            for strip in columns.clone().step_by(strip).map(|first| first..columns.end.min(first + strip)) {
                // A stored filter is multiplied for the whole strip at once, and any other panel by panel.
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
                                Schedule { later, ..LoopOrder::PanelsOuter(b.wrapping_add(POINTS * b_pitch)).into() };
                            gemm::multiply_batch(isa, &Block { b, b_panel, ..block }, batch, schedule);
                        } else {
                            let piece = Piece { group, phase, taps: 0..TAPS, channels, columns: columns.clone() };
                            let next = self.transform_filter(
                                call,
                                problem.packed_weights,
                                &piece,
                                task_panel,
                                transformed.as_mut_ptr(),
                            );
                            let ahead = if problem.packed_weights { task_panel.len() } else { 0 };
                            let schedule = Schedule { later, ..LoopOrder::Prefetching(next, ahead).into() };
                            gemm::multiply_batch(isa, &Block { b: transformed.as_ptr(), ..block }, batch, schedule);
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
