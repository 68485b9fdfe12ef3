//! Every op can be planned for every architecture that can be named, within that architecture's limits.

use oxidnn_check::Selftest;
use oxidnn_core::device::Target;
use oxidnn_cuda::target_names;
use oxidnn_registry::OPS;

#[test]
fn every_solution_fits_its_target() {
    for &(op, generator) in OPS.iter() {
        let test = Selftest::draw(generator, 1, 30).unwrap();
        for name in target_names().filter(|name| name.starts_with("sm_")) {
            let gpu = oxidnn_backends::target(&name).unwrap();
            for candidates in test.candidates(&Target::Gpu(gpu.clone())) {
                assert!(!candidates.is_empty(), "a problem of {op} has no solution on {name}");
                for kernel in candidates.iter().flat_map(|candidate| candidate.solution().kernels()) {
                    assert!(kernel.shared_bytes() <= gpu.shared_bytes, "{name}: {kernel}");
                    assert!(kernel.cluster_blocks() <= gpu.cluster_blocks, "{name}: {kernel}");
                }
            }
        }
    }
}
