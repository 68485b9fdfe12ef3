//! Three ways to sum some regions' part of a block of the weight gradient.

use std::ops::Range;

use oxidnn_core::Result;
use oxidnn_core::plan::Call;
use oxidnn_core::tensor::DType;
use oxidnn_cpu::gemm::{self, Batch, Block, LoopOrder, OffsetTables, Schedule};
use oxidnn_cpu::product::Product;
use oxidnn_cpu::{CpuInfo, Isa, PrefetchRegion, try_with_scratch};

use super::Part;
use crate::conv::correlation::Correlation;
use crate::conv::cpu::blocks::{table, table_floats};
use crate::conv::cpu::depthwise::{Microkernel, Replicated};
use crate::conv::cpu::split::{Region, Regions, lengths, packed_strides};
use crate::conv::cpu::stage::Window;
use crate::conv::cpu::winograd::tiles::{self, Tiles, point_pitch};
use crate::conv::cpu::winograd::transforms::{POINTS, SIDE, Squares, TILE, transform};
use crate::conv::cpu::{floats, odd_pitch};

/// The tiles that Winograd's method multiplies in one go.
const TILES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// An indirect GEMM: M counts taps times channels, N filters, and K a region's pixels.
    Igemm,
    /// The same sums with vectors across the groups.
    Depthwise,
    /// F(3x3, 4x4): a GEMM for each point, with M counting channels, N filters, and K a region's tiles.
    Winograd,
}

impl Method {
    /// What a block's columns are padded to.
    pub(super) fn unit(self, isa: Isa) -> usize {
        if self == Self::Depthwise { isa.lanes() } else { gemm::column_unit(isa) }
    }

    /// The floats from one group's columns in a block to the next group's.
    pub(super) fn group_pitch(self, isa: Isa, columns: usize) -> usize {
        if self == Self::Depthwise { columns } else { columns.next_multiple_of(self.unit(isa)) }
    }

    /// A region's pixels each take a cache line of both operands. Those fill a third of L1, so that they stay
    /// there while the accumulators and the prefetched lines pass through.
    pub(super) fn regions(self, problem: &Correlation, cpu: &CpuInfo) -> Regions {
        if self == Self::Winograd { tiles::regions(problem, TILES) } else { Regions::of(problem, cpu.caches.l1 / 384) }
    }

    /// About what `count` regions cost.
    pub(super) fn cycles(
        self,
        problem: &Correlation,
        cpu: &CpuInfo,
        regions: &Regions,
        count: usize,
        part: &Part,
    ) -> f64 {
        let isa = cpu.isa;
        let region = regions.region(0);
        let l2 = cpu.caches.l2 / size_of::<f32>();
        let channels = part.channels.len();
        let n = part.filters(problem).len();
        let k = regions.largest();
        let m = problem.taps() * channels;
        let count = count as f64 * regions.evenness();
        if self == Self::Winograd {
            let tiles = Tiles::new(problem, isa, region);
            let lanes = isa.lanes() as f64;
            let staging = tiles.input_window().cycles(channels) + tiles.pointwise_window(&problem.b).cycles(n);
            let transforms = (k * (channels + n)) as f64 * (90.0 / lanes + 8.0);
            let working_set = POINTS * (channels * n + k * (channels + n));
            let multiply = POINTS as f64 * gemm::cycles(isa, channels, n, k + 8);
            let spill = (working_set as f64 / (1 << 20) as f64).max(1.0);
            return count * (staging + transforms + multiply * spill) + (channels * n) as f64 * (60.0 / lanes + 10.0);
        }
        let window = Window::largest(&problem.a, &problem.axes, regions.longest());
        let gradient_window = Window::pointwise(&problem.b, &region);
        let (working_set, input, multiply) = if self == Self::Depthwise {
            let replicated = Replicated { problem, isa, window, groups: part.groups.clone() };
            (replicated.floats().iter().sum(), replicated.cycles(), Microkernel::cycles(isa, m, n, k))
        } else {
            let groups = part.groups.len();
            let each = gemm::cycles(isa, m.max(4), part.columns.len(), k + 4);
            (window.floats(groups * channels, 1), window.cycles(groups * channels), groups as f64 * each)
        };
        let overflow = ((working_set + (m + k) * n) as f64 / l2 as f64 - 0.75).max(0.0);
        count * (1.5 * (input + gradient_window.cycles(n)) + multiply * (1.0 + 0.1 * overflow) + 500.0)
    }
}

