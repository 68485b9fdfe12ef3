//! Compiles the portable kernels with hiprtc, which needs no GPU. None may draw a warning, or take more LDS than there is.
//!
//! hiprtc compiles one kernel at a time, so one variant of each goes to one architecture, in turn. `OXIDNN_THOROUGH=1` gives
//! that variant to all of them, and shares out the variants that NVRTC gets for sm_90 too. It takes a quarter of an hour.
//! `OXIDNN_TARGETS=a,b` names other architectures.

use std::collections::BTreeMap;

use oxidnn_check::skip;
use oxidnn_core::device::Target;
use oxidnn_core::gpu::{Compiler, Kernel};
use oxidnn_core::plan::Candidates;
use oxidnn_hip::{HipCompiler, Hiprtc};

const ARCHITECTURES: &str = "gfx90a,gfx1030,gfx1100,gfx942,gfx1151,gfx1201";

/// Compiles a kernel, and says what is wrong with it.
fn compile(compiler: &HipCompiler, kernel: &Kernel) -> Result<(), String> {
    let gpu = compiler.info();
    let log = compiler.compile_with_log(kernel).map_err(|error| format!("{gpu}: {error}"))?.log;
    let figure = |name: &str| {
        let number = log.split_once(name).and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<usize>().ok());
        number.ok_or_else(|| format!("{gpu}: the log of {kernel} has no {name}\n{log}"))
    };
    let lds_bytes = figure("LDS Size [bytes/block]:")? + kernel.shared_bytes();
    let scratch_bytes = figure("ScratchSize [bytes/lane]:")?;
    println!("{}: {kernel}\n    {lds_bytes} bytes of LDS, {scratch_bytes} of scratch", gpu.architecture.name);
    if log.contains("warning:") || lds_bytes > gpu.shared_bytes {
        return Err(format!("{gpu}: {kernel}\n{log}"));
    }
    Ok(())
}

#[test]
fn for_amd() {
    match Hiprtc::find() {
        Ok(_) => {}
        Err(why) if std::env::var_os("OXIDNN_HIPRTC").is_none() => return skip("compiling for AMD's GPUs", &why),
        Err(why) => panic!("{why}"),
    }
    let is_thorough = std::env::var_os("OXIDNN_THOROUGH").is_some();
    let names = std::env::var("OXIDNN_TARGETS").unwrap_or(ARCHITECTURES.into());
    let names = Vec::from_iter(names.split(','));
    let tests = super::random_problems(100);
    let mut faults = Vec::new();
    let mut compiled = 0;
    for (turn, name) in names.iter().enumerate() {
        let gpu = oxidnn_hip::target(name).unwrap().without_matrix_instructions();
        let compiler = HipCompiler::new(gpu.clone()).unwrap();
        super::with_kernels(&tests, &Target::Gpu(gpu), |kernels| {
            // The turn depends on names alone, since the architectures need not have the same kernels.
            let is_turn_of = |name: &str| name.bytes().map(usize::from).sum::<usize>() % names.len() == turn;
            let full_name = |kernel: &Kernel| format!("{} of {}", kernel.entry(), kernel.files()[1].name);
            let mut distinct = BTreeMap::from_iter(kernels.iter().map(|&kernel| (full_name(kernel), kernel)));
            distinct.retain(|name, _| is_thorough || is_turn_of(name));
            let mut variants = Vec::new();
            if is_thorough {
                super::cover(&mut variants, kernels.into_iter(), true);
                variants.retain(|kernel| is_turn_of(&kernel.to_string()));
            }
            for kernel in distinct.into_values().chain(variants) {
                faults.extend(compile(&compiler, kernel).err());
                compiled += 1;
            }
        });
    }
    assert!(compiled > 0);
    assert!(faults.is_empty(), "{} of {compiled} kernels have faults:\n{}", faults.len(), faults.join("\n"));
}

#[test]
fn every_amd_target_has_a_solver_for_every_problem() {
    let tests = super::random_problems(20);
    for name in oxidnn_hip::target_names().filter(|name| name.starts_with("gfx")) {
        let target = Target::Gpu(oxidnn_hip::target(&name).unwrap());
        for case in tests.iter().flat_map(|test| test.cases()) {
            let best = Candidates::of(&*case.problem, &target).into_best();
            best.unwrap_or_else(|why| panic!("{name}: {:?}: {why}", case.problem));
        }
    }
}
