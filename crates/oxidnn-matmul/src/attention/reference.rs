//! The definition, in f64.
//!
//! The elements of one row of an output share all their weights, so a row is computed when its first element is asked for.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_core::tensor::{DType, HostView};
use oxidnn_ops::engines::philox::{Philox, Rate};
use oxidnn_ops::status;

use super::arguments::Strided;
use super::problem::SCALES;
use super::{Attention, Diagonal, Sizes};

const U: f64 = Expected::ROUNDOFF;
/// Kernels may flush what is smaller to zero.
const SMALLEST: f64 = f32::MIN_POSITIVE as f64;

type Compute<'a> = fn(&Reference<'a>, [usize; 3]) -> Vec<Expected>;

impl HasReference for Attention {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        type Row = Arc<OnceLock<Vec<Expected>>>;
        let reference = Reference::new(self, inputs);
        let rows = Mutex::new(HashMap::<(usize, [usize; 3]), Row>::new());
        Box::new(move |name, at| {
            let (pass, compute): (_, Compute<'a>) = match name {
                "status" => return status::expect(inputs, reference.faults()),
                "dbias" => return reference.bias_gradient(at),
                "y" | "lse" | "max_score" => (0, Reference::forward),
                "dq" => (1, Reference::query_gradient),
                _ => (2, Reference::key_gradients),
            };
            let column = match name {
                "lse" => self.sizes.value_size,
                "max_score" => self.sizes.value_size + 1,
                "dv" => self.sizes.head_size + at[3],
                _ => at[3],
            };
            let token = [at[0], at[1], at[2]];
            let row = rows.lock().unwrap_or_else(PoisonError::into_inner).entry((pass, token)).or_default().clone();
            row.get_or_init(|| compute(&reference, token))[column]
        })
    }
}

/// An input with four axes.
#[derive(Clone, Copy)]
struct Tensor<'a> {
    view: HostView<'a>,
    strides: [usize; 4],
}

impl Tensor<'_> {
    fn offset(&self, at: &[usize]) -> usize {
        at.iter().zip(self.strides).map(|(at, stride)| at * stride).sum()
    }

    fn at(&self, at: &[usize]) -> f64 {
        self.view.get(self.offset(at))
    }

    fn row(&self, token: [usize; 3]) -> impl Iterator<Item = f64> {
        let first = self.offset(&token);
        (0..self.view.desc().shape()[3]).map(move |column| self.view.get(first + column * self.strides[3]))
    }

    fn dot(&self, token: [usize; 3], other: &Self, other_token: [usize; 3]) -> Expected {
        let size = self.view.desc().shape()[3];
        let other_run = (other.offset(&other_token), other.strides[3]);
        let (sum, squares) = self.view.dot((self.offset(&token), self.strides[3]), &other.view, other_run, size);
        Expected::sum(sum, squares, size)
    }
}

/// A sum of products of a weight, which has a slack, and an exact factor.
#[derive(Clone, Copy, Default)]
struct Sum {
    value: f64,
    squares: f64,
    magnitudes: f64,
    /// The sum of the factors' magnitudes.
    factors: f64,
    /// What the weights' slacks add up to.
    inherited: f64,
    terms: usize,
}

impl Sum {
    fn add(&mut self, weight: Expected, factor: f64) {
        let term = weight.value * factor;
        self.value += term;
        self.squares += term * term;
        self.magnitudes += term.abs();
        self.factors += factor.abs();
        self.inherited += weight.slack * factor.abs();
        self.terms += 1;
    }

    fn add_row(sums: &mut [Self], weight: Expected, row: impl Iterator<Item = f64>) {
        sums.iter_mut().zip(row).for_each(|(sum, factor)| sum.add(weight, factor));
    }

    /// Matrix cores take the weights in the results' type, `dtype`. Those roundings add up as a random walk, unless the
    /// weights are equal and all round the same way.
    fn total(&self, dtype: DType) -> Expected {
        let (roundoff, underflow) = match dtype {
            DType::F16 => (2f64.powi(-11), 2f64.powi(-25)),
            DType::BF16 => (2f64.powi(-8), SMALLEST),
            _ => (U, SMALLEST),
        };
        let rounded = roundoff * self.magnitudes.min(3.0 * self.squares.sqrt() + self.value.abs());
        let flushed = underflow * self.factors + SMALLEST * self.terms as f64;
        let slack = Expected::sum(self.value, self.squares, self.terms).slack + self.inherited + rounded + flushed;
        Expected { value: self.value, slack }
    }
}

/// `exp(score - base)`. Kernels may turn the two into powers of 2 apart, which rounds each in proportion to its size.
fn exponential(score: Expected, base: f64) -> Expected {
    let value = (score.value - base).exp();
    let doubt = score.slack + U * (8.0 + 3.0 * (score.value - base).abs() + 2.0 * base.abs());
    Expected { value, slack: if value == 0.0 { 0.0 } else { value * doubt.min(100.0).exp_m1() } }
}

