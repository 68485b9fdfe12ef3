//! The definition of "correct", in f64.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_core::tensor::DType;

use super::*;

impl HasReference for Lrn {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let [k, alpha, beta] = ["k", "alpha", "beta"].map(|name| DType::F32.round(inputs.scalars.float(name)));
        let x = inputs.tensor("x");
        let dy = inputs.get("dy");
        let rate = alpha / self.area() as f64;
        let value = move |at: &[usize]| x.get(self.x.offset(at));
        // `factor s^-power`. The power magnifies the roundings of s and of its logarithm.
        let scaled = move |at: &[usize], factor: f64, power: f64| {
            let mut scale = k;
            self.for_each_near(at, (self.size - 1) / 2, &mut |near| scale += rate * value(near).powi(2));
            let value = factor * scale.powf(-power);
            let roundings = 8.0 + 2.0 * (self.area().min(1 << 14) as f64).sqrt() + 4.0 * scale.ln().abs();
            Expected { value, slack: Expected::ROUNDOFF * roundings * (1.0 + power.abs()) * value.abs() }
        };
        Box::new(move |_, at| {
            let Some(dy) = dy else { return scaled(at, value(at), beta) };
            let mut total = scaled(at, dy.at(at), beta);
            self.for_each_near(at, self.size / 2, &mut |near| {
                let term = scaled(near, -2.0 * rate * beta * value(at) * dy.at(near) * value(near), beta + 1.0);
                total = Expected { value: total.value + term.value, slack: total.slack + term.slack };
            });
            total
        })
    }
}
