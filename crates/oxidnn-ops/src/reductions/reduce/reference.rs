//! Reductions in plain f64 loops.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_core::tensor::{DType, Walk};

use super::cpu::carry;
use super::{NanMode, Reduce, ReduceOp};

impl HasReference for Reduce {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        oracle(self, inputs)
    }
}

fn oracle<'a>(problem: &'a Reduce, inputs: &'a Inputs) -> Oracle<'a> {
    let (&Reduce { x: desc, op, nans, .. }, x, old) = (problem, inputs.tensor("x"), inputs.get("y"));
    let reduced = Vec::from_iter((0..desc.rank()).filter(|&axis| problem.result().shape()[axis] == 1));
    let walk = Walk::in_order(&desc, &reduced);
    let count = reduced.iter().map(|&axis| desc.shape()[axis]).product();
    let is_double = desc.dtype() == DType::F64;
    let [alpha, beta] = ["alpha", "beta"]
        .map(|name| inputs.scalars.float_or(name, 0.0))
        .map(|it| if is_double { it } else { DType::F32.round(it) });
    // With fp64, the reference's own roundings count as much as the solver's.
    let precision = if is_double { f64::EPSILON / Expected::ROUNDOFF } else { 1.0 };

    Box::new(move |name, at| {
        let first = desc.offset(at);
        let mut position = 0;
        let mut value = if op == ReduceOp::Product { 1.0 } else { 0.0f64 };
        let mut index = 0;
        let mut squares = 0.0;
        let mut total = 0.0;
        let mut ignored = 0;
        walk.for_each(0..count, |offset| {
            let term = match (x.get(first + offset), op) {
                (element, _) if element.is_nan() && nans == NanMode::Ignore => {
                    ignored += 1;
                    if op == ReduceOp::Min { f64::INFINITY } else { op.neutral() }
                }
                (element, ReduceOp::MaxAbs | ReduceOp::Norm1) => element.abs(),
                (element, ReduceOp::Norm2) => element * element,
                (element, _) => element,
            };
            let is_better = if op == ReduceOp::Min { term < value } else { term > value };
            match op {
                ReduceOp::Product => value *= term,
                _ if !op.is_extreme() => {
                    value += term;
                    squares += term * term;
                    // For fp64 data, a plain sum would be less accurate than the solvers'.
                    carry(&mut total, &mut value);
                }
                _ if position == 0 || is_better || term.is_nan() && !value.is_nan() => {
                    (value, index) = (term, position)
                }
                _ => {}
            }
            position += 1;
        });
        if name == "indices" {
            return Expected::exactly(index as f64);
        }

        let value = if total == 0.0 { value } else { value + total };
        let sum = Expected::sum(value, squares, count);
        let (value, slack) = match op {
            ReduceOp::Sum | ReduceOp::Norm1 => (value, sum.slack),
            ReduceOp::Mean => (value / (count - ignored) as f64, sum.slack / (count - ignored) as f64),
            ReduceOp::Norm2 => (value.sqrt(), sum.slack / value.sqrt().max(f64::MIN_POSITIVE)),
            // Factors near one round with a bias, so a product's errors add up in full.
            ReduceOp::Product => (value, Expected::ROUNDOFF * count as f64 * value.abs()),
            _ => (value, 0.0),
        };
        let value = alpha * value;
        let old = old.map_or(0.0, |old| beta * old.at(at));
        let blending =
            if (alpha, beta) == (1.0, 0.0) { 0.0 } else { 2.0 * Expected::ROUNDOFF * (value.abs() + old.abs()) };
        Expected { value: value + old, slack: precision * (alpha.abs() * slack + blending) }
    })
}
