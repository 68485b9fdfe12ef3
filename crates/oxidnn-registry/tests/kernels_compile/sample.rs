//! A small sample for other releases of NVRTC: every kernel once, dealt out among all the architectures that the release knows.
//!
//! Unless the run is thorough, it takes only some of the portable kernels.
//! Only errors count, since warnings and spills differ between releases. `OXIDNN_ALL_VARIANTS=1` adds the variants that
//! give each setting every kind of value.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use oxidnn_check::sampled;
use oxidnn_core::device::Target;
use oxidnn_core::gpu::{Compiler, Kernel};
use oxidnn_cuda::{CudaCompiler, Nvrtc, target_names};

use super::{GATE_WORKLOAD, Listing, assert_no_faults, cover, default_choices, random_problems, spills};

#[test]
#[ignore = "`.ci/nvrtc` runs it with other releases of NVRTC"]
fn every_architecture() {
    compile_sample(|_| true, |_| true);
}

/// The oldest NVRTC that is accepted for this architecture is not the oldest of all.
#[test]
#[ignore = "`.ci/nvrtc` runs it with other releases of NVRTC"]
fn tuned_for_hopper() {
    compile_sample(|architecture| architecture == "sm_90", spills::is_tuned);
}

fn compile_sample(takes_architecture: fn(&str) -> bool, takes_kernel: fn(&Kernel) -> bool) {
    let takes_all_variants = std::env::var_os("OXIDNN_ALL_VARIANTS").is_some();
    println!("{}", Nvrtc::any().unwrap());
    let gpus = target_names()
        .filter(|name| name.starts_with("sm_") && takes_architecture(name))
        .filter_map(|name| oxidnn_cuda::target(&name));
    let compilers = Vec::from_iter(gpus.map(|gpu| CudaCompiler::new(gpu).unwrap()).filter(|it| it.nvrtc().is_ok()));
    let problems = random_problems(if takes_all_variants { 400 } else { 60 });
    let list = |compiler: &CudaCompiler| {
        let target = Target::Gpu(compiler.info().clone());
        let mut listing = Listing::new(&problems, &target);
        // Some kernels need real sizes.
        listing.candidates.extend(default_choices(GATE_WORKLOAD, &target));
        listing
    };
    let listings = Vec::from_iter(compilers.iter().map(list));

    // For each entry, its variants on each architecture that has any.
    let mut entries = BTreeMap::<_, BTreeMap<usize, Vec<&Kernel>>>::new();
    for (architecture, listing) in listings.iter().enumerate() {
        for kernel in listing.kernels().filter(|kernel| takes_kernel(kernel)) {
            entries.entry(kernel.entry()).or_default().entry(architecture).or_default().push(kernel);
        }
    }

    // Tuned and portable kernels are dealt apart, so that every architecture gets both.
    let mut dealt = vec![[0; 2]; compilers.len()];
    let mut sample = Vec::new();
    for offers in entries.values() {
        let is_tuned = offers.values().flatten().any(|kernel| spills::is_tuned(kernel));
        let kind = usize::from(is_tuned);
        let (&architecture, variants) =
            offers.iter().min_by_key(|(architecture, _)| dealt[**architecture][kind]).unwrap();
        dealt[architecture][kind] += 1;
        let mut chosen = vec![*variants.iter().find(|kernel| spills::is_tuned(kernel)).unwrap_or(&variants[0])];
        sample.push((architecture, chosen[0]));
        // Some settings take some of their values on only one architecture.
        for (&architecture, variants) in offers.iter().filter(|_| takes_all_variants) {
            let known = chosen.len();
            cover(&mut chosen, variants.iter().copied());
            sample.extend(chosen[known..].iter().map(|&kernel| (architecture, kernel)));
        }
    }
    // Portable kernels use little that differs between releases.
    let (mut sample, mut portable): (Vec<_>, Vec<_>) =
        sample.into_iter().partition(|(_, kernel)| spills::is_tuned(kernel));
    portable.sort_by_key(|&(architecture, _)| architecture);
    let period = if takes_all_variants { 1 } else { 3 };
    sample.extend(portable.chunk_by(|a, b| a.0 == b.0).flat_map(|dealt| sampled(dealt.to_vec(), period, 0)));
    assert!(!sample.is_empty());
    assert_eq!(BTreeSet::from_iter(sample.iter().map(|it| it.0)).len(), compilers.len());

    assert_no_faults(&sample, |&(architecture, kernel)| {
        let compiler = &compilers[architecture];
        let name = &compiler.info().architecture.name;
        let start = Instant::now();
        compiler.compile(kernel).map_err(|error| format!("{name}: {error}"))?;
        println!("{name}: {} in {:.1?}", kernel.entry(), start.elapsed());
        Ok(())
    });
}
