//! Asking the solvers, and keeping the solutions that the options allow.

use std::sync::Arc;

use super::{Decline, Problem, Solution, Solutions, reference};
use crate::cost::CostTable;
use crate::device::Target;
use crate::{Error, Result, invalid};

/// How to choose.
#[derive(Clone, Debug, Default)]
pub struct PlanOptions {
    /// Times the likely solutions, unless the tuning database has that result already.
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
    /// Its cost at the target's prices.
    pub estimate_us: f64,
}

impl Candidate {
    /// Prices `solution`.
    pub fn new(solver: &'static str, id: u32, solution: Box<dyn Solution>, costs: &CostTable) -> Self {
        Self { solver, id, estimate_us: costs.microseconds(&solution.cost()), solution: solution.into() }
    }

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
    /// The solutions that are [opt-in](Solution::opt_in), if the problem does not opt in.
    pub withheld: Vec<Candidate>,
    /// Each solver that declined: its name, its id and its reason.
    pub declines: Vec<(&'static str, u32, Decline)>,
}

impl Survey {
    /// Asks every solver, and puts the lowest estimate first.
    pub fn of(problem: &dyn Problem, target: &Target) -> Self {
        let mut survey = problem.survey(target);
        for solutions in [&mut survey.candidates, &mut survey.withheld] {
            solutions.sort_by(|a, b| a.estimate_us.total_cmp(&b.estimate_us));
        }
        survey
    }

    /// Keeps the solutions that `options` allow, which are never none, and says whether the workspace limit ruled any out.
    pub(super) fn allowed(problem: &Arc<dyn Problem>, target: &Target, options: &PlanOptions) -> Result<(Self, bool)> {
        if options.solver.as_deref() == Some(reference::NAME) {
            return Ok((Self { candidates: vec![reference::candidate(problem)], ..Self::default() }, false));
        }
        let mut survey = Self::of(&**problem, target);
        if let Some(wanted) = &options.solver {
            survey.keep_solver(wanted)?;
        }
        let unlimited = survey.candidates.len() + survey.withheld.len();
        survey.keep_within(options.workspace_limit.unwrap_or(usize::MAX));
        if survey.candidates.is_empty() {
            let reasons = survey.declines.iter().map(|(name, _, why)| format!("{name}: {why}")).collect();
            return Err(Error::NoSolver { reasons });
        }
        let is_limited = survey.candidates.len() + survey.withheld.len() < unlimited;
        Ok((survey, is_limited))
    }

    pub(super) fn add(&mut self, solver: &'static str, id: u32, answer: Solutions, opts_in: bool, costs: &CostTable) {
        let solutions = match answer {
            Ok(solutions) => solutions,
            Err(decline) => return self.declines.push((solver, id, decline)),
        };
        // The reason to give if no solution is left on offer.
        let mut decline = Decline::Needs("a problem that one of its configurations fits");
        let earlier = self.candidates.len();
        for solution in solutions {
            let candidate = Candidate::new(solver, id, solution, costs);
            match candidate.solution.opt_in() {
                Some(option) if !opts_in => {
                    decline = Decline::OptIn(option);
                    self.withheld.push(candidate);
                }
                _ => self.candidates.push(candidate),
            }
        }
        if self.candidates.len() == earlier {
            self.declines.push((solver, id, decline));
        }
    }

    /// The first solution of each solver.
    pub fn best_of_each(mut self) -> Vec<Candidate> {
        let mut seen = std::collections::HashSet::new();
        self.candidates.retain(|candidate| seen.insert(candidate.id));
        self.candidates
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
        self.withheld.retain(|candidate| candidate.solver == name);
        self.declines.retain(|decline| decline.0 == name);
        // Naming a solution opts in to it, and so does naming a solver that has no others.
        if !self.withheld.is_empty() && (config.is_some() || self.candidates.is_empty()) {
            self.candidates.append(&mut self.withheld);
            self.declines.clear();
        }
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
        self.withheld.retain(|candidate| candidate.solution.workspace() <= limit);
        for Candidate { solver, id, solution, .. } in others {
            if self.declines.iter().all(|decline| decline.0 != solver) {
                let decline = Decline::TooLarge { what: "the workspace", most: limit, got: solution.workspace() };
                self.declines.push((solver, id, decline));
            }
        }
    }
}
