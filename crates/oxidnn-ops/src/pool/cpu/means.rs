//! Means of f32 over one or two axes, and their gradients, one axis after the other.
//!
//! In both directions a result is a weighted sum over a box of the other tensor. A row of results first adds the rows of its
//! boxes into a *line*, and then takes runs of that. A pixel is all channels if those are last; else each plane is an image.

use std::ops::Range;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::element::Element;
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::vector::Vector;
use oxidnn_cpu::{CpuInfo, for_each_vector, items_per_task, runs, try_with_scratch};
use pulp::Simd;

use super::{accepts_boxes, window, written_lengths};
use crate::pool::axis::Axis;
use crate::pool::{PoolMode, PoolProblem, Window};

/// A row is cut into blocks whose lines have about this many elements.
const LINE: usize = 1 << 12;

struct Means {
    problem: PoolProblem,
    cpu: CpuInfo,
    /// The elements of a pixel, and the images of a sample.
    pixel: usize,
    planes: usize,
}

pub fn solve(problem: &PoolProblem, cpu: &CpuInfo) -> Solutions {
    let pooling = &problem.pooling;
    Decline::unless(pooling.mode != PoolMode::Max, "a mean")?;
    accepts_boxes(problem)?;
    let terms = |axis: &Axis| if problem.backward { axis.most_covering() } else { axis.window.size };
    Decline::unless_at_most(
        "the terms along an axis",
        pooling.axes.iter().map(terms).max().unwrap_or(0),
        LONGEST_CHAIN,
    )?;
    let channels = pooling.x.shape()[1];
    let pixel = if pooling.channels_are_fastest() { channels } else { 1 };
    let [x, y, _] = pooling.strides();
    let is_dense = |strides: [usize; 5], width| (pixel == 1 || strides[1] == 1) && (width == 1 || strides[4] == pixel);
    Decline::unless(is_dense(x, pooling.axes[2].input) && is_dense(y, pooling.axes[2].output), "rows without gaps")?;
    boxed([Means { problem: problem.clone(), cpu: *cpu, pixel, planes: channels / pixel }])
}

/// Along one axis, each result is `scale` times the sum over its `terms` of `weight` times the source.
struct Sums {
    terms: Vec<Range<usize>>,
    scales: Vec<f32>,
    weights: Vec<f32>,
}

impl Sums {
    fn new(problem: &PoolProblem, axis: &Axis) -> Result<Self> {
        let counts_padding = problem.pooling.mode == PoolMode::AverageWithPadding;
        let reciprocals = memory::collect((0..axis.output).map(|at| 1.0 / axis.divisor(at, counts_padding) as f32))?;
        let ones = memory::filled(1.0, axis.input)?;
        let windows = (0..axis.output).map(|at| window(axis, at));
        if !problem.backward {
            return Ok(Self { terms: memory::collect(windows)?, scales: reciprocals, weights: ones });
        }
        let mut terms = memory::filled(0..0, axis.input)?;
        for (at, window) in windows.enumerate() {
            for outputs in &mut terms[window] {
                *outputs = if outputs.end == 0 { at } else { outputs.start }..at + 1;
            }
        }
        Ok(Self { terms, scales: ones, weights: reciprocals })
    }

    /// All the terms of some results.
    fn span(&self, results: Range<usize>) -> Range<usize> {
        let mut terms = self.terms[results].iter().filter(|terms| !terms.is_empty());
        terms.next().map_or(0..0, |first| first.start..terms.next_back().unwrap_or(first).end)
    }
}

/// Some columns of the result, and the source's columns that they read.
struct Block<'a> {
    sums: &'a [Sums; 2],
    pixel: usize,
    columns: Range<usize>,
    span: Range<usize>,
    comb: Option<Comb>,
}

/// With one element in a pixel and evenly spaced windows, vectors can run along the results. The weighted line is then
/// laid out among zeros, so that result `r` is the sum of the `taps` elements from `r * stride` on.
#[derive(Clone, Copy)]
struct Comb {
    taps: usize,
    stride: usize,
    /// The place of the source's first column for the first result, and the step to the next column.
    origin: isize,
    spacing: usize,
}

impl Comb {
    fn of(problem: &PoolProblem, pixel: usize) -> Option<Self> {
        let Axis { window: Window { size: taps, stride, pad_before, .. }, uneven, input, .. } = problem.pooling.axes[2];
        let comb = match problem.backward {
            false => Self { taps, stride, origin: pad_before as isize, spacing: 1 },
            true => Self { taps, stride: 1, origin: taps as isize - 1 - pad_before as isize, spacing: stride },
        };
        (pixel == 1 && !uneven && stride <= 2 && taps <= LONGEST_CHAIN.min(4 * input)).then_some(comb)
    }

