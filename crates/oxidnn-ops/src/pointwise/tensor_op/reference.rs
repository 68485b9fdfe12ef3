//! The definition of "correct", in f64.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_cpu::math::clamp;

use super::*;
use crate::engines::map::broadcast;

impl HasReference for TensorOp {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let [a, old] = self.kind.names().map(|name| inputs.get(name));
        let b = inputs.get("b");
        let [alpha1, alpha2, beta] = Self::factors(&inputs.scalars).map(f64::from);
        Box::new(move |_, at| {
            let term = |factor: f64, view: Option<_>| view.map_or(factor, |view| factor * broadcast(&view, at));
            let a = term(alpha1, a.or(old));
            let b = term(alpha2, b);
            let old = term(beta, old.filter(|_| beta != 0.0));
            let (value, size) = match self.kind {
                Kind::Add => (a + b, a.abs() + b.abs()),
                Kind::Mul => (a * b, (a * b).abs()),
                Kind::Sub => (a - b, a.abs() + b.abs()),
                Kind::Div => (a / b, (a / b).abs()),
                Kind::Min if b < a || b.is_nan() => (b, b.abs()),
                Kind::Max if b > a || b.is_nan() => (b, b.abs()),
                _ => (a, a.abs()),
            };
            let copies = self.b.is_none() && alpha1 == 1.0 && beta == 0.0;
            let value = value + old;
            let slack = if copies { 0.0 } else { 4.0 * Expected::ROUNDOFF * (size + old.abs()) };
            let Some((low, high)) = byte_range(self.c.dtype()) else { return Expected { value, slack } };
            let byte =
                |value: f64| if value.is_nan() { 0.0 } else { clamp(value, low.into(), high.into()).round_ties_even() };
            Expected { value: byte(value), slack: byte(value + slack) - byte(value - slack) }
        })
    }
}
