//! Plans, and their packed weights.

use std::fmt;
use std::time::Duration;

use oxidnn_core::plan::{self as core, Scalars};

use crate::device::microseconds;
use crate::operation::described;
use crate::{Args, Device, Operation, Result, Solution, TensorDesc, View};

/// How [`Plan::new`] chooses. By default it asks the tuning database, else trusts its estimates, and runs nothing.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PlanOptions(pub(crate) core::PlanOptions);

impl PlanOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the fastest of the likely solutions, timing them as [`Plan::find`] does unless that has been done before.
    pub fn tune(mut self, tune: bool) -> Self {
        self.0.tune = tune;
        self
    }

    /// Allows only the solver with this name, or the one [`Solution`] that prints as it.
    ///
    /// `"reference"` is the slow f64 code that defines what is correct. Naming a Winograd solver allows that method.
    pub fn solver(mut self, name: impl Into<String>) -> Self {
        self.0.solver = Some(name.into());
        self
    }

    /// The most scratch bytes that a run may need. All but recurrent layers and CTC can do with none.
    pub fn workspace_limit(mut self, bytes: usize) -> Self {
        self.0.workspace_limit = Some(bytes);
        self
    }
}

/// An [`Operation`] that is ready to run on one device. It is immutable, so any number of threads may run it at once.
#[derive(Clone)]
pub struct Plan {
    device: Device,
    pub(crate) core: core::Plan,
    pub(crate) scalars: Scalars,
}

/// Constant weights, in the form that a plan reads fastest. Plans that differ only in batch and image size can usually
/// share them; [`Plan::accepts`] tells.
pub struct PackedWeights(pub(crate) core::Packed);

impl Plan {
    /// Chooses a solver, and compiles its kernels unless they are in the cache.
    pub fn new(device: &Device, operation: &Operation, options: &PlanOptions) -> Result<Self> {
        let core = core::Plan::new(&operation.key.problem, device.core(), &options.0)?;
        Ok(Self { device: device.clone(), core, scalars: operation.scalars })
    }

    /// Times the likely solutions on tensors of its own, and returns a plan for each with the time of one run, fastest
    /// first. The result goes into the tuning database, where [`new`](Self::new) finds it from then on.
    pub fn find(device: &Device, operation: &Operation, options: &PlanOptions) -> Result<Vec<(Self, Duration)>> {
        let ranking = core::Choice::afresh(&operation.key.problem, device.core(), &options.0)?.rank()?;
        let plan = |core| Self { device: device.clone(), core, scalars: operation.scalars };
        Ok(ranking.into_iter().map(|(core, us)| (plan(core), microseconds(us))).collect())
    }

    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The name of the solver that was chosen.
    pub fn solver(&self) -> &str {
        self.core.candidate().solver
    }

    /// That solver and its configuration.
    pub fn solution(&self) -> Solution {
        Solution(self.core.candidate().clone())
    }

    /// The name and the description of each tensor that a run only reads.
    pub fn inputs(&self) -> Vec<(&'static str, TensorDesc)> {
        described(self.core.operands(), false)
    }

    /// The name and the description of each tensor that a run writes.
    pub fn outputs(&self) -> Vec<(&'static str, TensorDesc)> {
        described(self.core.operands(), true)
    }

    /// The scratch memory that a run needs.
    pub fn workspace_bytes(&self) -> usize {
        self.core.workspace()
    }

    /// Copies the weights of an operation that declared them constant into the form that runs take.
    pub fn pack<'a>(&self, weights: impl Into<View<'a>>) -> Result<PackedWeights> {
        // SAFETY: a view is what it says, and its owner outlives the stream's work. Only a chain folds operands.
        unsafe { self.core.pack(&self.device.stream().0, weights.into().0.into()) }.map(PackedWeights)
    }

    /// Whether runs of this plan can take `weights`.
    pub fn accepts(&self, weights: &PackedWeights) -> bool {
        let same_form = self.core.packing() == Some(&weights.0.packing);
        same_form && weights.0.buffer.device().name() == self.device.core().name()
    }

    /// Checks the arguments, then runs: at once on a CPU, and queued on a GPU. If a check fails, nothing is written.
    pub fn run(&self, args: Args) -> Result<()> {
        run(&self.device, &self.core, &self.scalars, args)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&driver_line(&self.core, &self.scalars))
    }
}

/// The line that runs the same problem with the same solution.
pub(crate) fn driver_line(plan: &core::Plan, scalars: &Scalars) -> String {
    format!("{} --solution {}", oxidnn_miopen::command(plan.problem(), scalars), plan.candidate().label())
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Debug for PackedWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

pub(crate) fn run(device: &Device, plan: &core::Plan, defaults: &Scalars, args: Args) -> Result<()> {
    let scalars = args.scalars_over(defaults)?;
    let binding = args.bind(device, plan.binder())?;
    // SAFETY: the binder checked every argument against the plan. Our own buffers now outlive this stream's work; host
    // slices are used before this returns; raw views are the caller's promise.
    unsafe { plan.run(&binding.call(&scalars)) }
}
