//! The definition of "correct", in f64.

use oxidnn_core::plan::{Expected, Inputs, Oracle};
use oxidnn_core::tensor::DType;

use super::Product;
use crate::conv::FP8_TRUNCATION;

impl Product {
    pub fn oracle<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let [(a_name, a), (b_name, b), c] = self.tensors;
        let [left, right] = [a_name, b_name].map(|name| inputs.tensor(name));
        let [a_strides, b_strides] = [a, b].map(|desc| desc.broadcast_strides());
        let [rows, columns] = [a.rank() - 2, a.rank() - 1];
        let batch = Vec::from_iter(self.batch_axes());
        let matrices: usize = batch.iter().filter(|(_, is_summed)| *is_summed).map(|(length, _)| length).product();
        self.post_ops.oracle(inputs, c, move |at| {
            let mut sum = 0.0;
            let mut squares = 0.0;
            for mut matrix in 0..matrices {
                let mut row = at[rows] * a_strides[rows];
                let mut column = at[columns] * b_strides[columns];
                for (axis, &(length, is_summed)) in batch.iter().enumerate() {
                    let index = if is_summed { matrix % length } else { at[axis] };
                    matrix /= if is_summed { length } else { 1 };
                    row += index * a_strides[axis];
                    column += index * b_strides[axis];
                }
                let run = left.dot((row, a_strides[columns]), &right, (column, b_strides[rows]), a.shape()[columns]);
                sum += run.0;
                squares += run.1;
            }
            self.with_slack(sum, squares)
        })
    }

    /// A sum, given also the sum of its terms' squares.
    fn with_slack(&self, value: f64, squares: f64) -> Expected {
        let terms = self.terms();
        let norm = squares.sqrt();
        let in_fp32 = Expected::sum(value, squares, terms + 1).slack;
        let slack = match self.tensors[0].1.dtype() {
            DType::I8 => 0.0,
            // TF32 keeps 10 bits of each factor, and may cut the rest off rather than round it.
            DType::F32 if self.allow_tf32 => in_fp32 + (8.0 * norm + value.abs()) / 512.0,
            DType::F32 => in_fp32,
            dtype if dtype.is_fp8() => FP8_TRUNCATION * (norm + value.abs()),
            // Tensor cores truncate as they accumulate. That only adds up where the terms share a sign, so it is allowed
            // for in the part of the sum that lies beyond the reach of a random walk.
            _ => in_fp32 + 7.0 * Expected::sum((value.abs() - 4.0 * norm).max(0.0), 0.0, terms).slack,
        };
        Expected { value, slack }
    }
}
