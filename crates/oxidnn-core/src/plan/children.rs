//! Choosing solutions for the children of a program: the problems that its steps solve.
//!
//! A child is a problem like any other, with its own entry in the tuning database. So every program that has the same
//! child shares its result, and a program's configuration does not name its children's.

use std::sync::Arc;

use super::tune::Mode;
use super::{Candidate, Choice, PlanOptions, Problem, Solution};
use crate::Result;
use crate::device::Device;

/// Gives the children of each candidate the solutions that the tuning database has for them. Nothing is compiled or run.
pub fn recall_children(device: &Device, candidates: &mut [Candidate]) -> Result<()> {
    choose_children(device, candidates, Mode::Recall, None)
}

/// Chooses for the children of each candidate, such that no candidate comes to need more than `workspace_limit`.
pub(super) fn choose_children(
    device: &Device,
    candidates: &mut [Candidate],
    mode: Mode,
    workspace_limit: Option<usize>,
) -> Result<()> {
    let mut chooser = Chooser { device, mode, chosen: Vec::new() };
    for candidate in candidates {
        let Some(program) = candidate.solution().as_program() else { continue };
        let limit = workspace_limit.map(|bytes| program.scratch_within(bytes));
        let mut is_changed = false;
        for child in program.children() {
            is_changed |= !Arc::ptr_eq(chooser.choose(child, limit)?.solution(), child.solution());
        }
        if is_changed {
            let program: Arc<dyn Solution> = Arc::new(program.map_children(|child| chooser.choose(child, limit))?);
            // SAFETY: each child was replaced by another solution of its own problem, and the workspace follows.
            *candidate = unsafe { candidate.with_solution(program) };
        }
    }
    Ok(())
}

struct Chooser<'a> {
    device: &'a Device,
    mode: Mode,
    /// The choice for each problem and workspace limit so far. Steps and programs that share a child share its `Arc`.
    chosen: Vec<(Arc<dyn Problem>, Option<usize>, Candidate)>,
}

impl Chooser<'_> {
    fn choose(&mut self, child: &Candidate, workspace_limit: Option<usize>) -> Result<Candidate> {
        let problem = child.problem();
        let known =
            self.chosen.iter().find(|(other, limit, _)| Arc::ptr_eq(other, problem) && *limit == workspace_limit);
        if let Some((.., chosen)) = known {
            return Ok(chosen.clone());
        }
        let device = self.device;
        let options = PlanOptions { tune: self.mode != Mode::Recall, solver: None, workspace_limit };
        let chosen = match self.mode {
            // Looking is much cheaper than asking the solvers again.
            Mode::Recall if !Choice::is_stored(&**problem, device, workspace_limit) => child.clone(),
            Mode::Recall => Choice::new(problem, device, &options)?.candidates.swap_remove(0),
            Mode::Tune => Choice::new(problem, device, &options)?.plan()?.candidate().clone(),
            Mode::Retune => Choice::afresh(problem, device, &options)?.rank()?[0].0.candidate().clone(),
        };
        self.chosen.push((problem.clone(), workspace_limit, chosen.clone()));
        Ok(chosen)
    }
}
