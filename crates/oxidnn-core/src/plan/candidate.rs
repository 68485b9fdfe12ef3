//! A solution, together with the problem and the target that it was made for.

use std::sync::Arc;

use super::{Problem, Solution};
use crate::device::{Device, Target};
use crate::{Result, require};

/// What one round of solving was for. Its candidates share it.
pub(super) struct Origin {
    problem: Arc<dyn Problem>,
    target: Target,
}

impl Origin {
    pub fn new(problem: Arc<dyn Problem>, target: &Target) -> Arc<Self> {
        Arc::new(Self { problem, target: target.clone() })
    }
}

/// A solution and the solver that it came from. Only solving makes one, so it cannot be paired with another problem.
#[derive(Clone)]
pub struct Candidate {
    /// The solver's name.
    pub solver: &'static str,
    /// The solver's number.
    pub id: u32,
    /// Its cost at the target's prices.
    pub estimate_us: f64,
    solution: Arc<dyn Solution>,
    origin: Arc<Origin>,
}

impl Candidate {
    pub(super) fn new(solver: &'static str, id: u32, solution: Arc<dyn Solution>, origin: &Arc<Origin>) -> Self {
        let estimate_us = origin.target.costs().microseconds(&solution.cost());
        Self::priced(solver, id, solution, estimate_us, origin)
    }

    /// For a solution that does not run on the target itself.
    pub(super) fn priced(
        solver: &'static str,
        id: u32,
        solution: Arc<dyn Solution>,
        estimate_us: f64,
        origin: &Arc<Origin>,
    ) -> Self {
        Self { solver, id, estimate_us, solution, origin: origin.clone() }
    }

    /// This candidate with another solution, which is priced anew.
    ///
    /// # Safety
    /// Running `solution` must be sound on every call on which running the present one is, given its own workspace.
    pub unsafe fn with_solution(&self, solution: Arc<dyn Solution>) -> Self {
        Self::new(self.solver, self.id, solution, &self.origin)
    }

    /// The solution.
    pub fn solution(&self) -> &Arc<dyn Solution> {
        &self.solution
    }

    /// What it solves.
    pub fn problem(&self) -> &Arc<dyn Problem> {
        &self.origin.problem
    }

    /// `solver:config`, which [`PlanOptions::solver`](super::PlanOptions::solver) accepts.
    pub fn label(&self) -> String {
        format!("{}:{}", self.solver, self.solution.config())
    }

    /// Fails unless `device` is of the kind that it was solved for.
    pub(super) fn check_device(&self, device: &Device) -> Result<()> {
        let solved_for = self.origin.target.kind();
        let given = device.target().kind();
        let what = format_args!("the device for a solution of {}", self.solver);
        require(solved_for == given, what, format_args!("of the kind that it was solved for ({solved_for})"), &given)
    }
}
