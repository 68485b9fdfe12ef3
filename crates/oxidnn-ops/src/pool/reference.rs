//! Pooling in plain f64 loops.

use oxidnn_core::plan::{Expected, HasReference, Inputs, Oracle};
use oxidnn_core::tensor::DType;

use super::PoolProblem;
use super::{PoolMode, Pooling};

impl HasReference for PoolProblem {
    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        if self.backward { backward(&self.pooling, inputs) } else { forward(&self.pooling, inputs) }
    }
}

/// The depth, height and width of an element's coordinates.
fn spatial(at: &[usize]) -> [usize; 3] {
    let mut spatial = [0; 3];
    spatial[5 - at.len()..].copy_from_slice(&at[2..]);
    spatial
}

/// The offset of the element at `place` in the same channel as `at`.
fn offset(strides: &[usize; 5], at: &[usize], [d, h, w]: [usize; 3]) -> usize {
    [at[0], at[1], d, h, w].iter().zip(strides).map(|(at, stride)| at * stride).sum()
}

fn index_of(pooling: &Pooling, tap: [usize; 3], position: [usize; 3]) -> f64 {
    let place = if pooling.names_by_image() { position } else { tap };
    place.iter().zip(pooling.name_pitches()).map(|(at, pitch)| at * pitch).sum::<usize>() as f64
}

fn divisor(pooling: &Pooling, output: [usize; 3]) -> f64 {
    let counts_padding = pooling.mode == PoolMode::AverageWithPadding;
    pooling.axes.iter().zip(output).map(|(axis, at)| axis.divisor(at, counts_padding) as f64).product()
}

fn forward<'a>(pooling: &'a Pooling, inputs: &'a Inputs) -> Oracle<'a> {
    let x = inputs.tensor("x");
    let [strides, ..] = pooling.strides();
    let [depth, height, width] = &pooling.axes;
    let no_element = match pooling.indices.map(|(desc, _)| desc.dtype()) {
        Some(DType::I32 | DType::I64) | None => -1.0,
        Some(unsigned) => unsigned.round(f64::MAX),
    };
    Box::new(move |name, at| {
        let output @ [od, oh, ow] = spatial(at);
        let mut largest = f64::NEG_INFINITY;
        let mut index = no_element;
        let mut sum = 0.0;
        let mut squares = 0.0;
        let mut terms = 0;
        for kd in depth.taps(od) {
            for kh in height.taps(oh) {
                for kw in width.taps(ow) {
                    let position = [depth.position(od, kd), height.position(oh, kh), width.position(ow, kw)];
                    let value = x.get(offset(&strides, at, position));
                    if terms == 0 || value > largest || value.is_nan() {
                        largest = value;
                        index = index_of(pooling, [kd, kh, kw], position);
                    }
                    sum += value;
                    squares += value * value;
                    terms += 1;
                }
            }
        }
        match (pooling.mode, name) {
            (PoolMode::Max, "indices") => Expected::exactly(index),
            (PoolMode::Max, _) => Expected::exactly(largest),
            _ => Expected::sum(sum / divisor(pooling, output), squares / divisor(pooling, output).powi(2), terms),
        }
    })
}

fn backward<'a>(pooling: &'a Pooling, inputs: &'a Inputs) -> Oracle<'a> {
    let dy = inputs.tensor("dy");
    let indices = inputs.get("indices");
    let [_, dy_strides, index_strides] = pooling.strides();
    let [depth, height, width] = &pooling.axes;
    Box::new(move |_, at| {
        let position = spatial(at);
        let mut sum = 0.0;
        let mut squares = 0.0;
        let mut terms = 0;
        for (od, kd) in depth.covering(position[0]) {
            for (oh, kh) in height.covering(position[1]) {
                for (ow, kw) in width.covering(position[2]) {
                    let gradient = dy.get(offset(&dy_strides, at, [od, oh, ow]));
                    let term = match indices.map(|indices| indices.get(offset(&index_strides, at, [od, oh, ow]))) {
                        Some(index) if index == index_of(pooling, [kd, kh, kw], position) => gradient,
                        Some(_) => continue,
                        None => gradient / divisor(pooling, [od, oh, ow]),
                    };
                    sum += term;
                    squares += term * term;
                    terms += 1;
                }
            }
        }
        Expected::sum(sum, squares, terms)
    })
}
