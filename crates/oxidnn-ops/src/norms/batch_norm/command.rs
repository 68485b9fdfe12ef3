//! A problem as a driver line.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_core::tensor::{DType, Layout, TensorDesc};

use super::{BatchNorm, Layer, Pass, Running, Statistics};
use crate::pointwise::activation::Mode;
use crate::spelling::Line;

pub(super) fn line(problem: &BatchNorm, scalars: &Scalars) -> String {
    let Layer { x, y, dx, residual, per_activation, scale_type, statistics_type, activation } = &problem.layer;
    let mut line = Line::new("bnorm", x.dtype());
    line.flag("-n", x.shape()[0]).flag("-c", x.shape()[1]);
    for (flag, length) in ["-D", "-H", "-W"][5 - x.rank()..].iter().zip(&x.shape()[2..]) {
        line.flag(flag, length);
    }
    line.unless_default("--rank", x.rank().min(4), 4).flag("-m", u8::from(!per_activation));

    let (forward, saved, running) = match problem.pass {
        Pass::Training { saves, running } => (1, saves, running.is_some()),
        Pass::Inference { .. } => (2, false, true),
        Pass::Backward(statistics) => (0, statistics == Statistics::Saved, false),
    };
    line.flag("-F", forward).flag("-b", u8::from(forward == 0));
    let apart = matches!(problem.pass, Pass::Training { running: Some(Running::Apart), .. });
    let inverse = problem.statistics() == Statistics::RunningInverse;
    let frozen = problem.is_backward() && problem.statistics().is_frozen();
    let switches = [("-s", saved), ("-r", running), ("-Q", apart), ("-I", inverse), ("--frozen", frozen)];
    for (flag, on) in switches.into_iter().chain([("--residual", residual.is_some())]) {
        line.unless_default(flag, u8::from(on), 0);
    }

    let tensors = [
        ("in", Some(x)),
        ("out", Some(y)),
        ("din", problem.is_backward().then_some(dx)),
        ("residual", residual.as_ref()),
    ];
    let mut tensors = tensors.into_iter().filter_map(|(name, desc)| Some((name, desc?)));
    let is_last = |desc: &TensorDesc| {
        TensorDesc::packed(desc.dtype(), desc.shape(), Layout::ChannelsLast).is_ok_and(|packed| packed == *desc)
    };
    match ["NWC", "NHWC", "NDHWC"].get(x.rank().wrapping_sub(3)) {
        Some(name) if tensors.clone().all(|(_, desc)| is_last(desc)) => _ = line.flag("--layout", name),
        _ => tensors.by_ref().for_each(|(name, desc)| _ = line.placement(name, desc)),
    }
    line.unless_default("--out_type", y.dtype(), x.dtype());
    line.unless_default("--scale_type", *scale_type, DType::F32);
    line.unless_default("--statistics_type", *statistics_type, DType::F32);
    line.unless_default("--activation", *activation, Mode::Identity).scalars(scalars, &problem.scalars()).finish()
}
