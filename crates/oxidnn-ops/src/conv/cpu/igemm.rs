//! The forward pass and the data gradient as an indirect GEMM, for any type, strides and settings.
//!
//! GEMM     rows = the pixels of a phase, columns = a group's output channels, depth = taps x channels.
//! Task     One region x some columns, whose sums stay in L2 while the channels go by in chunks.
//! Source   Read where it lies, or staged a chunk at a time: once for all taps.
//! Filter   A chunk of a panel fits in L1. A task's panels either stay in L2 while rows stream by, or are prefetched.
//! Order    The chunks do not depend on the cut, so results repeat bit for bit at any thread count.
//! int8     A chunk's sum is at most 2^24 and so exact in f32; chunks are added as integers.

use std::ops::Range;

use oxidnn_core::cpu::gemm::{self, Block, Order, Route, TILE_ROWS, Tables};
use oxidnn_core::cpu::{CpuInfo, Fetch, with_scratch};
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Decline, Packing, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, dispatch};

use super::blocks::{table, table_floats};
use super::finish::Finish;
use super::panels::{self, Filter, Panels, Piece};
use super::split::{Cut, Load, Region, Regions, best_of_each, lengths, packed_strides};
use super::stage::Window;
use super::{correlation, fits_workspace, floats, odd_pitch};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, Phase, digits};

/// The longest sum of int8 products that is exact in f32.
const DEEPEST: usize = 1024;
/// A task takes enough small groups to use whole cache lines of the source and of the output.
const FEWEST_CHANNELS: usize = 64;

/// How the work is cut.
#[derive(Clone, Copy)]
pub(super) struct Blocking {
    chunks: Cut,
    groups: Cut,
    regions: Regions,
    columns: Cut,
    filter: Filter,
    /// Whether a task's panels stay in L2, so that the source and the output are each passed over once.
    resident: bool,
}

struct Igemm {
    of: Correlation,
    cpu: CpuInfo,
    blocking: Blocking,
    time_us: f64,
}

pub fn solve(problem: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let of = correlation(problem);
    Decline::unless(of.kind != Kind::Weights, "a forward pass or a data gradient")?;
    let solution = |(time_us, blocking)| Igemm { of: of.clone(), cpu: *cpu, blocking, time_us };
    boxed(Blocking::best(&of, cpu).into_iter().map(solution))
}

/// The depth of a panel that fills most of L1. The wide panels of AVX-512 stream from L2 instead.
fn panel_depth(cpu: &CpuInfo) -> usize {
    (cpu.caches.l1 * 5 / 8 / size_of::<f32>() / gemm::panel_width(cpu.isa)).clamp(288, DEEPEST)
}

/// Of the phase that has the most.
fn most_taps(of: &Correlation) -> usize {
    of.axes.iter().map(|axis| axis.taps.div_ceil(axis.tap_step)).product()
}

impl Blocking {
    pub(super) fn best(of: &Correlation, cpu: &CpuInfo) -> Vec<(f64, Self)> {
        let (l2, width) = (cpu.caches.l2 / size_of::<f32>(), gemm::panel_width(cpu.isa));
        let per_chunk = panel_depth(cpu) / most_taps(of);
        let chunks = Cut::at_most(of.channels, if per_chunk >= 16 { 16 } else { 8 }, per_chunk);
        let groups = Cut::at_most(of.groups, 1, FEWEST_CHANNELS / of.channels.min(of.columns));
        let filters: &[_] = match of.packed_weights {
            true => &[Filter::Packed],
            false if fits_workspace(of, Panels { of, isa: cpu.isa, chunks }.bytes()) => {
                &[Filter::PerTask, Filter::Workspace]
            }
            false => &[Filter::PerTask],
        };
        // Wide tiles ask twice the bandwidth of L2, and get it only from a small part of it.
        let most_resident = if cpu.isa.lanes() > 8 { l2 / 16 } else { l2 / 2 };
        let mut choices = Vec::new();
        for regions in Regions::choices(l2 / 64, |most| Regions::of(of, most)) {
            let window = Window::largest(&of.source, &of.axes, regions.longest());
            for columns in Cut::choices(of.columns, width, 1024) {
                let (rows, count) = (regions.largest(), columns.longest());
                let held = window.floats(chunks.longest(), 1) + rows * count;
                let small = count * most_taps(of) * chunks.longest() <= most_resident && rows > 4 * TILE_ROWS;
                for resident in [false, true].into_iter().filter(|&resident| small || !resident) {
                    for &filter in filters.iter().filter(|_| held <= l2 * 3 / 4 || rows <= 1) {
                        let blocking = Self { chunks, groups, regions, columns, filter, resident };
                        choices.push(((filter, resident), blocking.time_us(of, cpu, &window), blocking));
                    }
                }
            }
        }
        best_of_each(choices)
    }

    fn tasks(&self, of: &Correlation) -> usize {
        self.regions.count() * self.groups.parts * of.phase_count() * self.columns.parts
    }

