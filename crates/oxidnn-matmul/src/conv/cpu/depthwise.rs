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
use oxidnn_cpu::gemm::Tables;
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, Floats, Isa, multiply_add, try_with_scratch};
use pulp::Simd;

use super::blocks::{table, table_floats};
use super::finish::Finish;
use super::igemm::within;
use super::split::{Cut, Load, Regions, best_of_each, lengths, packed_strides};
use super::stage::{Placed, Window};
use super::{correlation, floats, odd_pitch, panels};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, Phase, digits};

/// The rows of a tile. It covers a 3x3 filter's gradient exactly.
const ROWS: usize = 9;
/// With more columns or channels in a group, the matrix kernel is the faster.
const LARGEST_GROUP: usize = 8;

/// `C[row, lane] (+)= sum over k of A[row, k, lane] B[k, lane]`, with the rows and steps in tables.
pub(super) struct Products<'a> {
    pub a: *const f32,
    pub b: *const f32,
    pub b_step: usize,
    pub c: *mut f32,
    pub tables: Tables<'a>,
    /// It is rounded up to whole vectors.
    pub lanes: usize,
    pub accumulate: bool,
}

impl Products<'_> {
    pub fn cycles(isa: Isa, rows: usize, lanes: usize, depth: usize) -> f64 {
        (rows.div_ceil(ROWS) * lanes.div_ceil(isa.lanes())) as f64 * (6.0 * depth as f64 + 20.0)
    }

    /// # Safety
    /// Every element that this names must be valid, and C must be this thread's alone.
    pub unsafe fn sum(&self, isa: Isa) {
        for (index, a_steps) in self.tables.a_steps.chunks(LONGEST_CHAIN).enumerate() {
            let chain = Self {
                b: self.b.wrapping_add(index * LONGEST_CHAIN * self.b_step),
                tables: Tables { a_steps, ..self.tables },
                accumulate: self.accumulate || index > 0,
                ..*self
            };
            // SAFETY: some of the steps that the caller vouches for.
            dispatch!(isa, |simd| unsafe { chain.sum_with(simd) });
        }
    }

    #[inline(always)]
    unsafe fn sum_with<S: Simd>(&self, simd: S) {
        let &Self { a, b, b_step, c, tables: Tables { a_rows, a_steps, c_rows }, lanes, accumulate } = self;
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
                let mut sums = [simd.splat_f32s(0.0); ROWS];
                // SAFETY: the caller's promise.
                unsafe {
                    let mut b = b.add(lane);
                    for step in a_steps {
                        let weights = b.cast::<S::f32s>().read_unaligned();
                        let offset = step.wrapping_add(lane);
                        for row in 0..ROWS {
                            let values = from[row].wrapping_add(offset).cast::<S::f32s>().read_unaligned();
                            sums[row] = multiply_add(simd, values, weights, sums[row]);
                        }
                        b = b.wrapping_add(b_step);
                    }
                    for row in (0..ROWS).filter(|_| accumulate) {
                        sums[row] = simd.add_f32s(sums[row], to[row].add(lane).cast::<S::f32s>().read_unaligned());
                    }
                    for row in 0..ROWS {
                        to[row].add(lane).cast::<S::f32s>().write_unaligned(sums[row]);
                    }
                }
            }
        }
    }
}

/// A window in which each output channel finds its inputs in its own lane.
pub(super) struct Fanned<'a> {
    pub of: &'a Correlation,
    pub isa: Isa,
    pub window: Window<'a>,
    pub groups: Range<usize>,
}

