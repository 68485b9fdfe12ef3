//! The definition of "correct", in f64.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};

use super::*;

impl HasReference for Gemm {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let [left, right] = ["a", "b"].map(|it| inputs.tensor(it));
        let old = inputs.get("c");
        let [a, b, _] = self.matrices();
        let [alpha, beta] = ["alpha", "beta"].map(|name| f64::from(inputs.scalars.float(name) as f32));
        Box::new(move |_, at| {
            let matrix = if at.len() == 3 { at[0] } else { 0 };
            let row = at[at.len() - 2];
            let column = at[at.len() - 1];
            let row = (matrix * a.batch_stride + row * a.rows.1, a.columns.1);
            let (sum, squares) =
                left.dot(row, &right, (matrix * b.batch_stride + column * b.columns.1, b.rows.1), b.rows.0);
            let old = old.map_or(0.0, |old| beta * old.at(at));
            let squares = alpha * alpha * squares;
            let Expected { value, slack } = Expected::sum(alpha * sum + old, squares + old * old, b.rows.0 + 1);
            // TF32 keeps 10 bits of each factor, and may cut the rest off rather than round it.
            let tf32 = if self.allow_tf32 { (8.0 * squares.sqrt() + value.abs()) / 512.0 } else { 0.0 };
            // Tensor cores truncate as they accumulate. That only adds up where the terms share a sign, so it is allowed
            // for in the part of the sum that lies beyond the reach of a random walk.
            let drift = if a.desc.dtype().size() == 2 { (alpha * sum).abs() - 4.0 * squares.sqrt() } else { 0.0 };
            let truncation = 7.0 * Expected::sum(drift.max(0.0), 0.0, b.rows.0).slack;
            Expected { value, slack: slack + tf32 + truncation }
        })
    }
}
