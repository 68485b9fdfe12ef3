//! Depthwise layers and very small groups, whose vectors run across the groups.
//!
//! Tile     9 pixels x 1 vector of output channels. A step loads one vector of weights and one of the source for each
//!          pixel: 10 loads for 9 FMAs, so the load ports are the limit.
//! Task     One region x some groups, whose window stays in L2.
//! Groups   With more than one channel or column in a group, the window is *fanned out*: a plane for each of a group's
//!          channels, which repeats that channel for each of its columns.
//! Order    Each output is summed over taps and channels in order, so results repeat bit for bit at any thread count.

use std::ops::Range;
use std::slice;

use oxidnn_core::cost::{CPU_CYCLE, Cost};
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Decline, Packing, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::gemm::OffsetTables;
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, Floats, Isa, multiply_add, try_with_scratch};
use pulp::Simd;

use super::blocks::{table, table_floats};
use super::epilogue::Epilogue;
use super::igemm::within;
use super::split::{Load, Partition, Regions, best_of_each, lengths, packed_strides};
use super::stage::{Placed, Window};
use super::{correlation, floats, odd_pitch, panels};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, Phase, digits};

/// The rows of a tile. It covers a 3x3 filter's gradient exactly.
const ROWS: usize = 9;
/// With more columns or channels in a group, the matrix kernel is the faster.
const LARGEST_GROUP: usize = 8;

/// `C[row, lane] (+)= sum over k of A[row, k, lane] B[k, lane]`, with the rows and steps in tables.
pub(super) struct Microkernel<'a> {
    pub a: *const f32,
    pub b: *const f32,
    pub b_step: usize,
    pub c: *mut f32,
    pub tables: OffsetTables<'a>,
    /// It is rounded up to whole vectors.
    pub lanes: usize,
    pub accumulate: bool,
}

impl Microkernel<'_> {
    pub fn cycles(isa: Isa, rows: usize, lanes: usize, depth: usize) -> f64 {
        (rows.div_ceil(ROWS) * lanes.div_ceil(isa.lanes())) as f64 * (6.0 * depth as f64 + 20.0)
    }

    /// # Safety
    /// Every element that this names must be valid, and C must be this thread's alone.
    pub unsafe fn sum(&self, isa: Isa) {
        for (index, a_steps) in self.tables.a_steps.chunks(LONGEST_CHAIN).enumerate() {
            let chain = Self {
                b: self.b.wrapping_add(index * LONGEST_CHAIN * self.b_step),
                tables: OffsetTables { a_steps, ..self.tables },
                accumulate: self.accumulate || index > 0,
                ..*self
            };
            // SAFETY: some of the steps that the caller vouches for.
            dispatch!(isa, |simd| unsafe { chain.sum_with(simd) });
        }
    }

    #[inline(always)]
    unsafe fn sum_with<S: Simd>(&self, simd: S) {
        let &Self { a, b, b_step, c, tables: OffsetTables { a_rows, a_steps, c_rows }, lanes, accumulate } = self;
        for (a_rows, c_rows) in a_rows.chunks(ROWS).zip(c_rows.chunks(ROWS)) {
            // A short tile repeats its last row, and stores the same sums there again.
            let mut from = [a; ROWS];
            let mut to = [c; ROWS];
            for row in 0..ROWS {
                let at = row.min(a_rows.len() - 1);
                from[row] = a.wrapping_add(a_rows[at]);
                to[row] = c.wrapping_add(c_rows[at]);
            }
            for lane in (0..lanes).step_by(S::F32_LANES) {
                let mut accumulators = [simd.splat_f32s(0.0); ROWS];
                // SAFETY: the caller's promise.
                unsafe {
                    let mut b = b.add(lane);
                    for step in a_steps {
                        let weights = b.cast::<S::f32s>().read_unaligned();
                        let offset = step.wrapping_add(lane);
                        for row in 0..ROWS {
                            let values = from[row].wrapping_add(offset).cast::<S::f32s>().read_unaligned();
                            accumulators[row] = multiply_add(simd, values, weights, accumulators[row]);
                        }
                        b = b.wrapping_add(b_step);
                    }
                    for row in (0..ROWS).filter(|_| accumulate) {
                        accumulators[row] =
                            simd.add_f32s(accumulators[row], to[row].add(lane).cast::<S::f32s>().read_unaligned());
                    }
                    for row in 0..ROWS {
                        to[row].add(lane).cast::<S::f32s>().write_unaligned(accumulators[row]);
                    }
                }
            }
        }
    }
}

