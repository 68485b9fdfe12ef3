//! The parts of a random product.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::random::{one_in, pick, view};

use crate::post_ops::{PostOp, PostOps, random};

/// Lays out a tensor of a type and a shape, given whether it is an input.
pub trait Placer: Fn(&mut Rng, DType, &[usize], bool) -> Result<TensorDesc> {}

impl<F: Fn(&mut Rng, DType, &[usize], bool) -> Result<TensorDesc>> Placer for F {}

/// The length of a side of a matrix.
pub fn length(rng: &mut Rng, may_be_zero: bool) -> usize {
    if may_be_zero && one_in(rng, 30) { 0 } else { pick(rng, &[1, 5, 8, 16, 33, 64, 64, 80, 144]) }
}

/// Makes all tensors row-major, or packed with a random transposition, or any views.
pub fn placer(rng: &mut Rng) -> impl Placer + use<> {
    let kind = rng.usize(..3);
    move |rng: &mut Rng, dtype, shape: &[usize], is_input| {
        let mut order = Vec::from_iter(0..shape.len());
        match kind {
            0 => {}
            1 => rng.shuffle(&mut order[shape.len().saturating_sub(2)..]),
            _ => return view(rng, dtype, shape, is_input),
        }
        TensorDesc::ordered(dtype, shape, &order)
    }
}

/// A list for sums of `shape`, which ends with a gate now and then.
pub fn post_ops_of(rng: &mut Rng, output: DType, shape: &[usize], place: &impl Placer) -> Result<PostOps> {
    let last = shape.len() - 1;
    let list = random::post_ops(rng, output, (shape, last), place)?;
    if !output.is_common_float() || !shape[last].is_multiple_of(2) || !one_in(rng, 3) {
        return Ok(list);
    }
    let gate = PostOp::Gate(pick(rng, &[Mode::Gelu, Mode::Silu, Mode::Relu]));
    Ok(list.clone().then(gate, None).unwrap_or(list))
}
