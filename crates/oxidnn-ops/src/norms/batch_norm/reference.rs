//! The definition of a correct batch norm, in f64, with the variance taken around the true mean.

use std::ops::Range;

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_core::tensor::{HostView, Walk};

use super::BatchNorm;
use crate::engines::activation::Function;

impl HasReference for BatchNorm {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        oracle(self, inputs)
    }
}

const ROUNDOFF: f64 = Expected::ROUNDOFF;
/// Neighbouring features that are summed together, since they may share cache lines.
const TOGETHER: usize = 16;

/// What is known of one feature.
#[derive(Clone, Copy, Default)]
struct Feature {
    scale: f64,
    bias: f64,
    mean: Expected,
    variance: Expected,
    inv_std: Expected,
    dscale: Expected,
    dbias: Expected,
}

fn product(a: Expected, b: Expected) -> Expected {
    let value = a.value * b.value;
    Expected { value, slack: a.slack * b.value.abs() + b.slack * a.value.abs() + 2.0 * ROUNDOFF * value.abs() }
}

fn total<const N: usize>(terms: [Expected; N]) -> Expected {
    let slack = terms.iter().map(|term| term.slack + 2.0 * ROUNDOFF * term.value.abs()).sum();
    Expected { value: terms.iter().map(|term| term.value).sum(), slack }
}

fn times(factor: f64, term: Expected) -> Expected {
    product(Expected::exactly(factor), term)
}

impl Feature {
    fn normalised(&self, x: f64) -> Expected {
        product(Expected { value: x - self.mean.value, slack: self.mean.slack }, self.inv_std)
    }

    /// What the activation is given.
    fn argument(&self, x: f64, residual: f64) -> Expected {
        total([times(self.scale, self.normalised(x)), Expected::exactly(self.bias), Expected::exactly(residual)])
    }
}

