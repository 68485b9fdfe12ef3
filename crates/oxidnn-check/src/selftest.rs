//! Every solution of random problems, against the reference. The tests and `oxidnn selftest` both run this.

use std::collections::BTreeMap;

use oxidnn_core::Result;
use oxidnn_core::device::{Device, Stream, Target};
use oxidnn_core::gpu::{Kernel, load_kernels};
use oxidnn_core::plan::{Candidate, Case, Plan, Survey};

use crate::{Reference, Trial, kernels_for_checking};

/// Random cases of one op.
pub struct Selftest {
    cases: Vec<Case>,
    /// Checks at most this many solutions of each solver for a case, taking other ones each time.
    pub solutions_per_solver: usize,
}

/// What a selftest found.
#[derive(Debug, Default)]
pub struct Summary {
    /// How many solutions of each solver were checked.
    pub checked: BTreeMap<&'static str, usize>,
    /// For each that failed: the command that reproduces it, and the fault.
    pub failures: Vec<String>,
}

impl Summary {
    /// For tests: panics with the first failures, or if nothing was checked.
    pub fn assert_passed(&self) {
        assert!(
            self.failures.is_empty(),
            "{} failures:\n{}",
            self.failures.len(),
            self.failures[..self.failures.len().min(8)].join("\n")
        );
        assert!(!self.checked.is_empty(), "no solver was checked");
    }
}

impl Selftest {
    /// Draws `count` cases.
    pub fn draw(generator: fn(&mut fastrand::Rng) -> Result<Case>, seed: u64, count: usize) -> Result<Self> {
        let mut rng = fastrand::Rng::with_seed(seed);
        Ok(Self::of((0..count).map(|_| generator(&mut rng)).collect::<Result<_>>()?))
    }

    /// Takes these cases.
    pub fn of(cases: Vec<Case>) -> Self {
        Self { cases, solutions_per_solver: usize::MAX }
    }

    /// The cases.
    pub fn cases(&self) -> &[Case] {
        &self.cases
    }

    /// For each case, the solutions that would be checked on `target`.
    pub fn candidates(&self, target: &Target) -> Vec<Vec<Candidate>> {
        let mut rng = fastrand::Rng::with_seed(0);
        let choose = |case: &Case| {
            let (mut candidates, mut taken) = (Survey::of(&*case.problem, target).candidates, BTreeMap::new());
            rng.shuffle(&mut candidates);
            candidates.retain(|candidate| {
                *taken.entry(candidate.solver).and_modify(|n| *n += 1).or_insert(1) <= self.solutions_per_solver
            });
            candidates
        };
        self.cases.iter().map(choose).collect()
    }

    /// Runs them all, or until a fault leaves the GPU unusable.
    pub fn run(&self, device: &Device) -> Result<Summary> {
        let (stream, candidates) = (Stream::new(device)?, self.candidates(device.target()));
        // Every third case takes its answers from the GPU reference, which checks that one too.
        let reference = |index: usize| if index.is_multiple_of(3) { Reference::Gpu } else { Reference::Cpu };
        let references: Vec<_> = self.cases.iter().step_by(3).filter_map(|case| case.problem.gpu_reference()).collect();
        let helpers: Vec<Kernel> = self.cases.iter().flat_map(|case| kernels_for_checking(&*case.problem)).collect();
        let own = candidates.iter().flatten().flat_map(|candidate| candidate.solution.kernels());
        load_kernels(device, own.chain(references.iter().flat_map(|it| it.kernels())).chain(&helpers))?;

        let mut summary = Summary::default();
        for (index, (case, candidates)) in self.cases.iter().zip(candidates).enumerate() {
            let answers = Trial::new(case, &stream, index as u64)?.answers(reference(index))?;
            let all_need_workspace = candidates.iter().all(|it| it.solution.workspace() > 0);
            if all_need_workspace && !case.problem.always_needs_workspace() && self.solutions_per_solver == usize::MAX {
                summary.failures.push(format!("{}: no solution runs without a workspace", case.command()));
            }
            for candidate in candidates {
                *summary.checked.entry(candidate.solver).or_default() += 1;
                let command = format!("{} -S {}", case.command(), candidate.label());
                let mut trial = Trial::new(case, &stream, index as u64)?;
                let outcome = Plan::load(&case.problem, device, candidate).and_then(|plan| trial.run(&plan, false));
                match outcome.and_then(|()| trial.verify(&answers)) {
                    Ok(verdict) => summary.failures.extend(verdict.fault.map(|fault| format!("{command}: {fault}"))),
                    Err(error) => {
                        summary.failures.push(format!("{command}: {error}"));
                        if stream.synchronize().is_err() {
                            return Ok(summary);
                        }
                    }
                }
            }
        }
        Ok(summary)
    }
}
