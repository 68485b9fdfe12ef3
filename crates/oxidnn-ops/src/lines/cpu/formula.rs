//! An op's formula for one element, and the vector loops that are made from it.

use oxidnn_core::cpu::Isa;
use oxidnn_core::dispatch;

use super::totals::{Pair, State, Total};
use crate::lines::INPUTS;

/// The inputs of some neighbouring elements.
pub type Block<'a> = [&'a [f32]; INPUTS];
/// Room for two values an element.
pub type Spare<'a> = [&'a mut [f32]; 2];

/// The three steps. Mark each `#[inline(always)]`.
pub trait Formula: Sync {
    /// What the terms add up to.
    type Total: Total;
    /// What each empty slot reads as: 0 or 1.
    const ABSENT: [f32; INPUTS] = [0.0; INPUTS];

    /// What an element adds. Only sums take the second.
    fn terms(&self, element: [f32; INPUTS]) -> Pair;
    /// The summary of a line of `length` elements.
    fn summary(&self, total: State, length: f32) -> Pair;
    /// The output element.
    fn map(&self, _element: [f32; INPUTS], _summary: Pair) -> f32 {
        0.0
    }

    /// Replaces inputs before the steps see them, for work that is chosen at run time.
    fn before<'a>(&self, _isa: Isa, block: Block<'a>, _spare: Spare<'a>) -> Block<'a> {
        block
    }
    /// Likewise changes the outputs.
    fn after(&self, _isa: Isa, _outputs: &mut [f32]) {}
}

/// A formula over blocks. Only these loops are compiled for each formula and instruction set.
pub trait Loops: Sync {
    fn absent(&self) -> [f32; INPUTS];
    fn empty(&self) -> State;
    fn merge(&self, a: State, b: State) -> State;
    fn summaries(&self, isa: Isa, totals: &[State], length: f32, to: Spare);
    /// Adds a block to `totals`, which share it out evenly: it is a part of one line, or some whole lines.
    fn gather_along(&self, isa: Isa, block: Block, spare: Spare, terms: Spare, totals: &mut [State]);
    /// Adds a block that lies across lines to a total for each element.
    fn gather_across(&self, isa: Isa, block: Block, spare: Spare, totals: [&mut [f32]; 3]);
    fn map_along(&self, isa: Isa, block: Block, spare: Spare, summary: Pair, to: &mut [f32]);
    fn map_across(&self, isa: Isa, block: Block, spare: Spare, summaries: [&[f32]; 2], to: &mut [f32]);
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

    fn summaries(&self, isa: Isa, totals: &[State], length: f32, [first, second]: Spare) {
        dispatch!(isa, |_simd| for ((first, second), &total) in first.iter_mut().zip(second).zip(totals) {
            (*first, *second) = self.summary(total, length);
        });
    }

    fn gather_along(&self, isa: Isa, block: Block, [a, b]: Spare, [first, second]: Spare, totals: &mut [State]) {
        let block = self.before(isa, block, [a, b]);
        dispatch!(isa, |_simd| {
            let count = block[0].len();
            let (first, second) = (&mut first[..count], &mut second[..count]);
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

    fn gather_across(&self, isa: Isa, block: Block, [a, b]: Spare, [p, q, r]: [&mut [f32]; 3]) {
        let block = self.before(isa, block, [a, b]);
        dispatch!(isa, |_simd| {
            let count = block[0].len();
            let (p, q, r) = (&mut p[..count], &mut q[..count], &mut r[..count]);
            for_each_element(
                block,
                count,
                #[inline(always)]
                |i, element| {
                    [p[i], q[i], r[i]] = F::Total::add([p[i], q[i], r[i]], self.terms(element));
                },
            );
        });
    }

    fn map_along(&self, isa: Isa, block: Block, [a, b]: Spare, summary: Pair, to: &mut [f32]) {
        let block = self.before(isa, block, [a, b]);
        dispatch!(isa, |_simd| {
            for_each_element(
                block,
                to.len(),
                #[inline(always)]
                |i, element| to[i] = self.map(element, summary),
            );
        });
        self.after(isa, to);
    }

    fn map_across(&self, isa: Isa, block: Block, [a, b]: Spare, [p, q]: [&[f32]; 2], to: &mut [f32]) {
        let block = self.before(isa, block, [a, b]);
        dispatch!(isa, |_simd| {
            let (p, q) = (&p[..to.len()], &q[..to.len()]);
            for_each_element(
                block,
                to.len(),
                #[inline(always)]
                |i, element| to[i] = self.map(element, (p[i], q[i])),
            );
        });
        self.after(isa, to);
    }
}
