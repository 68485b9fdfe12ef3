//! Planning a chain's stages, and routing a run's arguments to them.

use std::collections::HashMap;
use std::ffi::c_void;
use std::fmt;

use oxidnn_core::device::{Address, Buffer};
use oxidnn_core::plan::{self as core, Access, Call, Operand, Scalars};
use oxidnn_core::{invalid, require};
use oxidnn_ops::activation::PARAMETERS;

use super::{Fusion, empty_chain};
use crate::args::Argument;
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

/// One stage, planned.
struct Step {
    plan: core::Plan,
    defaults: Scalars,
    tensors: Vec<(Operand, Source)>,
    /// What the operation calls each scalar that a run may change, and what the chain does.
    scalars: Vec<(&'static str, String)>,
}

/// Where an operand comes from.
enum Source {
    /// A run's argument of this name and description.
    Argument(String, TensorDesc),
    /// The plan's own copy.
    Constant(Buffer),
    Packed(PackedWeights),
    /// This far into the workspace.
    Between(usize),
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

/// The one tensor in `args` that is called `name`, checked against `desc`, and described as the operand is.
fn find<'a>(device: &Device, args: &Args<'a>, operand: &Operand, name: &str, desc: &TensorDesc) -> Result<Raw<'a>> {
    let how = if operand.is_output() { "given once, as an output" } else { "given once, as an input" };
    let mut given = args.tensors.iter().filter(|(known, _)| *known == name).map(|&(_, argument)| argument);
    let tensor = match (given.next(), given.next()) {
        (None, _) => return Err(invalid(name, how, "nothing")),
        (_, Some(_)) => return Err(invalid(name, how, "it twice")),
        (Some(Argument::Input(tensor)), _) if !operand.is_output() => tensor,
        (Some(Argument::Output(tensor)), _) if operand.is_output() => tensor,
        _ => return Err(invalid(name, how, "another kind of argument")),
    };
    device.check_owns(name, tensor.device.core())?;
    require(desc.same_elements(&tensor.desc), name, desc, tensor.desc)?;
    let aligned = !device.is_gpu() || desc.is_empty() || tensor.address.0.is_multiple_of(operand.desc.alignment());
    require(aligned, name, format_args!("aligned to {} bytes", operand.desc.alignment()), tensor.desc.alignment())?;
    Ok(Raw { desc: operand.desc, ..tensor })
}

fn refuse_strays<'a>(what: &str, mut given: impl Iterator<Item = &'a str>, known: &[&str]) -> Result<()> {
    let stray = given.find(|name| !known.contains(name));
    stray.map_or(Ok(()), |stray| Err(invalid(what, format_args!("one of {}", known.join(", ")), stray)))
}

impl Step {
    /// Takes over the tensors and the scalars that `constants` has for it.
    fn hold(&mut self, device: &Device, constants: &Args) -> Result<()> {
        for (inner, outer) in &self.scalars {
            let mut given = constants.scalars.iter().filter(|(name, _)| name == outer);
            given.try_for_each(|&(_, value)| self.defaults.set(inner, value))?;
        }
        let (stream, mut packing) = (&device.stream().0, Vec::new());
        for (operand, source) in &mut self.tensors {
            let Source::Argument(name, desc) = source else { continue };
            if constants.tensors.iter().all(|(known, _)| known != name) {
                continue;
            }
            require(!operand.is_output(), "a constant", "an input", &name)?;
            let tensor = find(device, constants, operand, name, desc)?;
            tensor.owner.iter().try_for_each(|buffer| buffer.before_read(stream))?;
            if operand.access == Access::Read {
                let copy = Buffer::uninitialized(stream, desc.span_bytes())?;
                // SAFETY: the view's span, whose owner outlives this stream's work, and a new buffer of that size.
                unsafe { stream.copy(copy.address(), tensor.address, desc.span_bytes())? };
                *source = Source::Constant(copy);
            } else {
                packing.push((operand.name, tensor.address));
            }
        }
        if self.tensors.iter().any(|(operand, _)| operand.access == Access::Folded) {
            self.tensors.retain(|(operand, _)| operand.access != Access::Folded);
            self.scalars.retain(|&(name, _)| name != "epsilon");
        }
        if let Some((_, source)) = self.tensors.iter_mut().find(|(operand, _)| operand.access == Access::Packed) {
            // SAFETY: the stage was planned for packing only because `constants` names every tensor that packing reads.
            // Each was checked above, and its owner outlives this stream's work.
            *source =
                Source::Packed(PackedWeights(unsafe { self.plan.pack_folding(stream, &packing, &self.defaults)? }));
        }
        Ok(())
    }

