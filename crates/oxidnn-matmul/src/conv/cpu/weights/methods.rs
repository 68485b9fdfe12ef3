//! Three ways to sum some regions' part of a block of the weight gradient.

use std::ops::Range;

use oxidnn_core::Result;
use oxidnn_core::plan::Call;
use oxidnn_cpu::gemm::{self, Batch, Block, Order, Route, Tables};
use oxidnn_cpu::{CpuInfo, Fetch, Isa, try_with_scratch};

use super::Part;
use crate::conv::correlation::Correlation;
use crate::conv::cpu::blocks::{table, table_floats};
use crate::conv::cpu::depthwise::{Fanned, Products};
use crate::conv::cpu::split::{Region, Regions, lengths, packed_strides};
use crate::conv::cpu::stage::Window;
use crate::conv::cpu::winograd::tiles::{self, Tiles, point_pitch};
use crate::conv::cpu::winograd::transforms::{POINTS, SIDE, Squares, TILE, transform};
use crate::conv::cpu::{floats, odd_pitch};

/// The tiles that Winograd's method multiplies in one go.
const TILES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// An indirect GEMM: rows = taps x channels, columns = filters, depth = a region's pixels.
    Igemm,
    /// The same sums with vectors across the groups.
    Depthwise,
    /// F(3x3, 4x4): a GEMM for each point, with rows = channels, columns = filters and depth = a region's tiles.
    Winograd,
}

impl Method {
    /// What a block's columns are padded to.
    pub(super) fn unit(self, isa: Isa) -> usize {
        if self == Self::Depthwise { isa.lanes() } else { gemm::column_unit(isa) }
    }

    /// From one group's columns in a block to the next group's.
    pub(super) fn group_pitch(self, isa: Isa, columns: usize) -> usize {
        if self == Self::Depthwise { columns } else { columns.next_multiple_of(self.unit(isa)) }
    }

    /// A region's pixels each take a cache line of both operands. Those fill a third of L1, so that they stay
    /// there while the sums and the prefetched lines pass through.
    pub(super) fn regions(self, of: &Correlation, cpu: &CpuInfo) -> Regions {
        if self == Self::Winograd { tiles::regions(of, TILES) } else { Regions::of(of, cpu.caches.l1 / 384) }
    }

    /// About what `count` regions cost.
    pub(super) fn cycles(self, of: &Correlation, cpu: &CpuInfo, regions: &Regions, count: usize, part: &Part) -> f64 {
        let isa = cpu.isa;
        let region = regions.region(0);
        let l2 = cpu.caches.l2 / size_of::<f32>();
        let channels = part.channels.len();
        let columns = part.filters(of).len();
        let depth = regions.largest();
        let rows = of.taps() * channels;
        let count = count as f64 * regions.evenness();
        if self == Self::Winograd {
            let tiles = Tiles::new(of, isa, region);
            let lanes = isa.lanes() as f64;
            let staging = tiles.source_window().cycles(channels) + tiles.own_window(&of.factor).cycles(columns);
            let transforms = (depth * (channels + columns)) as f64 * (90.0 / lanes + 8.0);
            let held = POINTS * (channels * columns + depth * (channels + columns));
            let multiply = POINTS as f64 * gemm::cycles(isa, channels, columns, depth + 8);
            let spill = (held as f64 / (1 << 20) as f64).max(1.0);
            return count * (staging + transforms + multiply * spill)
                + (channels * columns) as f64 * (60.0 / lanes + 10.0);
        }
        let window = Window::largest(&of.source, &of.axes, regions.longest());
        let own = Window::pointwise(&of.factor, &region);
        let (held, source, multiply) = if self == Self::Depthwise {
            let fanned = Fanned { of, isa, window, groups: part.groups.clone() };
            (fanned.floats().iter().sum(), fanned.cycles(), Products::cycles(isa, rows, columns, depth))
        } else {
            let groups = part.groups.len();
            let each = gemm::cycles(isa, rows.max(4), part.columns.len(), depth + 4);
            (window.floats(groups * channels, 1), window.cycles(groups * channels), groups as f64 * each)
        };
        let overflow = ((held + (rows + depth) * columns) as f64 / l2 as f64 - 0.75).max(0.0);
        count * (1.5 * (source + own.cycles(columns)) + multiply * (1.0 + 0.1 * overflow) + 500.0)
    }
}

/// A region, and the one after it.
pub(super) type Step = (Region, Option<Region>);

/// One block, and what summing it needs.
pub(super) struct Task<'a> {
    pub of: &'a Correlation,
    pub isa: Isa,
    pub call: &'a Call<'a>,
    pub part: &'a Part,
    /// The lengths of the largest region.
    pub longest: [usize; 4],
    /// From one row of the sums to the next.
    pub pitch: usize,
}

