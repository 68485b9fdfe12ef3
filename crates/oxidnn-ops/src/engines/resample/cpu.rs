//! Resampling on the CPU, a row at a time.
//!
//! Row      The result's fastest axis. If that is copied, as channels-last channels are, the next axis is the row, and each
//!          of its *pixels* is a chunk of the first.
//! Steps    The source's rows are summed in f32 with the weights of the outer axes' taps. The sum is then resampled along
//!          the row, by a table of taps that all rows share.
//! Traffic  The result is written once. A row of the source is read once for each row that taps it, mostly from a cache.
//! Order    One thread sums each element in a fixed order, so results repeat bit for bit at any thread count.

use std::ops::Range;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::tensor::MAX_RANK;
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::sums::{self, LONGEST_CHAIN};
use oxidnn_cpu::{CpuInfo, Floats, Isa, try_with_scratch};

use super::axis::Tap;
use super::{Axis, Gather, fill_value};

/// The floats that a row should stay within, so that its buffers fit the L2 cache.
const ROW_FLOATS: usize = 16 << 10;
/// A pixel is not cut into shorter chunks than this.
const SHORTEST_CHUNK: usize = 64;
/// The floats that make a task worth handing to another thread.
const TASK_FLOATS: usize = 32 << 10;

struct Rows {
    gather: Gather,
    pixel: Axis,
    row: Axis,
    /// Fastest first.
    outer: Vec<Axis>,
    /// The most elements of a pixel that are taken at once.
    chunk: usize,
    cpu: CpuInfo,
}

pub fn solve(gather: Gather, cpu: &CpuInfo) -> Solutions {
    let mut axes = gather.axes.iter().copied().peekable();
    let pixel = axes.next_if(Axis::is_copied).unwrap_or(Axis::UNIT);
    let row = axes.next().unwrap_or(Axis::UNIT);
    let outer = axes.collect();
    let longest = row.source_length.max(row.result_length).max(1);
    let chunk = (ROW_FLOATS / longest).max(SHORTEST_CHUNK).min(pixel.result_length).max(1);
    boxed([Rows { gather, pixel, row, outer, chunk, cpu: *cpu }])
}

/// The taps along a row. It is made for each run, since a plan holds nothing that grows with its tensors.
struct Table {
    /// The pixels that are copied, and so need no taps.
    interior: Range<usize>,
    /// The pixel of the source that the first of those copies.
    interior_source: usize,
    /// Where each other pixel's taps start, and where the last one's end.
    starts: Vec<usize>,
    taps: Vec<Tap>,
}

impl Table {
    fn new(Rows { gather, row, .. }: &Rows) -> Result<Self> {
        let (interior, interior_source) = row.map.interior(gather.pass);
        let others = (0..interior.start).chain(interior.end..row.result_length);
        let mut count = 0;
        others.clone().for_each(|at| row.map.for_each_tap(gather.pass, at, |_| count += 1));
        let mut starts = memory::with_capacity(row.result_length - interior.len() + 1)?;
        let mut taps = memory::with_capacity(count)?;
        for at in others {
            starts.push(taps.len());
            row.map.for_each_tap(gather.pass, at, |tap| taps.push(tap));
        }
        starts.push(taps.len());
        Ok(Self { interior, interior_source, starts, taps })
    }

    /// Resamples a row whose pixels have `width` elements. `totals` has room for a pixel.
    #[inline(always)]
    fn resample(&self, from: &[f32], to: &mut [f32], width: usize, fill: f32, totals: &mut [f32]) {
        let (left, rest) = to.split_at_mut(self.interior.start * width);
        let (interior, right) = rest.split_at_mut(self.interior.len() * width);
        if !interior.is_empty() {
            interior.copy_from_slice(&from[self.interior_source * width..][..interior.len()]);
        }
        for (side, starts) in [(left, &self.starts[..]), (right, &self.starts[self.interior.start..])] {
            let each_taps = starts.windows(2).map(|ends| &self.taps[ends[0]..ends[1]]);
            if width == 1 {
                for (element, taps) in side.iter_mut().zip(each_taps) {
                    *element = weighted_sum(from, taps, fill);
                }
                continue;
            }
            for (pixel, taps) in side.chunks_exact_mut(width).zip(each_taps) {
                let mut sum = Sum::new(pixel, &mut totals[..width]);
                for tap in taps {
                    sum.add(tap.weight, &from[tap.at * width..][..width]);
                }
                sum.finish(fill);
            }
        }
    }
}

