//! The definition of "correct", in f64.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_core::tensor::MAX_RANK;

use super::*;
use crate::engines::map::broadcast;

impl HasReference for Rope {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let [from, cos, sin] = [0, 1, 2].map(|i| inputs.tensor(self.names()[i]));
        Box::new(move |_, at| {
            let mut other = [0; MAX_RANK];
            let last = at.len() - 1;
            let other = &mut other[..at.len()];
            other.copy_from_slice(at);
            other[last] ^= 1;
            // The place in y whose sine joins the pair.
            let joint = if self.backward { &*other } else { at };
            let sign = if joint[last].is_multiple_of(2) { -1.0 } else { 1.0 };
            let own = from.at(at) * broadcast(&cos, at);
            let turned = sign * from.at(other) * broadcast(&sin, joint);
            Expected { value: own + turned, slack: 2.0 * Expected::ROUNDOFF * (own.abs() + turned.abs()) }
        })
    }
}
