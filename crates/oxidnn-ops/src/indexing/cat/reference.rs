//! The definition of "correct", in f64.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_core::tensor::MAX_RANK;

use super::*;

impl HasReference for Cat {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let places = Vec::from_iter(self.places());
        Box::new(move |name, given| {
            let mut at = [0; MAX_RANK];
            at[..given.len()].copy_from_slice(given);
            let along = given[self.axis];
            let own =
                places.iter().rfind(|&&(part, _, start)| if self.backward { part == name } else { start <= along });
            let &(part, _, start) = own.unwrap_or(&places[0]);
            at[self.axis] = if self.backward { along + start } else { along - start };
            Expected::exactly(inputs.tensor(if self.backward { "dy" } else { part }).at(&at))
        })
    }
}
