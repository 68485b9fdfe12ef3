//! The definition of a correct epilogue, in f64.

use std::sync::OnceLock;

use crate::engines::activation::Function;
use oxidnn_core::plan::{Expected, Inputs, Oracle};
use oxidnn_core::tensor::{DType, HostView, TensorDesc};

use super::{Entry, PostOp, PostOps, blend_position};
use crate::engines::rows::sums_of;

/// A value on its way through the list.
#[derive(Clone, Copy)]
struct Partial {
    expected: Expected,
    /// The magnitudes of the terms that it is a sum of. Kernels may add them in any order, so they round as one.
    terms: f64,
}

impl Partial {
    fn new(expected: Expected) -> Self {
        Self { expected, terms: expected.value.abs() }
    }

    fn times(self, factor: f64) -> Self {
        let Expected { value, slack } = self.expected;
        Self {
            expected: Expected { value: factor * value, slack: factor.abs() * slack },
            terms: factor.abs() * self.terms,
        }
    }

    fn plus(self, term: f64) -> Self {
        Self {
            expected: Expected { value: self.expected.value + term, ..self.expected },
            terms: self.terms + term.abs(),
        }
    }

    fn rounded(self) -> Expected {
        Expected { slack: self.expected.slack + 4.0 * Expected::ROUNDOFF * self.terms, ..self.expected }
    }
}

struct Reference<'a, Sum> {
    entries: Vec<Entry<(TensorDesc, Option<HostView<'a>>)>>,
    out: TensorDesc,
    old: Option<HostView<'a>>,
    alpha: f64,
    beta: f64,
    residual_scale: f64,
    function: Function,
    sum: Sum,
}

impl PostOps {
    /// The oracle of a product whose tensor `out` gets these post-ops, all of which must have its rank. `sum` gives the
    /// sum at any coordinates.
    pub fn oracle<'a>(
        &self,
        inputs: &'a Inputs,
        (name, out): (&str, TensorDesc),
        sum: impl Fn(&[usize]) -> Expected + Sync + 'a,
    ) -> Oracle<'a> {
        let scalar = |name, absent| f64::from(inputs.scalars.float_or(name, absent) as f32);
        let with_data = |&(op, tensor): &Entry| (op, tensor.map(|(name, desc)| (desc, inputs.get(name))));
        let reference = Reference {
            entries: self.entries.iter().map(with_data).collect(),
            out,
            old: inputs.get(name),
            alpha: scalar("alpha", 1.0),
            beta: scalar("beta", 0.0),
            residual_scale: scalar("residual_scale", 1.0),
            function: self.mode().with(&inputs.scalars),
            sum,
        };
        let amax = OnceLock::new();
        let entries = self.entries.clone();
        Box::new(move |name, given| {
            let reduction = entries.iter().find(|(op, _)| op.is_reduction() && op.kind() == name);
            if let Some(&(op, Some((_, result)))) = reduction {
                return reference.reduced(op, &result, given);
            }
            // The caller's tensor may lack leading axes of length 1.
            let mut at = vec![0; out.rank().saturating_sub(given.len())];
            at.extend(given);
            match name {
                "amax" => *amax.get_or_init(|| reference.amax(inputs.tensor(name).get(0))),
                "saved" => reference.before(|op| op == PostOp::Save, &at),
                _ => reference.output(&at),
            }
        })
    }
}

