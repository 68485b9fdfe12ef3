//! Random problems.

use fastrand::Rng;
use oxidnn_core::plan::Case;
use oxidnn_ops::random::{one_in, pick};

use super::*;
use crate::post_ops::random as post_ops;
use crate::product::random::{length, placer, post_ops_of};

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let pass = pick(rng, &[Pass::Forward, Pass::Forward, Pass::Forward, Pass::BackwardA, Pass::BackwardB]);
    let [input, weights, output] = post_ops::types(rng, pass.eight_bit());
    let [m, n, k] = [(); 3].map(|()| length(rng, input.is_common_float()));
    let batch_rank = pick(rng, &[0, 1, 1, 1, 2, 2, 3]);
    let batch = Vec::from_iter((0..batch_rank).map(|_| if one_in(rng, 30) { 0 } else { rng.usize(1..=3) }));
    let mut broadcast = |matrix: [usize; 2]| {
        let skipped = if one_in(rng, 4) { rng.usize(..=batch_rank) } else { 0 };
        let kept = batch[skipped..].iter().map(|&length| if one_in(rng, 5) { 1 } else { length });
        Vec::from_iter(kept.chain(matrix))
    };
    let shapes = [broadcast([m, k]), broadcast([k, n])];

    let place = placer(rng);
    let tensor = |rng: &mut Rng, index: usize, shape: &[usize]| {
        place(
            rng,
            if index == pass.written() { output } else { [input, weights, input][index] },
            shape,
            index != pass.written(),
        )
    };
    let [a, b] = [tensor(rng, 0, &shapes[0])?, tensor(rng, 1, &shapes[1])?];
    let sums = product_shape(("a", a), ("b", b))?;
    let list = if pass == Pass::Forward && k > 0 { post_ops_of(rng, output, &sums, &place)? } else { PostOps::NONE };
    let c = tensor(rng, 2, &output_shape(sums, &list)?)?;
    let problem = Gemm::new(pass, [a, b, c], list.clone(), one_in(rng, 3))?;
    post_ops::case(rng, problem, &list)
}
