//! Random types and post-ops for a product.

use crate::engines::activation::Mode;
use crate::random::{FLOATS, one_in, pick};
use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::{Case, Problem};
use oxidnn_core::tensor::{DType, TensorDesc};

use super::{EightBit, PostOp, PostOps};

/// The types of the input, of the weights and of the output.
pub fn types(rng: &mut Rng, takes: EightBit) -> [DType; 3] {
    const FP8: [DType; 2] = [DType::F8E4M3, DType::F8E5M2];
    if takes == EightBit::None || !one_in(rng, if takes == EightBit::Any { 4 } else { 10 }) {
        let input = pick(rng, &FLOATS);
        return [input, input, pick(rng, &[input, input, input, DType::F32])];
    }
    let input = if takes == EightBit::Any && rng.bool() { DType::I8 } else { pick(rng, &FP8) };
    let weights = if input.is_fp8() { pick(rng, &FP8) } else { input };
    let other = if input == DType::I8 { DType::I32 } else { DType::F8E4M3 };
    let float = pick(rng, &FLOATS);
    [input, weights, pick(rng, &[input, other, float])]
}

/// A list for sums of `shape`, which half of the time is empty. `place` lays out a tensor, given whether it is an input.
pub fn post_ops(
    rng: &mut Rng,
    output: DType,
    (shape, channel_axis): (&[usize], usize),
    place: impl Fn(&mut Rng, DType, &[usize], bool) -> Result<TensorDesc>,
) -> Result<PostOps> {
    if output == DType::I32 || rng.bool() {
        return Ok(PostOps::NONE);
    }
    let mode = if rng.bool() { pick(rng, &[Mode::Identity, Mode::Relu]) } else { pick(rng, Mode::ALL) };
    let mut ops =
        Vec::from_iter([PostOp::Scale, PostOp::Bias, PostOp::Residual].into_iter().filter(|_| !one_in(rng, 3)));
    ops.push(if one_in(rng, 5) { PostOp::ActivationGradient(mode) } else { PostOp::Activation(mode) });
    for op in [PostOp::Scale, PostOp::Bias, PostOp::Save, PostOp::Amax] {
        if one_in(rng, 5) && ops.len() < super::MOST_TENSORS {
            ops.insert(rng.usize(..=ops.len()), op);
        }
    }

    if output.is_common_float() && one_in(rng, 4) {
        const REDUCTIONS: [PostOp; 3] = [PostOp::Sum, PostOp::Mean, PostOp::Variance];
        ops.extend(pick(rng, &[&REDUCTIONS[..1], &REDUCTIONS[1..], &REDUCTIONS[2..], &REDUCTIONS]));
    }
    with_tensors(rng, PostOps::NONE, ops, output, (shape, channel_axis), place)
}

/// Appends `ops` to a list, each with a random tensor.
pub fn with_tensors(
    rng: &mut Rng,
    list: PostOps,
    ops: Vec<PostOp>,
    output: DType,
    (shape, channel_axis): (&[usize], usize),
    place: impl Fn(&mut Rng, DType, &[usize], bool) -> Result<TensorDesc>,
) -> Result<PostOps> {
    let float = if output.is_common_float() { output } else { DType::BF16 };
    ops.into_iter().try_fold(list, |list, op| {
        let is_full = !matches!(op, PostOp::Scale | PostOp::Bias) && !op.is_reduction();
        let lengths = match rng.usize(..3) {
            _ if op == PostOp::Amax => return list.then(op, Some(TensorDesc::new(DType::F32, &[1])?)),
            0 if op != PostOp::Save => shape.iter().map(|&length| pick(rng, &[1, length, length])).collect(),
            _ if is_full => shape.to_vec(),
            _ => vec![shape[channel_axis]],
        };
        let usual = if op == PostOp::Residual { output } else { float };
        let dtype = pick(rng, &[usual, usual, DType::F32]);
        list.then(op, Some(place(rng, dtype, &lengths, !op.writes())?))
    })
}

/// The problem with random scalars, and with exact data if its post-ops round nothing.
pub fn case(rng: &mut Rng, problem: impl Problem + 'static, post_ops: &PostOps) -> Result<Case> {
    let rounds = !matches!(post_ops.mode(), Mode::Identity | Mode::Relu) || post_ops.ops().any(PostOp::is_reduction);
    let exact = !rounds && rng.bool();
    let mut case = Case { exact, ..Case::new(problem) };
    if one_in(rng, 3) {
        for (name, _) in case.problem.scalars().iter() {
            case.scalars.set(name, pick(rng, &[0.5, 1.0, 2.0, -1.0]))?;
        }
    }
    Ok(case)
}
