//! Every solution of random problems, against the reference. The tests and `oxidnn selftest` both run this.

use std::collections::{BTreeMap, HashSet};

use oxidnn_core::Result;
use oxidnn_core::device::{Device, Stream, Target};
use oxidnn_core::gpu::load_kernels;
use oxidnn_core::plan::{Candidate, Candidates, Case, Operand, Plan};

use crate::memory::MemoryFiller;
use crate::repeat::ConcurrentRunner;
use crate::special::Special;
use crate::{Answers, Reference, Skew, Trial, kernels_for_checking};

/// How many problems are drawn in search of solvers and kernels that the first few do not reach.
const DRAWS: usize = 400;
/// The elements that are compared in each output of a huge problem.
const HUGE_SAMPLE: usize = 8192;

/// Some cases, and which of their solutions to check.
pub struct Selftest {
    cases: Vec<Case>,
    is_huge: bool,
    /// Checks this many solutions of each solver for a case, other ones each time, and any that reach a new kernel.
    pub solutions_per_solver: usize,
    /// Checks only the solvers of these names, unless there are none.
    pub solvers: Vec<String>,
}

/// What a selftest found.
#[derive(Debug, Default)]
pub struct Summary {
    /// How many solutions of each solver were checked.
    pub checked: BTreeMap<&'static str, usize>,
    /// Each entry has the command that reproduces a failure, and the fault.
    pub failures: Vec<String>,
}

impl Summary {
    /// Panics with the first failures, or if nothing was checked. It is for tests.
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

/// What is wrong with one solution, if anything.
pub(crate) type Fault = Result<Option<String>>;

/// The pairs of a solver and a kernel's entry point that have been reached. An empty entry stands for the solver itself.
#[derive(Default)]
struct Coverage(HashSet<(&'static str, &'static str)>);

impl Coverage {
    /// Adds a candidate's solver and kernels, and says whether any of them was new.
    fn add(&mut self, candidate: &Candidate) -> bool {
        let known = self.0.len();
        self.0.insert((candidate.solver, ""));
        self.0.extend(candidate.solution().kernels().into_iter().map(|kernel| (candidate.solver, kernel.entry())));
        self.0.len() > known
    }
}

/// Choosing the cases.
impl Selftest {
    /// Takes these cases.
    pub fn of(cases: Vec<Case>) -> Self {
        Self { cases, is_huge: false, solutions_per_solver: usize::MAX, solvers: Vec::new() }
    }

    /// Takes cases of gigabytes. Only the solution with the best estimate runs, and a sample of its results is compared.
    pub fn of_huge(cases: Vec<Case>) -> Self {
        Self { is_huge: true, ..Self::of(cases) }
    }

    /// Draws `count` cases.
    pub fn draw(generator: fn(&mut fastrand::Rng) -> Result<Case>, seed: u64, count: usize) -> Result<Self> {
        let mut rng = fastrand::Rng::with_seed(seed);
        Ok(Self::of((0..count).map(|_| generator(&mut rng)).collect::<Result<_>>()?))
    }

    /// Draws `count` cases of at most `most_flops`, and each later one that reaches a new solver or kernel of `target`.
    pub fn covering(
        generator: fn(&mut fastrand::Rng) -> Result<Case>,
        (seed, count): (u64, usize),
        most_flops: f64,
        target: &Target,
    ) -> Result<Self> {
        let mut coverage = Coverage::default();
        let mut cases = Vec::new();
        let drawn = Self::draw(generator, seed, count.max(DRAWS))?.cases;
        for case in drawn.into_iter().filter(|case| case.problem.work().flops <= most_flops) {
            let new = Candidates::of(&*case.problem, target).offered.iter().filter(|it| coverage.add(it)).count();
            if cases.len() < count || new > 0 {
                cases.push(case);
            }
        }
        Ok(Self::of(cases))
    }

