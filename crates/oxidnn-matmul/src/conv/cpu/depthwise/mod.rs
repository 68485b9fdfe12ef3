//! Depthwise layers and very small groups, whose vectors run across the groups.
//!
//! Tile     9 pixels by 1 vector of output channels. A step loads one vector of weights, and one of the input for each
//!          pixel. That is 10 loads for 9 FMAs, so the load ports are the limit.
//! Task     One region by some groups, whose window stays in L2. It is staged, or cut into [boxes()] that are read in place.
//! Order    Each output is summed over taps and channels in order, so results repeat bit for bit at any thread count.

mod microkernel;
mod replicated;

use std::ops::Range;
use std::slice;

use oxidnn_core::cost::{CPU_CYCLE, Cost};
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Decline, Packing, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::element::is_element;
use oxidnn_cpu::gemm::{OffsetTables, Sink, Tile};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, Isa, try_with_scratch};

pub(super) use self::microkernel::Microkernel;
pub(super) use self::replicated::Replicated;
use super::blocks::{Matrix, table, table_floats};
use super::boxes::{TapBox, boxes};
use super::epilogue::Epilogue;
use super::split::{Load, Partition, Region, Regions, best_of_each, lengths, packed_strides, within};
use super::stage::{Placed, Window};
use super::tile_epilogue::TileEpilogue;
use super::{LINE_FLOATS, correlation, floats, odd_pitch, panels, whole_number};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, Phase, digits};

/// The most output channels of a task in f32. A narrower input that is read in place may have as many bytes.
pub(super) const MOST_LANES: usize = 256;
/// Chains are added without compensation, so there must be few of them.
const LONGEST_SUM: usize = 4 * LONGEST_CHAIN * LONGEST_CHAIN;
/// A sum of this many int8 products is exact in f32.
const LONGEST_INT8_SUM: usize = 1024;
/// A larger filter has too many boxes.
const MOST_BOXED_TAPS: usize = 128;
// These are the fixed costs, in cycles, of a task, of each of its boxes, and of each row of its output.
const TASK_CYCLES: f64 = 1000.0;
const BOX_CYCLES: f64 = 350.0;
const ROW_CYCLES: f64 = 4.0;
const SHARED_LINE_CYCLES: f64 = 100.0;

struct Depthwise {
    problem: Correlation,
    isa: Isa,
    regions: Regions,
    groups: Partition,
    /// Whether the input is read in place, a box at a time.
    is_boxed: bool,
    elapsed_cycles: f64,
}

