//! What the ops' own tests call.

use oxidnn_core::Result;
use oxidnn_core::cpu::Isa;
use oxidnn_core::device::{Device, DeviceName, DeviceOptions};
use oxidnn_core::plan::Case;

use crate::Selftest;

/// Checks every solution of `count` random problems, or of `OXIDNN_CASES`, on each instruction set that this CPU has.
pub fn check_every_cpu_solution(generator: fn(&mut fastrand::Rng) -> Result<Case>, count: usize) {
    let count = std::env::var("OXIDNN_CASES").map_or(count, |count| count.parse().unwrap());
    for isa in Isa::available() {
        // An odd thread count, so that work never splits evenly by luck.
        let options = DeviceOptions { threads: Some(3), isa: Some(isa), ..Default::default() };
        let device = Device::open(DeviceName::Cpu, &options).unwrap();
        Selftest::draw(generator, 1, count).unwrap().run(&device).unwrap().assert_passed();
    }
}
