use oxidnn_check::{Reference, Trial};
use oxidnn_core::device::{Device, DeviceOptions, Stream};
use oxidnn_core::plan::{Candidates, Case, Plan};
use oxidnn_core::tensor::{DType, Layout, TensorDesc};

use super::{BatchNorm, Layer, Pass, Running, Statistics};

const TRAINING: Pass = Pass::Training { saves: true, running: Some(Running::InPlace) };

/// The reference's slack is in deviations, so it leaves no room for a variance that cancels against the mean.
#[test]
fn a_large_mean_and_millions_of_values_leave_the_variance_accurate() {
    let mut devices = vec![Device::cpu(&DeviceOptions::default()).unwrap()];
    devices.extend(oxidnn_check::gpu_or_skip("batch norm's large means on a GPU"));
    let cases = [
        ([2, 1, 1 << 20], Layout::ChannelsFirst, TRAINING),
        ([8, 4, 1 << 12], Layout::ChannelsLast, TRAINING),
        ([8, 4, 1 << 12], Layout::ChannelsLast, Pass::Backward(Statistics::Batch)),
    ];
    for (device, (shape, layout, pass)) in devices.iter().flat_map(|device| cases.map(|case| (device, case))) {
        let x = TensorDesc::packed(DType::F32, &shape, layout).unwrap();
        let mut rng = fastrand::Rng::with_seed(0);
        let values: Vec<_> = (0..x.len()).map(|_| 1e4 + (rng.f32() - 0.5) * 12f32.sqrt()).collect();
        let case = Case::new(BatchNorm::new(Layer::new(&x).unwrap(), pass).unwrap());
        let stream = Stream::new(device).unwrap();
        let trial = || {
            let mut trial = Trial::new(&case, &stream, 0).unwrap();
            trial.write("x", bytemuck::cast_slice(&values)).map(|()| trial).unwrap()
        };
        let answers = trial().answers(Reference::Cpu).unwrap();
        for candidate in Candidates::of(&*case.problem, device.target()).offered {
            let label = candidate.label();
            let mut trial = trial();
            trial.run(&Plan::load(device, candidate).unwrap(), false).unwrap();
            assert_eq!(trial.verify(&answers).unwrap().fault, None, "{} --solution {label}", case.command(device));
        }
    }
}

#[test]
fn bad_layers_are_refused_by_name() {
    let desc = |dtype, shape: &[usize]| TensorDesc::new(dtype, shape).unwrap();
    let layer = Layer::new(&desc(DType::F16, &[2, 3, 4])).unwrap();
    let refusal = |layer| BatchNorm::new(layer, TRAINING).unwrap_err().to_string();
    assert!(Layer::new(&desc(DType::F32, &[3])).unwrap_err().to_string().contains("rank of x"));
    assert!(refusal(Layer { residual: Some(desc(DType::F16, &[2, 3, 5])), ..layer }).contains("2x3x5"));
    assert!(refusal(Layer { scale_type: DType::BF16, ..layer }).contains("scale and bias"));
}
