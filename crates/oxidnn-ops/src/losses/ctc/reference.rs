//! The forward-backward algorithm in plain f64 loops.

use std::collections::HashMap;

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_core::tensor::HostView;

use super::Ctc;
use super::{CtcInput, Setup};
use crate::status;

impl HasReference for Ctc {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        oracle(&self.0, inputs)
    }
}

/// The largest term, and the logarithm of the sum of exp(term - largest). That is accurate even if it is tiny.
fn split_log_sum_exp(terms: impl Iterator<Item = f64> + Clone) -> [f64; 2] {
    let largest = terms.clone().fold(f64::MIN, f64::max);
    let ties = terms.clone().filter(|term| term - largest == 0.0).count() as f64;
    let rest: f64 = terms.map(|term| term - largest).filter(|&gap| gap != 0.0).map(f64::exp).sum();
    [largest, (rest + (ties - 1.0)).ln_1p()]
}

fn log_sum_exp(terms: impl Iterator<Item = f64> + Clone) -> f64 {
    split_log_sum_exp(terms).iter().sum()
}

#[derive(Default)]
struct Sample {
    /// The relative error that a posterior may have.
    doubt: f64,
    loss: Expected,
    fault: i32,
    /// For each step that has a gradient: what normalises it, and the posterior of each class on the path.
    steps: Vec<([f64; 2], HashMap<usize, f64>)>,
}

impl Sample {
    fn new(setup: &Setup, x: HostView, sample: usize, steps: usize, labels: &[usize]) -> Self {
        let classes = setup.x.shape()[2];
        let is_logits = setup.input == CtcInput::Logits;
        let score = |step, class| x.get(setup.x.offset(&[step, sample, class]));
        let normaliser = |step| split_log_sum_exp((0..classes).map(|class| score(step, class)));
        let normalisers = Vec::from_iter((0..steps).map(|step| if is_logits { normaliser(step) } else { [0.0; 2] }));
        let path = Vec::from_iter((0..=2 * labels.len()).map(|s| if s % 2 == 0 { setup.blank } else { labels[s / 2] }));
        let emission = |step: usize, state: usize| match (step, state) {
            // No path starts at a later label, so not even a NaN there counts.
            (0, 2..) => f64::NEG_INFINITY,
            _ => score(step, path[state]) - normalisers[step][0] - normalisers[step][1],
        };
        let moves = |from: usize, to: usize| {
            to == from || to == from + 1 || to == from + 2 && to % 2 == 1 && path[to] != path[from]
        };

        // alpha[t] covers the steps before t, and beta[t] those from t on; both are indexed by the state at t - 1.
        let states = path.len();
        let log_of = |holds| if holds { 0.0 } else { f64::NEG_INFINITY };
        let mut alpha = vec![Vec::from_iter((0..states).map(|state| log_of(state == 0))); steps + 1];
        let mut beta = vec![Vec::from_iter((0..states).map(|state| log_of(state + 2 >= states))); steps + 1];
        for (step, back) in (0..steps).zip((0..steps).rev()) {
            for state in 0..states {
                let before = (state.saturating_sub(2)..=state).filter(|&from| moves(from, state));
                alpha[step + 1][state] = emission(step, state) + log_sum_exp(before.map(|from| alpha[step][from]));
                let after = (state..states.min(state + 3)).filter(|&to| moves(state, to));
                beta[back][state] = log_sum_exp(after.map(|to| emission(back, to) + beta[back + 1][to]));
            }
        }
        // From alpha, as in PyTorch. Beta would differ in which NaN it meets.
        let loss = -log_sum_exp(alpha[steps][states.saturating_sub(2)..].iter().copied());
        if loss == f64::INFINITY {
            let (loss, fault) = setup.when_infeasible();
            return Self { loss: Expected::exactly(loss.into()), fault, ..Self::default() };
        }

        // Each step rounds a normaliser, an emission and a sum of three. A step's errors shrink with its uncertainty: the
        // normaliser's logarithm, and the entropy of the states' posteriors. So a tiny loss may not be rounded to zero.
        let exponent = |step: usize, state: usize| alpha[step + 1][state] + beta[step + 1][state] + loss;
        let uncertainty = |step: usize| {
            let entropy = (0..states).map(|state| exponent(step, state)).map(|it| (-it * it.exp()).max(0.0));
            let logarithm = normalisers[step][1];
            entropy.sum::<f64>() + (-logarithm * logarithm.ln()).max(0.0) + logarithm
        };
        let uncertainty = (0..steps).map(uncertainty).sum::<f64>() / steps.max(1) as f64;
        let sizes: f64 = normalisers.iter().map(|it| it[1].abs()).sum::<f64>() + loss.abs();
        let roundings = 2.0 + (classes as f64).sqrt().min(128.0);
        let walk = 4.0 * Expected::ROUNDOFF * (steps as f64).sqrt();
        let slack = walk * (roundings * (4.0 * uncertainty).min(1.0) + sizes / steps.max(1) as f64);
        let doubt = 2.0 * walk * (roundings + sizes / steps.max(1) as f64);
        let posteriors = |step: usize| {
            let mut posteriors = HashMap::new();
            for (state, &class) in path.iter().enumerate() {
                *posteriors.entry(class).or_default() += exponent(step, state).exp();
            }
            (normalisers[step], posteriors)
        };
        Self { doubt, loss: Expected { value: loss, slack }, fault: 0, steps: (0..steps).map(posteriors).collect() }
    }
}

fn oracle<'a>(setup: &'a Setup, inputs: &'a Inputs) -> Oracle<'a> {
    let x = inputs.tensor("x");
    let integers = setup.integers().map(|(name, _)| inputs.tensor(name));
    let sample = |(sample, sequence): (usize, Result<(usize, Vec<usize>), i32>)| match sequence {
        Ok((steps, labels)) => Sample::new(setup, x, sample, steps, &labels),
        Err(fault) => Sample { loss: Expected::exactly(f64::NAN), fault, ..Sample::default() },
    };
    let read = |tensor: usize, offset| integers[tensor].get(offset) as i64;
    let sequences = setup.sequences(&read).map(|it| it.map(|(steps, labels)| (steps, Vec::from_iter(labels))));
    let sequences = Vec::from_iter(sequences);
    let samples = Vec::from_iter(sequences.into_iter().enumerate().map(sample));
    Box::new(move |name, at| match name {
        "status" => status::expect(inputs, samples.iter().fold(0, |faults, sample| faults | sample.fault)),
        "y" => samples[at[0]].loss,
        _ => samples[at[1]].steps.get(at[0]).map_or(Expected::default(), |([largest, logarithm], posteriors)| {
            let is_logits = setup.input == CtcInput::Logits;
            let emission = if is_logits { x.at(at) - largest - logarithm } else { f64::NEG_INFINITY };
            let mut shares = [emission.exp(), posteriors.get(&at[2]).copied().unwrap_or(0.0)];
            if shares.iter().all(|&share| share > 0.75) {
                // The difference of what the two lack of 1 is the same, and may not cancel to zero.
                shares = [posteriors.iter().filter(|it| *it.0 != at[2]).map(|it| it.1).sum(), -emission.exp_m1()];
            }
            // An exponential also magnifies the rounding of its argument.
            let slack = |share: f64| share * (samples[at[1]].doubt - 4.0 * Expected::ROUNDOFF * share.max(1e-300).ln());
            Expected { value: shares[0] - shares[1], slack: slack(shares[0]) + slack(shares[1]) }
        }),
    })
}