    /// The outputs of each task.
    #[cfg(test)]
    pub(super) fn task_sizes(&self, of: &Correlation) -> Vec<usize> {
        super::tests::task_sizes(&self.regions, self.groups.parts * of.phase_count(), self.columns)
    }

    fn time_us(&self, of: &Correlation, cpu: &CpuInfo, window: &Window) -> f64 {
        let (rows, columns, chunk) = (self.regions.largest(), self.columns.longest(), self.chunks.longest());
        let (panels, depth) = (Panels { of, isa: cpu.isa, chunks: self.chunks }, of.taps() * of.channels);
        let depth = depth.div_ceil(of.phase_count());
        // Each chunk ends with a pass over the sums, and fewer than four rows leave the FMA pipes idle.
        let multiply = gemm::cycles(cpu.isa, rows.max(4), columns, depth + 4 * self.chunks.parts);
        let in_place = of.taps() == 1 && of.source.dtype == DType::F32 && of.source.strides[1] == 1;
        let source = if in_place { 0.1 * (rows * chunk) as f64 } else { window.cycles(chunk) };
        let fetch = match self.filter {
            Filter::PerTask => panels.cycles(),
            _ if panels.bytes() <= cpu.caches.l2 / 2 => 0.01,
            _ if self.resident => 0.15,
            _ => 0.08,
        };
        // Strided walks over the source and the output defeat the hardware's prefetchers.
        let strided = if self.resident { 0.0 } else { 0.05 * (rows * (columns + of.channels)) as f64 };
        let finish = (rows * columns) as f64 * Finish::cycles(of, columns, gemm::column_unit(cpu.isa));
        let chunks = self.chunks.parts as f64 * (source + 400.0);
        let group = multiply + chunks + (columns * depth) as f64 * fetch + strided + finish + 4.0 * rows as f64;
        let evenness = self.regions.evenness() * self.columns.evenness() * self.groups.evenness();
        let load = Load { tasks: self.tasks(of), cycles: group * self.groups.longest() as f64 + 600.0, evenness };
        let packing =
            if self.filter == Filter::Workspace { (panels.bytes() / 4) as f64 * (panels.cycles() + 0.2) } else { 0.0 };
        load.time_us(cpu) + packing / cpu.threads as f64 / CpuInfo::CYCLES_PER_US
    }
}

/// What the tasks of one run share.
struct Run<'a> {
    call: &'a Call<'a>,
    finish: Finish<'a>,
    packed: Address,
}

