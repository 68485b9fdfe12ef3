//! From an op's taps along one axis to its reference.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};

use super::{Resample, Resampling, fill_value};

/// For each coordinate of the result, the coordinates of the source and their weights.
type Table = Vec<Vec<(usize, f64)>>;

impl<R: Resampling> Resample<R> {
    /// The op's own taps for one of its axes, or their transpose.
    fn table(&self, axis: usize) -> Table {
        let map = self.maps[axis];
        let forward = (0..map.output).map(|output| self.settings.reference(axis, map.input, output));
        if !self.settings.pass().is_backward() {
            return forward.collect();
        }
        let mut transposed = vec![Vec::new(); map.input];
        for (output, taps) in forward.enumerate() {
            for (input, weight) in taps {
                transposed[input].push((output, weight));
            }
        }
        transposed
    }
}

impl<R: Resampling> HasReference for Resample<R> {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let source = inputs.tensor(self.source_and_result()[0].name);
        // An empty tensor may have other axes of any length, whose tables would not fit in memory.
        if self.source_and_result().iter().any(|operand| operand.desc.is_empty()) {
            return Box::new(|_, _| Expected::exactly(fill_value(&inputs.scalars).into()));
        }
        let tables = Vec::from_iter((0..self.maps.len()).map(|axis| self.table(axis)));
        let first = self.first_mapped();
        Box::new(move |_, at| {
            // Each term is an offset in the source and a weight.
            let mut terms = vec![(source.desc().offset(&at[..first]), 1.0)];
            for (axis, table) in (first..).zip(&tables) {
                let stride = source.desc().strides()[axis];
                let extend = |&(offset, weight): &(usize, f64)| {
                    table[at[axis]].iter().map(move |&(tap, factor)| (offset + tap * stride, weight * factor))
                };
                terms = terms.iter().flat_map(extend).collect();
            }
            match terms[..] {
                [] => Expected::exactly(fill_value(&inputs.scalars).into()),
                [(offset, 1.0)] => Expected::exactly(source.get(offset)),
                _ => {
                    let products = terms.iter().map(|&(offset, weight)| weight * source.get(offset));
                    let squares = products.clone().map(|product| product * product).sum();
                    Expected::sum(products.sum(), squares, terms.len())
                }
            }
        })
    }
}