impl<Sum: Fn(&[usize]) -> Expected> Reference<'_, Sum> {
    /// The value at `at` as it reaches the first post-op that `stops`, or the end of the list.
    fn before(&self, stops: impl Fn(PostOp) -> bool, at: &[usize]) -> Expected {
        let read = |desc: &TensorDesc, data: &HostView| {
            data.get(at.iter().zip(desc.broadcast_strides()).map(|(at, stride)| at * stride).sum())
        };
        let apply = |partial: Partial, (op, tensor): &Entry<(TensorDesc, Option<HostView>)>| {
            let operand = || tensor.as_ref().and_then(|(desc, data)| Some(read(desc, data.as_ref()?))).unwrap_or(0.0);
            match op {
                PostOp::Scale => partial.times(operand()),
                PostOp::Bias => partial.plus(operand()),
                PostOp::Residual => partial.plus(self.residual_scale * operand()),
                PostOp::Activation(_) => Partial::new(self.function.expect(partial.rounded())),
                PostOp::ActivationGradient(_) => {
                    Partial::new(self.function.expect_gradient(Expected::exactly(operand()), partial.rounded()))
                }
                _ => partial,
            }
        };
        let count = self.entries.iter().take_while(|(op, _)| !stops(*op) && !op.is_reduction()).count();
        let (affine, rest) = self.entries[..count].split_at(blend_position(&self.entries));
        let partial = affine.iter().fold(Partial::new((self.sum)(at)).times(self.alpha), apply);
        let blended = partial.plus(self.old.map_or(0.0, |old| self.beta * read(&self.out, &old)));
        let last = rest.iter().fold(blended, apply);
        // A function's own rounding is in its slack already.
        if rest.last().is_some_and(|(op, _)| matches!(op, PostOp::Activation(_))) {
            last.expected
        } else {
            last.rounded()
        }
    }

    fn is_gated(&self) -> bool {
        matches!(self.entries.last(), Some((PostOp::Gate(_), _)))
    }

    fn output(&self, at: &[usize]) -> Expected {
        let dtype = self.out.dtype();
        if dtype == DType::I32 {
            return Expected::exactly((self.sum)(at).value);
        }
        let expected = self.before(|_| false, at);
        if self.is_gated() {
            let mut in_second_half = at.to_vec();
            in_second_half[at.len() - 1] += self.out.shape()[at.len() - 1];
            let mut gate = self.function.expect(self.before(|_| false, &in_second_half));
            // A gate may underflow although the gated value would not.
            gate.slack += f64::from(f32::MIN_POSITIVE);
            let Expected { value, slack } = expected.stored(dtype);
            let product = gate.times(value);
            return Expected { slack: product.slack + slack * (gate.value.abs() + gate.slack), ..product };
        }
        if dtype.is_common_float() { expected } else { expected.stored(dtype) }
    }

    /// An element of a reduction's `result`, by its coordinates in the caller's description of that.
    fn reduced(&self, op: PostOp, result: &TensorDesc, given: &[usize]) -> Expected {
        let is_reduced = |axis: usize| result.shape()[axis] == 1;
        let rank = result.rank();
        // A vector lies along the one axis that is kept. Any other tensor may lack leading axes.
        let kept = |axis: usize| if let [only] = given { *only } else { given[axis + given.len() - rank] };
        let count = (0..rank).filter(|&axis| is_reduced(axis)).map(|axis| self.out.shape()[axis]).product();
        let term = |mut index: usize| {
            let mut at = vec![0; rank];
            for (axis, &length) in self.out.shape().iter().enumerate() {
                (index, at[axis]) =
                    if is_reduced(axis) { (index / length, index % length) } else { (index, kept(axis)) };
            }
            let Expected { value, slack } = self.output(&at).stored(self.out.dtype());
            Expected { value, slack: slack + f64::from(f32::MIN_POSITIVE) }
        };
        if op == PostOp::Sum {
            return sums_of((0..count).map(|index| [term(index)]))[0];
        }

        let terms = Vec::from_iter((0..count).map(term));
        let average = |of: &dyn Fn(&Expected) -> f64| terms.iter().map(of).sum::<f64>() / count.max(1) as f64;
        let mean = average(&|term| term.value);
        let variance = average(&|term| (term.value - mean).powi(2));
        // The errors follow the deviation, as a norm's do: nothing is allowed for the size of the mean.
        let walk = Expected::ROUNDOFF * (8.0 + 2.0 * (count as f64).sqrt().min(128.0));
        if op == PostOp::Mean {
            return Expected { value: mean, slack: average(&|term| term.slack) + walk * variance.sqrt() };
        }
        let moved = average(&|term| term.slack * (2.0 * (term.value - mean).abs() + term.slack));
        Expected { value: variance, slack: moved + 4.0 * walk * variance }
    }

    fn amax(&self, old: f64) -> Expected {
        let mut shape = self.out.shape().to_vec();
        shape[self.out.rank() - 1] *= if self.is_gated() { 2 } else { 1 };
        let mut largest = Expected::exactly(old);
        let mut at = vec![0; shape.len()];
        for mut index in 0..shape.iter().product() {
            for (at, &length) in at.iter_mut().zip(&shape) {
                (index, *at) = (index / length, index % length);
            }
            let Expected { value, slack } = self.before(|op| op == PostOp::Amax, &at);
            let takes_over = value.is_nan() || value.abs() > largest.value;
            largest.value = if takes_over { value.abs() } else { largest.value };
            largest.slack = largest.slack.max(slack);
        }
        largest
    }
}