impl Task<'_> {
    /// Replaces `sums` with the sums over `regions`, of which there must be one.
    ///
    /// # Safety
    /// The call's inputs must be valid, and `sums` must hold the block.
    pub unsafe fn sum(&self, method: Method, regions: impl Iterator<Item = Step>, sums: &mut [f32]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match method {
                Method::Winograd => self.by_points(regions, sums),
                _ => self.by_taps(method, regions, sums),
            }
        }
    }

    fn source_channels(&self) -> Range<usize> {
        let Part { groups, channels, .. } = self.part;
        groups.start * self.of.channels + channels.start..(groups.end - 1) * self.of.channels + channels.end
    }

    /// Both operands are in cache, which leaves time to fetch those of the next positions.
    fn route(&self, b: *const f32, next: Option<Region>) -> Route {
        let Self { of, call, part, .. } = self;
        let later = next.map_or([Fetch::NOTHING; 2], |next| {
            let image = Window::new(&of.source, &of.axes, &of.phase(0), &next);
            let feature = Window::pointwise(&of.factor, &next);
            [
                image.fetch(floats(call, &of.source), self.source_channels()),
                feature.fetch(floats(call, &of.factor), part.filters(of)),
            ]
        });
        Route { order: Order::Fetching(b, 0), later }
    }

    unsafe fn by_taps(&self, method: Method, regions: impl Iterator<Item = Step>, sums: &mut [f32]) -> Result<()> {
        let &Self { of, isa, call, part, longest, pitch } = self;
        let source = floats(call, &of.source);
        let filters = part.filters(of);
        let unit = method.unit(isa);
        let phase = of.phase(0);
        let shape = [phase[0].taps, phase[1].taps, phase[2].taps, part.channels.len()];
        let rows = shape.iter().product();
        let columns = filters.len();
        let fan = |window| Fanned { of, isa, window, groups: part.groups.clone() };

        let largest = Window::largest(&of.source, &of.axes, longest);
        let [staged, planes] = if method == Method::Depthwise {
            fan(largest).floats()
        } else {
            [largest.floats(self.source_channels().len(), 1), 0]
        };
        // The last group's vectors may reach past the last pixel.
        let gradient = Window::pointwise(&of.factor, &longest.map(|length| 0..length)).floats(columns, unit) + unit;
        let sizes =
            [staged, planes, gradient, table_floats(rows), table_floats(longest.iter().product()), table_floats(rows)];
        // SAFETY: the scratch was sized for the largest region, and the tables list what is staged and the block's rows.
        try_with_scratch(sizes, |[staged, planes, gradient, a_rows, a_steps, c_rows]| unsafe {
            let c = sums.as_mut_ptr();
            let c_rows = table(c_rows, shape, packed_strides(shape, pitch));
            for (index, (region, next)) in regions.enumerate() {
                let window = Window::new(&of.source, &of.axes, &phase, &region);
                let image = match method {
                    Method::Depthwise => fan(window).place(source, staged, planes),
                    _ => window.stage(isa, source, self.source_channels(), 1, staged),
                };
                let own = Window::pointwise(&of.factor, &region);
                let feature = own.stage(isa, floats(call, &of.factor), filters.clone(), unit, gradient);
                let a_steps = table(a_steps, lengths(&region), image.positions);
                let tables = Tables { a_rows: table(a_rows, shape, image.taps), a_steps, c_rows };
                let a = image.data;
                let b = feature.data;
                let b_step = feature.positions[3];
                let accumulate = index > 0;
                if method == Method::Depthwise {
                    Products { a, b, b_step, c, tables, lanes: columns, accumulate }.sum(isa);
                } else {
                    let b_panel = gemm::panel_width(isa);
                    let depth = a_steps.len();
                    let columns = part.columns.len();
                    let block = Block { b_panel, b_step, rows, columns, depth, accumulate, ..Block::EMPTY };
                    let mut next = next;
                    for nth in 0..part.groups.len() {
                        let a = a.wrapping_add(nth * of.channels);
                        let b = b.add(nth * columns);
                        let c = c.add(nth * method.group_pitch(isa, columns));
                        gemm::multiply_indirect(isa, &Block { a, b, c, ..block }, tables, self.route(b, next.take()));
                    }
                }
            }
        })
    }

    unsafe fn by_points(&self, regions: impl Iterator<Item = Step>, sums: &mut [f32]) -> Result<()> {
        let &Self { of, isa, call, part, longest, pitch } = self;
        let rows = part.channels.len();
        let filters = part.filters(of);
        let unit = gemm::column_unit(isa);
        let largest = Tiles::new(of, isa, longest.map(|length| 0..length));
        let columns = filters.len();
        let a_step = odd_pitch(rows.next_multiple_of(isa.lanes()));
        let depth = largest.count();
        let strides @ [a_pitch, b_pitch, c_pitch] =
            [point_pitch(depth, a_step), point_pitch(depth, pitch), point_pitch(rows, pitch)];
        let staged =
            largest.source_window().floats(rows, isa.lanes()).max(largest.own_window(&of.factor).floats(columns, unit));
        // SAFETY: the scratch was sized for the largest region, and the caller vouches for the rest.
        try_with_scratch([staged, POINTS * a_pitch, POINTS * b_pitch, POINTS * c_pitch], |[staged, a, b, c]| unsafe {
            let a = a.as_mut_ptr();
            let b = b.as_mut_ptr();
            let c = c.as_mut_ptr();
            let b_panel = gemm::panel_width(isa);
            let b_step = pitch;
            let c_row = pitch;
            for (index, (region, next)) in regions.enumerate() {
                let tiles = Tiles::new(of, isa, region);
                let next = next.map(|next| Tiles::new(of, isa, next).positions);
                let image = (&tiles.source_window(), floats(call, &of.source));
                let to = Squares::by_point(a, a_pitch, a_step);
                tiles.transform_window::<SIDE>(image, self.source_channels(), isa.lanes(), staged, to);
                let feature = (&tiles.own_window(&of.factor), floats(call, &of.factor));
                let to = Squares::by_point(b, b_pitch, b_step);
                tiles.transform_window::<TILE>(feature, filters.clone(), unit, staged, to);
                let depth = tiles.count();
                let accumulate = index > 0;
                let block =
                    Block { a, a_row: 1, a_step, b, b_panel, b_step, c, c_row, rows, columns, depth, accumulate };
                gemm::multiply_batch(isa, &block, Batch { count: POINTS, strides }, self.route(b, next));
            }
            let to = Squares { data: sums.as_mut_ptr(), strides: [pitch, 3 * rows * pitch, rows * pitch] };
            transform::<SIDE, 3>(isa, Squares::by_point(c, c_pitch, c_row), to, rows, columns);
        })
    }
}
