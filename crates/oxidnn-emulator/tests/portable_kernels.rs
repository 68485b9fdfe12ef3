//! Runs every op's portable GPU solvers against its reference, at both warp widths.
//!
//! `OXIDNN_OPS=a,b` limits this to some ops, `OXIDNN_CASES=n` takes more cases of each, and `--nocapture` shows what ran.
#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

use std::collections::HashSet;
use std::time::Instant;

use oxidnn_check::{Selftest, skip};
use oxidnn_core::Error;
use oxidnn_core::device::Target;
use oxidnn_core::plan::{Case, Survey};
use oxidnn_ops::{Generator, OPS};

/// Compiling takes most of the time, and nearly every case needs kernels of its own.
const CASES: usize = 10;
const DRAWS: usize = 400;
/// A second or so of emulation.
const MOST_FLOPS: f64 = 2e7;

/// The first `count` cases that are small enough, and each later one that reaches a new solver or kernel.
fn cases(generator: Generator, seed: u64, count: usize, target: &Target) -> Vec<Case> {
    let (mut rng, mut seen, mut cases) = (fastrand::Rng::with_seed(seed), HashSet::new(), Vec::new());
    for case in (0..DRAWS.max(count)).map(|_| generator(&mut rng).unwrap()) {
        if case.problem.work().flops <= MOST_FLOPS {
            let known = seen.len();
            for candidate in Survey::of(&*case.problem, target).candidates {
                seen.extend(candidate.solution.kernels().iter().map(|kernel| (candidate.solver, kernel.entry())));
            }
            cases.extend((cases.len() < count || seen.len() > known).then_some(case));
        }
    }
    cases
}

fn run_every_op(warp: usize) {
    let device = match oxidnn_emulator::open(warp, env!("CARGO_TARGET_TMPDIR").as_ref()) {
        Err(why @ Error::Unavailable { .. }) => return skip("running the portable GPU kernels", &why),
        device => device.unwrap(),
    };
    let wanted = |op: &str| std::env::var("OXIDNN_OPS").map_or(true, |ops| ops.split(',').any(|name| name == op));
    let count = std::env::var("OXIDNN_CASES").map_or(CASES, |count| count.parse().unwrap());
    let mut failures = Vec::new();
    for &(name, generator) in OPS.iter().filter(|(name, _)| wanted(name)) {
        let (start, mut test) = (Instant::now(), Selftest::of(cases(generator, warp as u64, count, device.target())));
        test.solutions_per_solver = 2;
        match test.run(&device) {
            Ok(summary) if summary.checked.is_empty() => failures.push(format!("{name} has no portable solver")),
            Ok(summary) => {
                println!("{name}, {warp} lanes: {:?} in {:.1?}", summary.checked, start.elapsed());
                failures.extend(summary.failures.into_iter().take(8));
            }
            Err(error) => failures.push(format!("{name}: {error}")),
        }
    }
    assert!(OPS.iter().any(|(name, _)| wanted(name)), "OXIDNN_OPS names no op");
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn with_32_lanes() {
    run_every_op(32);
}

#[test]
fn with_64_lanes() {
    run_every_op(64);
}
