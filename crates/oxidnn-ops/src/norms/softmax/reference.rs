//! The definition, in f64.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};

use super::SoftmaxProblem;
use crate::engines::rows::{INPUTS, PerRow, sums_of};

impl HasReference for SoftmaxProblem {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        oracle(self, inputs)
    }
}

const U: f64 = Expected::ROUNDOFF;

fn oracle<'a>(problem: &'a SoftmaxProblem, inputs: &'a Inputs) -> Oracle<'a> {
    let rows = PerRow::new(problem.rows(), inputs, [0.0; INPUTS]);
    let old = inputs.get(problem.names()[1]);
    let [alpha, beta] = ["alpha", "beta"].map(|name| f64::from(inputs.scalars.float(name) as f32));
    Box::new(move |_, at| {
        let result = if problem.y.is_some() { gradient } else { forward }(&rows, at, problem.log);
        let new = alpha * result.value;
        let old = old.map_or(0.0, |old| beta * old.at(at));
        // Kernels flush subnormal exponentials to zero.
        let slack = alpha.abs() * result.slack + 2.0 * U * (new.abs() + old.abs()) + f64::from(f32::MIN_POSITIVE);
        Expected { value: new + old, slack }
    })
}

/// For each row: the largest element if that is needed, and a sum. Going forward, it leaves that element out.
type Totals<'a> = PerRow<'a, (f64, Expected)>;

fn forward(rows: &Totals, at: &[usize], log: bool) -> Expected {
    let &(largest, rest) = rows.total(at, |at| {
        let values = || rows.row(at).map(|[x, ..]| x);
        let largest = values().fold(f64::NEG_INFINITY, f64::max);
        let leader = values().position(|x| x - largest == 0.0);
        let others = values().enumerate().filter(|&(index, _)| Some(index) != leader);
        (largest, sums_of(others.map(|(_, x)| [exponential(x - largest)]))[0])
    });
    let shifted = rows.element(at)[0] - largest;
    let sum = 1.0 + rest.value;
    if log {
        // The slack shrinks with the rest, so the result for a dominant element may not be rounded to zero.
        let value = shifted - rest.value.ln_1p();
        let flushed = rows.length() as f64 * f64::from(f32::MIN_POSITIVE);
        return Expected { value, slack: rest.slack / sum + 4.0 * U * value.abs() + flushed };
    }
    let doubt = (rest.slack + Expected::sum(1.0, 1.0, rows.length()).slack) / sum;
    let Expected { value, slack } = exponential(shifted);
    Expected { value: value / sum, slack: (slack + value * doubt) / sum }
}

fn gradient(rows: &Totals, at: &[usize], log: bool) -> Expected {
    let term = |[dy, y, ..]: [f64; INPUTS]| [Expected::exactly(if log { dy } else { y * dy })];
    let &(_, sum) = rows.total(at, |at| (0.0, sums_of(rows.row(at).map(term))[0]));
    let [dy, y, ..] = rows.element(at);
    if log {
        let p = exponential(y);
        // Near a probability of 1 nothing may be lost in rounding it.
        if y.abs() < 1.0 / 32.0 && sum.value.is_finite() {
            let first = dy - sum.value;
            let second = y.exp_m1() * sum.value;
            let slack = p.value * sum.slack + 2.0 * U * first.abs() + 6.0 * U * second.abs();
            return Expected { value: first - second, slack };
        }
        return Expected { value: dy - p.value * sum.value, slack: p.value * sum.slack + p.slack * sum.value.abs() };
    }
    Expected { value: y * (dy - sum.value), slack: y.abs() * sum.slack }
}

/// A rounding of the argument moves the result in proportion to both.
fn exponential(x: f64) -> Expected {
    Expected { value: x.exp(), slack: U * (6.0 + 3.0 * x.abs().min(1e3)) * x.exp() }
}