    /// The floats that some results read, in whole vectors.
    fn floats(&self, results: usize) -> usize {
        self.stride * results.next_multiple_of(16) + self.taps
    }
}

impl Block<'_> {
    #[inline(always)]
    fn write_windows<S: Simd>(&self, simd: S, comb: Comb, padded: &[f32], row_scale: f32, to: &mut [f32]) {
        let scales = &self.sums[1].scales[self.columns.clone()];
        assert!(padded.len() >= comb.floats(to.len()) && scales.len() == to.len());
        for first in (0..to.len()).step_by(S::F32_LANES) {
            let mut sum = Vector::splat(simd, 0.0);
            let count = to.len() - first;
            // SAFETY: the lengths were just checked.
            unsafe {
                for tap in 0..comb.taps {
                    let from = padded.as_ptr().add(first * comb.stride + tap);
                    let values = Vector::load(simd, from);
                    sum = sum
                        + if comb.stride == 1 {
                            values
                        } else {
                            values.even_lanes(Vector::load(simd, from.add(S::F32_LANES)))
                        };
                }
                let scale = f32::load(simd, scales.as_ptr().add(first), count) * row_scale;
                f32::store(sum * scale, to.as_mut_ptr().add(first), count);
            }
        }
    }

    /// Writes this block of a row, whose terms in the source start at `first` and are `stride` apart.
    ///
    /// # Safety
    /// Those rows must be readable over the span.
    #[inline(always)]
    unsafe fn write<S: Simd>(
        &self,
        simd: S,
        row: usize,
        (first, stride): (*const f32, usize),
        [line, padded]: [&mut [f32]; 2],
        to: &mut [f32],
    ) {
        let &Self { sums: [rows, columns], pixel, .. } = self;
        let length = line.len();
        if rows.terms[row].is_empty() || length == 0 {
            return to.fill(0.0);
        }
        let terms = rows.terms[row].clone();
        let weights = &rows.weights[terms.clone()];
        let first = first.wrapping_add(terms.start * stride);
        let column_weights = &columns.weights[self.span.clone()];
        // The place of the span in the padded line. Its columns are all terms of this block, so they lie within that.
        let place = |comb: Comb| {
            (self.span.start * comb.spacing).wrapping_add_signed(comb.origin) - self.columns.start * comb.stride
        };
        let sums = match self.comb {
            Some(comb @ Comb { spacing: 1, .. }) => &mut padded[place(comb)..],
            _ => &mut *line,
        };
        for_each_vector!(simd, length, |at| {
            let mut sum = Vector::splat(simd, 0.0);
            for (term, &weight) in weights.iter().enumerate() {
                // SAFETY: the caller's promise.
                sum = at
                    .load(unsafe { std::slice::from_raw_parts(first.add(term * stride), length) })
                    .mul_add(weight, sum);
            }
            at.store(sums, if self.comb.is_some() { sum * at.load(column_weights) } else { sum })
        });
        let row_scale = rows.scales[row];
        if let Some(comb) = self.comb {
            if comb.spacing > 1 {
                padded[place(comb)..].iter_mut().step_by(comb.spacing).zip(&*line).for_each(|(to, sum)| *to = *sum);
            }
            return self.write_windows(simd, comb, padded, row_scale, to);
        }
        let results = columns.terms[self.columns.clone()].iter().zip(&columns.scales[self.columns.clone()]);
        let run = |terms: &Range<usize>| {
            let start = terms.start.saturating_sub(self.span.start);
            (&line[start * pixel..][..terms.len() * pixel], &columns.weights[terms.clone()])
        };
        if pixel == 1 {
            for ((terms, scale), to) in results.zip(to) {
                let (values, weights) = run(terms);
                *to = values.iter().zip(weights).fold(0.0, |sum, (value, weight)| sum + value * weight)
                    * (scale * row_scale);
            }
            return;
        }
        for (index, (terms, scale)) in results.enumerate() {
            let (values, weights) = run(terms);
            let to = &mut to[index * pixel..];
            for_each_vector!(simd, pixel, |at| {
                let mut sum = Vector::splat(simd, 0.0);
                for (term, &weight) in weights.iter().enumerate() {
                    sum = at.load(&values[term * pixel..]).mul_add(weight, sum);
                }
                at.store(to, sum * (scale * row_scale))
            });
        }
    }
}