pub fn solve(conv: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let problem = &correlation(conv);
    let isa = cpu.isa;
    Decline::require(problem.kind != Kind::Weights, "a forward pass or a data gradient", problem.kind)?;
    Replicated::accepts(problem)?;
    Decline::unless_at_most("the terms of a sum", problem.terms(), LONGEST_SUM)?;
    if problem.a.dtype == DType::I8 {
        Decline::unless_at_most("the terms of an int8 sum", problem.terms(), LONGEST_INT8_SUM)?;
    }

    let l2 = cpu.caches.l2 / size_of::<f32>();
    let k = problem.terms().div_ceil(problem.phase_count());
    let each_weight = if problem.packed_weights { 0.1 } else { 1.0 };
    let can_be_boxed = problem.channels * problem.gemm_n == 1
        && is_element(problem.a.dtype)
        && problem.a.strides[1] == 1
        && problem.groups >= isa.lanes()
        && problem.taps() <= MOST_BOXED_TAPS
        && problem.pixels() > 0
        && panels::taps(&problem.phase(0)) > 0;
    // Pixels that are a multiple of this apart fall into the same few cache sets.
    let conflicts = if (problem.a.strides[4] * problem.a.dtype.size()).is_multiple_of(2048) { 1.8 } else { 1.0 };
    // In place, each element is converted for each of its taps.
    let conversions = if problem.a.dtype == DType::F32 { 1.0 } else { 1.4 };
    let most_lanes = if can_be_boxed { MOST_LANES * size_of::<f32>() / problem.a.dtype.size() } else { MOST_LANES };
    let mut choices = Vec::new();
    for regions in Regions::choices(l2 / 32, |most| Regions::of(problem, most)) {
        let boxes = if can_be_boxed { boxes(problem, &problem.phase(0), &regions.region(0), 1) } else { Vec::new() };
        for groups in Partition::choices(problem.groups, isa.lanes().max(LINE_FLOATS), most_lanes / problem.gemm_n) {
            let m = regions.largest();
            let lanes = groups.longest() * problem.gemm_n;
            let window = Window::largest(&problem.a, &problem.axes, regions.longest());
            let input = Replicated { problem, isa, window, groups: groups.part(0) };
            let working_set = input.floats().iter().sum::<usize>() + m * lanes;
            if working_set > l2 / 2 && m > 1 {
                continue;
            }
            let weights = each_weight * (k * lanes) as f64;
            let epilogue = (m * lanes) as f64 * Epilogue::cycles_unless_direct(problem, lanes) + ROW_CYCLES * m as f64;
            let tasks = regions.count() * problem.phase_count() * groups.parts;
            // Threads that write parts of one cache line take it from each other.
            let is_whole_lines = |elements: usize| (elements * problem.out.dtype.size()).is_multiple_of(64);
            let shares_lines = cpu.threads.min(groups.parts) > 1
                && problem.out.strides[1] == 1
                && !(is_whole_lines(lanes) && is_whole_lines(problem.out.strides[4]));
            let epilogue = epilogue + if shares_lines { SHARED_LINE_CYCLES * m as f64 } else { 0.0 };
            let mut offer = |is_boxed, cycles: f64| {
                let cycles = cycles + weights + epilogue + TASK_CYCLES;
                let load = Load { tasks, cycles, evenness: regions.evenness() * groups.evenness() };
                let is_small = working_set <= l2 / 8;
                choices.push(((is_small, is_boxed), load.elapsed_cycles(cpu), (regions, groups, is_boxed)));
            };
            if lanes <= MOST_LANES {
                offer(false, Microkernel::cycles(isa, m, lanes, k) + input.cycles());
            }
            if can_be_boxed && groups.part(groups.parts - 1).len() >= isa.lanes() {
                let each_box = |it: &TapBox| {
                    let m = lengths(&it.region).iter().product();
                    conflicts * conversions * Microkernel::cycles(isa, m, lanes, panels::taps(&it.phase)) + BOX_CYCLES
                };
                // Parts of pixels defeat the hardware's prefetchers.
                let each_input = if groups.parts == 1 { 0.05 } else { 0.05 + 8.0 / lanes as f64 };
                offer(
                    true,
                    boxes.iter().map(each_box).sum::<f64>() + each_input * (input.window.pixels() * lanes) as f64,
                );
            }
        }
    }
    let mut solutions = Vec::new();
    for (elapsed_cycles, (regions, groups, is_boxed)) in best_of_each(choices) {
        solutions.push(Depthwise { problem: problem.clone(), isa, regions, groups, is_boxed, elapsed_cycles });
    }
    boxed(solutions)
}

impl Depthwise {
    /// The packed filter has a row of this many floats for each tap and channel.
    fn packed_pitch(&self) -> usize {
        odd_pitch((self.problem.groups * self.problem.gemm_n).next_multiple_of(self.isa.lanes()))
    }

    /// Packs the taps of one phase.
    ///
    /// # Safety
    /// The call must hold the filter.
    unsafe fn pack_phase(&self, call: &Call, phase: &Phase, groups: Range<usize>, to: &mut [f32], pitch: usize) {
        let problem = &self.problem;
        let [group_stride, column_stride, channel_stride] = self.problem.b_strides();
        let filter = floats(call, &problem.b);
        let taps = panels::taps(phase);
        if problem.channels * problem.gemm_n == 1 && (0..taps).all(|tap| panels::tap_offset(problem, phase, tap) == tap)
        {
            let offset = groups.start * group_stride;
            let rows = Matrix { data: filter, offset, strides: [1, group_stride], rows: taps, columns: groups.len() };
            to[..taps * pitch].fill(0.0);
            // SAFETY: these taps of these groups, and `to` has a row for each tap.
            return unsafe { rows.read(self.isa, to.as_mut_ptr(), pitch) };
        }
        for (index, row) in to.chunks_exact_mut(pitch).take(panels::taps(phase) * problem.channels).enumerate() {
            let tap = index / problem.channels;
            let channel = index % problem.channels;
            let first =
                groups.start * group_stride + panels::tap_offset(problem, phase, tap) + channel * channel_stride;
            let (used, padding) = row.split_at_mut(groups.len() * problem.gemm_n);
            padding.fill(0.0);
            let (run, stride) =
                if problem.gemm_n == 1 { (groups.len(), group_stride) } else { (problem.gemm_n, column_stride) };
            for (group, to) in used.chunks_exact_mut(run).enumerate() {
                // SAFETY: one tap and channel of these groups' columns.
                unsafe { filter.read(first + group * group_stride, stride, to) };
            }
        }
    }

