//! What the ops' own tests call.

use std::fmt::Display;
use std::io::Write;

use oxidnn_core::Result;
use oxidnn_core::cpu::Isa;
use oxidnn_core::device::{Device, DeviceName, DeviceOptions};
use oxidnn_core::plan::Case;

use crate::Selftest;

/// Whether `OXIDNN_THOROUGH` is set. Without it, the slowest tests take a fixed sample of their cases.
pub fn is_thorough() -> bool {
    is_set("OXIDNN_THOROUGH")
}

/// Every `period`-th item from the `phase`-th on, or all of them in a [thorough](is_thorough) run.
pub fn sampled<T>(items: impl IntoIterator<Item = T>, period: usize, phase: usize) -> Vec<T> {
    let period = if is_thorough() { 1 } else { period };
    items.into_iter().skip(phase % period).step_by(period).collect()
}

/// Whether a test should take this op. `OXIDNN_OPS=a,b` names the only ones that it should.
pub fn is_wanted(op: &str) -> bool {
    std::env::var("OXIDNN_OPS").map_or(true, |ops| ops.split(',').any(|name| name == op))
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty() && value != "0")
}

/// Checks every solution of some random problems on each instruction set that this CPU has. It draws `OXIDNN_CASES`, or
/// `count` in a [thorough](is_thorough) run, or else a third of that.
pub fn check_every_cpu_solution(generator: fn(&mut fastrand::Rng) -> Result<Case>, count: usize) {
    let count = if is_thorough() { count } else { count / 3 };
    let count = std::env::var("OXIDNN_CASES").map_or(count, |count| count.parse().unwrap());
    for isa in Isa::available() {
        // An odd thread count, so that work never splits evenly by luck.
        let options = DeviceOptions { threads: Some(3), isa: Some(isa), ..Default::default() };
        let device = Device::cpu(&options).unwrap();
        Selftest::draw(generator, 1, count).unwrap().run(&device).unwrap().assert_passed();
    }
}

/// Says that a test could not run. It writes past the test harness's capture, so that the line is always seen.
pub fn skip(what: &str, why: &dyn Display) {
    let _ = writeln!(std::io::stderr(), "SKIPPED {what}: {why}");
}

/// Says that a test could not run because there is no GPU.
///
/// # Panics
/// If `OXIDNN_REQUIRE_GPU` is set to anything but 0, so that a broken driver cannot pass for a clean run.
pub fn skip_without_gpu(what: &str, why: &dyn Display) {
    assert!(!is_set("OXIDNN_REQUIRE_GPU"), "OXIDNN_REQUIRE_GPU is set, but {what} cannot run: {why}");
    skip(what, why);
}

/// Opens the first GPU for the test `what`. Without one it calls [`skip_without_gpu`].
pub fn gpu_or_skip(what: &str) -> Option<Device> {
    oxidnn_backends::open(oxidnn_backends::first_gpu().unwrap_or(DeviceName::Cuda(0)), &DeviceOptions::default())
        .inspect_err(|why| skip_without_gpu(what, why))
        .ok()
}