#[inline(always)]
fn weighted_sum(from: &[f32], taps: &[Tap], fill: f32) -> f32 {
    let term = |tap: &Tap| tap.weight * from[tap.at];
    match taps {
        [] => fill,
        [only] => term(only),
        [first, second] => term(first) + term(second),
        _ => taps.iter().map(|tap| f64::from(term(tap))).sum::<f64>() as f32,
    }
}

/// A weighted sum of vectors, of any number of terms.
struct Sum<'a> {
    chains: &'a mut [f32],
    /// Only a long sum touches these.
    totals: &'a mut [f32],
    terms: usize,
}

impl<'a> Sum<'a> {
    #[inline(always)]
    fn new(chains: &'a mut [f32], totals: &'a mut [f32]) -> Self {
        Self { chains, totals, terms: 0 }
    }

    #[inline(always)]
    fn add(&mut self, weight: f32, term: &[f32]) {
        let pairs = self.chains.iter_mut().zip(term);
        if self.terms == 0 {
            pairs.for_each(|(chain, value)| *chain = weight * value);
        } else {
            pairs.for_each(|(chain, value)| *chain += weight * value);
        }
        self.terms += 1;
        if self.terms == LONGEST_CHAIN {
            self.totals.fill(0.0);
        }
        if self.terms.is_multiple_of(LONGEST_CHAIN) {
            sums::carry(self.totals, self.chains);
        }
    }

    /// Leaves the sum in the chains, or `fill` if it has no term.
    #[inline(always)]
    fn finish(self, fill: f32) {
        if self.terms == 0 {
            self.chains.fill(fill);
        } else if self.terms >= LONGEST_CHAIN {
            sums::add(self.chains, self.totals);
        }
    }
}

/// One of the two tensors, as rows.
#[derive(Clone, Copy)]
struct RowAccess {
    elements: Floats,
    /// From one pixel to the next.
    pixel_stride: usize,
    /// Within a pixel.
    element_stride: usize,
}

impl RowAccess {
    /// The length and the stride of the evenly spaced runs that `floats` elements of a row fall into.
    fn runs(&self, floats: usize, width: usize) -> (usize, usize) {
        match width {
            1 => (floats.max(1), self.pixel_stride),
            _ if self.pixel_stride == width * self.element_stride => (floats.max(1), self.element_stride),
            _ => (width, self.element_stride),
        }
    }

    /// # Safety
    /// The row at `offset` must be readable.
    unsafe fn read(&self, isa: Isa, offset: usize, width: usize, to: &mut [f32]) {
        let (length, stride) = self.runs(to.len(), width);
        dispatch!(isa, |_simd| for (index, run) in to.chunks_mut(length).enumerate() {
            // SAFETY: a run of the caller's row.
            unsafe { self.elements.read(offset + index * self.pixel_stride, stride, run) };
        });
    }

    /// # Safety
    /// The row at `offset` must be writable, and no other thread may be using it.
    unsafe fn write(&self, isa: Isa, offset: usize, width: usize, from: &[f32]) {
        let (length, stride) = self.runs(from.len(), width);
        dispatch!(isa, |_simd| for (index, run) in from.chunks(length).enumerate() {
            // SAFETY: a run of the caller's row.
            unsafe { self.elements.write(offset + index * self.pixel_stride, stride, run) };
        });
    }
}