    /// Adds these cases.
    pub fn and(mut self, cases: Vec<Case>) -> Self {
        self.cases.extend(cases);
        self
    }

    /// The cases.
    pub fn cases(&self) -> &[Case] {
        &self.cases
    }

    /// For each case, the solutions that would be checked on `target`.
    pub fn candidates(&self, target: &Target) -> Vec<Vec<Candidate>> {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut coverage = Coverage::default();
        let choose = |case: &Case| {
            let mut candidates = Candidates::of(&*case.problem, target).offered;
            let mut taken = BTreeMap::new();
            if self.is_huge && self.solvers.is_empty() {
                candidates.truncate(1);
            }
            rng.shuffle(&mut candidates);
            candidates.retain(|candidate| {
                let count = taken.entry(candidate.solver).or_insert(0);
                *count += 1;
                coverage.add(candidate) || *count <= self.solutions_per_solver
            });
            // This filter comes last, so that a solver gets the same solutions as it does among the others.
            candidates.retain(|it| self.solvers.is_empty() || self.solvers.iter().any(|name| name == it.solver));
            candidates
        };
        self.cases.iter().map(choose).collect()
    }

    /// Compiles every kernel that `tests` need, at once and on all cores.
    pub fn load<'a>(tests: impl IntoIterator<Item = &'a Self>, device: &Device) -> Result<()> {
        let mut candidates = Vec::new();
        let mut references = Vec::new();
        let mut helpers = Vec::new();
        for test in tests.into_iter().filter(|_| device.is_gpu()) {
            candidates.extend(test.candidates(device.target()).into_iter().flatten());
            for (index, Case { problem, .. }) in test.cases.iter().enumerate() {
                references.extend(problem.gpu_reference().filter(|_| test.reference(index) == Reference::Gpu));
                helpers.extend(kernels_for_checking(&**problem));
            }
        }
        let own = candidates.iter().flat_map(|candidate| candidate.solution().kernels());
        load_kernels(device, own.chain(references.iter().flat_map(|it| it.kernels())).chain(&helpers))
    }

    /// Every third case takes its answers from the GPU reference, which checks that one too. So does a case for which
    /// the host would have to copy gigabytes of gaps.
    fn reference(&self, index: usize) -> Reference {
        let has_huge_span = self.cases[index].problem.operands().iter().any(|it| it.desc.span_bytes() > 1 << 30);
        if (index.is_multiple_of(3) || has_huge_span) && !self.is_huge { Reference::Gpu } else { Reference::Cpu }
    }
}

/// The checks. Each goes through all solutions, or until a fault leaves the GPU unusable.
impl Selftest {
    /// Compares the results with the reference's.
    pub fn run(&self, device: &Device) -> Result<Summary> {
        let stream = Stream::new(device)?;
        let most = if self.is_huge { HUGE_SAMPLE } else { usize::MAX };
        let mut summary = self.check_each(
            &stream,
            |case, index| Trial::new(case, &stream, index as u64)?.some_answers(self.reference(index), most),
            |case, index, plan, answers| Trial::new(case, &stream, index as u64)?.fault_of(plan, answers),
        )?;
        for case in self.cases.iter().filter(|case| !case.problem.always_needs_workspace()) {
            if Candidates::of(&*case.problem, device.target()).offered.iter().all(|it| it.solution().workspace() > 0) {
                summary.failures.push(format!("{}: no solution runs without a workspace", case.command(device)));
            }
        }
        Ok(summary)
    }

