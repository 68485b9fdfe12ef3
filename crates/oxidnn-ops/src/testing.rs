//! What the ops' tests share.

use oxidnn_check::Selftest;
use oxidnn_core::cpu::Isa;
use oxidnn_core::device::{Device, DeviceName, DeviceOptions};

use crate::{Generator, OPS};

/// Checks every solution of `count` random problems on each instruction set that this CPU has.
pub fn check_every_cpu_solution(generator: Generator, count: usize) {
    for isa in Isa::available() {
        // An odd thread count, so that work never splits evenly by luck.
        let options = DeviceOptions { threads: Some(3), isa: Some(isa), ..Default::default() };
        let device = Device::open(DeviceName::Cpu, &options).unwrap();
        Selftest::draw(generator, 1, count).unwrap().run(&device).unwrap().assert_passed();
    }
}

#[test]
fn every_gpu_solution_matches_the_reference() {
    let device = match Device::open(DeviceName::Cuda(0), &DeviceOptions::default()) {
        Ok(device) => device,
        Err(why) => return oxidnn_check::skip("the GPU solvers", &why),
    };
    for &(_, generator) in OPS {
        Selftest::draw(generator, 1, 100).unwrap().run(&device).unwrap().assert_passed();
    }
}
