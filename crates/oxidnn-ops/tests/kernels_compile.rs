//! Compiles the GPU kernels with NVRTC, which needs no GPU.
//!
//! Variants come from each op's random problems. One is compiled if it gives some setting of its kernel a value that no
//! earlier one did, alone or within its pass, which reaches every branch on a setting. `OXIDNN_OPS=a,b` limits this to
//! some ops, and `--nocapture` shows each kernel's registers and spills.

use std::collections::HashSet;

use oxidnn_check::{Selftest, kernels_for_checking, skip};
use oxidnn_core::cpu::Pool;
use oxidnn_core::device::Target;
use oxidnn_core::gpu::cuda::Nvrtc;
use oxidnn_core::gpu::{GpuInfo, Kernel};
use oxidnn_ops::OPS;

/// Settings whose values matter together with any other's.
const LEADING: [&str; 1] = ["KIND"];
/// Settings that select no code, or the same code in every pass.
const ALONE: [&str; 7] = ["ACTIVATION", "Scale", "Bias", "Residual", "Out", "STAGES", "SHARED_BYTES"];

fn is_news(kernel: &Kernel, seen: &mut HashSet<String>) -> bool {
    let leading: Vec<_> = kernel.settings().filter(|(name, _)| LEADING.contains(name)).collect();
    let feature = |(name, value): (&str, String)| match ALONE.contains(&name) {
        true if name == "ACTIVATION" => format!("{name} {value}"),
        true => format!("{} {name} {value}", kernel.entry()),
        false => format!("{} {leading:?} {name} {value}", kernel.entry()),
    };
    kernel.settings().map(feature).fold(false, |news, feature| seen.insert(feature) | news)
}

fn compile_for(gpu: GpuInfo) {
    let nvrtc = match Nvrtc::find(None) {
        Ok(nvrtc) => nvrtc,
        Err(why) if std::env::var_os("OXIDNN_NVRTC").is_none() => return skip("compiling the GPU kernels", &why),
        Err(why) => panic!("{why}"),
    };
    let wanted = |op: &str| std::env::var("OXIDNN_OPS").map_or(true, |ops| ops.split(',').any(|name| name == op));
    let ops = OPS.iter().filter(|(name, _)| wanted(name));
    let mut tests: Vec<_> = ops.map(|&(_, generator)| Selftest::draw(generator, 1, 400).unwrap()).collect();
    tests.extend(wanted("huge").then(|| Selftest::of(oxidnn_ops::huge_cases().unwrap())));
    let problems = || tests.iter().flat_map(Selftest::cases).map(|case| &*case.problem);
    let candidates: Vec<_> =
        tests.iter().flat_map(|test| test.candidates(&Target::Gpu(gpu.clone()))).flatten().collect();
    let references: Vec<_> = problems().filter_map(|problem| problem.gpu_reference()).collect();
    let helpers: Vec<_> = problems().flat_map(kernels_for_checking).collect();

    let own = candidates.iter().flat_map(|candidate| candidate.solution.kernels());
    let mut seen = HashSet::new();
    let all = own.chain(references.iter().flat_map(|reference| reference.kernels())).chain(&helpers);
    let kernels: Vec<_> = all.filter(|kernel| is_news(kernel, &mut seen)).collect();

    let pool = Pool::new(std::thread::available_parallelism().map_or(1, usize::from));
    let complaints = pool.map(kernels.len(), |i| match nvrtc.compile(kernels[i], &gpu) {
        // The assembler says "Potential Performance Loss" when it has to serialise wgmma or ignore setmaxnreg.
        Ok(compiled) if compiled.log.contains("warning") || compiled.log.contains("Performance Loss") => {
            Some(format!("{}\n{}", kernels[i], compiled.log))
        }
        Ok(compiled) => {
            let usage: Vec<_> = compiled
                .log
                .lines()
                .filter(|line| line.contains("spill") || line.contains("Used"))
                .map(str::trim)
                .collect();
            println!("{}\n    {}", kernels[i], usage.join("; "));
            None
        }
        Err(error) => Some(error.to_string()),
    });
    let complaints: Vec<_> = complaints.into_iter().flatten().collect();
    assert!(!kernels.is_empty());
    assert!(complaints.is_empty(), "{} of {} kernels; the first:\n{}", complaints.len(), kernels.len(), complaints[0]);
}

#[test]
fn for_sm_80() {
    compile_for(GpuInfo::a100());
}

#[test]
fn for_sm_90a() {
    compile_for(GpuInfo::h100());
}
