//! Taking the next solver when a kernel does not compile, load or launch.
//!
//! A kernel that fails rules out every variant of its entry, since the cause is nearly always in what they share. Nothing
//! of this is stored, so another compiler or driver gets a fresh start.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use super::{Candidate, Candidates, Packing, Plan, PlanOptions, Problem, self_check};
use crate::device::Device;
use crate::{Error, Result, unavailable};

/// What a plan may take in place of its first choice.
#[derive(Clone)]
pub(super) struct Fallback {
    options: PlanOptions,
    /// The entries of the kernels that have failed.
    failed: BTreeSet<&'static str>,
    /// What runs once the driver has refused a launch.
    pub substitute: Arc<OnceLock<Option<Plan>>>,
}

impl Fallback {
    pub fn new(options: &PlanOptions) -> Self {
        Self { options: options.clone(), failed: BTreeSet::new(), substitute: Arc::default() }
    }

    /// Loads `candidate`, or else the best of the others that loads.
    pub fn load(self, device: &Device, candidate: Candidate) -> Result<Plan> {
        match Plan::load(device, candidate.clone()) {
            Ok(plan) => Ok(plan.with_fallback(self)),
            Err(error) => self.replace(device, &candidate, &error, None).ok_or(error),
        }
    }

    /// A plan for the same calls as `plan`, whose launch was refused. So it keeps the packing, and fits the workspace.
    pub fn substitute_for(&self, plan: &Plan, error: &Error) -> Option<&Plan> {
        let find = || {
            let options = PlanOptions { workspace_limit: Some(plan.workspace()), ..self.options.clone() };
            let fallback = Self { failed: self.failed.clone(), ..Self::new(&options) };
            fallback.replace(plan.device(), plan.candidate(), error, Some(plan.candidate().solution().packing()))
        };
        self.substitute.get_or_init(|| plan.device().relax_capture(find)).as_ref()
    }

    /// The best plan that does without the kernels that gave `first` its error.
    pub fn replace(
        mut self,
        device: &Device,
        first: &Candidate,
        error: &Error,
        packing: Option<Option<Packing>>,
    ) -> Option<Plan> {
        let mut last = first.clone();
        // Each turn rules out another entry, so this ends.
        while self.rule_out(&last) {
            let others = self.working(device, first.problem(), &self.options).into_iter();
            let fits = |it: &Candidate| packing.as_ref().is_none_or(|packing| it.solution().packing() == *packing);
            let mut next = vec![others.filter(fits).min_by(by_estimate)?];
            self_check::keep_trusted(device, &mut next, self.options.workspace_limit).ok()?;
            last = next.pop().filter(fits)?;
            if let Ok(plan) = Plan::load(device, last.clone()) {
                give_notice(device, first, error);
                return Some(plan.with_fallback(self));
            }
        }
        None
    }

    /// Notes the candidate's failed kernels, and says whether any was new.
    fn rule_out(&mut self, candidate: &Candidate) -> bool {
        let known = self.failed.len();
        self.failed.extend(failed_entries(candidate));
        self.failed.len() > known
    }

    fn is_ruled_out(&self, candidate: &Candidate) -> bool {
        candidate.solution().kernels().iter().any(|kernel| self.failed.contains(kernel.entry()))
    }

    /// The solutions that need no kernel which is ruled out, if need be with other solutions for their children.
    fn working(&self, device: &Device, problem: &Arc<dyn Problem>, options: &PlanOptions) -> Vec<Candidate> {
        let offered = Candidates::allowed(problem, device.target(), options).map_or(Vec::new(), |(all, _)| all.offered);
        let mended = offered.into_iter().map(|it| self.with_working_children(device, it, options.workspace_limit));
        mended.filter(|candidate| !self.is_ruled_out(candidate)).collect()
    }

    fn with_working_children(&self, device: &Device, candidate: Candidate, limit: Option<usize>) -> Candidate {
        let Some(program) = candidate.solution().as_program() else { return candidate };
        let options =
            PlanOptions { workspace_limit: limit.map(|bytes| program.scratch_within(bytes)), ..Default::default() };
        let mended = program.map_children(|child| {
            if !self.is_ruled_out(child) {
                return Ok(child.clone());
            }
            let best = self.working(device, child.problem(), &options).into_iter().min_by(by_estimate);
            best.ok_or_else(|| unavailable(child.solver, "a kernel failed"))
        });
        // SAFETY: each child was replaced by another solution of its own problem, and the workspace follows.
        mended.map_or_else(|_| candidate.clone(), |program| unsafe { candidate.with_solution(Arc::new(program)) })
    }
}

fn by_estimate(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    a.estimate_us.total_cmp(&b.estimate_us)
}

/// The entries of the candidate's kernels that have failed. Without any, another solver would do no better.
pub(super) fn failed_entries(candidate: &Candidate) -> Vec<&'static str> {
    candidate.solution().kernels().into_iter().filter(|kernel| kernel.has_failed()).map(|it| it.entry()).collect()
}

/// Tells the user, once for each device. A model's layers tend to fail for one reason.
pub(super) fn give_notice(device: &Device, failed: &Candidate, error: &Error) {
    /// Enough for the kernel's name and the compiler's first complaint.
    const LINES: usize = 3;
    tracing::warn!(solution = failed.label(), %error, "passed over");
    let Ok(gpu) = device.gpu() else { return };
    gpu.fallback_notice.call_once(|| {
        let why = Vec::from_iter(error.to_string().lines().take(LINES).map(str::to_owned)).join("\n");
        let notice = format!(
            "oxidnn: other solvers, which may be slower, stand in for {} on {} and for any more that fail: {why}\n",
            failed.solver,
            device.name()
        );
        let _ = io::stderr().write_all(notice.as_bytes());
    });
}