struct Definition<'a> {
    problem: &'a BatchNorm,
    inputs: &'a Inputs,
    /// x, residual and dy, each with the layout of its features and of its values.
    read: [Option<(HostView<'a>, [Walk; 2])>; 3],
    activation: Function,
    count: f64,
}

impl Definition<'_> {
    fn scalar(&self, name: &str) -> f64 {
        f64::from(self.inputs.scalars.float_or(name, 0.0) as f32)
    }

    /// Calls `visit` with a feature's place in `features` and with x, residual and dy, for each value of each.
    fn sweep(&self, features: &Range<usize>, mut visit: impl FnMut(usize, [f64; 3])) {
        let offsets =
            |walk: usize, index| self.read.each_ref().map(|it| it.as_ref().map_or(0, |it| it.1[walk].offset(index)));
        let starts: Vec<_> = features.clone().map(|feature| offsets(0, feature)).collect();
        for value in 0..self.problem.values() {
            let within = offsets(1, value);
            for (place, start) in starts.iter().enumerate() {
                let get = |i: usize| self.read[i].as_ref().map_or(0.0, |(view, _)| view.get(start[i] + within[i]));
                visit(place, [get(0), get(1), get(2)]);
            }
        }
    }

    /// The gradient of the activation's argument.
    fn gradient(&self, feature: &Feature, [x, residual, dy]: [f64; 3]) -> Expected {
        match self.problem.needs_argument() {
            true => self.activation.expect_gradient(feature.argument(x, residual), Expected::exactly(dy)),
            false => Expected::exactly(dy),
        }
    }

    fn measure(&self, range: &Range<usize>, features: &mut [Feature]) {
        let count = self.count.max(1.0);
        self.sweep(range, |place, [x, ..]| features[place].mean.value += x);
        features.iter_mut().for_each(|feature| feature.mean.value /= count);
        self.sweep(range, |place, [x, ..]| features[place].variance.value += (x - features[place].mean.value).powi(2));
        // No more is allowed for long sums than for 4096 terms, and nothing at all for the size of the mean.
        let relative = 8.0 * ROUNDOFF * count.min(4096.0).sqrt();
        for Feature { mean, variance, .. } in features {
            variance.value /= count;
            mean.slack = relative * variance.value.sqrt();
            variance.slack = 4.0 * relative * variance.value;
        }
    }

    fn sum_gradients(&self, range: &Range<usize>, features: &mut [Feature]) {
        // For dbias and dscale: the sum, the sum of squares, and the slack of the terms' gradients.
        let mut sums = [[[0.0; 3]; 2]; TOGETHER];
        self.sweep(range, |place, values| {
            let Feature { mean, inv_std, .. } = &features[place];
            let gradient = self.gradient(&features[place], values);
            for (sums, factor) in sums[place].iter_mut().zip([1.0, (values[0] - mean.value) * inv_std.value]) {
                let term = factor * gradient.value;
                *sums = [sums[0] + term, sums[1] + term * term, sums[2] + factor.abs() * gradient.slack];
            }
        });
        for (feature, sums) in features.iter_mut().zip(sums) {
            let [dbias, mut dscale] = sums.map(|[value, squares, slack]| Expected {
                value,
                slack: slack + Expected::sum(value, squares, self.problem.values().min(4096) + 1).slack,
            });
            // The errors of measured statistics are the same in every term, and the terms are taken from the centre.
            let Feature { mean, inv_std, .. } = feature;
            dscale.slack +=
                mean.slack * inv_std.value * dbias.value.abs() + inv_std.slack / inv_std.value * dscale.value.abs();
            dscale.slack += if self.problem.measures() { 2.0 * dbias.slack } else { 0.0 };
            feature.dbias = dbias;
            feature.dscale = dscale;
        }
    }

    fn describe(&self, range: Range<usize>, features: &mut [Feature]) {
        let statistics = self.problem.statistics();
        if self.problem.measures() {
            self.measure(&range, features);
        }
        for (index, feature) in range.clone().zip(&mut *features) {
            let get = |name| self.inputs.get(name).map_or(0.0, |view| view.get(index));
            feature.scale = get("scale");
            feature.bias = get("bias");
            let [.., given] = self.problem.statistics_pairs();
            if let Some(names) = statistics.names().or(given.map(|(names, _)| names)) {
                [feature.mean, feature.variance] = names.map(|name| Expected::exactly(get(name)));
            }
            let padded = feature.variance.value + self.scalar("epsilon");
            let value = 1.0 / padded.sqrt();
            feature.inv_std = match statistics.is_inverse() {
                true => feature.variance,
                false => Expected { value, slack: value * (feature.variance.slack / padded / 2.0 + 4.0 * ROUNDOFF) },
            };
        }
        if self.problem.is_backward() {
            self.sum_gradients(&range, features);
        }
    }

    fn features(&self) -> Vec<Feature> {
        let mut features = vec![Feature::default(); self.problem.features()];
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(self.problem.layer.x.len() >> 16);
        let share = features.len().div_ceil(threads.max(1)).max(1);
        std::thread::scope(|scope| {
            for (first, features) in (0..).step_by(share).zip(features.chunks_mut(share)) {
                scope.spawn(move || {
                    for (first, features) in (first..).step_by(TOGETHER).zip(features.chunks_mut(TOGETHER)) {
                        self.describe(first..first + features.len(), features);
                    }
                });
            }
        });
        features
    }

    fn running(&self, name: &str, index: usize, batch: Expected) -> Expected {
        let momentum = if self.count == 0.0 { 0.0 } else { self.scalar("momentum") };
        total([times(1.0 - momentum, Expected::exactly(self.inputs.tensor(name).get(index))), times(momentum, batch)])
    }

    fn parameter(&self, name: &str, index: usize, feature: &Feature) -> Expected {
        match name.trim_start_matches("next_") {
            "dscale" => feature.dscale,
            "dbias" => feature.dbias,
            "saved_mean" => feature.mean,
            "saved_inv_std" => feature.inv_std,
            name @ "running_mean" => self.running(name, index, feature.mean),
            name => self.running(name, index, times(self.count / (self.count - 1.0).max(1.0), feature.variance)),
        }
    }

    fn element(&self, name: &str, at: &[usize], feature: &Feature) -> Expected {
        let values @ [x, residual, _] = self.read.each_ref().map(|it| it.as_ref().map_or(0.0, |(view, _)| view.at(at)));
        if name == "y" {
            return self.activation.expect(feature.argument(x, residual));
        }
        let mut gradient = self.gradient(feature, values);
        if name == "dresidual" {
            return gradient;
        }
        if !self.problem.statistics().is_frozen() {
            let through_variance = product(feature.normalised(x), feature.dscale);
            gradient = total([gradient, times(-1.0 / self.count, total([feature.dbias, through_variance]))]);
        }
        product(times(feature.scale, feature.inv_std), gradient)
    }
}

fn oracle<'a>(problem: &'a BatchNorm, inputs: &'a Inputs) -> Oracle<'a> {
    let read = ["x", "residual", "dy"].map(|name| inputs.get(name).map(|view| (view, problem.walks(view.desc()))));
    let activation = problem.layer.activation.with(&inputs.scalars);
    let count = problem.values() as f64;
    let definition = Definition { problem, inputs, read, activation, count };
    let features = definition.features();
    let shape = problem.layer.x.shape();
    Box::new(move |name, at| {
        let index = match at {
            &[channel] => channel,
            _ => problem.feature_axes.iter().fold(0, |index, &axis| index * shape[axis] + at[axis]),
        };
        match name {
            "y" | "dx" | "dresidual" => definition.element(name, at, &features[index]),
            _ => definition.parameter(name, index, &features[index]),
        }
    })
}