impl Rows {
    fn chunks(&self) -> usize {
        self.pixel.result_length.div_ceil(self.chunk)
    }

    /// The number of rows. Each chunk of the pixels counts as one.
    fn count(&self) -> usize {
        self.chunks() * self.outer.iter().map(|axis| axis.result_length).product::<usize>()
    }

    /// The floats in a row of the source, and in one of the result.
    fn row_floats(&self) -> [usize; 2] {
        [self.row.source_length, self.row.result_length].map(|length| length * self.chunk)
    }

    /// Calls `visit` with the offset and the weight of each row of the source that the outer coordinates `at` tap.
    fn for_each_source(&self, at: &[usize], offset: usize, weight: f32, visit: &mut dyn FnMut(usize, f32)) {
        let Some((&slowest, rest)) = at.split_last() else { return visit(offset, weight) };
        let axis = &self.outer[rest.len()];
        axis.map.for_each_tap(self.gather.pass, slowest, |tap| {
            self.for_each_source(rest, offset + tap.at * axis.source_stride, weight * tap.weight, visit);
        });
    }

    /// # Safety
    /// As for `run`, and no other thread may have these rows.
    unsafe fn run_rows(&self, call: &Call, table: &Table, rows: Range<usize>) -> Result<()> {
        let Self { gather, pixel, row, .. } = self;
        let isa = self.cpu.isa;
        let fill = fill_value(call.scalars);
        let floats = |name| Floats { data: call.tensor(name), dtype: gather.result.desc.dtype() };
        let source = RowAccess {
            elements: floats(gather.source.name),
            pixel_stride: row.source_stride,
            element_stride: pixel.source_stride,
        };
        let result = RowAccess {
            elements: floats(gather.result.name),
            pixel_stride: row.result_stride,
            element_stride: pixel.result_stride,
        };
        let [source_floats, result_floats] = self.row_floats();
        let sizes = [source_floats, source_floats, source_floats.max(self.chunk), result_floats];
        try_with_scratch(sizes, |[loaded, summed, totals, resampled]| {
            for index in rows {
                let first_element = index % self.chunks() * self.chunk;
                let width = self.chunk.min(pixel.result_length - first_element);
                let mut result_offset = first_element * pixel.result_stride;
                let mut at = [0; MAX_RANK];
                let mut rest = index / self.chunks();
                for (at, axis) in at.iter_mut().zip(&self.outer) {
                    *at = rest % axis.result_length;
                    rest /= axis.result_length;
                    result_offset += *at * axis.result_stride;
                }

                let length = row.source_length * width;
                let mut sum = Sum::new(&mut summed[..length], &mut totals[..length]);
                let mut add_row = |offset, weight| {
                    // SAFETY: every tap is inside the source, for which the caller vouches.
                    unsafe { source.read(isa, offset, width, &mut loaded[..length]) };
                    dispatch!(isa, |_simd| sum.add(weight, loaded));
                };
                self.for_each_source(&at[..self.outer.len()], first_element * pixel.source_stride, 1.0, &mut add_row);

                let resampled = &mut resampled[..row.result_length * width];
                sum.finish(fill);
                dispatch!(isa, |_simd| table.resample(summed, resampled, width, fill, totals));
                // SAFETY: this thread's own row of the result, for which the caller vouches.
                unsafe { result.write(isa, result_offset, width, resampled) };
            }
        })
    }
}

impl Solution for Rows {
    fn config(&self) -> String {
        "rows".into()
    }

    fn cost(&self) -> Cost {
        self.cpu.parallel(self.count(), self.row_floats().iter().sum::<usize>() as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let table = Table::new(self)?;
        let rows_per_task = TASK_FLOATS / self.row_floats().iter().sum::<usize>();
        // SAFETY: the caller's promise, and each task has rows of its own.
        call.pool().try_for_each_range(self.count(), rows_per_task, |rows| unsafe { self.run_rows(call, &table, rows) })
    }
}
