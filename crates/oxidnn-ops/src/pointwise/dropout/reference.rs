//! The definition of "correct", in f64.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};

use super::*;
use crate::engines::philox::{Philox, uniform};

impl HasReference for Dropout {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let from = inputs.tensor(self.names()[0]);
        let given = inputs.get("mask");
        let rate = inputs.scalars.float("rate") as f32;
        let added = inputs.get("counter").map_or(&[0; 2][..], |counter| counter.elements::<u64>());
        let [seed, offset] =
            [("seed", 0), ("offset", 1)].map(|(name, i)| inputs.scalars.integer_or(name, 0).wrapping_add(added[i]));

        let mut states = inputs.get("states").map_or(Vec::new(), |states| states.elements::<u32>().to_vec());
        let mut drawn = Vec::new();
        if !states.is_empty() {
            let used = xorwow::states_in_use(states.len() / 6);
            let states = &mut states.as_chunks_mut().0[..used];
            drawn.extend((0..self.noise.len()).map(|i| uniform(xorwow::draw(&mut states[i % used])) > rate));
        }
        let strides = self.noise.broadcast_strides();
        Box::new(move |name, at| {
            if name == "states" {
                return Expected::exactly(states[6 * at[0] + at[1]].into());
            }
            let index: usize =
                at[at.len() - self.noise.rank()..].iter().zip(strides).map(|(at, stride)| at * stride).sum();
            let keep = match (given, drawn.get(index)) {
                (Some(mask), _) => mask.get(index) != 0.0,
                (_, Some(&keep)) => keep,
                _ => uniform(Philox { seed, offset }.draw(index as u64)) > rate,
            };
            if name == "mask" {
                return Expected::exactly(keep.into());
            }
            let value = if keep && rate < 1.0 { from.at(at) / (1.0 - f64::from(rate)) } else { 0.0 };
            Expected { value, slack: 3.0 * Expected::ROUNDOFF * value.abs() }
        })
    }
}
