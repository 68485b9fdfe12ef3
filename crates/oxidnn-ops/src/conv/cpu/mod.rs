//! Convolution on the CPU. Kernels compute in f32; other types are converted as each block is gathered.

mod finish;
pub mod igemm;
pub mod igemm_weights;
mod panels;
mod patches;

use std::ops::Range;

use oxidnn_core::cpu::Floats;
use oxidnn_core::plan::Call;

use super::correlation::View;

fn floats(call: &Call, view: &View) -> Floats {
    Floats { data: call.tensor(view.name), dtype: view.dtype }
}

/// `0..length` cut into nearly equal parts whose starts are multiples of a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Cut {
    length: usize,
    unit: usize,
    parts: usize,
}

impl Cut {
    /// `parts` parts, or as many as there are units.
    fn in_parts(length: usize, unit: usize, parts: usize) -> Self {
        Self { length, unit, parts: parts.min(length.div_ceil(unit)).max(1) }
    }

    /// The fewest parts of about `most` or less.
    fn at_most(length: usize, unit: usize, most: usize) -> Self {
        Self::in_parts(length, unit, length.div_ceil(most))
    }

    fn part(&self, index: usize) -> Range<usize> {
        let units = self.length.div_ceil(self.unit);
        let start =
            |index: usize| ((units as u128 * index as u128 / self.parts as u128) as usize * self.unit).min(self.length);
        start(index)..start(index + 1)
    }

    fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.parts).map(move |index| self.part(index))
    }

    /// The longest part, rounded up to the unit.
    fn longest(&self) -> usize {
        self.length.div_ceil(self.unit).div_ceil(self.parts) * self.unit
    }
}

/// Cuts `range` at the multiples of `period`. Yields which period each piece lies in, and its place there.
#[inline(always)]
fn pieces(range: Range<usize>, period: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let periods = if range.is_empty() { 0..0 } else { range.start / period..range.end.div_ceil(period) };
    periods
        .map(move |index| (index, range.start.saturating_sub(index * period)..period.min(range.end - index * period)))
}

/// A row pitch of at least `length` floats that is an odd number of cache lines, so that rows use all cache sets.
fn odd_pitch(length: usize) -> usize {
    (length.div_ceil(16) | 1) * 16
}
