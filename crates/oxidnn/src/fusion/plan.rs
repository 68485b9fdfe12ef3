//! Planning a chain's stages, and running them.

use std::collections::HashMap;
use std::ffi::c_void;
use std::fmt;

use oxidnn_core::device::{Address, Buffer};
use oxidnn_core::plan::{self as core, Access, Call, Operand};
use oxidnn_core::{invalid, require};
use oxidnn_ops::engines::activation::PARAMETERS;

use super::step::{Source, Step};
use super::{Fusion, empty_chain};
use crate::front_end::{Addresses, RunRaw};
use crate::view::Raw;
use crate::{Args, DType, Device, PackedWeights, PlanOptions, Result, Tensor, TensorDesc, plan};

/// Of each part of the workspace.
const ALIGNMENT: usize = 256;

/// A [`Fusion`] that is ready to run on one device, with any arguments. Any number of threads may run it at once.
pub struct FusionPlan {
    device: Device,
    y: TensorDesc,
    steps: Vec<Step>,
    workspace: usize,
}

#[doc(hidden)]
impl crate::front_end::HostBytes for FusionPlan {
    fn host_bytes(&self) -> usize {
        self.steps.iter().map(|step| step.plan.host_bytes()).sum()
    }
}

/// Numbers the names that occur more than once.
#[derive(Default)]
struct Names(HashMap<&'static str, usize>);

impl Names {
    fn next(&mut self, name: &'static str) -> String {
        match *self.0.entry(name).and_modify(|count| *count += 1).or_insert(1) {
            1 => name.into(),
            count => format!("{name}.{count}"),
        }
    }
}

fn refuse_strays<'a>(what: &str, mut given: impl Iterator<Item = &'a str>, known: &[&str]) -> Result<()> {
    let stray = given.find(|name| !known.contains(name));
    stray.map_or(Ok(()), |stray| Err(invalid(what, format_args!("one of {}", known.join(", ")), stray)))
}

impl FusionPlan {
    /// Chooses a solver for each stage, and compiles its kernels unless they are in the cache.
    pub fn new(device: &Device, fusion: &Fusion, options: &PlanOptions) -> Result<Self> {
        Self::with_constants(device, fusion, Args::new(), options)
    }

    /// Likewise, and keeps a copy of the inputs in `constants`, which runs then leave out. Its scalars become defaults.
    ///
    /// If they include a convolution's filter, and its bias and all four tensors of a batch norm that follows, the filter
    /// is packed and the norm is folded here. Epsilon is then fixed too.
    pub fn with_constants(device: &Device, fusion: &Fusion, constants: Args, options: &PlanOptions) -> Result<Self> {
        let (_, earlier) = fusion.stages.split_last().ok_or_else(empty_chain)?;
        // Stages write their results to two places by turns.
        let largest =
            earlier.iter().map(|stage| stage.output().span_bytes()).max().unwrap_or(0).next_multiple_of(ALIGNMENT);
        let mut names = Names::default();
        let mut steps = Vec::new();
        for (index, stage) in fusion.stages.iter().enumerate() {
            let mut operation = stage.lower(true)?;
            let mut source = |operand: &Operand| match stage.outside(operand.name, operand.desc) {
                ("x", _) if index > 0 => Source::Between((index - 1) % 2 * largest),
                ("y", _) if index < earlier.len() => Source::Between(index % 2 * largest),
                (name, desc) => Source::Argument(names.next(name), desc),
            };
            let operands = operation.key.problem.operands();
            let sources: Vec<_> = operands.iter().map(&mut source).collect();
            let varies = |(operand, source): (&Operand, &Source)| {
                let is_constant =
                    matches!(source, Source::Argument(name, _) if constants.tensors.iter().any(|it| it.0 == name));
                matches!(operand.access, Access::Packed | Access::Folded) && !is_constant
            };
            if operands.iter().zip(&sources).any(varies) {
                operation = stage.lower(false)?;
            }
            let plan = core::Plan::new(&operation.key.problem, device.core(), &options.0)?;
            let open = operation
                .scalars
                .iter()
                .filter(|it| PARAMETERS.contains(&it.0) || ["epsilon", "momentum"].contains(&it.0));
            let scalars = open.map(|(name, _)| (name, names.next(name))).collect();
            let tensors = plan.operands().iter().copied().zip(sources).collect();
            steps.push(Step { plan, defaults: operation.scalars, tensors, scalars });
        }

        // The stages' own scratch memory comes first.
        let own = steps.iter().map(|step| step.plan.workspace()).max().unwrap_or(0);
        let start = if earlier.is_empty() { own } else { own.next_multiple_of(ALIGNMENT) };
        for (_, source) in steps.iter_mut().flat_map(|step| &mut step.tensors) {
            if let Source::Between(offset) = source {
                *offset += start;
            }
        }
        let workspace = start + earlier.len().min(2) * largest;
        let limit = options.0.workspace_limit.unwrap_or(usize::MAX);
        require(
            workspace <= limit,
            "the workspace limit",
            format_args!("at least the {workspace} bytes of this chain"),
            limit,
        )?;

        let mut plan = Self { device: device.clone(), y: *fusion.output_desc(), steps, workspace };
        plan.check_names(&constants)?;
        plan.steps.iter_mut().try_for_each(|step| step.hold(device, &constants))?;
        Ok(plan)
    }

    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether the whole chain is one stage, so that no result between its ops goes to memory.
    pub fn is_fused(&self) -> bool {
        self.steps.len() == 1
    }

