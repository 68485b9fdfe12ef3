//! A plan: one solution, ready to run.

use std::io::Write;
use std::sync::{Arc, LazyLock};

use super::{Access, Call, Candidate, Choice, Effort, Operand, Packing, PlanOptions, Problem, Sample, Scalars};
use crate::device::{Address, Buffer, Device, Stream};
use crate::gpu::load_kernels;
use crate::tensor::VECTOR_BYTES;
use crate::{Result, invalid, require};

static LOG_COMMANDS: LazyLock<bool> = LazyLock::new(|| {
    let is_on =
        |value: String| !["", "0", "off", "no", "false", "disable", "disabled"].contains(&&*value.to_lowercase());
    ["OXIDNN_LOG_CMD", "MIOPEN_ENABLE_LOGGING_CMD"].iter().any(|name| std::env::var(name).is_ok_and(is_on))
});

/// The most host memory that a cache of plans may hold, by [`Plan::host_bytes`].
pub const PLAN_CACHE_BYTES: usize = 64 << 20;

/// A problem, the solution chosen for it, and its loaded kernels. It is immutable, so threads may share it.
#[derive(Clone)]
pub struct Plan {
    operands: Vec<Operand>,
    device: Device,
    candidate: Candidate,
    workspace: usize,
    /// The packed operand's name and form.
    packing: Option<(&'static str, Packing)>,
}

/// Constant weights in the form that some plans read.
pub struct Packed {
    /// Which plans.
    pub packing: Packing,
    /// The data.
    pub buffer: Buffer,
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
        require(!folds || solution.packing().is_some(), "the solver", "one that folds constants", candidate.solver)?;
        load_kernels(device, solution.kernels())?;
        let packing =
            operands.iter().find(|operand| operand.access == Access::Packed).map(|Operand { name, desc, .. }| {
                (
                    *name,
                    solution
                        .packing()
                        .unwrap_or_else(|| Packing { format: desc.to_string(), bytes: desc.span_bytes() }),
                )
            });
        let workspace = solution.workspace();
        Ok(Self { operands, device: device.clone(), candidate, workspace, packing })
    }

    /// The problem.
    pub fn problem(&self) -> &dyn Problem {
        &**self.candidate.problem()
    }

    /// The problem's tensors.
    pub fn operands(&self) -> &[Operand] {
        &self.operands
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
        const FIXED_BYTES: usize = 8 << 10;
        const OPERAND_BYTES: usize = 2 << 10;
        FIXED_BYTES + problem.operands().len() * OPERAND_BYTES + problem.list_bytes()
    }

    /// The packed operand's name and form, if the problem has one.
    pub fn packing(&self) -> Option<&(&'static str, Packing)> {
        self.packing.as_ref()
    }

    /// Packs the problem's constant operand.
    ///
    /// # Safety
    /// `from` must be that operand as described, on this device, until the work is done.
    pub unsafe fn pack(&self, stream: &Stream, from: Address) -> Result<Packed> {
        let name = self.packing.as_ref().map_or("", |(name, _)| name);
        // SAFETY: the caller's promise.
        unsafe { self.pack_folding(stream, &[(name, from)], &Scalars::default()) }
    }

    /// Packs the problem's constant operand, and folds those that fold into it.
    ///
    /// # Safety
    /// `tensors` must hold all of them as described, on this device, until the work is done.
    pub unsafe fn pack_folding(
        &self,
        stream: &Stream,
        tensors: &[(&'static str, Address)],
        scalars: &Scalars,
    ) -> Result<Packed> {
        let (name, packing) =
            self.packing.clone().ok_or_else(|| invalid("the plan", "for constant weights", "another"))?;
        let buffer = Buffer::uninitialized(stream, packing.bytes)?;
        let call = Call { stream, tensors, scalars, workspace: Address::NULL };
        self.check_alignment(&call)?;
        // SAFETY: the caller vouches for the tensors, and the new buffer has the packing's size.
        unsafe {
            match self.candidate.solution().packing() {
                Some(_) => self.candidate.solution().pack(&call, buffer.address())?,
                None => stream.copy(buffer.address(), call.tensor(name), packing.bytes)?,
            }
        }
        Ok(Packed { packing, buffer })
    }

    /// Runs on behalf of a user, and logs the command if the environment asks for that.
    ///
    /// # Safety
    /// As for [`Solution::run`](super::Solution::run), but alignment is checked here.
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        if *LOG_COMMANDS {
            // One write, so that the lines of several threads and processes stay whole.
            let line = format!("oxidnn: {}\n", (self.device.notation().command)(self.problem(), call.scalars));
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
        // SAFETY: the caller's promise.
        unsafe { self.run_unlogged(call) }
    }

    /// Runs for the library's own ends.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub unsafe fn run_unlogged(&self, call: &Call) -> Result<()> {
        self.check_alignment(call)?;
        let aligned = self.workspace == 0 || call.workspace.0.is_multiple_of(VECTOR_BYTES);
        require(aligned, "the workspace", "aligned to 16 bytes", format_args!("the address {:#x}", call.workspace.0))?;
        if self.operands.iter().all(|operand| !operand.is_output() || operand.desc.is_empty()) {
            return Ok(());
        }
        // SAFETY: the caller's promise, and the checks above.
        unsafe { self.candidate.solution().run(call) }
    }

    fn check_alignment(&self, call: &Call) -> Result<()> {
        self.operands.iter().filter(|operand| !operand.desc.is_empty()).try_for_each(
            |Operand { name, desc, .. }| {
                let needed = if self.device.is_gpu() { desc.alignment() } else { desc.dtype().size() };
                let Address(address) = call.tensor_or_null(name);
                let expected = format_args!("aligned to {needed} bytes, as it was described to the plan");
                require(address.is_multiple_of(needed), name, expected, format_args!("the address {address:#x}"))
            },
        )
    }

    /// One run's microseconds, rotating through `samples`, which were made for this problem on one stream.
    pub fn time_us(&self, samples: &[&Sample], effort: Effort) -> Result<f64> {
        let stream = samples[0].stream();
        let workspace = Buffer::uninitialized(stream, self.workspace)?;
        let bound = samples.iter().map(|sample| sample.bind(self)).collect::<Result<Vec<_>>>()?;
        let mut turn = 0;
        let mut run = || {
            turn = (turn + 1) % samples.len();
            let call = Call {
                stream,
                tensors: &bound[turn].0,
                scalars: &samples[turn].scalars,
                workspace: workspace.address(),
            };
            // SAFETY: `bind` checked each sample against this plan, and every buffer is freed in this stream's order.
            unsafe { self.run_unlogged(&call) }
        };
        // SAFETY: a run only queues work, on the samples and the workspace, which outlive the timing.
        unsafe { super::time_us(stream, effort, &mut run) }
    }
}