struct Reference<'a> {
    problem: &'a Attention,
    tensors: Vec<(&'static str, Tensor<'a>)>,
    scale: f32,
    dropout: Option<(Philox, Rate)>,
}

impl<'a> Reference<'a> {
    fn new(problem: &'a Attention, inputs: &'a Inputs) -> Self {
        let tensor = |name| {
            let view = inputs.get(name)?;
            Some((name, Tensor { view, strides: Strided::strides_of(name, view.desc()) }))
        };
        let names = ["q", "k", "v", "dy", "y", "lse", "mask", "bias", "query_lengths", "key_lengths"];
        let scalars = &inputs.scalars;
        let added = |at| inputs.get("counter").map_or(0, |it| it.elements::<u64>()[it.desc().offset(&[at])]);
        let seed = scalars.integer_or("seed", 0).wrapping_add(added(0));
        let philox = Philox { seed, offset: scalars.integer_or("offset", 0).wrapping_add(added(1)) };
        Self {
            problem,
            tensors: names.into_iter().chain(SCALES).filter_map(tensor).collect(),
            scale: scalars.float("scale") as f32,
            dropout: scalars.get("rate").and_then(|rate| Rate::new(rate).ok()).map(|rate| (philox, rate)),
        }
    }

    fn optional(&self, name: &str) -> Option<&Tensor<'a>> {
        self.tensors.iter().find(|(known, _)| *known == name).map(|(_, tensor)| tensor)
    }

    fn tensor(&self, name: &str) -> &Tensor<'a> {
        self.optional(name).unwrap_or_else(|| unreachable!("the pass reads no {name}"))
    }

    /// A sample's queries and keys as they are given, each with the most that it may be.
    fn given_lengths(&self, sample: usize) -> [(i64, i64); 2] {
        let Sizes { queries, keys, .. } = self.problem.sizes;
        [("query_lengths", queries as i64), ("key_lengths", keys as i64)]
            .map(|(name, most)| (self.optional(name).map_or(most, |lengths| lengths.at(&[sample]) as i64), most))
    }

    fn faults(&self) -> i32 {
        let Sizes { batch, heads, queries, .. } = self.problem.sizes;
        let mut lengths = (0..batch).flat_map(|sample| self.given_lengths(sample));
        // With no query, no length is looked at.
        let is_bad = heads * queries > 0 && lengths.any(|(length, most)| !(0..=most).contains(&length));
        if is_bad { status::BAD_LENGTH } else { 0 }
    }

    fn key_token(&self, [sample, head, _, key]: [usize; 4]) -> [usize; 3] {
        [sample, head / self.problem.sizes.group(), key]
    }

    /// What the dot products of a head of q are multiplied by, which is defined in fp32, and what its values are.
    fn scales(&self, sample: usize, head: usize) -> [f64; 2] {
        let at = [sample, head / self.problem.sizes.group()];
        let [q, k, v] = SCALES.map(|name| self.optional(name).map_or(1.0, |scale| scale.at(&at) as f32));
        [self.scale * (q * k), v].map(f64::from)
    }

    /// The score at a position, unless that is hidden.
    fn score(&self, at @ [sample, head, query, key]: [usize; 4]) -> Option<Expected> {
        let settings = &self.problem.settings;
        let [queries, keys] = self.given_lengths(sample).map(|(length, most)| length.clamp(0, most));
        let centre = query as i64 + if settings.diagonal == Diagonal::BottomRight { keys - queries } else { 0 };
        let side = if key as i64 <= centre { settings.left } else { settings.right };
        let bias = self.optional("bias").map_or(0.0, |bias| bias.at(&at));
        let is_hidden = query as i64 >= queries
            || key as i64 >= keys
            || side.is_some_and(|most| centre.abs_diff(key as i64) > most as u64)
            || self.optional("mask").is_some_and(|mask| mask.at(&at) == 0.0)
            || bias == f64::NEG_INFINITY;
        (!is_hidden).then(|| {
            let product = self.tensor("q").dot([sample, head, query], self.tensor("k"), self.key_token(at));
            let Expected { value, slack } = product.times(self.scales(sample, head)[0]);
            Expected { value: value + bias, slack: slack + 2.0 * U * (value.abs() + bias.abs()) }
        })
    }

    /// What dropout multiplies a weight by.
    fn kept(&self, [sample, head, query, key]: [usize; 4]) -> f64 {
        let Some((philox, rate)) = self.dropout else { return 1.0 };
        let draw = philox.draw(self.problem.sizes.first_draw(sample, head, query).wrapping_add(key as u64));
        if rate.keeps(draw) { rate.scale.into() } else { 0.0 }
    }

    /// A row of y, and then its log-sum-exp and its largest score.
    fn forward(&self, [sample, head, query]: [usize; 3]) -> Vec<Expected> {
        let Sizes { keys, value_size, .. } = self.problem.sizes;
        let positions = (0..keys).map(|key| [sample, head, query, key]);
        let scores = Vec::from_iter(positions.filter_map(|at| Some((at, self.score(at)?))));
        let largest = scores.iter().map(|(_, score)| score.value).fold(f64::NEG_INFINITY, f64::max);
        let base = if largest == f64::NEG_INFINITY { 0.0 } else { largest };

        // A NaN among the scores may or may not count as the largest.
        let has_nan = scores.iter().any(|(_, score)| score.value.is_nan());
        let slack = scores.iter().map(|(_, score)| score.slack).fold(0.0, f64::max) + 4.0 * U * base.abs() + SMALLEST;
        let max_score = Expected { value: largest, slack: if has_nan { Expected::UNDETERMINED } else { slack } };

        let mut sums = vec![Sum::default(); value_size];
        let mut total = Sum::default();
        for (at, score) in scores {
            let weight = exponential(score, base);
            total.add(weight, 1.0);
            Sum::add_row(&mut sums, weight.times(self.kept(at)), self.tensor("v").row(self.key_token(at)));
        }
        let total = total.total(DType::F32);
        if total.value == 0.0 {
            return [vec![Expected::exactly(0.0); value_size], vec![Expected::exactly(f64::NEG_INFINITY); 2]].concat();
        }
        let doubt = total.slack / total.value + 4.0 * U;
        let normalised = |sum: &Sum| {
            let Expected { value, slack } = sum.total(self.problem.result_dtype()).times(self.scales(sample, head)[1]);
            Expected { value: value / total.value, slack: (slack + value.abs() * doubt) / total.value }
        };
        let lse = Expected { value: base + total.value.ln(), slack: doubt + 4.0 * U * (base.abs() + total.value.ln()) };
        sums.iter().map(normalised).chain([lse, max_score]).collect()
    }

    /// The weight that multiplied the value at a position, and the gradient of its score, unless it is hidden.
    fn weight_and_gradient(&self, at @ [sample, head, query, _]: [usize; 4]) -> Option<[Expected; 2]> {
        let token = [sample, head, query];
        let weight = exponential(self.score(at)?, self.tensor("lse").at(&token));
        let kept = self.kept(at);
        let dy = self.tensor("dy");
        let own = dy.dot(token, self.tensor("v"), self.key_token(at)).times(kept);
        let mean = dy.dot(token, self.tensor("y"), token);
        let difference = own.value - mean.value;
        let slack =
            (weight.slack + 2.0 * U * weight.value) * difference.abs() + weight.value * (own.slack + mean.slack);
        Some([weight.times(kept), Expected { value: weight.value * difference, slack: slack + SMALLEST }])
    }

    /// A row of dq.
    fn query_gradient(&self, [sample, head, query]: [usize; 3]) -> Vec<Expected> {
        let Sizes { keys, head_size, .. } = self.problem.sizes;
        let mut sums = vec![Sum::default(); head_size];
        for at in (0..keys).map(|key| [sample, head, query, key]) {
            let Some([_, gradient]) = self.weight_and_gradient(at) else { continue };
            Sum::add_row(&mut sums, gradient, self.tensor("k").row(self.key_token(at)));
        }
        sums.iter().map(|sum| sum.total(self.problem.dtype()).times(self.scale.into())).collect()
    }

    /// A row of dk, and then that of dv.
    fn key_gradients(&self, [sample, key_head, key]: [usize; 3]) -> Vec<Expected> {
        let sizes @ Sizes { queries, head_size, value_size, .. } = self.problem.sizes;
        let mut dk = vec![Sum::default(); head_size];
        let mut dv = vec![Sum::default(); value_size];
        for head in key_head * sizes.group()..(key_head + 1) * sizes.group() {
            for query in 0..queries {
                let Some([weight, gradient]) = self.weight_and_gradient([sample, head, query, key]) else { continue };
                Sum::add_row(&mut dk, gradient, self.tensor("q").row([sample, head, query]));
                Sum::add_row(&mut dv, weight, self.tensor("dy").row([sample, head, query]));
            }
        }
        let total = |sum: &Sum| sum.total(self.problem.dtype());
        dk.iter().map(|sum| total(sum).times(self.scale.into())).chain(dv.iter().map(total)).collect()
    }

    /// An element of dbias: the sum of the scores' gradients wherever that element of the bias is added.
    fn bias_gradient(&self, at: &[usize]) -> Expected {
        let shape = self.problem.bias_shape();
        let scores = self.problem.sizes.scores();
        let [samples, heads, queries, keys] = [0, 1, 2, 3].map(|axis| match shape[axis] {
            1 => 0..scores[axis],
            _ => at[axis + at.len() - 4]..at[axis + at.len() - 4] + 1,
        });
        let mut sum = Sum::default();
        for (sample, head) in samples.flat_map(|sample| heads.clone().map(move |head| (sample, head))) {
            for (query, key) in queries.clone().flat_map(|query| keys.clone().map(move |key| (query, key))) {
                let Some([_, gradient]) = self.weight_and_gradient([sample, head, query, key]) else { continue };
                sum.add(gradient, 1.0);
            }
        }
        sum.total(DType::F32)
    }
}