    fn arguments(&self) -> impl Iterator<Item = &str> {
        self.tensors
            .iter()
            .filter_map(|(_, source)| if let Source::Argument(name, _) = source { Some(&**name) } else { None })
    }

    /// Those of the chain's scalars that are the operation's, under its own names.
    fn own_scalars(&self, args: &Args) -> impl Iterator<Item = (&'static str, core::Scalar)> {
        let inner = |name| self.scalars.iter().find(|(_, outer)| outer == name).map(|&(inner, _)| inner);
        args.scalars.iter().filter_map(move |&(name, value)| Some((inner(name)?, value)))
    }

    /// The operation's own arguments, out of the chain's.
    fn route<'a>(&'a self, args: &Args<'a>, scratch: Raw<'a>) -> Result<Args<'a>> {
        let tensor = |(operand, source): &'a (Operand, Source)| {
            let (name, desc) = (operand.name, operand.desc);
            let tensor = match source {
                Source::Argument(name, desc) => find(scratch.device, args, operand, name, desc)?,
                Source::Constant(copy) => Raw { desc, address: copy.address(), owner: Some(copy), ..scratch },
                Source::Packed(weights) => return Ok((name, Argument::Packed(weights))),
                Source::Between(offset) => Raw { desc, address: scratch.address.plus(*offset), ..scratch },
            };
            Ok((name, if operand.is_output() { Argument::Output(tensor) } else { Argument::Input(tensor) }))
        };
        Ok(Args {
            tensors: self.tensors.iter().map(tensor).collect::<Result<_>>()?,
            scalars: self.own_scalars(args).collect(),
            workspace: Some(Raw { desc: TensorDesc::new(DType::U8, &[self.plan.workspace()])?, ..scratch }),
            stream: args.stream,
        })
    }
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
        let (mut names, mut steps) = (Names::default(), Vec::new());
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
        let (device, stream) = (&self.device, &args.stream.unwrap_or(self.device.stream()).0);
        device.check_owns("the stream", stream.device())?;
        self.check_names(&args)?;
        let own = (args.workspace.is_none() && self.workspace > 0)
            .then(|| Buffer::uninitialized(stream, self.workspace))
            .transpose()?;
        let (desc, address) =
            (TensorDesc::new(DType::U8, &[self.workspace])?, own.as_ref().map_or(Address::NULL, Buffer::address));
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

    /// Runs on bare addresses.
    ///
    /// # Safety
    /// As for [`Plan::run_raw`](crate::Plan::run_raw), with this plan's [`inputs`](Self::inputs) and
    /// [`outputs`](Self::outputs).
    pub unsafe fn run_raw(&self, args: &Args, tensors: &[*mut c_void], workspace: *mut c_void) -> Result<()> {
        let (stream, workspace) = (args.raw_stream(&self.device)?, Address::from(workspace));
        if !args.scalars.is_empty() {
            self.check_scalar_names(args)?;
        }
        let given = self.steps.iter().flat_map(|step| &step.tensors).filter(|it| matches!(it.1, Source::Argument(..)));
        let mut addresses = plan::Addresses::new(tensors, given.map(|it| &it.0))?;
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

/// One driver line for each stage.
impl fmt::Display for FusionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |Step { plan, defaults, .. }: &Step| {
            format!("MIOpenDriver {} --solution {}", plan.problem().command(defaults), plan.candidate().label())
        };
        f.write_str(&self.steps.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}

impl fmt::Debug for FusionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