    /// Compares the results with NaN, then infinities, then subnormal numbers in one of the inputs.
    pub fn run_on_special_values(&self, device: &Device) -> Result<Summary> {
        let stream = Stream::new(device)?;
        let prepare = |case: &Case, index| {
            let case = Case { exact: false, ..case.clone() };
            let mut rounds = Vec::new();
            for special in Special::for_case(&case, index as u64) {
                rounds.push((special, special.answers(&case, &stream)?));
            }
            Ok((case, rounds))
        };
        self.check_each(&stream, prepare, |_, _, plan, (case, rounds): &(Case, Vec<(Special, Answers)>)| {
            let mut faults = Vec::new();
            for (special, answers) in rounds.iter().filter(|(special, _)| special.suits(plan)) {
                let fault = special.trial(case, &stream)?.fault_of(plan, answers)?;
                faults.extend(fault.map(|fault| format!("with {special}, {fault}")));
            }
            Ok((!faults.is_empty()).then(|| faults.join("; ")))
        })
    }

    /// Compares the results with each of the distributions `skews` that applies to a case.
    pub fn run_on_skewed_data(&self, device: &Device, skews: &[Skew]) -> Result<Summary> {
        type Round = (Skew, Vec<Operand>, Answers);
        let stream = Stream::new(device)?;
        let prepare = |case: &Case, index| {
            let case = Case { exact: false, ..case.clone() };
            let seed = index as u64;
            let mut rounds = Vec::new();
            for &skew in skews {
                let Some(operands) = skew.operands(&*case.problem, seed) else { continue };
                let answers = Trial::with_operands(&case, &operands, &stream, seed)?.answers(self.reference(index))?;
                rounds.push((skew, operands, answers));
            }
            Ok((case, rounds))
        };
        self.check_each(&stream, prepare, |_, index, plan, (case, rounds): &(Case, Vec<Round>)| {
            let mut faults = Vec::new();
            for (skew, operands, answers) in rounds {
                let fault = Trial::with_operands(case, operands, &stream, index as u64)?.fault_of(plan, answers)?;
                faults.extend(fault.map(|fault| format!("with {skew}, {fault}")));
            }
            Ok((!faults.is_empty()).then(|| faults.join("; ")))
        })
    }

    /// Demands the same bits from `runs` runs, which 16 threads make at once with one plan.
    pub fn run_repeatedly(&self, device: &Device, runs: usize) -> Result<Summary> {
        let runner = ConcurrentRunner::new(device)?;
        self.check_each(&Stream::new(device)?, |_, _| Ok(()), |case, _, plan, ()| runner.repeat(case, plan, runs))
    }

    /// Fills a GPU's memory. Each run must then say so, and give right results once enough is free again.
    pub fn run_out_of_memory(&self, device: &Device) -> Result<Summary> {
        Self::load([self], device)?;
        let stream = Stream::new(device)?;
        let mut filler = MemoryFiller::new(&stream);
        self.check_each(
            &stream,
            |case, _| Trial::new(case, &stream, 0)?.answers(Reference::Cpu),
            |case, _, plan, answers| {
                filler.free_until_it_fits(|| Trial::new(case, &stream, 0)?.fault_of(plan, answers))
            },
        )
    }

    /// Calls `prepare` for each case and its index, and `check` for each solution, with what was prepared.
    fn check_each<Prepared>(
        &self,
        stream: &Stream,
        prepare: impl Fn(&Case, usize) -> Result<Prepared>,
        mut check: impl FnMut(&Case, usize, &Plan, &Prepared) -> Fault,
    ) -> Result<Summary> {
        let device = stream.device();
        let mut summary = Summary::default();
        Self::load([self], device)?;
        let cases = self.cases.iter().zip(self.candidates(device.target())).enumerate();
        for (index, (case, candidates)) in cases.filter(|(_, (_, candidates))| !candidates.is_empty()) {
            let prepared = prepare(case, index)?;
            for candidate in candidates {
                *summary.checked.entry(candidate.solver).or_default() += 1;
                let command = format!("{} --solution {}", case.command(device), candidate.label());
                let plan = Plan::load(device, candidate);
                match plan.and_then(|plan| check(case, index, &plan, &prepared)) {
                    Ok(fault) => summary.failures.extend(fault.map(|fault| format!("{command}: {fault}"))),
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
