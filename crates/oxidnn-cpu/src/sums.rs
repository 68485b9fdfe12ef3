//! Long sums in f32 whose error does not grow with their length. `prelude.cuh` has the same for GPUs.

use crate::math::select;

/// A chain of f32 additions loses accuracy with each term, so none takes more terms than this in a row. A term may
/// itself be the sum of such a chain.
pub const LONGEST_CHAIN: usize = 256;

/// Moves the sum of each chain into its total. What that addition rounds away stays in the chain, for the next terms to
/// be added to (Kahan's method). Each result is the total plus the chain.
#[inline(always)]
pub fn carry(totals: &mut [f32], chains: &mut [f32]) {
    for (total, chain) in totals.iter_mut().zip(chains) {
        let sum = *total + *chain;
        let lost = *chain - (sum - *total);
        *total = sum;
        // An infinite sum has lost nothing, and must not become NaN.
        *chain = select(lost.is_finite(), lost, 0.0);
    }
}

/// Adds each of `terms` to its sum.
#[inline(always)]
pub fn add(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

#[test]
fn ten_million_equal_terms_keep_their_accuracy_and_infinity_stays_infinite() {
    let mut totals = [0.0; 2];
    let mut chains = [0.0, f32::INFINITY];
    for index in 1..=10_000_000 {
        add(&mut chains, &[0.7; 2]);
        if index % LONGEST_CHAIN == 0 {
            carry(&mut totals, &mut chains);
        }
    }
    add(&mut chains, &totals);
    assert!((chains[0] / 7e6 - 1.0).abs() < 1e-5, "{}", chains[0]);
    assert_eq!(chains[1], f32::INFINITY);
}
