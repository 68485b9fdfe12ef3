//! The definition of "correct", in f64.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_core::tensor::Walk;

use super::*;

impl HasReference for Prelu {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let x = inputs.tensor("x");
        let weight = inputs.tensor("weight");
        let dy = inputs.get("dy");
        // The elements of one weight, in the same order for x and dy.
        let mut order = self.x.memory_order()[..self.x.rank()].to_vec();
        order.retain(|&axis| axis != 1 || self.weight.len() == 1);
        let walks = [&self.x, &self.y].map(|it| Walk::in_order(it, &order));
        let terms = self.x.len() / self.weight.len().max(1);
        Box::new(move |name, at| {
            let Some(dy) = dy.filter(|_| name == "dweight") else {
                let slope = if x.at(at) > 0.0 { 1.0 } else { weight.at(at.get(1..2).unwrap_or(&[0])) };
                let value = slope * dy.unwrap_or(x).at(at);
                return Expected { value, slack: Expected::ROUNDOFF * value.abs() };
            };
            let starts = [&self.x, &self.y].map(|desc| at[0] * desc.strides().get(1).unwrap_or(&0));
            let (sum, squares) = (0..terms).fold((0.0, 0.0), |(sum, squares), i| {
                let x = x.get(starts[0] + walks[0].offset(i));
                let term = if x > 0.0 { 0.0 } else { x * dy.get(starts[1] + walks[1].offset(i)) };
                (sum + term, squares + term * term)
            });
            Expected::sum(sum, squares, terms)
        })
    }
}
