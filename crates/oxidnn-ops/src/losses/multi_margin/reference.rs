//! The definition of "correct", in f64.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_core::tensor::DType;
use std::sync::OnceLock;

use super::*;
use crate::status::{self};

impl HasReference for MultiMargin {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let setup = &self.0;
        let [x, target] = ["x", "target"].map(|it| inputs.tensor(it));
        let [weight, dy] = ["weight", "dy"].map(|it| inputs.get(it));
        let samples = target.desc().len();
        let classes = x.desc().shape()[1];
        let margin = DType::F32.round(inputs.scalars.float("margin"));
        let class_of = move |sample| {
            Some(target.at(&[sample])).filter(|class| (0.0..classes as f64).contains(class)).map(|it| it as usize)
        };
        // One class's part in a sample's loss, or in its gradient.
        let term = move |sample: usize, right: usize, class: usize| {
            let [score, right_score] = [class, right].map(|class| x.get(x.desc().offset(&[sample, class])));
            let excess = score - right_score + margin;
            let doubt = 2.0 * Expected::ROUNDOFF * (margin.abs() + (score - right_score).abs());
            let hinge = |excess: f64| match (dy.is_some(), setup.power) {
                _ if excess <= 0.0 || excess.is_nan() || class == right => 0.0,
                (false, power) => excess.powi(power as i32),
                (true, 1) => 1.0,
                (true, _) => 2.0 * excess,
            };
            // An excess of exactly zero is exact in fp32 too.
            Expected {
                value: hinge(excess),
                slack: if excess == 0.0 { 0.0 } else { hinge(excess + doubt) - hinge(excess - doubt) },
            }
        };
        let times = |it: Expected, factor: f64| Expected {
            value: it.value * factor,
            slack: (it.slack + 8.0 * Expected::ROUNDOFF * it.value.abs()) * factor.abs(),
        };
        let factor = move |sample: usize, right| {
            weight.map_or(1.0, |it| it.at(&[right])) * dy.map_or(1.0, |dy| dy.get(sample * setup.y_stride()))
                / classes as f64
        };
        let out_of_range = Expected::exactly(if dy.is_some() { 0.0 } else { f64::NAN });
        let rows = Vec::from_iter((0..samples).map(|_| OnceLock::new()));
        let mean = setup.reduction.factor(samples);
        Box::new(move |name, at| {
            let row = |sample: usize| {
                let whole =
                    |right| times(add_up((0..classes).map(|class| term(sample, right, class))), factor(sample, right));
                *rows[sample].get_or_init(|| class_of(sample).map_or(out_of_range, whole))
            };
            match name {
                "status" => status::expect(
                    inputs,
                    status::OUT_OF_RANGE * i32::from((0..samples).any(|it| class_of(it).is_none())),
                ),
                "y" if setup.is_total() => times(add_up((0..samples).map(row)), mean),
                "y" => row(at[0]),
                _ => match class_of(at[0]) {
                    Some(right) if right != at[1] => times(term(at[0], right, at[1]), factor(at[0], right) * mean),
                    _ => times(row(at[0]), -mean),
                },
            }
        })
    }
}

fn add_up(terms: impl ExactSizeIterator<Item = Expected>) -> Expected {
    let count = terms.len();
    let [value, squares, slack] =
        terms.fold([0.0; 3], |[a, b, c], it| [a + it.value, b + it.value * it.value, c + it.slack]);
    Expected { value, slack: slack + Expected::sum(value, squares, count).slack }
}