    /// What `y` is.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.y
    }

    /// The name and the description of each tensor that a run only reads.
    pub fn inputs(&self) -> Vec<(&str, TensorDesc)> {
        self.tensors(false)
    }

    /// The name and the description of each tensor that a run writes.
    pub fn outputs(&self) -> Vec<(&str, TensorDesc)> {
        self.tensors(true)
    }

    fn tensors(&self, outputs: bool) -> Vec<(&str, TensorDesc)> {
        let wanted = self.steps.iter().flat_map(|step| &step.tensors).filter(|it| it.0.is_output() == outputs);
        let arguments = wanted.filter_map(|(operand, source)| match source {
            Source::Argument(name, desc) => Some((&**name, desc.aligned_to(operand.desc.alignment()))),
            _ => None,
        });
        arguments.collect()
    }

    /// The scratch memory that a run needs. A sequence needs some, and so does a norm that is folded on each run.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace
    }

    /// Checks the arguments of every stage, then runs. If a check fails, nothing is written.
    pub fn run(&self, args: Args) -> Result<()> {
        let device = &self.device;
        let stream = args.stream_on(&self.device)?;
        self.check_names(&args)?;
        let own = (args.workspace.is_none() && self.workspace > 0)
            .then(|| Buffer::uninitialized(stream, self.workspace))
            .transpose()?;
        let desc = TensorDesc::new(DType::U8, &[self.workspace])?;
        let address = own.as_ref().map_or(Address::NULL, Buffer::address);
        let scratch =
            args.workspace.filter(|_| self.workspace > 0).unwrap_or(Raw { device, desc, address, owner: own.as_ref() });
        plan::check_workspace(device, &scratch, self.workspace)?;
        require(
            scratch.address.0.is_multiple_of(16),
            plan::WORKSPACE,
            "aligned to 16 bytes",
            scratch.desc.alignment(),
        )?;

        let routed = self.steps.iter().map(|step| step.route(&args, scratch)).collect::<Result<Vec<_>>>()?;
        self.steps.iter().zip(routed).try_for_each(|(step, args)| plan::run(device, &step.plan, &step.defaults, args))
    }

    /// Runs with a new tensor as `y`, and returns it.
    pub fn evaluate(&self, args: Args) -> Result<Tensor> {
        let mut y = Tensor::for_result(&self.device, &self.y)?;
        self.run(args.output("y", &mut y))?;
        Ok(y)
    }

    fn check_names(&self, args: &Args) -> Result<()> {
        let tensors: Vec<_> = self.steps.iter().flat_map(Step::arguments).collect();
        refuse_strays("a tensor's name", args.tensors.iter().map(|it| it.0), &tensors)?;
        self.check_scalar_names(args)
    }

    fn check_scalar_names(&self, args: &Args) -> Result<()> {
        let scalars: Vec<_> = self.steps.iter().flat_map(|step| &step.scalars).map(|(_, name)| &**name).collect();
        refuse_strays("a scalar's name", args.scalars.iter().map(|it| it.0), &scalars)
    }
}

#[doc(hidden)]
impl RunRaw for FusionPlan {
    unsafe fn run_raw(&self, args: &Args, tensors: &[*mut c_void], workspace: *mut c_void) -> Result<()> {
        let stream = args.raw_stream(&self.device)?;
        let workspace = Address::from(workspace);
        if !args.scalars.is_empty() {
            self.check_scalar_names(args)?;
        }
        let given = self.steps.iter().flat_map(|step| &step.tensors).filter(|it| matches!(it.1, Source::Argument(..)));
        let mut addresses = Addresses::new(tensors, given.map(|it| &it.0))?;
        for step in &self.steps {
            let mut tensors = Vec::with_capacity(step.tensors.len());
            for (operand, source) in &step.tensors {
                let address = match source {
                    Source::Argument(..) => addresses.next(operand),
                    Source::Between(offset) => workspace.plus(*offset),
                    Source::Constant(buffer) | Source::Packed(PackedWeights(core::Packed { buffer, .. })) => {
                        buffer.before_read(stream).map(|()| buffer.address())?
                    }
                };
                tensors.push((operand.name, address));
            }
            let mut scalars = step.defaults;
            step.own_scalars(args).try_for_each(|(name, value)| scalars.set(name, value))?;
            // SAFETY: the caller's promise, and our own constants, which now outlive this stream's work.
            unsafe { step.plan.run(&Call { stream, tensors: &tensors, scalars: &scalars, workspace })? };
        }
        Ok(())
    }
}

/// One driver line for each stage.
impl fmt::Display for FusionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |step: &Step| plan::driver_line(&step.plan, &step.defaults);
        f.write_str(&self.steps.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}

impl fmt::Debug for FusionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
