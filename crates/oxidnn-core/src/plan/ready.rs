//! A plan: one solution, ready to run.

use std::fmt;
use std::io::Write;
use std::sync::{Arc, LazyLock};

use super::fallback::{Fallback, failed_entries};
use super::{
    Access, Argument, Binder, Call, Candidate, Choice, Effort, Operand, Packing, Parameter, PlanOptions, Problem,
    Sample, Scalars, TensorRef,
};
use crate::device::{Buffer, Device, Stream};
use crate::gpu::load_kernels;
use crate::{Result, invalid, require};

static LOG_COMMANDS: LazyLock<bool> = LazyLock::new(|| {
    let is_on =
        |value: String| !["", "0", "off", "no", "false", "disable", "disabled"].contains(&&*value.to_lowercase());
    ["OXIDNN_LOG_CMD", "MIOPEN_ENABLE_LOGGING_CMD"].iter().any(|name| std::env::var(name).is_ok_and(is_on))
});

/// A problem, the solution chosen for it, and its loaded kernels. It is immutable, so threads may share it.
#[derive(Clone)]
pub struct Plan {
    operands: Vec<Operand>,
    device: Device,
    candidate: Candidate,
    workspace: usize,
    /// The packed operand and its form.
    packing: Option<(Operand, Packing)>,
    binder: Binder,
    /// Whether every output is empty.
    is_idle: bool,
    /// Only if the solution was chosen for the user.
    fallback: Option<Fallback>,
}

/// Constant weights in the form that some plans read.
pub struct Packed {
    /// Which plans.
    pub packing: Packing,
    /// The data.
    pub buffer: Buffer,
}

impl fmt::Debug for Packed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.packing.format, self.buffer.device().name())
    }
}

impl Plan {
    /// Chooses a solution and loads it.
    pub fn new(problem: &Arc<dyn Problem>, device: &Device, options: &PlanOptions) -> Result<Self> {
        Choice::new(problem, device, options)?.plan()
    }

    /// Loads a candidate's kernels. It fails if the candidate was solved for another kind of device.
    pub fn load(device: &Device, candidate: Candidate) -> Result<Self> {
        candidate.check_device(device)?;
        let operands = candidate.problem().operands();
        let solution = candidate.solution();
        operands.iter().try_for_each(Operand::validate)?;
        let folds = operands.iter().any(|operand| operand.access == Access::Folded);
        require(
            !folds || solution.packing().is_some(),
            "the solver",
            "one that can fold constant tensors into packed weights (or pass them in each run)",
            candidate.solver,
        )?;
        load_kernels(device, solution.kernels())?;
        let packing = operands.iter().find(|operand| operand.access == Access::Packed).map(|operand| {
            let as_it_is = || Packing { format: operand.desc.to_string(), bytes: operand.desc.span_bytes() };
            (*operand, solution.packing().unwrap_or_else(as_it_is))
        });
        let workspace = solution.workspace();
        let parameters = Parameter::of_operands(&operands, packing.as_ref().map(|(_, packing)| packing));
        let binder = Binder::new(device, parameters, workspace);
        let is_idle = operands.iter().all(|operand| !operand.is_output() || operand.desc.is_empty());
        Ok(Self { operands, device: device.clone(), candidate, workspace, packing, binder, is_idle, fallback: None })
    }

    pub(super) fn with_fallback(self, fallback: Fallback) -> Self {
        Self { fallback: Some(fallback), ..self }
    }

    /// The problem.
    pub fn problem(&self) -> &dyn Problem {
        &**self.candidate.problem()
    }

    /// The problem's tensors.
    pub fn operands(&self) -> &[Operand] {
        &self.operands
    }

    /// What checks the arguments of its runs.
    pub fn binder(&self) -> &Binder {
        &self.binder
    }

    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// What runs.
    pub fn candidate(&self) -> &Candidate {
        &self.candidate
    }

    /// The scratch bytes that a run needs.
    pub fn workspace(&self) -> usize {
        self.workspace
    }

    /// A bound on the host memory that the plan itself holds. It does not depend on the sizes of the tensors.
    pub fn host_bytes(&self) -> usize {
        Self::host_bytes_for(self.problem())
    }

    /// The same for any plan of this problem.
    pub fn host_bytes_for(problem: &dyn Problem) -> usize {
        const FIXED_BYTES: usize = 24 << 10;
        const OPERAND_BYTES: usize = 2 << 10;
        FIXED_BYTES + problem.operands().len() * OPERAND_BYTES + problem.list_bytes()
    }

    /// The form of the packed operand, if the problem has one.
    pub fn packing(&self) -> Option<&Packing> {
        self.packing.as_ref().map(|(_, packing)| packing)
    }

