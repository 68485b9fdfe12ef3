//! From a formula's reference for one element to that of its op.

use oxidnn_core::plan::{HasReference, Inputs, Oracle};

use super::{Elementwise, Formula, Signature};
use crate::engines::map;

impl<F: Formula> HasReference for Elementwise<F> {
    fn reference<'a>(&'a self, given: &'a Inputs) -> Oracle<'a> {
        let Signature { inputs, outputs, .. } = &self.signature;
        let activation = self.signature.activation.with(&given.scalars);
        let views = Vec::from_iter(inputs.iter().map(|slice| given.tensor(slice.name)));
        Box::new(move |name, at| {
            let mut outputs = outputs.iter().enumerate();
            let found = outputs.find_map(|(index, slice)| Some((index, slice.locate(name, at)?)));
            let (output, at) = found.unwrap_or_else(|| unreachable!("no output covers {name}{at:?}"));
            let mut values = [0.0; map::MAX_INPUTS];
            for ((value, slice), view) in values.iter_mut().zip(inputs).zip(&views) {
                *value = view.get(slice.offset(&at));
            }
            self.formula.reference(activation, &values[..inputs.len()], output)
        })
    }
}
