//! Random problems.

use fastrand::Rng;
use oxidnn_core::plan::Case;
use oxidnn_ops::random::{one_in, pick};

use super::*;
use crate::post_ops::random as post_ops;
use crate::product::random::{length, placer, post_ops_of};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let pass = pick(rng, &[Pass::Forward, Pass::Forward, Pass::BackwardData, Pass::BackwardWeights]);
    let [input, weights, output] = post_ops::types(rng, pass.eight_bit());
    let [outputs, inputs] = [(); 2].map(|()| length(rng, false) * pick(rng, &[1, 1, 2]));
    let mut shape = match rng.usize(..4) {
        0 => Vec::new(),
        1 => vec![rng.usize(..=3), rng.usize(1..=3), length(rng, true)],
        _ => vec![length(rng, true) * pick(rng, &[1, 3])],
    };
    shape.push(inputs);

    let place = placer(rng);
    let tensor = |rng: &mut Rng, index: usize, shape: &[usize]| {
        place(
            rng,
            if index == pass.written() { output } else { [input, weights, input][index] },
            shape,
            index != pass.written(),
        )
    };
    let [x, w] = [tensor(rng, 0, &shape)?, tensor(rng, 1, &[outputs, inputs])?];
    let sums = sums_shape(&x, &w)?;
    let list = match pass {
        Pass::Forward => post_ops_of(rng, output, &sums, &place)?,
        Pass::BackwardData => post_ops::post_ops(rng, output, (&shape, shape.len() - 1), &place)?,
        Pass::BackwardWeights => PostOps::NONE,
    };
    let y = tensor(rng, 2, &output_shape(sums, &list)?)?;
    let packed_weights = pass != Pass::BackwardWeights && one_in(rng, 4);
    let problem = Linear::new(pass, [x, w, y], list.clone(), one_in(rng, 3), packed_weights)?;
    post_ops::case(rng, problem, &list)
}
