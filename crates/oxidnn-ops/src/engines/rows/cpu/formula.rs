//! An op's formula for one element, and the vector loops that are made from it.

use oxidnn_core::dispatch;
use oxidnn_cpu::Isa;

use super::totals::{Lane, Pair, State, Total};
use crate::engines::rows::INPUTS;

/// The inputs of some neighbouring elements.
pub type Block<'a> = [&'a [f32]; INPUTS];
/// Room for two values an element.
pub type Spare<'a> = [&'a mut [f32]; 2];
/// What mapping needs to know of a row. Like [`Pair`] it is no array, for the sake of the vectors.
pub type Summary = (f32, f32, f32, f32);
/// Room for a summary for each element. While gathering it holds terms or lanes.
pub type Lanes<'a> = [&'a mut [f32]; 4];

/// The three steps. Mark each `#[inline(always)]`.
pub trait Formula: Sync {
    /// What the terms add up to.
    type Total: Total;
    /// What each empty slot reads as: 0 or 1.
    const ABSENT: [f32; INPUTS] = [0.0; INPUTS];

    /// What an element adds. Only sums take the second.
    fn terms(&self, element: [f32; INPUTS]) -> Pair;
    /// The summary of a row of `length` elements.
    fn summary(&self, total: State, length: f64) -> Summary;
    /// The two numbers of a row that may be outputs.
    fn saved(&self, (first, second, ..): Summary) -> Pair {
        (first, second)
    }
    /// The output element.
    fn map(&self, _element: [f32; INPUTS], _summary: Summary) -> f32 {
        0.0
    }

    /// Whether a row's total shows that its terms left the range of f32, so that it must be gathered again.
    fn needs_f64(&self, _total: State) -> bool {
        false
    }
    /// The total of one element, for such a row.
    fn total_in_f64(&self, _element: [f32; INPUTS]) -> State {
        Self::Total::EMPTY
    }

    /// Replaces inputs before the steps see them, for work that is chosen at run time.
    fn before<'a>(&self, _isa: Isa, block: Block<'a>, _spare: Spare<'a>) -> Block<'a> {
        block
    }
    /// Likewise changes the outputs, and works out the second ones if there are any.
    fn after(&self, _isa: Isa, _block: Block, _outputs: &mut [f32], _second: &mut [f32]) {}
}

/// A formula over blocks. Only these loops are compiled for each formula and instruction set.
pub trait Loops: Sync {
    fn absent(&self) -> [f32; INPUTS];
    fn empty(&self) -> State;
    fn merge(&self, a: State, b: State) -> State;
    fn summaries(&self, isa: Isa, totals: &[State], length: f64, to: Lanes, saved: Spare);
    /// Adds a block to `totals`, which share it out evenly: it is a part of one row, or some whole rows.
    fn gather_along(&self, isa: Isa, block: Block, spare: Spare, terms: Spare, totals: &mut [State]);
    fn empty_lane(&self) -> Lane;
    /// Adds a block that lies across rows to a lane for each element. Each lane has `count` terms so far.
    fn gather_across(&self, isa: Isa, block: Block, spare: Spare, count: usize, lanes: [&mut [f32]; 3]);
    /// Adds lanes of `count` terms to `totals`, which have `run` of them each. If `is_first`, those are still empty.
    fn collect(&self, lanes: [&[f32]; 3], count: usize, run: usize, is_first: bool, totals: &mut [State]);
    fn needs_f64(&self, totals: &[State]) -> bool;
    /// Adds a block to `totals`, which share it out evenly, an element at a time.
    fn gather_in_f64(&self, block: Block, totals: &mut [State]);
    fn map_along(&self, isa: Isa, block: Block, spare: Spare, summary: Summary, to: &mut [f32]);
    fn map_across(&self, isa: Isa, block: Block, spare: Spare, summaries: [&[f32]; 4], to: &mut [f32]);
    fn finish(&self, isa: Isa, block: Block, outputs: &mut [f32], second: &mut [f32]);
}

/// Calls `visit` for `0..count` in a loop that has no bounds checks.
#[inline(always)]
pub fn for_each_element(block: Block, count: usize, mut visit: impl FnMut(usize, [f32; INPUTS])) {
    let [a, b, c, d, e, f, g] = block;
    let [a, b, c, d] = [&a[..count], &b[..count], &c[..count], &d[..count]];
    let [e, f, g] = [&e[..count], &f[..count], &g[..count]];
    for i in 0..count {
        visit(i, [a[i], b[i], c[i], d[i], e[i], f[i], g[i]]);
    }
}

