//! The definition of "correct", in f64.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_core::tensor::Walk;

use super::*;

impl HasReference for BiasGradient {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let dy = inputs.tensor("dy");
        let old = inputs.get("db");
        let walk = Walk::new(&self.plane);
        let [alpha, beta] = ["alpha", "beta"].map(|name| f64::from(inputs.scalars.float(name) as f32));
        Box::new(move |_, at| {
            let mut sum = 0.0;
            let mut squares = 0.0;
            walk.for_each(0..self.plane.len(), |offset| {
                let term = alpha
                    * dy.get(offset + at[0] * self.dy.strides()[if self.is_linear { self.dy.rank() - 1 } else { 1 }]);
                sum += term;
                squares += term * term;
            });
            let old = old.map_or(0.0, |old| beta * old.at(at));
            Expected::sum(sum + old, squares + old * old, self.plane.len() + 1)
        })
    }
}