/// A window in which each output channel finds its inputs in its own lane.
pub(super) struct Replicated<'a> {
    pub problem: &'a Correlation,
    pub isa: Isa,
    pub window: Window<'a>,
    pub groups: Range<usize>,
}

impl Replicated<'_> {
    pub fn accepts(problem: &Correlation) -> Result<(), Decline> {
        Decline::unless(problem.groups > 1, "more than one group")?;
        Decline::unless_at_most("a group's channels", problem.channels.max(problem.gemm_n), LARGEST_GROUP)
    }

    fn is_depthwise(&self) -> bool {
        self.problem.channels == 1 && self.problem.gemm_n == 1
    }

    fn plane(&self) -> usize {
        (self.groups.len() * self.problem.gemm_n).next_multiple_of(self.isa.lanes())
    }

    /// The scratch floats for staging, and for fanning out.
    pub fn floats(&self) -> [usize; 2] {
        let staged = self.window.floats(self.groups.len() * self.problem.channels, self.isa.lanes());
        [staged, if self.is_depthwise() { 0 } else { self.window.pixels() * self.problem.channels * self.plane() }]
    }

    pub fn cycles(&self) -> f64 {
        self.window.cycles(self.groups.len() * self.problem.channels) + 1.5 * self.floats()[1] as f64
    }

    /// # Safety
    /// As for `Window::stage`.
    pub unsafe fn place(&self, input: Floats, staged: &mut [f32], replicated: &mut [f32]) -> Placed {
        let &Correlation { channels, gemm_n: columns, .. } = self.problem;
        let lanes = self.isa.lanes();
        let in_input = self.groups.start * channels..self.groups.end * channels;
        let needs_no_copy = self.is_depthwise() && in_input.len().is_multiple_of(lanes);
        if let Some(placed) = self.window.in_place(input, in_input.start).filter(|_| needs_no_copy) {
            return placed;
        }
        // SAFETY: the caller's promise.
        let placed = unsafe { self.window.stage(self.isa, input, in_input.clone(), lanes, staged) };
        if self.is_depthwise() {
            return placed;
        }
        let plane = self.plane();
        let pixels = staged.chunks_exact(odd_pitch(in_input.len().next_multiple_of(lanes)));
        for (pixel, planes) in pixels.zip(replicated.chunks_exact_mut(channels * plane)).take(self.window.pixels()) {
            for (channel, plane) in planes.chunks_exact_mut(plane).enumerate() {
                let (used, padding) = plane.split_at_mut(self.groups.len() * columns);
                for column in 0..columns {
                    let values = pixel[channel..].iter().step_by(channels);
                    used[column..].iter_mut().step_by(columns).zip(values).for_each(|(to, &value)| *to = value);
                }
                padding.fill(0.0);
            }
        }
        let mut placed = self.window.placed(replicated.as_ptr(), channels * plane);
        placed.taps[3] = plane;
        placed
    }
}

struct Depthwise {
    problem: Correlation,
    isa: Isa,
    regions: Regions,
    groups: Partition,
    elapsed_cycles: f64,
}

