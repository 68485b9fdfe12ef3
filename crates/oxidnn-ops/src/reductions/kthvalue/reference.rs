//! The definition of "correct", in f64.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};

use super::*;

impl HasReference for KthValue {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let x = inputs.tensor("x");
        let (length, stride) = self.row();
        let order = |a: &f64, b: &f64| a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
        Box::new(move |name, at| {
            let first = self.x.offset(at);
            let row = Vec::from_iter((0..length).map(|i| x.get(first + i * stride)));
            let value = *row.clone().select_nth_unstable_by(self.k - 1, order).1;
            let index = row.iter().take_while(|element| order(element, &value).is_ne()).count();
            Expected::exactly(if name == "y" { value } else { index as f64 })
        })
    }
}
