//! Every op on unusual inputs, from many threads, and on a GPU if there is one.

use oxidnn_check::{Selftest, Skew, Summary, gpu_or_skip};
use oxidnn_core::Result;
use oxidnn_core::device::{Device, DeviceOptions};
use oxidnn_registry::OPS;

/// Runs `check` on a few solutions of `count` problems of each op, on the CPU and on a GPU if there is one.
fn stress_every_op(count: usize, check: fn(&Selftest, &Device) -> Result<Summary>) {
    let cpu = Device::cpu(&DeviceOptions { threads: Some(3), ..Default::default() }).unwrap();
    for device in [cpu].into_iter().chain(gpu_or_skip("stress on a GPU")) {
        for &(_, generator) in OPS.iter() {
            let mut test = Selftest::covering(generator, (2, count), 3e6, device.target()).unwrap();
            test.solutions_per_solver = 1;
            check(&test, &device).unwrap().assert_passed();
        }
    }
}

#[test]
fn every_op_takes_nan_infinities_and_subnormal_numbers() {
    stress_every_op(20, Selftest::run_on_special_values);
}

#[test]
fn every_op_takes_constant_positive_large_mean_and_sparse_inputs() {
    stress_every_op(10, |test, device| test.run_on_skewed_data(device, &Skew::ALL[1..]));
}

#[test]
fn threads_that_share_a_plan_get_the_same_bits_on_100_runs() {
    stress_every_op(2, |test, device| test.run_repeatedly(device, 100));
}

#[test]
fn every_gpu_solution_matches_the_reference() {
    let Some(device) = gpu_or_skip("the GPU solvers") else { return };
    for &(_, generator) in OPS.iter() {
        Selftest::draw(generator, 1, 100).unwrap().run(&device).unwrap().assert_passed();
    }
}