impl Means {
    /// The rows of all images.
    fn rows(&self) -> usize {
        self.problem.pooling.x.shape()[0] * self.planes * written_lengths(&self.problem)[1]
    }

    /// # Safety
    /// The call must hold the problem's tensors, and this block of these rows must be this thread's to write.
    #[inline(always)]
    unsafe fn write_rows<S: Simd>(
        &self,
        simd: S,
        call: &Call,
        block: &Block,
        rows: Range<usize>,
        [line, padded]: [&mut [f32]; 2],
    ) {
        let [x, y, _] = self.problem.pooling.strides();
        let [image, pooled] = self.problem.names().map(|name| call.tensor(name).cast::<f32>());
        let [(from, source), (to, result)] =
            if self.problem.backward { [(pooled, y), (image, x)] } else { [(image, x), (pooled, y)] };
        let vertical = &block.sums[0];
        let length = block.columns.len() * self.pixel;
        for (image, part) in runs(&rows, vertical.terms.len()) {
            let start = |strides: [usize; 5]| image / self.planes * strides[0] + image % self.planes * strides[1];
            let from = from.wrapping_add(start(source) + block.span.start * self.pixel);
            let to = to.wrapping_add(start(result) + block.columns.start * self.pixel);
            let first = rows.start + part.start - image * vertical.terms.len();
            for row in first..first + part.len() {
                let to = to.wrapping_add(row * result[3]);
                // SAFETY: the caller's promise.
                unsafe {
                    // Going backward, the rows under one window are all the same.
                    if self.problem.backward && row > first && vertical.terms[row] == vertical.terms[row - 1] {
                        to.copy_from_nonoverlapping(to.sub(result[3]), length);
                    } else {
                        block.write(
                            simd,
                            row,
                            (from, source[3]),
                            [line, padded],
                            std::slice::from_raw_parts_mut(to, length),
                        );
                    }
                }
            }
        }
    }
}

impl Solution for Means {
    fn config(&self) -> String {
        "lines".into()
    }

    fn cost(&self) -> Cost {
        let [_, height, width] = self.problem.pooling.axes;
        let [_, written_height, written_width] = written_lengths(&self.problem);
        let vectors = |elements: usize| elements.div_ceil(self.cpu.isa.lanes()) as f64;
        let terms =
            |axis: Axis, written: usize| (axis.output * axis.window.size.min(axis.input)) as f64 / written as f64;
        let read_width = if self.problem.backward { width.output } else { width.input };
        let vertical = vectors(read_width * self.pixel) * (2.0 + 1.5 * terms(height, written_height));
        let horizontal = match Comb::of(&self.problem, self.pixel) {
            Some(comb) => 15.0 + vectors(written_width) * (3 + comb.taps * comb.stride) as f64,
            None => written_width as f64 * vectors(self.pixel) * (3.0 + terms(width, written_width)),
        };
        let distinct = if self.problem.backward { (2 * height.output).min(height.input) } else { height.output };
        let each_row = (vertical + horizontal + 20.0) * distinct as f64 / written_height as f64;
        self.cpu.parallel(1, self.rows() as f64 * each_row / self.cpu.threads as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let problem = &self.problem;
        let [_, height, width] = &problem.pooling.axes;
        let sums = &[Sums::new(problem, height)?, Sums::new(problem, width)?];
        let written = sums[1].terms.len();
        let blocks = (width.input * self.pixel).div_ceil(LINE).min(written);
        let rows = self.rows();
        let comb = Comb::of(problem, self.pixel);
        let elements = problem.pooling.x.len().max(problem.pooling.y.len()).div_ceil(rows * blocks);
        call.pool().try_for_each_range(rows * blocks, items_per_task(&self.cpu, rows * blocks, elements), |items| {
            // A task takes its share of the rows, or of one row's blocks.
            (0..blocks).try_for_each(|index| {
                let [first, end] = [items.start, items.end].map(|item| (item + blocks - 1 - index) / blocks);
                if first == end {
                    return Ok(());
                }
                let columns = written * index / blocks..written * (index + 1) / blocks;
                let block = Block { sums, pixel: self.pixel, span: sums[1].span(columns.clone()), columns, comb };
                let padded = comb.map_or(0, |comb| comb.floats(block.columns.len()));
                try_with_scratch([block.span.len() * self.pixel, padded], |lines| {
                    lines[1].fill(0.0);
                    // SAFETY: the caller's promise, and each block of each row is an item of one task.
                    dispatch!(self.cpu.isa, |simd| unsafe { self.write_rows(simd, call, &block, first..end, lines) });
                })
            })
        })
    }
}
