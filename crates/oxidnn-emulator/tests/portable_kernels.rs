//! Runs every op's portable GPU solvers against its reference, at both warp widths.
//!
//! `OXIDNN_OPS=a,b` limits this to some ops, `OXIDNN_EMULATED_CASES=n` sets the cases of each, and `--nocapture`
//! shows what ran.
#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

use std::fs;
use std::path::Path;
use std::time::Instant;

use oxidnn_check::{Selftest, Skew, Summary, is_thorough, is_wanted, skip};
use oxidnn_core::device::Device;
use oxidnn_core::{Error, Result};
use oxidnn_registry::OPS;

/// A second or so of emulation.
const MOST_FLOPS: f64 = 2e7;

fn open(warp: usize, folder: &Path) -> Option<Device> {
    match oxidnn_emulator::open(warp, folder) {
        Err(why @ Error::Unavailable { .. }) => {
            skip("running the portable GPU kernels", &why);
            None
        }
        device => Some(device.unwrap()),
    }
}

type Stress = fn(&Selftest, &Device) -> Result<Summary>;

/// The results, and then one kind of stress on the kernels that are loaded by then.
fn check(test: &Selftest, device: &Device, stress: Stress) -> Result<Summary> {
    let mut summary = test.run(device)?;
    summary.failures.extend(stress(test, device)?.failures);
    Ok(summary)
}

fn run_every_op(warp: usize, stress: Stress) {
    let Some(device) = open(warp, env!("CARGO_TARGET_TMPDIR").as_ref()) else { return };
    // These come on top of the cases that reach every kernel. Compiling takes most of the time, and nearly every case
    // needs kernels of its own.
    let count = if is_thorough() { 10 } else { 1 };
    let count = std::env::var("OXIDNN_EMULATED_CASES").map_or(count, |count| count.parse().unwrap());
    let mut failures = Vec::new();
    for &(name, generator) in OPS.iter().filter(|(name, _)| is_wanted(name)) {
        let start = Instant::now();
        let mut test = Selftest::covering(generator, (warp as u64, count), MOST_FLOPS, device.target()).unwrap();
        test.solutions_per_solver = if is_thorough() { 2 } else { 0 };
        match check(&test, &device, stress) {
            Ok(summary) if summary.checked.is_empty() => failures.push(format!("{name} has no portable solver")),
            Ok(summary) => {
                println!("{name}, {warp} lanes: {:?} in {:.1?}", summary.checked, start.elapsed());
                failures.extend(summary.failures.into_iter().take(8));
            }
            Err(error) => failures.push(format!("{name}: {error}")),
        }
    }
    assert!(OPS.iter().any(|(name, _)| is_wanted(name)), "OXIDNN_OPS names no op");
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn with_32_lanes() {
    run_every_op(32, Selftest::run_on_special_values);
}

#[test]
fn with_64_lanes() {
    run_every_op(64, |test, device| {
        let mut summary = test.run_repeatedly(device, 1)?;
        summary.failures.extend(test.run_on_skewed_data(device, &[Skew::Constant, Skew::Huge])?.failures);
        Ok(summary)
    });
}

#[test]
fn a_full_device_says_so_and_carries_on() {
    let Some(device) = open(32, env!("CARGO_TARGET_TMPDIR").as_ref()) else { return };
    for (_, generator) in OPS.iter().filter(|(name, _)| ["conv", "rnn"].contains(name)) {
        let free = device.free_memory().unwrap();
        let mut test = Selftest::covering(*generator, (32, 1), MOST_FLOPS, device.target()).unwrap();
        test.solutions_per_solver = 1;
        test.run_out_of_memory(&device).unwrap().assert_passed();
        assert_eq!(device.free_memory().unwrap(), free, "a failed run kept memory");
    }
}

#[test]
fn damaged_kernels_in_the_cache_are_compiled_again() {
    let folder = tempfile::tempdir().unwrap();
    let &(_, generator) = OPS.iter().find(|op| op.0 == "rope").unwrap();
    let Some(device) = open(32, folder.path()) else { return };
    let test = Selftest::draw(generator, 1, 1).unwrap();
    test.run(&device).unwrap().assert_passed();

    let kernels = device.cache_dir().unwrap().join("kernels/emulator").read_dir().unwrap();
    let paths = Vec::from_iter(kernels.map(|entry| entry.unwrap().path()));
    let contents = || Vec::from_iter(paths.iter().map(|path| fs::read(path).unwrap()));
    let sound = contents();
    let damages = [|bytes: &mut Vec<u8>| bytes.truncate(900), |bytes: &mut Vec<u8>| bytes[900] ^= 1];
    for ((path, mut bytes), damage) in paths.iter().zip(contents()).zip(damages.iter().cycle()) {
        damage(&mut bytes);
        fs::write(path, bytes).unwrap();
    }
    test.run(&open(32, folder.path()).unwrap()).unwrap().assert_passed();
    assert!(paths.len() >= 2 && contents() == sound);
}
