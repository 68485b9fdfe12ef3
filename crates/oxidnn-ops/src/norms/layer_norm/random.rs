//! Random problems.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, TensorDesc};

use super::{Kind, NormLayer, NormProblem, Pass};
use crate::engines::activation::Mode;
use crate::engines::rows::random::{shape, tensors};
use crate::post_ops::{PostOp, PostOps, random::with_tensors};
use crate::random::{FLOATS, one_in, pick, view};

/// Layer norm or RMS norm.
pub fn layer_norm(rng: &mut Rng) -> Result<Case> {
    let (shape, axis) = shape(rng);
    let axis = pick(rng, &[axis, axis, shape.len() - 1]);
    let kind = pick(rng, &[Kind::Layer(axis), Kind::Layer(axis), Kind::Rms(axis)]);
    case(rng, kind, &shape)
}

/// Draws a random problem of that kind.
pub fn group_norm(rng: &mut Rng) -> Result<Case> {
    let groups = pick(rng, &[1, 2, 3, 8, 32]);
    let mut shape = vec![pick(rng, &[1, 1, 2, 3]), groups * pick(rng, &[1, 2, 4, 5, 8, 10])];
    let images: [&[usize]; 7] = [&[], &[7], &[4, 6], &[16, 16], &[9, 11], &[3, 4, 8], &[48, 64]];
    shape.extend(pick(rng, &images[..if groups < 8 { 7 } else { 6 }]));
    if one_in(rng, 12) {
        // Large enough to be cut into parts.
        shape = vec![shape[0].min(2), 9usize.next_multiple_of(groups), 90, 83];
    }
    if one_in(rng, 25) {
        let axis = rng.usize(..shape.len());
        shape[axis] = 0;
    }
    case(rng, Kind::Group(groups), &shape)
}

fn case(rng: &mut Rng, kind: Kind, shape: &[usize]) -> Result<Case> {
    let dtype = pick(rng, &FLOATS);
    let [x, residual, dy, output] = tensors(rng, dtype, shape)?;
    let mut layer = NormLayer::new(kind, &x)?;
    let shape = layer.parameter_shape().to_vec();
    let dtype = pick(rng, &[dtype, dtype, DType::F32]);
    let is_small = shape.iter().product::<usize>() < 2000;
    let parameter =
        if is_small && one_in(rng, 6) { view(rng, dtype, &shape, true)? } else { TensorDesc::new(dtype, &shape)? };
    layer.residual = one_in(rng, 4).then_some(residual);
    layer.weight = (!one_in(rng, 5)).then_some(parameter);
    layer.bias = (!one_in(rng, 3)).then_some(parameter);
    if one_in(rng, 3) {
        layer.activation = pick(rng, &[Mode::Silu, Mode::LeakyRelu, Mode::Gelu]);
    }
    let forward = Pass::Forward { y: output, saves_statistics: !one_in(rng, 4) };
    let pass = pick(rng, &[forward, Pass::Backward { dy, dx: output }]);
    let has_post_ops = pass == forward && one_in(rng, 4);
    let post_ops = if has_post_ops { post_ops(rng, &layer)? } else { PostOps::AFTER_NORM };
    let mut case = Case::new(NormProblem::with_post_ops(layer, pass, post_ops)?);
    if case.scalars.get("residual_scale").is_some() {
        case.scalars.set("residual_scale", pick(rng, &[1.0, -0.5]))?;
    }
    if pass == forward {
        case.scalars.set("eps", pick(rng, &[1e-5, 0.25, 1e-42]))?;
    }
    Ok(case)
}

fn post_ops(rng: &mut Rng, layer: &NormLayer) -> Result<PostOps> {
    let mut ops = vec![PostOp::Scale, PostOp::Bias, PostOp::Residual, PostOp::Save];
    ops.extend((layer.activation == Mode::Identity).then_some(PostOp::Activation(Mode::Silu)));
    rng.shuffle(&mut ops);
    ops.truncate(rng.usize(1..=ops.len()));
    let x = &layer.x;
    let place = |_: &mut Rng, dtype, shape: &[usize], _| TensorDesc::packed(dtype, shape, x.layout());
    with_tensors(rng, PostOps::AFTER_NORM, ops, x.dtype(), (x.shape(), layer.channel_axis()), place)
}

/// Both directions over rows that are 2^31 elements apart.
pub fn huge_cases() -> Result<Vec<Case>> {
    let x = TensorDesc::strided(DType::F16, &[2, 3, 512], &[1 << 31, 512, 1])?;
    let y = TensorDesc::new(DType::F16, &[2, 3, 512])?;
    let layer = NormLayer { weight: Some(TensorDesc::new(DType::F16, &[512])?), ..NormLayer::new(Kind::Layer(2), &x)? };
    let passes = [Pass::Forward { y, saves_statistics: true }, Pass::Backward { dy: y, dx: y }];
    passes.into_iter().map(|pass| NormProblem::new(layer, pass).map(Case::new)).collect()
}