impl<F: Formula> Loops for F {
    fn absent(&self) -> [f32; INPUTS] {
        F::ABSENT
    }

    fn empty(&self) -> State {
        F::Total::EMPTY
    }

    fn merge(&self, a: State, b: State) -> State {
        F::Total::merge(a, b)
    }

    fn summaries(&self, isa: Isa, totals: &[State], length: f64, to: Lanes, saved: Spare) {
        dispatch!(isa, |_simd| {
            let [p, q, r, s] = to.map(|values| &mut values[..totals.len()]);
            let [first, second] = saved.map(|values| &mut values[..totals.len()]);
            for (i, &total) in totals.iter().enumerate() {
                let summary = self.summary(total, length);
                (p[i], q[i], r[i], s[i]) = summary;
                (first[i], second[i]) = self.saved(summary);
            }
        });
    }

    fn gather_along(&self, isa: Isa, block: Block, [a, b]: Spare, [first, second]: Spare, totals: &mut [State]) {
        let block = self.before(isa, block, [a, b]);
        dispatch!(isa, |_simd| {
            let count = block[0].len();
            let first = &mut first[..count];
            let second = &mut second[..count];
            for_each_element(
                block,
                count,
                #[inline(always)]
                |i, element| {
                    let terms = self.terms(element);
                    first[i] = terms.0;
                    if F::Total::TERMS == 2 {
                        second[i] = terms.1;
                    }
                },
            );
            let run = count / totals.len();
            for ((total, first), second) in totals.iter_mut().zip(first.chunks(run)).zip(second.chunks(run)) {
                let more = F::Total::of(first, second);
                *total = if *total == F::Total::EMPTY { more } else { F::Total::merge(*total, more) };
            }
        });
    }

    fn empty_lane(&self) -> Lane {
        F::Total::EMPTY_LANE
    }

    fn gather_across(&self, isa: Isa, block: Block, [a, b]: Spare, count: usize, [p, q, r]: [&mut [f32]; 3]) {
        let block = self.before(isa, block, [a, b]);
        dispatch!(isa, |_simd| {
            let width = block[0].len();
            let count = count as f32;
            let p = &mut p[..width];
            let q = &mut q[..width];
            let r = &mut r[..width];
            for_each_element(
                block,
                width,
                #[inline(always)]
                |i, element| {
                    [p[i], q[i], r[i]] = F::Total::add([p[i], q[i], r[i]], count, self.terms(element));
                },
            );
        });
    }

    fn collect(&self, [p, q, r]: [&[f32]; 3], count: usize, run: usize, is_first: bool, totals: &mut [State]) {
        let lane = |i: usize| F::Total::of_lane([p[i], q[i], r[i]], count as f64);
        for (row, total) in totals.iter_mut().enumerate() {
            let more = (row * run + 1..(row + 1) * run).map(lane).fold(lane(row * run), F::Total::merge);
            *total = if is_first { more } else { F::Total::merge(*total, more) };
        }
    }

    fn needs_f64(&self, totals: &[State]) -> bool {
        totals.iter().any(|&total| Formula::needs_f64(self, total))
    }

    fn gather_in_f64(&self, block: Block, totals: &mut [State]) {
        let run = block[0].len() / totals.len();
        for_each_element(block, block[0].len(), |i, element| {
            totals[i / run] = F::Total::merge(totals[i / run], self.total_in_f64(element));
        });
    }

    fn map_along(&self, isa: Isa, block: Block, [a, b]: Spare, summary: Summary, to: &mut [f32]) {
        let block = self.before(isa, block, [a, b]);
        dispatch!(isa, |_simd| {
            for_each_element(
                block,
                to.len(),
                #[inline(always)]
                |i, element| to[i] = self.map(element, summary),
            );
        });
    }

    fn map_across(&self, isa: Isa, block: Block, [a, b]: Spare, [p, q, r, s]: [&[f32]; 4], to: &mut [f32]) {
        let block = self.before(isa, block, [a, b]);
        dispatch!(isa, |_simd| {
            let p = &p[..to.len()];
            let q = &q[..to.len()];
            let r = &r[..to.len()];
            let s = &s[..to.len()];
            for_each_element(
                block,
                to.len(),
                #[inline(always)]
                |i, element| to[i] = self.map(element, (p[i], q[i], r[i], s[i])),
            );
        });
    }

    fn finish(&self, isa: Isa, block: Block, outputs: &mut [f32], second: &mut [f32]) {
        self.after(isa, block, outputs, second);
    }
}