impl Fanned<'_> {
    pub fn accepts(of: &Correlation) -> Result<(), Decline> {
        Decline::unless(of.groups > 1, "more than one group")?;
        Decline::unless_at_most("a group's channels", of.channels.max(of.columns), LARGEST_GROUP)
    }

    fn is_depthwise(&self) -> bool {
        self.of.channels == 1 && self.of.columns == 1
    }

    fn plane(&self) -> usize {
        (self.groups.len() * self.of.columns).next_multiple_of(self.isa.lanes())
    }

    /// The scratch floats for staging, and for fanning out.
    pub fn floats(&self) -> [usize; 2] {
        let staged = self.window.floats(self.groups.len() * self.of.channels, self.isa.lanes());
        [staged, if self.is_depthwise() { 0 } else { self.window.pixels() * self.of.channels * self.plane() }]
    }

    pub fn cycles(&self) -> f64 {
        self.window.cycles(self.groups.len() * self.of.channels) + 1.5 * self.floats()[1] as f64
    }

    /// # Safety
    /// As for `Window::stage`.
    pub unsafe fn place(&self, source: Floats, staged: &mut [f32], fanned: &mut [f32]) -> Placed {
        let &Correlation { channels, columns, .. } = self.of;
        let lanes = self.isa.lanes();
        let in_source = self.groups.start * channels..self.groups.end * channels;
        let as_it_lies = self.is_depthwise() && in_source.len().is_multiple_of(lanes);
        if let Some(placed) = self.window.in_place(source, in_source.start).filter(|_| as_it_lies) {
            return placed;
        }
        // SAFETY: the caller's promise.
        let placed = unsafe { self.window.stage(self.isa, source, in_source.clone(), lanes, staged) };
        if self.is_depthwise() {
            return placed;
        }
        let plane = self.plane();
        let pixels = staged.chunks_exact(odd_pitch(in_source.len().next_multiple_of(lanes)));
        for (pixel, planes) in pixels.zip(fanned.chunks_exact_mut(channels * plane)).take(self.window.pixels()) {
            for (channel, plane) in planes.chunks_exact_mut(plane).enumerate() {
                let (used, padding) = plane.split_at_mut(self.groups.len() * columns);
                for column in 0..columns {
                    let values = pixel[channel..].iter().step_by(channels);
                    used[column..].iter_mut().step_by(columns).zip(values).for_each(|(to, &value)| *to = value);
                }
                padding.fill(0.0);
            }
        }
        let mut placed = self.window.placed(fanned.as_ptr(), channels * plane);
        placed.taps[3] = plane;
        placed
    }
}

struct Depthwise {
    of: Correlation,
    isa: Isa,
    regions: Regions,
    groups: Cut,
    elapsed_cycles: f64,
}

pub fn solve(problem: &ConvProblem, cpu: &CpuInfo) -> Solutions {
    let of = &correlation(problem);
    let isa = cpu.isa;
    Decline::unless(of.kind != Kind::Weights, "a forward pass or a data gradient")?;
    Fanned::accepts(of)?;
    Decline::unless_at_most("the terms of a sum", of.taps() * of.channels, 4 * LONGEST_CHAIN * LONGEST_CHAIN)?;
    let exact = of.source.dtype != DType::I8 || of.taps() * of.channels <= 1024;
    Decline::unless(exact, "int8 sums that are short enough to be exact in fp32")?;

    let l2 = cpu.caches.l2 / size_of::<f32>();
    let depth = (of.taps() * of.channels).div_ceil(of.phase_count());
    let mut choices = Vec::new();
    for regions in Regions::choices(l2 / 32, |most| Regions::of(of, most)) {
        for groups in Cut::choices(of.groups, isa.lanes().max(16), 256 / of.columns) {
            let rows = regions.largest();
            let lanes = groups.longest() * of.columns;
            let window = Window::largest(&of.source, &of.axes, regions.longest());
            let fanned = Fanned { of, isa, window, groups: groups.part(0) };
            let held = fanned.floats().iter().sum::<usize>() + rows * lanes;
            if held <= l2 / 2 || rows <= 1 {
                let weights = if of.packed_weights { 0.1 } else { 1.5 } * (depth * lanes) as f64;
                let finish = (rows * lanes) as f64 * Finish::cycles(of, lanes, isa.lanes()) + 4.0 * rows as f64;
                let cycles = Products::cycles(isa, rows, lanes, depth) + fanned.cycles() + weights + finish + 1000.0;
                let tasks = regions.count() * of.phase_count() * groups.parts;
                let load = Load { tasks, cycles, evenness: regions.evenness() * groups.evenness() };
                choices.push((held <= l2 / 8, load.elapsed_cycles(cpu), (regions, groups)));
            }
        }
    }
    let solution =
        |(elapsed_cycles, (regions, groups))| Depthwise { of: of.clone(), isa, regions, groups, elapsed_cycles };
    boxed(best_of_each(choices).into_iter().map(solution))
}

impl Depthwise {
    /// The packed filter has a row of this many floats for each tap and channel.
    fn packed_pitch(&self) -> usize {
        odd_pitch((self.of.groups * self.of.columns).next_multiple_of(self.isa.lanes()))
    }

