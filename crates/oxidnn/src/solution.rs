//! The ways to run an operation, before any is compiled.

use std::fmt;
use std::time::Duration;

use oxidnn_core::plan::{self as core, Candidate};

use crate::device::microseconds;
use crate::{Device, Operation, PlanOptions, Result};

/// One configuration of one solver. It prints as `solver:configuration`, which [`PlanOptions::solver`] accepts.
///
/// A solver's name and number last, but its configurations may change between releases.
#[derive(Clone)]
pub struct Solution(pub(crate) Candidate);

impl Solution {
    /// The solver's name.
    pub fn solver(&self) -> &str {
        self.0.solver
    }

    /// The solver's number, which never changes, and is unique among the solvers of one op.
    pub fn solver_id(&self) -> u32 {
        self.0.id
    }

    /// The scratch memory that a run needs.
    pub fn workspace_bytes(&self) -> usize {
        self.0.solution().workspace()
    }

    /// The solver's guess at the time of one run.
    pub fn estimate(&self) -> Duration {
        microseconds(self.0.estimate_us)
    }

    /// Whether making its plan would wait for kernels that [`compile`](Self::compile) can make ahead of time.
    pub fn needs_compiling(&self, device: &Device) -> bool {
        oxidnn_core::gpu::has_missing_kernels(device.core(), self.0.solution().kernels())
    }

    /// Compiles its kernels into the cache folder, without touching the GPU. A host may do so on another thread, and run
    /// something else meanwhile. Making the plan reports any failure.
    pub fn compile(&self, device: &Device) {
        oxidnn_core::gpu::compile_ahead(device.core(), self.0.solution().kernels());
    }
}

impl fmt::Display for Solution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.label())
    }
}

impl fmt::Debug for Solution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Operation {
    /// Every way to run it on `device`, best estimate first. Nothing is compiled or run.
    pub fn solutions(&self, device: &Device) -> Vec<Solution> {
        let mut candidates = core::Candidates::of(&*self.key.problem, device.core().target()).offered;
        // So that each has the workspace that its plan would. Making that plan reports any failure.
        let _ = core::recall_children(device.core(), &mut candidates);
        candidates.sort_by(|a, b| a.estimate_us.total_cmp(&b.estimate_us));
        candidates.into_iter().map(Solution).collect()
    }

    /// What [`Plan::new`](crate::Plan::new) would take if it did not tune. Nothing is compiled or run.
    pub fn choose(&self, device: &Device, options: &PlanOptions) -> Result<Solution> {
        let options = core::PlanOptions { tune: false, ..options.0.clone() };
        Ok(Solution(core::Choice::new(&self.key.problem, device.core(), &options)?.candidates.swap_remove(0)))
    }
}
