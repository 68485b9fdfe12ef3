//! Every op can be planned for every architecture that can be named, within that architecture's limits.

use oxidnn_check::Selftest;
use oxidnn_core::device::Target;
use oxidnn_core::gpu::{GpuInfo, Kernel};
use oxidnn_core::plan::{Candidate, Candidates};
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

#[test]
fn a_large_product_checks_its_matrix_kernels_on_a_small_one() {
    let lines = [
        "linearfp16 -m 12608 -k 768 -n 3072",
        "linearbfp16 -m 64x197 -k 768 -n 3072 --post_ops bias,save,gelu,residual -F 1",
        "gemmfp16 --a 4096x1024 --b 1024x4096 --post_ops bias,relu",
    ];
    for name in ["gfx1100", "gfx942"] {
        let target = Target::Gpu(oxidnn_backends::target(name).unwrap());
        for line in lines {
            let words = Vec::from_iter(line.split_whitespace().map(String::from));
            let job = oxidnn_miopen::bases::parse(&words, Default::default());
            for step in job.unwrap_or_else(|why| panic!("{}", why.message())).steps {
                let small = step.case.problem.miniature().unwrap_or_else(|| panic!("{line} has no small form"));
                assert!(small.work().flops < 1e8, "{line}");
                let wave_families = |candidate: &Candidate| {
                    let kernels = candidate.solution().kernels().into_iter();
                    Vec::from_iter(kernels.filter(|it| it.entry() == "igemm_wave").map(Kernel::family))
                };
                let wanted = wave_families(&Candidates::of(&*step.case.problem, &target).offered[0]);
                assert!(!wanted.is_empty(), "{line} takes no matrix kernel on {name}");
                let offered = Candidates::of(&*small, &target).offered;
                assert!(offered.iter().any(|it| wave_families(it) == wanted), "{line} on {name}: {wanted:?}");
            }
        }
    }
}

/// The blocks of a launch or a cluster that must be resident together, for each configuration that has any.
fn resident_together(line: &str, reserved_sms: usize) -> Vec<(bool, usize)> {
    let gpu = GpuInfo { reserved_sms, ..oxidnn_backends::target("h100").unwrap() };
    let words = Vec::from_iter(line.split_whitespace().map(String::from));
    let job = oxidnn_miopen::bases::parse(&words, Default::default()).unwrap_or_else(|why| panic!("{}", why.message()));
    let offered = Candidates::of(&*job.steps[0].case.problem, &Target::Gpu(gpu)).offered;
    let kernels = offered.iter().flat_map(|candidate| candidate.solution().kernels());
    let blocks = |kernel: &Kernel| kernel.settings().find(|(name, _)| *name == "BLOCKS")?.1.parse().ok();
    kernels
        .filter(|it| it.entry() == "rnn_persistent")
        .filter_map(|it| Some((it.is_cooperative(), blocks(it)?)))
        .collect()
}

#[test]
fn recurrent_kernels_leave_the_reserved_multiprocessors_free() {
    let most = |hidden: usize, is_cooperative, reserved_sms| {
        let groups = resident_together(&format!("rnnfp16 -n 8 -W 64 -H {hidden} -k 8 -m lstm -F 1"), reserved_sms);
        groups.into_iter().filter(|group| group.0 == is_cooperative).map(|group| group.1).max()
    };
    assert_eq!([0, 32].map(|reserved_sms| most(1024, true, reserved_sms)), [Some(128), Some(64)]);
    assert_eq!([0, 32].map(|reserved_sms| most(256, false, reserved_sms)), [Some(16), Some(8)]);
}