    fn packed_operand(&self) -> Result<&(Operand, Packing)> {
        let expected = "made with `constant_weights(true)` before it can pack weights";
        self.packing
            .as_ref()
            .ok_or_else(|| invalid("the operation", expected, "one that takes its tensors as they are"))
    }

    /// Checks `weights` against the problem's constant operand, and packs them.
    ///
    /// # Safety
    /// `weights` must be what it says until the work is done, and no other operand may fold into the constant one.
    pub unsafe fn pack(&self, stream: &Stream, weights: TensorRef) -> Result<Packed> {
        let (Operand { name, desc, .. }, _) = *self.packed_operand()?;
        let binder = Binder::new(&self.device, vec![Parameter::new(name, desc, false)], 0);
        let binding = binder.bind(stream, &[(name, Argument::Input(weights))], None)?;
        // SAFETY: the caller's promise, and the binder's checks.
        unsafe { self.pack_folding(&binding.call(&Scalars::default())) }
    }

    /// Packs the problem's constant operand, and folds those that fold into it.
    ///
    /// # Safety
    /// The call must hold all of them as described, on this device, until the work is done.
    pub unsafe fn pack_folding(&self, call: &Call) -> Result<Packed> {
        let (operand, packing) = self.packed_operand()?;
        let buffer = Buffer::uninitialized(call.stream, packing.bytes)?;
        let solution = self.candidate.solution();
        // SAFETY: the caller vouches for the tensors, and the new buffer has the packing's size.
        unsafe {
            match solution.packing() {
                Some(_) => solution.pack(call, buffer.address())?,
                None => call.stream.copy(buffer.address(), call.tensor(operand.name), packing.bytes)?,
            }
        }
        Ok(Packed { packing: packing.clone(), buffer })
    }

    /// Runs on behalf of a user, and logs the command if the environment asks for that.
    ///
    /// # Safety
    /// As for [`Solution::run`](super::Solution::run). The plan's [`binder`](Self::binder) checks all that can be checked.
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        if *LOG_COMMANDS {
            // One write, so that the lines of several threads and processes stay whole.
            let line = format!("oxidnn: {}\n", (self.device.notation().command)(self.problem(), call.scalars));
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
        // SAFETY: the caller's promise.
        unsafe { self.run_or_fall_back(call) }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn run_or_fall_back(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise. A substitute takes the same operands and packing, and no more workspace.
        unsafe {
            let Some(fallback) = &self.fallback else { return self.run_unlogged(call) };
            if let Some(Some(substitute)) = fallback.substitute.get() {
                return substitute.run_or_fall_back(call);
            }
            let error = match self.run_unlogged(call) {
                Err(error) if !failed_entries(&self.candidate).is_empty() => error,
                outcome => return outcome,
            };
            // The launches before the refused one may have updated an operand already, which must not happen twice.
            let can_repeat = !self.operands.iter().any(|operand| operand.is_output() && operand.is_read(call.scalars));
            match fallback.substitute_for(self, &error) {
                Some(substitute) if can_repeat => substitute.run_or_fall_back(call),
                _ => Err(error),
            }
        }
    }

    /// Runs for the library's own ends.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub unsafe fn run_unlogged(&self, call: &Call) -> Result<()> {
        if self.is_idle {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.candidate.solution().run(call) }
    }

    /// One run's microseconds, rotating through `samples`, which were made for this problem on one stream.
    pub fn time_us(&self, samples: &[&Sample], effort: Effort) -> Result<f64> {
        let stream = samples.first().ok_or_else(|| invalid("the number of samples", "at least 1", 0))?.stream();
        let strays = samples.iter().filter(|sample| sample.stream().handle() != stream.handle()).count();
        require(strays == 0, "the samples", "on one stream", format_args!("{strays} on other streams than the first"))?;
        let bound = samples.iter().map(|sample| sample.bind(self)).collect::<Result<Vec<_>>>()?;
        let workspace = Buffer::uninitialized(stream, self.workspace)?;
        let mut next = 0;
        let mut run = || {
            next = (next + 1) % samples.len();
            let (tensors, _packed) = &bound[next];
            let call = Call { stream, tensors, scalars: &samples[next].scalars, workspace: workspace.address() };
            // SAFETY: `bind` checked each sample against this plan, and every buffer is freed in this stream's order.
            unsafe { self.run_unlogged(&call) }
        };
        // SAFETY: a run only queues work, on the samples and the workspace, which outlive the timing.
        unsafe { super::time_us(stream, effort, &mut run) }
    }
}
