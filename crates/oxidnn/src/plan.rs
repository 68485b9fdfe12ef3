//! Plans, and the checks that make running one safe.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use oxidnn_core::device::{Address, Buffer};
use oxidnn_core::plan::{self as core, Access, Call, Operand, Scalars};
use oxidnn_core::{invalid, require};

use crate::args::Argument;
use crate::device::microseconds;
use crate::operation::described;
use crate::view::Raw;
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
        let weights = weights.into().0;
        let stream = &self.device.stream().0;
        let constant = self.core.operands().iter().find(|operand| operand.access == Access::Packed);
        check_tensor(
            &self.device,
            constant.ok_or_else(|| invalid("the operation", "one with constant weights", self))?,
            &weights,
        )?;
        weights.owner.iter().try_for_each(|buffer| buffer.before_read(stream))?;
        // SAFETY: the view is that operand, on this device, and its owner now outlives the work on this stream.
        unsafe { self.core.pack(stream, weights.address) }.map(PackedWeights)
    }

    /// Whether runs of this plan can take `weights`.
    pub fn accepts(&self, weights: &PackedWeights) -> bool {
        let same_form = self.core.packing().is_some_and(|(_, packing)| *packing == weights.0.packing);
        same_form && self.device.check_owns("", weights.0.buffer.device()).is_ok()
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
        write!(f, "{} on {}", self.0.packing.format, self.0.buffer.device().name())
    }
}

fn check_tensor(device: &Device, Operand { name, desc, .. }: &Operand, tensor: &Raw) -> Result<()> {
    device.check_owns(name, tensor.device.core())?;
    require(desc.same_elements(&tensor.desc), name, desc, tensor.desc)
}

/// Memory that a run touches.
struct Use<'a> {
    name: &'static str,
    bytes: Range<usize>,
    written: bool,
    owner: Option<&'a Buffer>,
}

impl<'a> Use<'a> {
    fn of(name: &'static str, tensor: &Raw<'a>, written: bool) -> Self {
        Self {
            name,
            bytes: tensor.address.0..tensor.address.0.saturating_add(tensor.desc.span_bytes()),
            written,
            owner: tensor.owner,
        }
    }
}

fn bind<'a>(device: &Device, plan: &core::Plan, operand: &Operand, args: &Args<'a>) -> Result<Use<'a>> {
    let (name, mut given) = (operand.name, args.tensors.iter().filter(|(name, _)| *name == operand.name));
    let how = match operand.access {
        Access::Read => "given once, as an input",
        Access::Packed => "given once, as packed weights",
        _ => "given once, as an output",
    };
    match (given.next().map(|(_, argument)| argument), given.next()) {
        (None, _) => Err(invalid(name, how, "nothing")),
        (_, Some(_)) => Err(invalid(name, how, "it twice")),
        (Some(Argument::Input(tensor)), _) if operand.access == Access::Read => {
            check_tensor(device, operand, tensor).map(|()| Use::of(name, tensor, false))
        }
        (Some(Argument::Output(tensor)), _) if operand.is_output() => {
            check_tensor(device, operand, tensor).map(|()| Use::of(name, tensor, true))
        }
        (Some(Argument::Packed(PackedWeights(core::Packed { packing, buffer }))), _)
            if operand.access == Access::Packed =>
        {
            device.check_owns(name, buffer.device())?;
            plan.packing()
                .iter()
                .try_for_each(|(_, ours)| require(ours == packing, name, &ours.format, &packing.format))?;
            Ok(Use {
                name,
                bytes: buffer.address().0..buffer.address().0 + buffer.bytes(),
                written: false,
                owner: Some(buffer),
            })
        }
        _ => Err(invalid(name, how, "another kind of argument")),
    }
}

pub(crate) const WORKSPACE: &str = "the workspace";

pub(crate) fn check_workspace(device: &Device, Raw { device: owner, desc, .. }: &Raw, bytes: usize) -> Result<()> {
    device.check_owns(WORKSPACE, owner.core())?;
    let fits = desc.bytes() >= bytes && desc.bytes() == desc.span_bytes() && !desc.may_overlap_itself();
    require(fits, WORKSPACE, format_args!("a packed tensor of at least {bytes} bytes"), desc)
}

pub(crate) fn run(device: &Device, plan: &core::Plan, defaults: &Scalars, args: Args) -> Result<()> {
    let stream = args.stream_on(device)?;
    let operands = plan.operands();
    if let Some((stray, _)) = args.tensors.iter().find(|(name, _)| operands.iter().all(|operand| operand.name != *name))
    {
        let names: Vec<_> = operands.iter().map(|operand| operand.name).collect();
        return Err(invalid("a tensor's name", format_args!("one of {}", names.join(", ")), stray));
    }
    let scalars = args.scalars_over(defaults)?;

    let bound = operands.iter().filter(|operand| operand.access != Access::Folded);
    let mut uses = bound.map(|operand| bind(device, plan, operand, &args)).collect::<Result<Vec<_>>>()?;
    let tensors: Vec<_> = uses.iter().map(|used| (used.name, Address(used.bytes.start))).collect();
    let scratch = args.workspace.filter(|_| plan.workspace() > 0);
    if let Some(scratch) = &scratch {
        check_workspace(device, scratch, plan.workspace())?;
        uses.push(Use::of(WORKSPACE, scratch, true));
    }
    for written in uses.iter().filter(|used| used.written) {
        let overlaps = |other: &&Use| {
            other.name != written.name
                && other.bytes.start.max(written.bytes.start) < other.bytes.end.min(written.bytes.end)
        };
        if let Some(other) = uses.iter().find(overlaps) {
            return Err(invalid(
                written.name,
                "apart from every other argument",
                format_args!("an overlap with {}", other.name),
            ));
        }
    }

    let own_scratch = (scratch.is_none() && plan.workspace() > 0)
        .then(|| Buffer::uninitialized(stream, plan.workspace()))
        .transpose()?;
    let workspace =
        scratch.map(|given| given.address).or(own_scratch.as_ref().map(Buffer::address)).unwrap_or(Address::NULL);
    for (buffer, written) in uses.iter().filter_map(|used| Some((used.owner?, used.written))) {
        if written { buffer.before_write(stream) } else { buffer.before_read(stream) }?;
    }
    // SAFETY: every operand was checked against the plan, on its device, and nothing written overlaps anything. Our own
    // buffers now outlive this stream's work; host slices are used before this returns; raw views are the caller's promise.
    unsafe { plan.run(&Call { stream, tensors: &tensors, scalars: &scalars, workspace }) }
}
