//! The forward-backward algorithm in plain f64 loops.

use std::collections::HashMap;

use oxidnn_core::plan::{Expected, Inputs, Oracle};
use oxidnn_core::tensor::HostView;

use super::{CtcInput, Setup};
use crate::status;

fn log_sum_exp(terms: impl Iterator<Item = f64> + Clone) -> f64 {
    let largest = terms.clone().fold(f64::MIN, f64::max);
    largest + terms.map(|term| (term - largest).exp()).sum::<f64>().ln()
}

#[derive(Default)]
struct Sample {
    loss: Expected,
    fault: i32,
    /// For each step that has a gradient: what normalises it, and the posterior of each class on the path.
    steps: Vec<(f64, HashMap<usize, f64>)>,
}

impl Sample {
    fn new(setup: &Setup, x: HostView, sample: usize, steps: usize, labels: &[usize]) -> Self {
        let (classes, is_logits) = (setup.x.shape()[2], setup.input == CtcInput::Logits);
        let score = |step, class| x.get(setup.x.offset(&[step, sample, class]));
        let normaliser = |step| log_sum_exp(Vec::from_iter((0..classes).map(|class| score(step, class))).into_iter());
        let normalisers = Vec::from_iter((0..steps).map(|step| if is_logits { normaliser(step) } else { 0.0 }));
        let path = Vec::from_iter((0..=2 * labels.len()).map(|s| if s % 2 == 0 { setup.blank } else { labels[s / 2] }));
        let emission = |step: usize, state: usize| score(step, path[state]) - normalisers[step];
        let moves = |from: usize, to: usize| {
            to == from || to == from + 1 || to == from + 2 && to % 2 == 1 && path[to] != path[from]
        };

        // alpha[t] covers the steps before t, and beta[t] those from t on; both are indexed by the state at t - 1.
        let (states, log_of) = (path.len(), |holds| if holds { 0.0 } else { f64::NEG_INFINITY });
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
            return Self { loss: Expected::exactly(loss.into()), fault, steps: Vec::new() };
        }

        // Each step rounds a normaliser, an emission and a sum of three.
        let sizes: f64 = normalisers.iter().map(|it| it.abs()).sum::<f64>() + loss.abs();
        let per_step = 2.0 + (classes as f64).sqrt() + sizes / steps.max(1) as f64;
        let slack = 4.0 * Expected::ROUNDOFF * (steps as f64).sqrt() * per_step;
        let posteriors = |step: usize| {
            let mut posteriors = HashMap::new();
            for (state, &class) in path.iter().enumerate() {
                *posteriors.entry(class).or_default() += (alpha[step + 1][state] + beta[step + 1][state] + loss).exp();
            }
            (normalisers[step], posteriors)
        };
        Self { loss: Expected { value: loss, slack }, fault: 0, steps: (0..steps).map(posteriors).collect() }
    }
}

pub fn oracle<'a>(setup: &'a Setup, inputs: &'a Inputs) -> Oracle<'a> {
    let (x, integers) = (inputs.tensor("x"), setup.integers().map(|(name, _)| inputs.tensor(name)));
    let sample = |(sample, sequence): (usize, Result<(usize, Vec<usize>), i32>)| match sequence {
        Ok((steps, labels)) => Sample::new(setup, x, sample, steps, &labels),
        Err(fault) => Sample { loss: Expected::exactly(f64::NAN), fault, steps: Vec::new() },
    };
    let sequences = setup.sequences(|tensor, offset| integers[tensor].get(offset) as i64);
    let samples = Vec::from_iter(sequences.into_iter().enumerate().map(sample));
    Box::new(move |name, at| match name {
        "status" => status::expect(inputs, samples.iter().fold(0, |faults, sample| faults | sample.fault)),
        "y" => samples[at[0]].loss,
        _ => samples[at[1]].steps.get(at[0]).map_or(Expected::default(), |(normaliser, posteriors)| {
            let probability = if setup.input == CtcInput::Logits { (x.at(at) - normaliser).exp() } else { 0.0 };
            let posterior = posteriors.get(&at[2]).copied().unwrap_or(0.0);
            // An exponential also magnifies the rounding of its argument.
            let slack = |share: f64| {
                share * (2.0 * samples[at[1]].loss.slack - 4.0 * Expected::ROUNDOFF * share.max(1e-300).ln())
            };
            Expected { value: probability - posterior, slack: slack(probability) + slack(posterior) }
        }),
    })
}
