//! Asking the solvers, and keeping the solutions that the options allow.

use std::sync::Arc;

use super::candidate::Origin;
use super::{Candidate, Decline, Op, Problem, Solutions, Solver, reference};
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

/// The solutions that an op's solvers offer for one problem, and the reasons of those that offer none.
#[derive(Default)]
pub struct Candidates {
    /// The solutions, lowest estimate first.
    pub offered: Vec<Candidate>,
    /// Likewise those that are [opt-in](super::Solution::opt_in), if the problem does not opt in.
    pub withheld: Vec<Candidate>,
    /// Each solver that declined: its name, its id and its reason.
    pub declines: Vec<(&'static str, u32, Decline)>,
}

impl Candidates {
    /// Asks every solver.
    pub fn of(problem: &dyn Problem, target: &Target) -> Self {
        problem.candidates(target)
    }

    /// Asks `solvers`, which need not be the op's own.
    pub fn from_solvers<P: Op>(problem: &P, solvers: &[Solver<P>], target: &Target) -> Self {
        let origin = Origin::new(Arc::new(problem.clone()), target);
        let mut all = Self::default();
        for solver in solvers {
            all.add(solver.name, solver.id, problem.solve_with(solver, target), &origin);
        }
        for solutions in [&mut all.offered, &mut all.withheld] {
            solutions.sort_by(|a, b| a.estimate_us.total_cmp(&b.estimate_us));
        }
        all
    }

    /// Keeps the solutions that `options` allow, which are never none, and says whether the workspace limit ruled any out.
    pub(super) fn allowed(problem: &Arc<dyn Problem>, target: &Target, options: &PlanOptions) -> Result<(Self, bool)> {
        if options.solver.as_deref() == Some(reference::NAME) {
            #[cfg(feature = "reference")]
            return Ok((
                Self { offered: vec![super::reference_solver::candidate(problem, target)], ..Self::default() },
                false,
            ));
            #[cfg(not(feature = "reference"))]
            return Err(crate::unavailable("the solver reference", "turn on the Cargo feature `reference` of oxidnn"));
        }
        let mut all = Self::of(&**problem, target);
        if let Some(wanted) = &options.solver {
            all.keep_solver(wanted)?;
        }
        let unlimited = all.offered.len() + all.withheld.len();
        all.keep_within(options.workspace_limit.unwrap_or(usize::MAX));
        if all.offered.is_empty() {
            return Err(all.no_solver());
        }
        let is_limited = all.offered.len() + all.withheld.len() < unlimited;
        Ok((all, is_limited))
    }

    fn add(&mut self, solver: &'static str, id: u32, answer: Solutions, origin: &Arc<Origin>) {
        let solutions = match answer {
            Ok(solutions) => solutions,
            Err(decline) => return self.declines.push((solver, id, decline)),
        };
        // The reason to give if no solution is left on offer.
        let mut decline = Decline::Needs("a problem that one of its configurations fits");
        let earlier = self.offered.len();
        for solution in solutions {
            let candidate = Candidate::new(solver, id, solution.into(), origin);
            match candidate.solution().opt_in() {
                Some(option) if !candidate.problem().opts_in() => {
                    decline = Decline::OptIn(option);
                    self.withheld.push(candidate);
                }
                _ => self.offered.push(candidate),
            }
        }
        if self.offered.len() == earlier {
            self.declines.push((solver, id, decline));
        }
    }

    /// The solution with the lowest estimate, or else an error with each solver's reason.
    pub fn into_best(self) -> Result<Candidate> {
        self.offered.first().cloned().ok_or_else(|| self.no_solver())
    }

    fn no_solver(&self) -> Error {
        Error::NoSolver { reasons: self.declines.iter().map(|(name, _, why)| format!("{name}: {why}")).collect() }
    }

    /// The first solution of each solver.
    pub fn best_of_each(mut self) -> Vec<Candidate> {
        let mut seen = std::collections::HashSet::new();
        self.offered.retain(|candidate| seen.insert(candidate.id));
        self.offered
    }

    /// The name and id of every solver, whether it accepted or not, in the order of the ids.
    pub fn solvers(&self) -> Vec<(&'static str, u32)> {
        let accepted = self.offered.iter().map(|candidate| (candidate.solver, candidate.id));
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
        self.offered.retain(|candidate| candidate.solver == name);
        self.withheld.retain(|candidate| candidate.solver == name);
        self.declines.retain(|decline| decline.0 == name);
        // Naming a solution opts in to it, and so does naming a solver that has no others.
        if !self.withheld.is_empty() && (config.is_some() || self.offered.is_empty()) {
            self.offered.append(&mut self.withheld);
            self.declines.clear();
        }
        if let Some(config) = config.filter(|_| self.declines.is_empty()) {
            let configs: Vec<_> = self.offered.iter().map(|candidate| candidate.solution().config()).collect();
            self.offered.retain(|candidate| candidate.solution().config() == config);
            if self.offered.is_empty() {
                let name = format_args!("the configuration of {name}");
                return Err(invalid(name, format_args!("one of {}", configs.join(", ")), config));
            }
        }
        Ok(())
    }

    fn keep_within(&mut self, limit: usize) {
        let (fitting, others): (Vec<_>, _) = self.offered.drain(..).partition(|it| it.solution().workspace() <= limit);
        self.offered = fitting;
        self.withheld.retain(|candidate| candidate.solution().workspace() <= limit);
        for candidate @ Candidate { solver, id, .. } in others.iter() {
            if self.declines.iter().all(|decline| decline.0 != *solver) {
                let decline =
                    Decline::TooLarge { what: "the workspace", most: limit, got: candidate.solution().workspace() };
                self.declines.push((solver, *id, decline));
            }
        }
    }
}
