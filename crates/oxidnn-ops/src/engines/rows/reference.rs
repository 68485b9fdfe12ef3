//! What references need of rows: their elements, and a total for each that is worked out once.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use oxidnn_core::plan::{Expected, Inputs};
use oxidnn_core::tensor::{HostView, TensorDesc, Walk};

use super::{INPUTS, Rows};

/// Reads the inputs of [`Rows`] as f64, and keeps a `Total` for each row.
pub struct PerRow<'a, Total> {
    rows: Rows,
    inputs: [Option<(HostView<'a>, TensorDesc, Walk)>; INPUTS],
    absent: [f64; INPUTS],
    /// Each with whether some thread has asked for it.
    totals: Vec<(OnceLock<Total>, AtomicBool)>,
    /// The first row that no thread has taken.
    next: AtomicUsize,
}

impl<'a, Total> PerRow<'a, Total> {
    /// An empty slot reads as its value in `absent`.
    pub fn new(rows: Rows, inputs: &'a Inputs, absent: [f32; INPUTS]) -> Self {
        let order = rows.order(true);
        let input =
            |slot: usize| rows.slots[slot].map(|(name, it)| (inputs.tensor(name), it, Walk::in_order(&it, &order)));
        let totals = std::iter::repeat_with(Default::default).take(rows.count()).collect();
        Self {
            inputs: std::array::from_fn(input),
            absent: absent.map(f64::from),
            totals,
            next: AtomicUsize::new(0),
            rows,
        }
    }

    /// The inputs of the element at `at`.
    pub fn element(&self, at: &[usize]) -> [f64; INPUTS] {
        self.gather(|_, desc, _| desc.offset(at))
    }

    /// The inputs of each element of the row through `at`.
    pub fn row(&self, at: &[usize]) -> impl Iterator<Item = [f64; INPUTS]> + use<'_, 'a, Total> {
        let first: Vec<_> =
            at.iter().zip(self.rows.reduced).map(|(&at, reduced)| if reduced { 0 } else { at }).collect();
        let starts = self.inputs.each_ref().map(|input| input.as_ref().map_or(0, |(_, desc, _)| desc.offset(&first)));
        (0..self.rows.length()).map(move |index| self.gather(|slot, _, walk| starts[slot] + walk.offset(index)))
    }

    /// The total of the row through `at`. `work_out` gives that of the row through any element.
    pub fn total(&self, at: &[usize], work_out: impl Fn(&[usize]) -> Total) -> &Total {
        let shape = self.rows.lead.shape();
        let kept = || (0..shape.len()).filter(|&axis| !self.rows.reduced[axis]);
        let (wanted, asked) = &self.totals[kept().fold(0, |index, axis| index * shape[axis] + at[axis])];
        // Threads ask about neighbouring elements, so rather than all wait for one row, each takes the next.
        let is_taken = wanted.get().is_none() && asked.swap(true, Ordering::Relaxed);
        while is_taken && wanted.get().is_none() {
            let mut index = self.next.fetch_add(1, Ordering::Relaxed);
            let mut other = vec![0; shape.len()];
            let Some((total, _)) = self.totals.get(index) else { break };
            kept().rev().for_each(|axis| (index, other[axis]) = (index / shape[axis], index % shape[axis]));
            total.get_or_init(|| work_out(&other));
        }
        wanted.get_or_init(|| work_out(at))
    }

    /// The elements in a row.
    pub fn length(&self) -> usize {
        self.rows.length()
    }

    fn gather(&self, offset: impl Fn(usize, &TensorDesc, &Walk) -> usize) -> [f64; INPUTS] {
        std::array::from_fn(|slot| match &self.inputs[slot] {
            Some((view, desc, walk)) => view.get(offset(slot, desc, walk)),
            None => self.absent[slot],
        })
    }
}

/// N fp32 sums of terms that are inexact themselves.
pub fn sums_of<const N: usize>(terms: impl Iterator<Item = [Expected; N]>) -> [Expected; N] {
    let mut sums = [[0.0; 3]; N];
    let mut count = 0;
    for terms in terms {
        for ([sum, squares, slack], term) in sums.iter_mut().zip(terms) {
            *sum += term.value;
            *squares += term.value * term.value;
            *slack += term.slack;
        }
        count += 1;
    }
    sums.map(|[value, squares, slack]| Expected { value, slack: slack + Expected::sum(value, squares, count).slack })
}
