//! The definition, in f64.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_core::tensor::MAX_RANK;

use super::{ABSENT, Kind, NormLayer, NormProblem, Pass};
use crate::engines::activation::Function;
use crate::engines::rows::{INPUTS, PerRow, sums_of};

impl HasReference for NormProblem {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let plain = oracle(self, inputs);
        let (Pass::Forward { y, .. }, false) = (self.pass, self.post_ops().is_empty()) else { return plain };
        let affine = oracle(self, inputs);
        let outputs = self.epilogue.oracle(inputs, ("y", y), move |at| affine(BEFORE_ACTIVATION, at));
        Box::new(move |name, at| if matches!(name, "y" | "saved") { outputs(name, at) } else { plain(name, at) })
    }
}

/// The name under which the oracle gives the values that enter the epilogue.
const BEFORE_ACTIVATION: &str = "affine";
const U: f64 = Expected::ROUNDOFF;

type Element = [f64; INPUTS];
type Totals<'a> = PerRow<'a, [Expected; 2]>;

fn oracle<'a>(problem: &'a NormProblem, inputs: &'a Inputs) -> Oracle<'a> {
    let layer = &problem.layer;
    let activation = problem.layer.activation.with(&inputs.scalars);
    let rows = Totals::new(problem.rows.clone(), inputs, ABSENT);
    let parameter_rows = problem.parameter_rows.clone().map(|rows| Totals::new(rows, inputs, ABSENT));
    let epsilon = f64::from(inputs.scalars.float_or("eps", 0.0) as f32);
    let rank = layer.x.rank() + usize::from(matches!(layer.kind, Kind::Group(_)));
    Box::new(move |name, at| {
        let at = &in_view(layer, name, at)[..rank];
        if let Pass::Forward { .. } = problem.pass {
            let &[mean, rstd] = rows.total(at, |at| statistics(&rows, at, layer.is_centred(), epsilon));
            let affine = || affine(rows.element(at), normalised(rows.element(at), mean, rstd));
            return match name {
                "mean" => mean,
                "rstd" => rstd,
                BEFORE_ACTIVATION => affine(),
                _ => activation.expect(affine()),
            };
        }
        match &parameter_rows {
            Some(rows) if name != "dx" => {
                let terms = |it: Backward| [times(it.dz, it.normalised), it.dz];
                rows.total(at, |at| sums(rows, at, activation, terms))[usize::from(name == "dbias")]
            }
            _ => input_gradient(&rows, at, layer.is_centred(), activation),
        }
    })
}

/// The coordinates in the layer's view of an element that has this one of an output.
fn in_view(layer: &NormLayer, output: &str, at: &[usize]) -> [usize; MAX_RANK] {
    let mut view = [0; MAX_RANK];
    let is_parameter = output == "dweight" || output == "dbias";
    let first = (0..MAX_RANK).find(|&axis| !is_parameter || layer.has_parameters(axis)).unwrap_or(0);
    view[first..][..at.len()].copy_from_slice(at);
    if let (Kind::Group(groups), false) = (layer.kind, output == "mean" || output == "rstd") {
        let channel = view[1];
        let size = layer.x.shape()[1] / groups;
        view[1..].rotate_right(1);
        [view[1], view[2]] = [channel / size, channel % size];
    }
    view
}

fn times(a: Expected, b: Expected) -> Expected {
    let value = a.value * b.value;
    Expected { value, slack: a.slack * (b.value.abs() + b.slack) + b.slack * a.value.abs() + U * value.abs() }
}

fn minus(a: Expected, b: Expected) -> Expected {
    Expected { value: a.value - b.value, slack: a.slack + b.slack + U * (a.value - b.value).abs() }
}

/// The sum is by definition an fp32 one.
fn input([x, residual, ..]: Element) -> Expected {
    Expected::exactly(f64::from((x + residual) as f32))
}

fn normalised(element: Element, mean: Expected, rstd: Expected) -> Expected {
    times(minus(input(element), mean), rstd)
}

fn affine([_, _, weight, bias, ..]: Element, normalised: Expected) -> Expected {
    minus(times(normalised, Expected::exactly(weight)), Expected::exactly(-bias))
}

/// The mean and rstd. Those of no elements are as for zeros.
fn statistics(rows: &Totals, at: &[usize], is_centred: bool, epsilon: f64) -> [Expected; 2] {
    let count = rows.length().max(1) as f64;
    let values = || rows.row(at).map(input);
    // Distances from one of the values keep the mean of a constant row exact.
    let origin = values().map(|x| x.value).find(|x| x.is_finite()).unwrap_or(0.0);
    let mean = if is_centred { origin + values().map(|x| x.value - origin).sum::<f64>() / count } else { 0.0 };
    let variance = values().map(|x| (x.value - mean).powi(2)).sum::<f64>() / count;
    // The errors follow the deviation: nothing is allowed for the size of the mean.
    let walk = U * (8.0 + 2.0 * count.sqrt().min(128.0));
    let mean = Expected { value: mean, slack: if is_centred { walk * variance.sqrt() } else { 0.0 } };
    let doubt = 2.0 * walk * variance / (variance + epsilon);
    let rstd = (variance + epsilon).sqrt().recip();
    [mean, Expected { value: rstd, slack: rstd * (doubt + 4.0 * U) }]
}

/// An element's normalised value, and the gradient before the activation.
struct Backward {
    normalised: Expected,
    dz: Expected,
    /// Times the weight: the gradient of the normalised value.
    gradient: Expected,
}

impl Backward {
    fn new(element @ [_, _, weight, _, mean, rstd, dy]: Element, activation: Function) -> Self {
        let normalised = normalised(element, Expected::exactly(mean), Expected::exactly(rstd));
        // A subnormal argument may be flushed to zero, which can put it on the other side of a kink.
        let mut argument = affine(element, normalised);
        if argument.value.abs() < f64::from(f32::MIN_POSITIVE) {
            argument.slack += 2.0 * argument.value.abs();
        }
        let dz = activation.expect_gradient(argument, Expected::exactly(dy));
        Self { normalised, dz, gradient: times(dz, Expected::exactly(weight)) }
    }
}

fn sums(rows: &Totals, at: &[usize], activation: Function, terms: fn(Backward) -> [Expected; 2]) -> [Expected; 2] {
    sums_of(rows.row(at).map(|element| terms(Backward::new(element, activation))))
}

/// `dx = rstd (g - mean(g) - n mean(g n))`, where n is the normalised value and g its gradient.
fn input_gradient(rows: &Totals, at: &[usize], is_centred: bool, activation: Function) -> Expected {
    let terms = |it: Backward| [times(it.gradient, it.normalised), it.gradient];
    let share = Expected { value: 1.0 / rows.length() as f64, slack: 2.0 * U / rows.length() as f64 };
    let [slope, offset] = rows.total(at, |at| sums(rows, at, activation, terms)).map(|sum| times(sum, share));
    let element @ [.., rstd, _] = rows.element(at);
    let Backward { normalised, gradient, .. } = Backward::new(element, activation);
    let centred = if is_centred { minus(gradient, offset) } else { gradient };
    times(minus(centred, times(normalised, slope)), Expected::exactly(rstd))
}
