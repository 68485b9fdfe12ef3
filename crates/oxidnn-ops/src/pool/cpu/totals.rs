//! Sums of any length: short chains of f32 additions, which are carried into totals.

use oxidnn_cpu::sums::{LONGEST_CHAIN, add, carry};

/// Keeps some running sums accurate by Kahan's method. Sums of at most [`LONGEST_CHAIN`] terms never touch the totals.
pub struct CompensatedSums<'a> {
    totals: &'a mut [f32],
    /// The most terms in any of the sums since they were spilled.
    terms: usize,
    is_used: bool,
}

impl<'a> CompensatedSums<'a> {
    /// `storage` has room for each of the sums, and may hold anything.
    #[inline(always)]
    pub fn new(storage: &'a mut [f32]) -> Self {
        Self { totals: storage, terms: 0, is_used: false }
    }

    /// Counts the terms that are about to be added to each sum, and tells whether the sums must be spilled first.
    #[inline(always)]
    pub fn must_spill_before(&mut self, terms: usize) -> bool {
        let is_full = self.terms + terms > LONGEST_CHAIN;
        self.terms = if is_full { terms } else { self.terms + terms };
        is_full
    }

    /// Moves `sums` into the totals, and leaves only what that rounds away.
    #[inline(always)]
    pub fn spill(&mut self, sums: &mut [f32]) {
        let totals = &mut self.totals[..sums.len()];
        if !self.is_used {
            totals.fill(0.0);
        }
        carry(totals, sums);
        self.is_used = true;
    }

    /// Spills `sums` if adding `terms` more terms to each would make its chain too long.
    #[inline(always)]
    pub fn make_room(&mut self, sums: &mut [f32], terms: usize) {
        if self.must_spill_before(terms) {
            self.spill(sums);
        }
    }

    /// Whether anything was spilled.
    #[inline(always)]
    pub fn is_used(&self) -> bool {
        self.is_used
    }

    /// Adds what was spilled back to `sums`.
    #[inline(always)]
    pub fn finish(self, sums: &mut [f32]) {
        if self.is_used {
            add(sums, self.totals);
        }
    }
}
