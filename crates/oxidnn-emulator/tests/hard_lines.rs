//! Softmax and the norms on data that breaks careless formulas: every solution, on the CPU and on the emulator.
#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

use oxidnn_check::{Reference, Trial, skip};
use oxidnn_core::device::{Device, DeviceName, DeviceOptions, Stream};
use oxidnn_core::plan::{Case, Plan, Survey};
use oxidnn_core::tensor::{DType, Layout, TensorDesc};
use oxidnn_ops::norm::{Kind, NormLayer, NormProblem, Pass};
use oxidnn_ops::softmax::SoftmaxProblem;

/// Checks each solution against the reference, and passes its `output` to `judge`.
fn check(case: &Case, x: &[f32], output: &str, judge: impl Fn(&[f32])) {
    let emulator = oxidnn_emulator::open(32, env!("CARGO_TARGET_TMPDIR").as_ref());
    let emulator = emulator.inspect_err(|why| skip("hard data on the emulator", why)).ok();
    let real = [DeviceName::Cpu, DeviceName::Cuda(0)].map(|name| Device::open(name, &DeviceOptions::default()).ok());
    for device in real.into_iter().chain([emulator]).flatten() {
        for candidate in Survey::of(&*case.problem, device.target()).candidates {
            let (mut trial, label) = (Trial::new(case, &Stream::new(&device).unwrap(), 0).unwrap(), candidate.label());
            trial.write("x", &Vec::from_iter(x.iter().flat_map(|value| value.to_ne_bytes()))).unwrap();
            let answers = trial.answers(Reference::Cpu).unwrap();
            trial.run(&Plan::load(&case.problem, &device, candidate).unwrap(), false).unwrap();
            assert_eq!(trial.verify(&answers).unwrap().fault, None, "{} -S {label}", case.command());
            judge(&Vec::from_iter(trial.read(output).unwrap().as_chunks().0.iter().map(|&it| f32::from_ne_bytes(it))));
        }
    }
}

#[test]
fn softmax_takes_masks_and_huge_logits_and_passes_nan_on() {
    let row = |row, i: usize| match (row, i) {
        (0, 0..290) | (1, _) => f32::NEG_INFINITY,
        (2, 7) => f32::NAN,
        (3, 7) => f32::INFINITY,
        (4, _) => 1e30,
        (5, _) => -1e4 + i as f32,
        _ => (i % 5) as f32,
    };
    let rows = Vec::from_iter((0..6 * 300).map(|at| row(at / 300, at % 300)));
    let columns = Vec::from_iter((0..6 * 300).map(|at| row(at % 6, at / 6)));
    for (shape, axis, x, log) in [([6, 300], 1, &rows, false), ([300, 6], 0, &columns, true)] {
        let desc = TensorDesc::new(DType::F32, &shape).unwrap();
        let case = Case::new(SoftmaxProblem::forward(&desc, &desc, axis..axis + 1, log).unwrap());
        check(&case, x, "y", |y| assert_eq!(y.iter().filter(|value| value.is_nan()).count(), 3 * 300));
    }
}

#[test]
fn the_variance_holds_far_from_zero() {
    let mut rng = fastrand::Rng::with_seed(0);
    // Uniform, with mean 1e4 and deviation 1.
    let values = Vec::from_iter((0..1 << 20).map(|_| 1e4 + (rng.f32() - 0.5) * 12f32.sqrt()));
    for layout in [Layout::ChannelsFirst, Layout::ChannelsLast] {
        let x = TensorDesc::packed(DType::F32, &[1, 4, 512, 512], layout).unwrap();
        let pass = Pass::Forward { y: x, saves_statistics: true };
        let case = Case::new(NormProblem::new(NormLayer::new(Kind::Group(4), &x).unwrap(), pass).unwrap());
        check(&case, &values, "rstd", |rstd| assert!(rstd.iter().all(|it| (it - 1.0).abs() < 5e-3), "{rstd:?}"));
    }
}
