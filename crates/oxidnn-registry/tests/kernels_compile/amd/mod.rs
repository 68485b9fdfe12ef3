//! Compiles kernels for AMD's GPUs with hiprtc, which needs no GPU. None may draw a warning, or take more LDS than there is.
//!
//! It takes one variant of every kernel, and one for each type of matrix instruction, and deals them out among the
//! architectures. In a thorough run each architecture gets them all. `OXIDNN_ALL_VARIANTS=1` then gives every setting each kind
//! of value too, which takes a quarter of an hour for each architecture. `OXIDNN_TARGETS=a,b` names other architectures; that
//! is how `.ci/hip` runs these tests for gfx950, on Clang.

mod disassembly;
mod main_loops;

use std::collections::BTreeMap;

use oxidnn_check::{sampled, skip};
use oxidnn_core::device::Target;
use oxidnn_core::gpu::{Compiler, Kernel};
use oxidnn_core::plan::Candidates;
use oxidnn_hip::{Compiled, HipCompiler, Hiprtc};

const ARCHITECTURES: &str = "gfx90a,gfx942,gfx1030,gfx1100,gfx1151,gfx1201";

/// One for each architecture that the environment names, or else for each of `defaults`. Without hiprtc there are none.
fn compilers(defaults: &str) -> Vec<HipCompiler> {
    if let Err(why) = Hiprtc::find() {
        assert!(std::env::var_os("OXIDNN_HIPRTC").is_none(), "{why}");
        skip("compiling for AMD's GPUs", &why);
        return Vec::new();
    }
    let names = std::env::var("OXIDNN_TARGETS").unwrap_or(defaults.into());
    names.split(',').map(|name| HipCompiler::new(oxidnn_hip::target(name).unwrap()).unwrap()).collect()
}

fn setting(kernel: &Kernel, name: &str) -> Option<String> {
    kernel.settings().find(|(known, _)| *known == name).map(|(_, value)| value)
}

fn uses_matrix_cores(kernel: &Kernel) -> bool {
    setting(kernel, "MmaIn").is_some()
}

/// The number after `name` in the compiler's report.
fn figure(log: &str, name: &str) -> usize {
    let number = log.split_once(name).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    number.unwrap_or_else(|| panic!("the log has no {name}\n{log}"))
}

fn scratch_bytes(log: &str) -> usize {
    figure(log, "ScratchSize [bytes/lane]:")
}

/// Compiles a kernel, or says what is wrong with it.
fn compile(compiler: &HipCompiler, kernel: &Kernel) -> Result<Compiled, String> {
    let gpu = compiler.info();
    let compiled = compiler.compile_with_log(kernel).map_err(|error| format!("{gpu}: {error}"))?;
    let log = &compiled.log;
    let lds_bytes = figure(log, "LDS Size [bytes/block]:") + kernel.shared_bytes();
    let usage =
        format!("{} VGPRs, {lds_bytes} bytes of LDS, {} of scratch", figure(log, " VGPRs:"), scratch_bytes(log));
    println!("{}: {kernel}\n    {usage}", gpu.architecture.name);
    if log.contains("warning:") || lds_bytes > gpu.shared_bytes {
        return Err(format!("{gpu}: {kernel}\n{log}"));
    }
    Ok(compiled)
}

#[test]
fn every_kernel_compiles() {
    let tests = super::random_problems(100);
    let mut faults = Vec::new();
    for (index, compiler) in compilers(ARCHITECTURES).into_iter().enumerate() {
        super::with_kernels(&tests, &Target::Gpu(compiler.info().clone()), |all| {
            let family = |kernel: &Kernel| (kernel.files()[1].name, kernel.entry(), setting(kernel, "MmaIn"));
            let distinct = BTreeMap::from_iter(all.iter().map(|&kernel| (family(kernel), kernel)));
            let mut kernels = Vec::from_iter(distinct.into_values());
            if std::env::var_os("OXIDNN_ALL_VARIANTS").is_some() {
                super::cover(&mut kernels, all.into_iter());
            }
            // The architectures differ in their kernels for matrix cores, so those are dealt apart.
            let (matrix, portable): (Vec<_>, Vec<_>) = kernels.into_iter().partition(|it| uses_matrix_cores(it));
            let kernels = [matrix, portable].map(|all| sampled(all, ARCHITECTURES.split(',').count(), index)).concat();
            assert!(!kernels.is_empty());
            faults.extend(kernels.into_iter().filter_map(|kernel| compile(&compiler, kernel).err()));
        });
    }
    assert!(faults.is_empty(), "{} kernels have faults:\n{}", faults.len(), faults.join("\n"));
}

#[test]
fn every_target_has_a_solver_for_every_problem() {
    let tests = super::random_problems(20);
    for name in oxidnn_hip::target_names().filter(|name| name.starts_with("gfx")) {
        let target = Target::Gpu(oxidnn_hip::target(&name).unwrap());
        for case in tests.iter().flat_map(|test| test.cases()) {
            let best = Candidates::of(&*case.problem, &target).into_best();
            best.unwrap_or_else(|why| panic!("{name}: {:?}: {why}", case.problem));
        }
    }
}