    /// # Safety
    /// As for `run`.
    unsafe fn run_task(
        &self,
        call: &Call,
        (epilogue, by_tiles): (&Epilogue, Option<&TileEpilogue>),
        task: usize,
    ) -> Result<()> {
        let problem = &self.problem;
        let isa = self.isa;
        let [_, region, phase, groups] = digits(task, [self.regions.count(), problem.phase_count(), self.groups.parts]);
        let phase = &problem.phase(phase);
        let groups = self.groups.part(groups);
        let Some(region) = &within(self.regions.region(region), phase) else { return Ok(()) };
        let shape = lengths(region);
        let k = panels::taps(phase) * problem.channels;
        let m = shape.iter().product::<usize>();
        let columns = groups.start * problem.gemm_n..groups.end * problem.gemm_n;
        let pitch = odd_pitch(columns.len().next_multiple_of(isa.lanes()));
        // A staged task computes whole vectors, unless it can let the last one overlap.
        let can_overlap = columns.len() >= isa.lanes() && k <= LONGEST_CHAIN;
        let is_whole = can_overlap || columns.len().is_multiple_of(isa.lanes());
        let out = epilogue.direct(phase, region, 1).filter(|_| is_whole && problem.a.dtype != DType::I8);
        let by_tiles = by_tiles.filter(|_| out.is_none() && k <= LONGEST_CHAIN);
        let is_exact = out.is_some() || self.is_boxed || (by_tiles.is_some() && can_overlap);
        let lanes = if is_exact { columns.len() } else { columns.len().next_multiple_of(isa.lanes()) };

        let window = Window::new(&problem.a, &problem.axes, phase, region);
        let replicated = Replicated { problem, isa, window, groups: groups.clone() };
        let [staged, planes] = if self.is_boxed { [0; 2] } else { replicated.floats() };
        let [tile_columns, tile_rows] = TileEpilogue::floats(by_tiles, m, columns.len());
        let accumulators = if out.is_some() { 0 } else { pitch * by_tiles.map_or(m, |_| microkernel::ROWS) };
        let [rows, steps] = [m, k].map(table_floats);
        let sizes =
            [staged, planes, accumulators, k * pitch, columns.len(), rows, steps, steps, rows, tile_columns, tile_rows];
        // SAFETY: the tables list this window and this block's accumulators, which are this task's alone, for these lanes.
        try_with_scratch(sizes, |scratch| unsafe {
            let [staged, planes, accumulators, weights, biases, tables @ .., tile_columns, tile_rows] = scratch;
            let [a_rows, a_steps, b_steps, c_rows] = tables;
            let by_tiles = by_tiles.map(|it| (it, it.columns(&columns, tile_columns)));
            if by_tiles.is_some() {
                accumulators.fill(0.0); // What was left in the padding could be denormal, and slow.
            }
            let a_type = if self.is_boxed { problem.a.dtype } else { DType::F32 };
            let (c, c_strides, bias) = match out {
                Some(out) => (out.first.add(columns.start), out.strides, epilogue.bias(columns.start, biases)),
                None => (accumulators.as_mut_ptr(), packed_strides(shape, pitch), std::ptr::null()),
            };
            let (b, b_step) = if problem.packed_weights {
                let row = if k > 0 { panels::taps_before(problem, phase) * problem.channels } else { 0 };
                (
                    call.tensor(problem.b.name).cast::<f32>().add(row * self.packed_pitch() + columns.start),
                    self.packed_pitch(),
                )
            } else {
                self.pack_phase(call, phase, groups, weights, pitch);
                (weights.as_mut_ptr(), pitch)
            };
            let b_strides = packed_strides([1, phase[1].taps, phase[2].taps, problem.channels], b_step);
            // Without taps there is no window, and only the bias to store.
            let mut sum = |part: &Region, taps: &Phase, first_taps: [usize; 3], placed: Option<Placed>| {
                let placed = placed.unwrap_or(Placed { data: std::ptr::null(), positions: [0; 4], taps: [0; 4] });
                let k_shape = [taps[0].taps, taps[1].taps, taps[2].taps, problem.channels];
                let store = by_tiles.map(|(it, columns)| {
                    it.store(phase, part, columns, tile_rows, |memory, strides| table(memory, lengths(part), strides))
                });
                // The microkernel writes whole vectors.
                let output = store.as_ref().and_then(|it| it.output()).filter(|_| lanes == columns.len());
                let write = store.as_ref().map(|it| |tile: Tile| it.write(Tile { columns: 0..columns.len(), ..tile }));
                let sink = output.as_ref().map(Sink::Registers).or(write.as_ref().map(|it| Sink::Function(it)));
                let tables = OffsetTables {
                    a_rows: table(a_rows, lengths(part), placed.positions),
                    a_steps: table(a_steps, k_shape, placed.taps),
                    c_rows: if sink.is_some() { &[] } else { table(c_rows, lengths(part), c_strides) },
                    sink,
                    ..Default::default()
                };
                let b = b.wrapping_add((0..3).map(|axis| first_taps[axis] * b_strides[axis]).sum());
                let corner = (0..4).map(|axis| (part[axis].start - region[axis].start) * c_strides[axis]).sum();
                let c = if sink.is_some() { c } else { c.add(corner) };
                let b_steps = table(b_steps, k_shape, b_strides);
                Microkernel { a: placed.data, a_type, b, b_steps, c, tables, lanes, accumulate: false, bias }.sum(isa);
            };
            let input = floats(call, &problem.a);
            if self.is_boxed && k > 0 {
                for TapBox { region, phase, first_taps } in &boxes(problem, phase, region, 1) {
                    let window =
                        (panels::taps(phase) > 0).then(|| Window::new(&problem.a, &problem.axes, phase, region));
                    sum(
                        region,
                        phase,
                        *first_taps,
                        window.and_then(|window| window.elements_without_padding(input, columns.start)),
                    );
                }
            } else {
                sum(region, phase, [0; 3], (k > 0).then(|| replicated.place(input, staged, planes)));
            }
            if out.is_some() {
                return epilogue.activate(c, shape, c_strides, columns.len());
            }
            if by_tiles.is_some() {
                return;
            }
            if problem.out.dtype == DType::I32 {
                // The epilogue stores the bits as they are.
                dispatch!(isa, |_simd| accumulators
                    .iter_mut()
                    .for_each(|sum| *sum = f32::from_bits(whole_number(*sum) as u32)));
            }
            epilogue.store_region(phase, region, columns, accumulators, c_strides);
        })
    }
}

