//! The definition: the plain convolution's reference, on each element as its layout places it and its cast rounds it.

use oxidnn_core::plan::{HasReference, HostCopy, Inputs, Operand, Oracle, Problem};

use super::{ConvFormats, Format};

impl HasReference for ConvFormats {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let format = |name: &str| self.staged(name).map_or_else(Format::default, |staged| staged.format);
        let copy = |Operand { name, desc, .. }| {
            let stored = inputs.get(name)?;
            let Format { layout, cast } = format(name);
            let value = |at: &[usize]| match (layout.map(|layout| layout.length()), at) {
                (Some(v), &[n, c, h, w]) => stored.at(&[n, c / v, h, w, c % v]),
                _ => stored.at(at),
            };
            Some((name, HostCopy::from_fn(&desc, |at| cast.map_or_else(|| value(at), |cast| cast.exact(value(at))))))
        };
        let plain = Inputs::new(self.plain.operands().into_iter().filter_map(copy).collect(), inputs.scalars);
        Box::new(move |name, at| match (format(name).layout, at) {
            (Some(layout), &[n, vector, h, w, lane]) => {
                self.plain.reference(&plain)(name, &[n, vector * layout.length() + lane, h, w])
            }
            _ => self.plain.reference(&plain)(name, at),
        })
    }
}
