//! Random problems. The convolution's own tests cover its geometry, so these vary what folds.

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, Layout, TensorDesc};

use super::{ConvNorm, Norm};
use crate::conv::{ConvOptions, Layer};
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::random::{one_in, pick};

/// With constant parameters, which is what can run without a workspace.
pub fn random(rng: &mut Rng) -> Result<Case> {
    draw(rng, true)
}

fn draw(rng: &mut Rng, constant: bool) -> Result<Case> {
    // Two combinations of what selects a kernel, which keeps compiling them all quick.
    let (dtype, layout, has_residual, activation) = pick(
        rng,
        &[
            (DType::F16, Layout::ChannelsLast, true, Mode::Relu),
            (DType::F32, Layout::ChannelsFirst, false, Mode::LeakyRelu),
        ],
    );
    let channels = pick(rng, &[8, 64]);
    let filters = pick(rng, &[8, 24, 64]);
    let taps = pick(rng, &[1, 3]);
    let x = TensorDesc::packed(dtype, &[rng.usize(1..=3), channels, rng.usize(3..10), rng.usize(3..10)], layout)?;
    let w = TensorDesc::packed(dtype, &[filters, channels, taps, taps], layout)?;
    let layer =
        Layer::new(&x, &w, &ConvOptions::new().allow_winograd(true).padding(taps / 2).stride(rng.usize(1..=2)))?;
    let norm = Norm {
        bias: rng.bool().then_some(dtype),
        per_activation: one_in(rng, 3),
        scale_type: dtype,
        statistics_type: DType::F32,
        inverse: one_in(rng, 4),
        residual: has_residual.then_some(*layer.y()),
        activation,
    };
    let mut case = Case::new(ConvNorm::new(layer, norm, constant)?);
    for (name, _) in case.problem.scalars().iter() {
        case.scalars.set(name, pick(rng, &[0.125, 0.5]))?;
    }
    Ok(case)
}

#[test]
fn folding_on_each_run_matches_the_reference() {
    use oxidnn_core::device::Device;
    let mut selftest = oxidnn_check::Selftest::draw(|rng| draw(rng, false), 1, 30).unwrap();
    selftest.solutions_per_solver = 4;
    let cpu = Device::cpu(&Default::default()).unwrap();
    for device in [cpu].into_iter().chain(oxidnn_check::gpu_or_skip("folding a norm on a GPU")) {
        selftest.run(&device).unwrap().assert_passed();
    }
}
