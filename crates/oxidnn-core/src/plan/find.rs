//! Choosing among solutions: by estimate, by name, or by timing them.

use std::sync::Arc;

use super::{Decline, Effort, Plan, Problem, Sample, Solution, Solutions, reference};
use crate::device::{Device, Stream, Target};
use crate::gpu::load_kernels;
use crate::{Error, Result, invalid};

/// Tuning skips what is estimated to be this many times slower than the best.
const PLAUSIBLE: f64 = 2.5;
/// Tuning times at most this many solutions.
const MOST_TIMED: usize = 20;
/// The fastest few of the quick timings are timed again with care.
const FINALISTS: usize = 3;

/// How to choose.
#[derive(Clone, Debug, Default)]
pub struct PlanOptions {
    /// Times the likely solutions, rather than trusting their estimates.
    pub tune: bool,
    /// Allows only one solver: its name, its id, `name:config`, or `reference`.
    pub solver: Option<String>,
    /// The most scratch bytes that a run may need.
    pub workspace_limit: Option<usize>,
}

/// A solution and the solver that it came from.
#[derive(Clone)]
pub struct Candidate {
    /// The solver's name.
    pub solver: &'static str,
    /// The solver's number.
    pub id: u32,
    /// The solution.
    pub solution: Arc<dyn Solution>,
}

impl Candidate {
    /// `solver:config`, which [`PlanOptions::solver`] accepts.
    pub fn label(&self) -> String {
        format!("{}:{}", self.solver, self.solution.config())
    }
}

/// What every solver says to one problem.
#[derive(Default)]
pub struct Survey {
    /// The solutions, in the order of their solvers.
    pub candidates: Vec<Candidate>,
    /// Each solver that declined: its name, its id and its reason.
    pub declines: Vec<(&'static str, u32, Decline)>,
}

impl Survey {
    /// Asks every solver, and puts the lowest estimate first.
    pub fn of(problem: &dyn Problem, target: &Target) -> Self {
        let mut survey = problem.survey(target);
        // Estimates are not negative, so their bits sort as they do.
        survey.candidates.sort_by_cached_key(|candidate| candidate.solution.estimate_us().to_bits());
        survey
    }

    pub(super) fn add(&mut self, solver: &'static str, id: u32, answer: Solutions) {
        match answer {
            Ok(solutions) if solutions.is_empty() => {
                self.declines.push((solver, id, Decline::Needs("a problem that one of its configurations fits")));
            }
            Ok(solutions) => {
                self.candidates.extend(solutions.into_iter().map(|it| Candidate { solver, id, solution: it.into() }));
            }
            Err(decline) => self.declines.push((solver, id, decline)),
        }
    }

    /// The name and id of every solver, whether it accepted or not, in the order of the ids.
    pub fn solvers(&self) -> Vec<(&'static str, u32)> {
        let accepted = self.candidates.iter().map(|candidate| (candidate.solver, candidate.id));
        let mut solvers: Vec<_> = accepted.chain(self.declines.iter().map(|&(name, id, _)| (name, id))).collect();
        solvers.sort_by_key(|&(_, id)| id);
        solvers.dedup();
        solvers
    }

    fn keep_solver(&mut self, wanted: &str) -> Result<()> {
        let (wanted, config) = wanted.split_once(':').map_or((wanted, None), |(name, config)| (name, Some(config)));
        let solvers = self.solvers();
        let Some(&(name, _)) = solvers.iter().find(|&&(name, id)| name == wanted || wanted.parse() == Ok(id)) else {
            let names: Vec<_> = solvers.iter().map(|&(name, _)| name).chain([reference::NAME]).collect();
            return Err(invalid("the solver", format_args!("one of {}", names.join(", ")), wanted));
        };
        self.candidates.retain(|candidate| candidate.solver == name);
        self.declines.retain(|decline| decline.0 == name);
        if let Some(config) = config.filter(|_| self.declines.is_empty()) {
            let configs: Vec<_> = self.candidates.iter().map(|candidate| candidate.solution.config()).collect();
            self.candidates.retain(|candidate| candidate.solution.config() == config);
            if self.candidates.is_empty() {
                let name = format_args!("the configuration of {name}");
                return Err(invalid(name, format_args!("one of {}", configs.join(", ")), config));
            }
        }
        Ok(())
    }

    fn keep_within(&mut self, limit: usize) {
        let (fitting, others): (Vec<_>, _) = self.candidates.drain(..).partition(|it| it.solution.workspace() <= limit);
        self.candidates = fitting;
        for Candidate { solver, id, solution } in others {
            if self.declines.iter().all(|decline| decline.0 != solver) {
                let decline = Decline::TooLarge { what: "the workspace", most: limit, got: solution.workspace() };
                self.declines.push((solver, id, decline));
            }
        }
    }
}

/// The solutions that [`Plan::new`] would load, best estimate first: one, or several if tuning. Never empty.
pub fn shortlist(problem: &Arc<dyn Problem>, target: &Target, options: &PlanOptions) -> Result<Vec<Candidate>> {
    if options.solver.as_deref() == Some(reference::NAME) {
        return Ok(vec![reference::candidate(problem)]);
    }
    let mut survey = Survey::of(&**problem, target);
    if let Some(wanted) = &options.solver {
        survey.keep_solver(wanted)?;
    }
    survey.keep_within(options.workspace_limit.unwrap_or(usize::MAX));
    let Some(best) = survey.candidates.first().map(|candidate| candidate.solution.estimate_us()) else {
        let reasons = survey.declines.iter().map(|(name, _, why)| format!("{name}: {why}")).collect();
        return Err(Error::NoSolver { reasons });
    };
    survey.candidates.truncate(if options.tune { MOST_TIMED } else { 1 });
    survey.candidates.retain(|candidate| candidate.solution.estimate_us() <= best * PLAUSIBLE);
    Ok(survey.candidates)
}

/// Times `candidates` on random data, and returns their plans with their times, fastest first.
pub(super) fn race(
    problem: &Arc<dyn Problem>,
    device: &Device,
    candidates: Vec<Candidate>,
) -> Result<Vec<(Plan, f64)>> {
    load_kernels(device, candidates.iter().flat_map(|candidate| candidate.solution.kernels()))?;
    let sample = Sample::new(&Stream::new(device)?, problem.operands(), problem.scalars(), 0)?;
    let (mut timed, mut shortage) = (Vec::new(), None);
    for candidate in candidates {
        let plan = Plan::load(problem, device, candidate)?;
        match plan.time_us(&[&sample], Effort::GLANCE) {
            Ok(time) => timed.push((plan, time)),
            Err(error @ Error::OutOfMemory { .. }) => shortage = Some(error),
            Err(error) => return Err(error),
        }
    }
    timed.sort_by(|a, b| a.1.total_cmp(&b.1));
    let finalists = timed.len().min(FINALISTS);
    for (plan, time) in &mut timed[..finalists] {
        *time = plan.time_us(&[&sample], Effort::STANDARD)?;
    }
    timed[..finalists].sort_by(|a, b| a.1.total_cmp(&b.1));
    timed.iter().for_each(|(plan, time_us)| tracing::debug!(solution = plan.candidate().label(), time_us, "timed"));
    shortage.filter(|_| timed.is_empty()).map_or(Ok(timed), Err)
}
