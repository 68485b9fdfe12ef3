//! Compiles the GPU kernels with NVRTC, which needs no GPU.
//!
//! Variants come from each op's random problems, and the fewest are compiled that give each setting of each kernel every
//! kind of value that it takes. Portable kernels differ little between architectures, so sm_80 takes one variant of
//! each, and every variant only of those written for it. `OXIDNN_OPS=a,b` limits this to some ops, and `--nocapture` shows
//! each kernel's registers and spills.

use std::collections::BTreeMap;

use oxidnn_check::{Selftest, kernels_for_checking, skip};
use oxidnn_core::cpu::Pool;
use oxidnn_core::device::Target;
use oxidnn_core::gpu::{Feature, GpuInfo, Kernel};
use oxidnn_cuda::{CudaCompiler, Nvrtc};
use oxidnn_registry::OPS;

/// What compiling a kernel would exercise.
fn features(kernel: &Kernel, gpu: &GpuInfo) -> Vec<String> {
    let entry = kernel.entry();
    if !gpu.has(Feature::Wgmma) && !CudaCompiler::is_tuned(kernel) {
        return vec![entry.into()];
    }
    let feature = |(name, value): (&str, String)| match value.parse::<i64>() {
        // Sizes select code only by being none, one or several.
        Ok(number) => format!("{entry} {name} {}", number.min(2)),
        Err(_) if name == "ACTIVATION" => format!("{name} {value}"),
        Err(_) => format!("{entry} {name} {value}"),
    };
    kernel.settings().map(feature).collect()
}

/// Greedily, the kernel with the most features that are still unseen.
fn covering<'a>(kernels: impl Iterator<Item = &'a Kernel>, gpu: &GpuInfo) -> Vec<&'a Kernel> {
    let distinct: BTreeMap<_, _> = kernels.map(|kernel| (features(kernel, gpu), kernel)).collect();
    let mut left = Vec::from_iter(distinct);
    let mut chosen = Vec::new();
    while let Some((seen, kernel)) = left.iter().max_by_key(|(features, _)| features.len()).cloned() {
        left.iter_mut().for_each(|(features, _)| features.retain(|feature| !seen.contains(feature)));
        left.retain(|(features, _)| !features.is_empty());
        chosen.push(kernel);
    }
    chosen
}

fn compile_for(gpu: GpuInfo) {
    let compiler = match Nvrtc::find(None) {
        Ok(_) => CudaCompiler::new(gpu.clone()).unwrap(),
        Err(why) if std::env::var_os("OXIDNN_NVRTC").is_none() => return skip("compiling the GPU kernels", &why),
        Err(why) => panic!("{why}"),
    };
    let wanted = |op: &str| std::env::var("OXIDNN_OPS").map_or(true, |ops| ops.split(',').any(|name| name == op));
    let ops = OPS.iter().filter(|(name, _)| wanted(name));
    let mut tests: Vec<_> = ops.map(|&(_, generator)| Selftest::draw(generator, 1, 400).unwrap()).collect();
    tests.extend(wanted("huge").then(|| Selftest::of(oxidnn_registry::huge_cases().unwrap())));
    let problems = || tests.iter().flat_map(Selftest::cases).map(|case| &*case.problem);
    let candidates: Vec<_> =
        tests.iter().flat_map(|test| test.candidates(&Target::Gpu(gpu.clone()))).flatten().collect();
    let references: Vec<_> = problems().filter_map(|problem| problem.gpu_reference()).collect();
    let helpers: Vec<_> = problems().flat_map(kernels_for_checking).collect();

    let own = candidates.iter().flat_map(|candidate| candidate.solution().kernels());
    let all = own.chain(references.iter().flat_map(|reference| reference.kernels())).chain(&helpers);
    let kernels = covering(all, &gpu);

    let pool = Pool::new(std::thread::available_parallelism().map_or(1, usize::from));
    let complaints = pool.map(kernels.len(), |i| match compiler.compile_with_log(kernels[i]) {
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
    compile_for(oxidnn_backends::target("a100").unwrap());
}

#[test]
fn for_sm_90a() {
    compile_for(oxidnn_backends::target("h100").unwrap());
}
