//! The rows of a task's GEMM in *bands*, each of which skips the taps that meet only padding.
//!
//! On a 7x7 image that spares a sixth of a 3x3 filter's products. If no band is left with any padding, the input need not be
//! staged either.

use std::cmp::Reverse;
use std::ops::Range;

use oxidnn_cpu::gemm::Runs;

use crate::conv::correlation::{Correlation, Phase};
use crate::conv::cpu::blocks::{as_table, table_floats, table_from};
use crate::conv::cpu::boxes::{TapBox, boxes};
use crate::conv::cpu::panels;
use crate::conv::cpu::split::{Region, lengths};

/// A box of a task's region, and the taps that it needs.
pub struct Band {
    /// Its rows in the GEMM.
    pub rows: Range<usize>,
    /// Where it starts within the region, and its lengths.
    corner: [usize; 4],
    shape: [usize; 4],
    /// From its first tap to its last.
    pub taps: Range<usize>,
    /// Which of those it takes, if not all.
    runs: Option<Runs>,
}

impl Band {
    /// The whole region.
    pub fn whole(region: &Region, taps: Range<usize>) -> Self {
        let shape = lengths(region);
        Self { rows: 0..shape.iter().product(), corner: [0; 4], shape, taps, runs: None }
    }

    /// A band for each of a region's [boxes()], the largest first. The phase must have one tap along the depth.
    pub fn cut(problem: &Correlation, phase: &Phase, region: &Region, fewest_rows: usize) -> Vec<Self> {
        let period = phase[2].taps;
        let band = |TapBox { region: own, phase: live, first_taps }| {
            let first = first_taps[1] * period + first_taps[2];
            let [_, height, length] = live.map(|axis| axis.taps);
            let corner = [0, 1, 2, 3].map(|axis| own[axis].start - region[axis].start);
            if panels::taps(&live) == 0 {
                return Self { corner, ..Self::whole(&own, 0..0) };
            }
            let runs = (height > 1 && length < period).then_some(Runs { length, period });
            Self { corner, runs, ..Self::whole(&own, first..first + (height - 1) * period + length) }
        };
        let mut bands = Vec::from_iter(boxes(problem, phase, region, fewest_rows).into_iter().map(band));
        bands.sort_by_key(|band| Reverse(band.rows.len()));
        let mut row = 0;
        for band in &mut bands {
            band.rows = row..row + band.rows.len();
            row = band.rows.end;
        }
        bands
    }

    pub fn each_tap(&self) -> impl Iterator<Item = usize> {
        self.taps.clone().filter(|tap| self.runs.is_none_or(|runs| (tap - self.taps.start) % runs.period < runs.length))
    }

    /// The steps that it takes, if each tap has this many.
    pub fn runs(&self, words: usize) -> Option<Runs> {
        self.runs.map(|Runs { length, period }| Runs { length: length * words, period: period * words })
    }
}

/// Lists the offset of each row, for these strides between the region's positions.
pub fn row_table<'a>(bands: &[Band], memory: &'a mut [f32], strides: [usize; 4]) -> &'a [usize] {
    for Band { rows, corner, shape, .. } in bands {
        let first =
            corner.iter().zip(strides).fold(0, |sum: usize, (at, step)| sum.wrapping_add(at.wrapping_mul(step)));
        table_from(first, &mut memory[table_floats(rows.start)..], *shape, strides);
    }
    as_table(memory)
}

/// A region's taps, less the rows of the filter that meet only padding. With a large dilation those are many.
pub fn live_taps(problem: &Correlation, phase: &Phase, region: &Region) -> Range<usize> {
    let [depth, height, width] = phase;
    let axis = &problem.axes[1];
    let rows = &region[2];
    let read =
        |row: usize, tap: usize| (row * axis.stride) as isize + height.first_input + tap as isize * axis.input_step;
    let mut live =
        (0..height.taps).filter(|&tap| read(rows.end - 1, tap) >= 0 && read(rows.start, tap) < axis.input as isize);
    match (depth.taps, live.next()) {
        (1, Some(first)) => first * width.taps..(live.next_back().unwrap_or(first) + 1) * width.taps,
        (_, None) => 0..0,
        _ => 0..panels::taps(phase),
    }
}
