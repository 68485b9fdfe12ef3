//! The definition, in f64.

use oxidnn_core::plan::{Expected, Inputs, Oracle};

use super::SoftmaxProblem;
use crate::lines::{INPUTS, PerLine, sums_of};

const U: f64 = Expected::ROUNDOFF;

pub fn oracle<'a>(problem: &'a SoftmaxProblem, inputs: &'a Inputs) -> Oracle<'a> {
    let (lines, old) = (PerLine::new(problem.lines(), inputs, [0.0; INPUTS]), inputs.get(problem.names()[1]));
    let [alpha, beta] = ["alpha", "beta"].map(|name| f64::from(inputs.scalars.float(name) as f32));
    Box::new(move |_, at| {
        let result = if problem.y.is_some() { gradient } else { forward }(&lines, at, problem.log);
        let (new, old) = (alpha * result.value, old.map_or(0.0, |old| beta * old.at(at)));
        // Kernels flush subnormal exponentials to zero.
        let slack = alpha.abs() * result.slack + 2.0 * U * (new.abs() + old.abs()) + f64::from(f32::MIN_POSITIVE);
        Expected { value: new + old, slack }
    })
}

/// For each line: the largest element if that is needed, and a sum.
type Totals<'a> = PerLine<'a, (f64, Expected)>;

fn forward(lines: &Totals, at: &[usize], log: bool) -> Expected {
    let &(largest, sum) = lines.total(at, |at| {
        let largest = lines.line(at).map(|[x, ..]| x).fold(f64::NEG_INFINITY, f64::max);
        (largest, sums_of(lines.line(at).map(|[x, ..]| [exponential(x - largest)]))[0])
    });
    let (shifted, doubt) = (lines.element(at)[0] - largest, sum.slack / sum.value);
    if log {
        let value = shifted - sum.value.ln();
        return Expected { value, slack: doubt + 4.0 * U * value.abs() };
    }
    let Expected { value, slack } = exponential(shifted);
    Expected { value: value / sum.value, slack: (slack + value * doubt) / sum.value }
}

fn gradient(lines: &Totals, at: &[usize], log: bool) -> Expected {
    let term = |[dy, y, ..]: [f64; INPUTS]| [Expected::exactly(if log { dy } else { y * dy })];
    let (&(_, sum), [dy, y, ..]) =
        (lines.total(at, |at| (0.0, sums_of(lines.line(at).map(term))[0])), lines.element(at));
    if log {
        let p = exponential(y);
        return Expected { value: dy - p.value * sum.value, slack: p.value * sum.slack + p.slack * sum.value.abs() };
    }
    Expected { value: y * (dy - sum.value), slack: y.abs() * sum.slack }
}

/// A rounding of the argument moves the result in proportion to both.
fn exponential(x: f64) -> Expected {
    Expected { value: x.exp(), slack: U * (6.0 + 3.0 * x.abs().min(1e3)) * x.exp() }
}
