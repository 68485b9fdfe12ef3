//! Runs a case with given inputs on every solution of the CPU, the emulator and any GPU.

use oxidnn_check::{Reference, Trial, gpu_or_skip, skip};
use oxidnn_core::device::{Device, DeviceOptions, Stream};
use oxidnn_core::plan::{Candidates, Case, Plan};
use oxidnn_miopen::bases;

/// The first pass of a driver line.
pub fn case_of(line: &str) -> Case {
    let words = Vec::from_iter(line.split_whitespace().map(String::from));
    let mut job = bases::parse(&words, Default::default()).unwrap_or_else(|why| panic!("{line}: {}", why.message()));
    job.steps.swap_remove(0).case
}

/// Checks each solution against the reference, and passes its `output` to `judge`.
pub fn check(case: &Case, x: &[f32], output: &str, judge: impl Fn(&[f32])) {
    check_bytes(case, &[("x", Vec::from_iter(x.iter().flat_map(|value| value.to_ne_bytes())))], output, judge);
}

pub fn check_bytes(case: &Case, inputs: &[(&str, Vec<u8>)], output: &str, judge: impl Fn(&[f32])) {
    let emulator = oxidnn_emulator::open(32, env!("CARGO_TARGET_TMPDIR").as_ref());
    let emulator = emulator.inspect_err(|why| skip("hard data on the emulator", why)).ok();
    let cpu = Device::cpu(&DeviceOptions::default()).unwrap();
    check_on([cpu].into_iter().chain(gpu_or_skip("hard data on a GPU")).chain(emulator), case, inputs, output, judge);
}

pub fn check_on(
    devices: impl IntoIterator<Item = Device>,
    case: &Case,
    inputs: &[(&str, Vec<u8>)],
    output: &str,
    judge: impl Fn(&[f32]),
) {
    for device in devices {
        for candidate in Candidates::of(&*case.problem, device.target()).offered {
            let mut trial = Trial::new(case, &Stream::new(&device).unwrap(), 0).unwrap();
            let label = candidate.label();
            inputs.iter().for_each(|(name, bytes)| trial.write(name, bytes).unwrap());
            let answers = trial.answers(Reference::Cpu).unwrap();
            trial.run(&Plan::load(&device, candidate).unwrap(), false).unwrap();
            assert_eq!(trial.verify(&answers).unwrap().fault, None, "{} --solution {label}", case.command(&device));
            judge(&Vec::from_iter(trial.read(output).unwrap().as_chunks().0.iter().map(|&it| f32::from_ne_bytes(it))));
        }
    }
}