impl Igemm {
    fn panels(&self) -> Panels<'_> {
        Panels { of: &self.of, isa: self.cpu.isa, chunks: self.blocking.chunks }
    }

    /// # Safety
    /// As for `run`. Unless each task packs for itself, the run must hold all panels.
    unsafe fn run_task(&self, run: &Run, task: usize) {
        let Blocking { groups, regions, columns, .. } = &self.blocking;
        let [region, group, phase, part] = digits(task, [groups.parts, self.of.phase_count(), columns.parts]);
        let phase = self.of.phase(phase);
        let Some(region) = within(regions.region(region), &phase) else { return };
        // Threads take turns, so this one's next task is likely to be this far on.
        let [next, ..] = digits(task + self.cpu.threads, [groups.parts, self.of.phase_count(), columns.parts]);
        let next = match next < regions.count() && self.of.groups == 1 {
            true => Window::new(&self.of.source, &self.of.axes, &self.of.phase(0), &regions.region(next))
                .fetch(floats(run.call, &self.of.source), self.blocking.chunks.part(0)),
            false => Fetch::NOTHING,
        };
        for group in groups.part(group) {
            // SAFETY: the caller's promise; no other task has this block.
            unsafe { self.run_block(run, &phase, &region, group, columns.part(part), next) };
        }
    }

    unsafe fn run_block(
        &self,
        run: &Run,
        phase: &Phase,
        region: &Region,
        group: usize,
        columns: Range<usize>,
        next: Fetch,
    ) {
        let (of, isa, panels, Blocking { chunks, filter, resident, .. }) =
            (&self.of, self.cpu.isa, self.panels(), self.blocking);
        let (source, window) = (floats(run.call, &of.source), Window::new(&of.source, &of.axes, phase, region));
        let (shape, taps, integers) = (lengths(region), panels::taps(phase), of.source.dtype == DType::I8);
        let (rows, width) = (shape.iter().product::<usize>(), panels.width());
        let tap_runs = Cut::at_most(taps, 1, panel_depth(&self.cpu).max(512) / chunks.longest());
        let out_columns = group * of.columns + columns.start..group * of.columns + columns.end;

        let whole_vectors = columns.len().is_multiple_of(gemm::column_unit(isa));
        let out =
            run.finish.in_place(phase, region, out_columns.start).filter(|_| whole_vectors && !integers && taps > 0);
        let pitch = odd_pitch(columns.len().next_multiple_of(gemm::column_unit(isa)));
        let own_panel = tap_runs.longest() * chunks.longest() * width;
        let sizes = [
            window.floats(chunks.longest(), 1),
            if filter == Filter::PerTask { own_panel * columns.len().div_ceil(width) } else { 0 },
            if out.is_none() { rows * pitch } else { 0 },
            if integers { rows * pitch } else { 0 },
            table_floats(rows),
            table_floats(taps * chunks.longest()),
            table_floats(rows),
        ];
        with_scratch(sizes, |[staged, own_panels, sums, totals, a_rows, a_steps, c_rows]| {
            let (c, c_strides) = out.unwrap_or((sums.as_mut_ptr(), packed_strides(shape, pitch)));
            let c_rows = table(c_rows, shape, c_strides);
            totals.fill(0.0);
            let mut accumulate = false;
            for channels in chunks.iter().filter(|_| taps > 0) {
                let in_source = group * of.channels + channels.start..group * of.channels + channels.end;
                let in_place = window.in_place(source, in_source.start);
                let mut later = match channels.end < of.channels {
                    true => [window.fetch(source, in_source.end..in_source.end + channels.len()), Fetch::NOTHING],
                    false if out.is_some() => [next, Fetch::NOTHING],
                    false => [next, run.finish.fetch(region, out_columns.clone())],
                };
                if resident && in_place.is_some() {
                    later[0] = Fetch::NOTHING; // The kernel itself fetches the rows ahead of it.
                }
                let placed = match in_place {
                    Some(placed) => placed,
                    // SAFETY: channels of this group, in the call's source.
                    None => unsafe { window.stage(isa, source, in_source, 1, staged) },
                };
                let a_rows = table(a_rows, shape, placed.positions);
                let a_steps =
                    table(a_steps, [phase[0].taps, phase[1].taps, phase[2].taps, channels.len()], placed.taps);
                for taps in tap_runs.iter() {
                    let a_steps = &a_steps[taps.start * channels.len()..taps.end * channels.len()];
                    let piece = Piece { group, phase, taps, channels: channels.clone(), columns: columns.clone() };
                    let (b, b_panel, next) = if filter == Filter::PerTask {
                        // SAFETY: the call's filter, and scratch that was sized for the largest piece.
                        unsafe {
                            panels.pack(floats(run.call, &of.factor), &piece, own_panels.as_mut_ptr(), own_panel)
                        };
                        (own_panels.as_ptr(), own_panel, own_panels.as_ptr())
                    } else {
                        let b = run.packed.cast::<f32>().cast_const().wrapping_add(panels.offset(&piece));
                        (b, panels.panel_floats(), b.wrapping_add(of.taps() * channels.len() * width))
                    };
                    let (columns, depth) = (columns.len(), a_steps.len());
                    let block = Block {
                        a: placed.data,
                        b,
                        b_panel,
                        b_step: width,
                        c,
                        rows,
                        columns,
                        depth,
                        accumulate,
                        ..Block::EMPTY
                    };
                    let order = if resident { Order::RowsOuter } else { Order::PanelsOuter(next) };
                    let route = Route { order, later: std::mem::replace(&mut later, [Fetch::NOTHING; 2]) };
                    // SAFETY: the tables list this window and this block's sums, which are this task's alone.
                    unsafe { gemm::multiply_indirect(isa, &block, Tables { a_rows, a_steps, c_rows }, route) };
                    accumulate = !integers;
                    if integers {
                        self.add_as_integers(totals, sums);
                    }
                }
            }
            if integers {
                let result =
                    |total: f32| if of.out.dtype == DType::F32 { total.to_bits() as i32 as f32 } else { total };
                sums.iter_mut().zip(&*totals).for_each(|(sum, &total)| *sum = result(total));
            } else if taps == 0 {
                sums.fill(0.0);
            }
            if out.is_none() {
                // SAFETY: this block of the output belongs to this task alone.
                unsafe { run.finish.store_region(phase, region, out_columns, sums, c_strides) };
            }
        });
    }

    /// `totals` hold the bits of int32 values.
    fn add_as_integers(&self, totals: &mut [f32], sums: &[f32]) {
        dispatch!(self.cpu.isa, |_simd| for (total, &sum) in totals.iter_mut().zip(sums) {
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
        let route = if resident { "resident" } else { "streamed" };
        format!("{}x{}-{filter:?}-{route}", regions.largest(), columns.longest()).to_lowercase()
    }

    fn estimate_us(&self) -> f64 {
        self.time_us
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
        let packed = if filter == Filter::Packed { call.tensor(self.of.factor.name) } else { call.workspace };
        let run = Run { call, finish: Finish::new(&self.of, self.cpu.isa, call), packed };
        // SAFETY: the caller's promise; the workspace has room for all panels, and is full before any task starts.
        unsafe {
            if filter == Filter::Workspace {
                self.panels().pack_all(call, packed);
            }
            call.pool().for_each(self.blocking.tasks(&self.of), |task| self.run_task(&run, task));
        }
        Ok(())
    }
}
