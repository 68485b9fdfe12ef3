//! Fitting a table's prices to timings.
//!
//! An estimate is used to choose among the solutions of one problem. So the fit cares most about the ratios between
//! those, and most about the solutions that are, or seem to be, near the fastest. Errors are measured in logarithms, and
//! one price at a time is moved for as long as that lowers them (coordinate descent).

use super::table::Unit;
use super::{Cost, CostTable};

/// What an error that is common to all of a problem's solutions weighs, beside the differences between them.
const COMMON_ERROR_WEIGHT: f64 = 0.15;
/// What moving a price by a factor of e weighs. It holds the prices that few timings bear on near where they started.
const PRIOR_WEIGHT: f64 = 0.01;
/// Beyond this, an error counts linearly, so that a few solutions which the counts miss cannot bend the table.
const OUTLIER: f64 = 0.1;
/// The factors by which prices are moved, as logarithms, in successive sweeps.
const STEPS: [f64; 12] = [0.4, 0.2, 0.2, 0.1, 0.1, 0.1, 0.05, 0.05, 0.05, 0.02, 0.02, 0.01];

/// One solution's counts, and the time that it took.
#[derive(Clone, Debug)]
pub struct Measurement {
    /// The counts.
    pub cost: Cost,
    /// The time.
    pub microseconds: f64,
}

/// The prices, starting from `prior`, that best explain the timings. Each item of `problems` has the solutions of one.
pub fn fit(prior: &CostTable, problems: &[Vec<Measurement>]) -> CostTable {
    let mut table = prior.clone();
    let depending_on = |key| problems.iter().filter(move |problem| problem.iter().any(|it| it.cost.depends_on(key)));
    let affected = Vec::from_iter(prior.entries.iter().map(|entry| Vec::from_iter(depending_on(entry.key))));
    for step in STEPS {
        for (index, problems) in affected.iter().enumerate().filter(|(_, problems)| !problems.is_empty()) {
            let loss_at = |table: &mut CostTable, value: f64| {
                table.entries[index].value = value;
                let moved = (value / prior.entries[index].value).ln();
                PRIOR_WEIGHT * moved * moved + problems.iter().map(|problem| loss(table, problem)).sum::<f64>()
            };
            let highest = if prior.entries[index].unit == Unit::Share { 1.0 } else { f64::INFINITY };
            let mut best = table.entries[index].value;
            let mut least = loss_at(&mut table, best);
            for factor in [step.exp(), (-step).exp()] {
                while best * factor <= highest {
                    let moved_loss = loss_at(&mut table, best * factor);
                    if moved_loss >= least {
                        break;
                    }
                    best *= factor;
                    least = moved_loss;
                }
            }
            table.entries[index].value = best;
        }
    }
    table
}

fn loss(table: &CostTable, solutions: &[Measurement]) -> f64 {
    let estimates = Vec::from_iter(solutions.iter().map(|solution| table.microseconds(&solution.cost)));
    let fastest = solutions.iter().map(|solution| solution.microseconds).fold(f64::INFINITY, f64::min);
    let errors = || solutions.iter().zip(&estimates).map(|(it, estimate)| (estimate / it.microseconds).ln());
    let weights = || solutions.iter().map(|solution| (fastest / solution.microseconds).powi(2));
    let total_weight: f64 = weights().sum();
    let common = errors().zip(weights()).map(|(error, weight)| error * weight).sum::<f64>() / total_weight;

    let robust = |error: f64| 2.0 * OUTLIER * (error.hypot(OUTLIER) - OUTLIER);
    let differences: f64 = errors().zip(weights()).map(|(error, weight)| weight * robust(error - common)).sum();
    differences / total_weight + COMMON_ERROR_WEIGHT * robust(common) + soft_regret(solutions, &estimates, fastest)
}

/// How much slower than the fastest the chosen solution is, if the choice among close estimates is somewhat random.
fn soft_regret(solutions: &[Measurement], estimates: &[f64], fastest: f64) -> f64 {
    const SHARPNESS: i32 = 30;
    const WEIGHT: f64 = 0.3;
    let lowest = estimates.iter().copied().fold(f64::INFINITY, f64::min);
    let odds = || estimates.iter().map(|estimate| (lowest / estimate).powi(SHARPNESS));
    let regrets = solutions.iter().zip(odds()).map(|(solution, odds)| odds * (solution.microseconds / fastest).ln());
    WEIGHT * regrets.sum::<f64>() / odds().sum::<f64>()
}

/// Two geometric means over the problems, each less one: how far an estimate is from its time, and how much slower the
/// solution with the best estimate is than the fastest.
pub fn typical_error(table: &CostTable, problems: &[Vec<Measurement>]) -> [f64; 2] {
    let mut error = 0.0;
    let mut regret = 0.0;
    for solutions in problems {
        let timed = || solutions.iter().map(|solution| (table.microseconds(&solution.cost), solution.microseconds));
        let Some((_, chosen)) = timed().min_by(|a, b| a.0.total_cmp(&b.0)) else { continue };
        error += timed().map(|(estimate, time)| (estimate / time).ln().abs()).sum::<f64>() / solutions.len() as f64;
        regret += (chosen / timed().map(|(_, time)| time).fold(chosen, f64::min)).ln();
    }
    [error, regret].map(|sum| (sum / problems.len().max(1) as f64).exp_m1())
}

#[test]
fn the_fit_finds_the_prices_that_made_the_timings() {
    use super::{DRAM_BYTE, LAUNCH};
    let prior = CostTable::shipped("sm_90", 1000.0, 1e6);
    let truth = prior.clone().updated("launch 7 us\ndram_byte 3 peak_bytes").unwrap();
    let measure = |launches: usize, bytes: f64| {
        let cost = LAUNCH.times(launches) + DRAM_BYTE.times(bytes);
        Measurement { microseconds: truth.microseconds(&cost), cost }
    };
    let problem = |size: i32| vec![measure(1, 1.5f64.powi(size) * 2e4), measure(2, 1.5f64.powi(size) * 1e4)];
    let problems = Vec::from_iter((0..200).map(|index| problem(index % 25)));
    assert!(typical_error(&prior, &problems)[0] > 1.0);
    let [error, regret] = typical_error(&fit(&prior, &problems), &problems);
    assert!(error < 0.05 && regret < 0.01, "{error}, {regret}");
}