impl Solution for Depthwise {
    fn config(&self) -> String {
        format!("{}x{}{}", self.regions.largest(), self.groups.longest(), if self.is_boxed { "-boxes" } else { "" })
    }

    fn cost(&self) -> Cost {
        CPU_CYCLE.times(self.elapsed_cycles)
    }

    fn packing(&self) -> Option<Packing> {
        let problem = &self.problem;
        let pitch = self.packed_pitch();
        let bytes = problem.taps() * problem.channels * pitch * size_of::<f32>();
        Some(Packing { format: format!("rows of {pitch} {}", panels::describe(problem)), bytes })
    }

    unsafe fn pack(&self, call: &Call, to: Address) -> Result<()> {
        let problem = &self.problem;
        let pitch = self.packed_pitch();
        // SAFETY: the caller's promise.
        unsafe {
            let to = slice::from_raw_parts_mut(to.cast::<f32>(), problem.taps() * problem.channels * pitch);
            for phase in panels::tap_sets(problem) {
                let first = panels::taps_before(problem, &phase) * problem.channels * pitch;
                self.pack_phase(call, &phase, 0..problem.groups, &mut to[first..], pitch);
            }
        }
        Ok(())
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let epilogue = Epilogue::new(&self.problem, self.isa, call);
        let by_tiles = TileEpilogue::new(&self.problem, self.isa, call, false);
        let tasks = self.regions.count() * self.problem.phase_count() * self.groups.parts;
        // SAFETY: the caller's promise.
        call.pool().try_for_each(tasks, |task| unsafe { self.run_task(call, (&epilogue, by_tiles.as_ref()), task) })
    }
}