pub fn solve(conv: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let problem = &correlation(conv);
    let isa = cpu.isa;
    Decline::unless(problem.kind != Kind::Weights, "a forward pass or a data gradient")?;
    Replicated::accepts(problem)?;
    Decline::unless_at_most(
        "the terms of a sum",
        problem.taps() * problem.channels,
        4 * LONGEST_CHAIN * LONGEST_CHAIN,
    )?;
    let exact = problem.a.dtype != DType::I8 || problem.taps() * problem.channels <= 1024;
    Decline::unless(exact, "int8 sums that are short enough to be exact in fp32")?;

    let l2 = cpu.caches.l2 / size_of::<f32>();
    let depth = (problem.taps() * problem.channels).div_ceil(problem.phase_count());
    let mut choices = Vec::new();
    for regions in Regions::choices(l2 / 32, |most| Regions::of(problem, most)) {
        for groups in Partition::choices(problem.groups, isa.lanes().max(16), 256 / problem.gemm_n) {
            let rows = regions.largest();
            let lanes = groups.longest() * problem.gemm_n;
            let window = Window::largest(&problem.a, &problem.axes, regions.longest());
            let replicated = Replicated { problem, isa, window, groups: groups.part(0) };
            let held = replicated.floats().iter().sum::<usize>() + rows * lanes;
            if held <= l2 / 2 || rows <= 1 {
                let weights = if problem.packed_weights { 0.1 } else { 1.5 } * (depth * lanes) as f64;
                let epilogue =
                    (rows * lanes) as f64 * Epilogue::cycles(problem, lanes, isa.lanes()) + 4.0 * rows as f64;
                let cycles =
                    Microkernel::cycles(isa, rows, lanes, depth) + replicated.cycles() + weights + epilogue + 1000.0;
                let tasks = regions.count() * problem.phase_count() * groups.parts;
                let load = Load { tasks, cycles, evenness: regions.evenness() * groups.evenness() };
                choices.push((held <= l2 / 8, load.elapsed_cycles(cpu), (regions, groups)));
            }
        }
    }
    let solution = |(elapsed_cycles, (regions, groups))| Depthwise {
        problem: problem.clone(),
        isa,
        regions,
        groups,
        elapsed_cycles,
    };
    boxed(best_of_each(choices).into_iter().map(solution))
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
    unsafe fn run_task(&self, call: &Call, epilogue: &Epilogue, task: usize) -> Result<()> {
        let problem = &self.problem;
        let isa = self.isa;
        let [_, region, phase, groups] = digits(task, [self.regions.count(), problem.phase_count(), self.groups.parts]);
        let phase = &problem.phase(phase);
        let groups = self.groups.part(groups);
        let Some(region) = &within(self.regions.region(region), phase) else { return Ok(()) };
        let shape = lengths(region);
        let depth = panels::taps(phase) * problem.channels;
        let rows = shape.iter().product::<usize>();
        let columns = groups.start * problem.gemm_n..groups.end * problem.gemm_n;
        let pitch = odd_pitch(columns.len().next_multiple_of(isa.lanes()));
        let out = epilogue.in_place(phase, region, columns.start);
        let out = out.filter(|_| columns.len().is_multiple_of(isa.lanes()) && depth > 0);

        let replicated = Replicated {
            problem,
            isa,
            window: Window::new(&problem.a, &problem.axes, phase, region),
            groups: groups.clone(),
        };
        let [staged, planes] = replicated.floats();
        let accumulators = if out.is_none() { rows * pitch } else { 0 };
        let weights = depth * pitch;
        let sizes =
            [staged, planes, accumulators, weights, table_floats(rows), table_floats(depth), table_floats(rows)];
        // SAFETY: the tables list this window and this block's sums, which are this task's alone, in whole vectors.
        try_with_scratch(sizes, |[staged, planes, accumulators, weights, a_rows, a_steps, c_rows]| unsafe {
            let (c, c_strides) = out.unwrap_or((accumulators.as_mut_ptr(), packed_strides(shape, pitch)));
            if depth == 0 {
                accumulators.fill(0.0);
            } else {
                let (b, b_step) = if problem.packed_weights {
                    let row = panels::taps_before(problem, phase) * problem.channels * self.packed_pitch();
                    (call.tensor(problem.b.name).cast::<f32>().add(row + columns.start), self.packed_pitch())
                } else {
                    self.pack_phase(call, phase, groups, weights, pitch);
                    (weights.as_mut_ptr(), pitch)
                };
                let placed = replicated.place(floats(call, &problem.a), staged, planes);
                let tables = OffsetTables {
                    a_rows: table(a_rows, shape, placed.positions),
                    a_steps: table(
                        a_steps,
                        [phase[0].taps, phase[1].taps, phase[2].taps, problem.channels],
                        placed.taps,
                    ),
                    c_rows: table(c_rows, shape, c_strides),
                };
                Microkernel { a: placed.data, b, b_step, c, tables, lanes: columns.len(), accumulate: false }.sum(isa);
            }
            if problem.out.dtype == DType::I32 {
                accumulators.iter_mut().for_each(|sum| *sum = f32::from_bits(*sum as i32 as u32));
            }
            if out.is_none() {
                epilogue.store_region(phase, region, columns, accumulators, c_strides);
            }
        })
    }
}

impl Solution for Depthwise {
    fn config(&self) -> String {
        format!("{}x{}", self.regions.largest(), self.groups.longest())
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
        let tasks = self.regions.count() * self.problem.phase_count() * self.groups.parts;
        // SAFETY: the caller's promise.
        call.pool().try_for_each(tasks, |task| unsafe { self.run_task(call, &epilogue, task) })
    }
}