/// A region, and the one after it.
pub(super) type Step = (Region, Option<Region>);

/// One block, and what summing it needs.
pub(super) struct Task<'a> {
    pub problem: &'a Correlation,
    pub isa: Isa,
    pub call: &'a Call<'a>,
    pub part: &'a Part,
    /// The lengths of the largest region.
    pub longest: [usize; 4],
    /// The floats from one row of the accumulators to the next.
    pub pitch: usize,
}

impl Task<'_> {
    /// Replaces `accumulators` with the sums over `regions`, of which there must be one.
    ///
    /// # Safety
    /// The call's inputs must be valid, and `accumulators` must hold the block.
    pub unsafe fn sum(
        &self,
        method: Method,
        regions: impl Iterator<Item = Step>,
        accumulators: &mut [f32],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match method {
                Method::Winograd => self.by_points(regions, accumulators),
                _ => self.by_taps(method, regions, accumulators),
            }
        }
    }

    fn input_channels(&self) -> Range<usize> {
        let Part { groups, channels, .. } = self.part;
        groups.start * self.problem.channels + channels.start..(groups.end - 1) * self.problem.channels + channels.end
    }

    /// Both operands are in cache, which leaves time to fetch those of the next positions.
    fn schedule(&self, b: *const f32, next: Option<Region>) -> Schedule {
        let Self { problem, call, part, .. } = self;
        let later = next.map_or([PrefetchRegion::NOTHING; 2], |next| {
            let image = Window::new(&problem.a, &problem.axes, &problem.phase(0), &next);
            let feature = Window::pointwise(&problem.b, &next);
            [
                image.fetch(floats(call, &problem.a), self.input_channels()),
                feature.fetch(floats(call, &problem.b), part.filters(problem)),
            ]
        });
        Schedule { later, ..LoopOrder::Prefetching(b, 0).into() }
    }

    unsafe fn by_taps(
        &self,
        method: Method,
        regions: impl Iterator<Item = Step>,
        accumulators: &mut [f32],
    ) -> Result<()> {
        let &Self { problem, isa, call, part, longest, pitch } = self;
        let input = floats(call, &problem.a);
        let filters = part.filters(problem);
        let unit = method.unit(isa);
        let phase = problem.phase(0);
        let shape = [phase[0].taps, phase[1].taps, phase[2].taps, part.channels.len()];
        let m = shape.iter().product();
        let n = filters.len();
        let replicate = |window| Replicated { problem, isa, window, groups: part.groups.clone() };

        let largest = Window::largest(&problem.a, &problem.axes, longest);
        let [staged, planes] = if method == Method::Depthwise {
            replicate(largest).floats()
        } else {
            [largest.floats(self.input_channels().len(), 1), 0]
        };
        // The last group's vectors may reach past the last pixel.
        let gradient = Window::pointwise(&problem.b, &longest.map(|length| 0..length)).floats(n, unit) + unit;
        let steps = table_floats(longest.iter().product());
        let sizes = [staged, planes, gradient, table_floats(m), steps, steps, table_floats(m)];
        // SAFETY: the scratch was sized for the largest region, and the tables list what is staged and the block's rows.
        try_with_scratch(sizes, |[staged, planes, gradient, a_rows, a_steps, b_steps, c_rows]| unsafe {
            let c = accumulators.as_mut_ptr();
            let c_rows = table(c_rows, shape, packed_strides(shape, pitch));
            for (index, (region, next)) in regions.enumerate() {
                let window = Window::new(&problem.a, &problem.axes, &phase, &region);
                let image = match method {
                    Method::Depthwise => replicate(window).place(input, staged, planes),
                    _ => window.stage(isa, input, self.input_channels(), 1, staged),
                };
                let gradient_window = Window::pointwise(&problem.b, &region);
                let feature = gradient_window.stage(isa, floats(call, &problem.b), filters.clone(), unit, gradient);
                let a_steps = table(a_steps, lengths(&region), image.positions);
                let tables =
                    OffsetTables { a_rows: table(a_rows, shape, image.taps), a_steps, c_rows, ..Default::default() };
                let a = image.data;
                let b = feature.data;
                let b_step = feature.positions[3];
                let accumulate = index > 0;
                if method == Method::Depthwise {
                    let b_steps = table(b_steps, [1, 1, 1, a_steps.len()], [0, 0, 0, b_step]);
                    let lanes = n.next_multiple_of(unit);
                    Microkernel {
                        a,
                        a_type: DType::F32,
                        b,
                        b_steps,
                        c,
                        tables,
                        lanes,
                        accumulate,
                        bias: std::ptr::null(),
                    }
                    .sum(isa);
                } else {
                    let b_panel = gemm::panel_width(isa);
                    let k = a_steps.len();
                    let n = part.columns.len();
                    let block = Block { b_panel, b_step, m, n, k, accumulate, ..Block::EMPTY };
                    let mut next = next;
                    for nth in 0..part.groups.len() {
                        let a = a.wrapping_add(nth * problem.channels);
                        let b = b.add(nth * n);
                        let c = c.add(nth * method.group_pitch(isa, n));
                        let schedule = self.schedule(b, next.take());
                        gemm::multiply_indirect(Product::float(isa), &Block { a, b, c, ..block }, tables, schedule);
                    }
                }
            }
        })
    }

    unsafe fn by_points(&self, regions: impl Iterator<Item = Step>, accumulators: &mut [f32]) -> Result<()> {
        let &Self { problem, isa, call, part, longest, pitch } = self;
        let m = part.channels.len();
        let filters = part.filters(problem);
        let unit = gemm::column_unit(isa);
        let largest = Tiles::new(problem, isa, longest.map(|length| 0..length));
        let n = filters.len();
        let a_step = odd_pitch(m.next_multiple_of(isa.lanes()));
        let k = largest.count();
        let strides @ [a_pitch, b_pitch, c_pitch] =
            [point_pitch(k, a_step), point_pitch(k, pitch), point_pitch(m, pitch)];
        let staged =
            largest.input_window().floats(m, isa.lanes()).max(largest.pointwise_window(&problem.b).floats(n, unit));
        // SAFETY: the scratch was sized for the largest region, and the caller vouches for the rest.
        try_with_scratch([staged, POINTS * a_pitch, POINTS * b_pitch, POINTS * c_pitch], |[staged, a, b, c]| unsafe {
            let a = a.as_mut_ptr();
            let b = b.as_mut_ptr();
            let c = c.as_mut_ptr();
            let b_panel = gemm::panel_width(isa);
            let b_step = pitch;
            let c_row = pitch;
            for (index, (region, next)) in regions.enumerate() {
                let tiles = Tiles::new(problem, isa, region);
                let next = next.map(|next| Tiles::new(problem, isa, next).positions);
                let image = (&tiles.input_window(), floats(call, &problem.a));
                let to = Squares::by_point(a, a_pitch, a_step);
                tiles.transform_window::<SIDE>(image, self.input_channels(), isa.lanes(), staged, to);
                let feature = (&tiles.pointwise_window(&problem.b), floats(call, &problem.b));
                let to = Squares::by_point(b, b_pitch, b_step);
                tiles.transform_window::<TILE>(feature, filters.clone(), unit, staged, to);
                let k = tiles.count();
                let accumulate = index > 0;
                let block =
                    Block { a, a_row: 1, a_step, b, b_panel, b_step, c, c_row, m, n, k, accumulate, ..Block::EMPTY };
                gemm::multiply_batch(isa, &block, Batch { count: POINTS, strides }, self.schedule(b, next));
            }
            let to = Squares { data: accumulators.as_mut_ptr(), strides: [pitch, 3 * m * pitch, m * pitch] };
            transform::<SIDE, 3>(isa, Squares::by_point(c, c_pitch, c_row), to, m, n);
        })
    }
}
