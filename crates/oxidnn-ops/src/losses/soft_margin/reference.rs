//! The definition of "correct", in f64.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};

use super::*;

impl HasReference for SoftMargin {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let [x, target] = ["x", "target"].map(|name| inputs.tensor(name));
        let dy = inputs.get("dy");
        let walk = self.walk();
        let factor = self.reduction.factor(self.x.len());
        // A rounding of the margin moves its exponential by that much times the margin. That shows only where the
        // exponential is most of the result.
        let near = |value: f64, margin: f64| Expected {
            value,
            slack: Expected::ROUNDOFF * (16.0 + 4.0 * margin.clamp(0.0, 1e3)) * value.abs(),
        };
        let loss = move |margin: f64| near((-margin).max(0.0) + (-margin.abs()).exp().ln_1p(), margin);
        Box::new(move |_, at| {
            if self.is_total() {
                let losses =
                    (0..walk.len()).map(|index| walk.offsets(index)).map(|at| loss(x.get(at[0]) * target.get(at[1])));
                let [sum, squares, slack] =
                    losses.fold([0.0; 3], |[a, b, c], it| [a + it.value, b + it.value * it.value, c + it.slack]);
                return Expected {
                    value: factor * sum,
                    slack: factor * (slack + Expected::sum(sum, squares, walk.len()).slack),
                };
            }
            let margin = x.at(at) * target.at(at);
            dy.map_or_else(
                || loss(margin),
                |dy| near(-target.at(at) * factor * dy.at(at) / (1.0 + margin.exp()), margin),
            )
        })
    }
}
