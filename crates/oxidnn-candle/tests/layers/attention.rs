//! Attention. candle's own runs only on Metal, so the reference is spelt out.

use candle::{DType, Result, Tensor};
use candle_nn::VarBuilder;
use oxidnn_candle::ops::sdpa;

use crate::compare::{Input, check};

/// Three queries in each of two heads, which share one head of five keys.
const INPUTS: [Input; 4] = [("q", &[2, 2, 3, 4]), ("k", &[2, 1, 5, 4]), ("v", &[2, 1, 5, 3]), ("bias", &[2, 3, 5])];
const SCALE: f32 = 0.75;

fn ours(q: &Tensor, vb: &VarBuilder, mask: Option<&Tensor>, causal: bool) -> Result<Tensor> {
    sdpa(q, &vb.get_unchecked("k")?, &vb.get_unchecked("v")?, mask, causal, SCALE, 1.0)
}

fn reference(q: &Tensor, vb: &VarBuilder, bias: &Tensor) -> Result<Tensor> {
    let scores = (q.broadcast_matmul(&vb.get_unchecked("k")?.t()?)? * f64::from(SCALE))?.broadcast_add(bias)?;
    candle_nn::ops::softmax(&scores, 3)?.broadcast_matmul(&vb.get_unchecked("v")?)
}

#[test]
fn a_mask_of_floats_is_added_and_has_a_gradient() -> Result<()> {
    check(
        &INPUTS,
        |q, vb| ours(q, &vb, Some(&vb.get_unchecked("bias")?), false),
        |q, vb| reference(q, &vb, &vb.get_unchecked("bias")?),
    )
}

#[test]
fn the_last_causal_query_sees_every_key_and_a_mask_of_bytes_can_say_the_same() -> Result<()> {
    let seen = |q: &Tensor| Tensor::new(&[[1u8, 1, 1, 0, 0], [1, 1, 1, 1, 0], [1, 1, 1, 1, 1]], q.device());
    let expected = |q: &Tensor, vb: VarBuilder| reference(q, &vb, &seen(q)?.to_dtype(DType::F64)?.log()?);
    check(&INPUTS[..3], |q, vb| ours(q, &vb, None, true), expected)?;
    check(&INPUTS[..3], |q, vb| ours(q, &vb, Some(&seen(q)?), false), expected)
}