    /// Packs the taps of one phase.
    ///
    /// # Safety
    /// The call must hold the filter.
    unsafe fn pack_phase(&self, call: &Call, phase: &Phase, groups: Range<usize>, to: &mut [f32], pitch: usize) {
        let of = &self.of;
        let [group_stride, column_stride, channel_stride] = self.of.factor_strides();
        let filter = floats(call, &of.factor);
        for (index, row) in to.chunks_exact_mut(pitch).take(panels::taps(phase) * of.channels).enumerate() {
            let tap = index / of.channels;
            let channel = index % of.channels;
            let first = groups.start * group_stride + panels::tap_offset(of, phase, tap) + channel * channel_stride;
            let (used, padding) = row.split_at_mut(groups.len() * of.columns);
            padding.fill(0.0);
            let (run, stride) =
                if of.columns == 1 { (groups.len(), group_stride) } else { (of.columns, column_stride) };
            for (group, to) in used.chunks_exact_mut(run).enumerate() {
                // SAFETY: one tap and channel of these groups' columns.
                unsafe { filter.read(first + group * group_stride, stride, to) };
            }
        }
    }

    /// # Safety
    /// As for `run`.
    unsafe fn run_task(&self, call: &Call, finish: &Finish, task: usize) -> Result<()> {
        let of = &self.of;
        let isa = self.isa;
        let [_, region, phase, groups] = digits(task, [self.regions.count(), of.phase_count(), self.groups.parts]);
        let phase = &of.phase(phase);
        let groups = self.groups.part(groups);
        let Some(region) = &within(self.regions.region(region), phase) else { return Ok(()) };
        let shape = lengths(region);
        let depth = panels::taps(phase) * of.channels;
        let rows = shape.iter().product::<usize>();
        let columns = groups.start * of.columns..groups.end * of.columns;
        let pitch = odd_pitch(columns.len().next_multiple_of(isa.lanes()));
        let out = finish.in_place(phase, region, columns.start);
        let out = out.filter(|_| columns.len().is_multiple_of(isa.lanes()) && depth > 0);

        let fanned =
            Fanned { of, isa, window: Window::new(&of.source, &of.axes, phase, region), groups: groups.clone() };
        let [staged, planes] = fanned.floats();
        let sums = if out.is_none() { rows * pitch } else { 0 };
        let weights = depth * pitch;
        let sizes = [staged, planes, sums, weights, table_floats(rows), table_floats(depth), table_floats(rows)];
        // SAFETY: the tables list this window and this block's sums, which are this task's alone, in whole vectors.
        try_with_scratch(sizes, |[staged, planes, sums, weights, a_rows, a_steps, c_rows]| unsafe {
            let (c, c_strides) = out.unwrap_or((sums.as_mut_ptr(), packed_strides(shape, pitch)));
            if depth == 0 {
                sums.fill(0.0);
            } else {
                let (b, b_step) = if of.packed_weights {
                    let row = panels::taps_before(of, phase) * of.channels * self.packed_pitch();
                    (call.tensor(of.factor.name).cast::<f32>().add(row + columns.start), self.packed_pitch())
                } else {
                    self.pack_phase(call, phase, groups, weights, pitch);
                    (weights.as_mut_ptr(), pitch)
                };
                let placed = fanned.place(floats(call, &of.source), staged, planes);
                let tables = Tables {
                    a_rows: table(a_rows, shape, placed.positions),
                    a_steps: table(a_steps, [phase[0].taps, phase[1].taps, phase[2].taps, of.channels], placed.taps),
                    c_rows: table(c_rows, shape, c_strides),
                };
                Products { a: placed.data, b, b_step, c, tables, lanes: columns.len(), accumulate: false }.sum(isa);
            }
            if of.out.dtype == DType::I32 {
                sums.iter_mut().for_each(|sum| *sum = f32::from_bits(*sum as i32 as u32));
            }
            if out.is_none() {
                finish.store_region(phase, region, columns, sums, c_strides);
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
        let of = &self.of;
        let pitch = self.packed_pitch();
        let bytes = of.taps() * of.channels * pitch * size_of::<f32>();
        Some(Packing { format: format!("rows of {pitch} {}", panels::describe(of)), bytes })
    }

    unsafe fn pack(&self, call: &Call, to: Address) -> Result<()> {
        let of = &self.of;
        let pitch = self.packed_pitch();
        // SAFETY: the caller's promise.
        unsafe {
            let to = slice::from_raw_parts_mut(to.cast::<f32>(), of.taps() * of.channels * pitch);
            for phase in panels::tap_sets(of) {
                let first = panels::taps_before(of, &phase) * of.channels * pitch;
                self.pack_phase(call, &phase, 0..of.groups, &mut to[first..], pitch);
            }
        }
        Ok(())
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let finish = Finish::new(&self.of, self.isa, call);
        let tasks = self.regions.count() * self.of.phase_count() * self.groups.parts;
        // SAFETY: the caller's promise.
        call.pool().try_for_each(tasks, |task| unsafe { self.run_task(call, &finish, task) })
    }
}
