//! Turning a chain into a program: a plan for each stage, with the chain's names for its arguments.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use oxidnn_core::cost::Cost;
use oxidnn_core::device::{Address, Buffer, Stream};
use oxidnn_core::plan::{
    self as core, Access, Binder, Call, Operand, Parameter, Place, Program, Scalars, Solution, Step, unknown_name,
};
use oxidnn_core::require;
use oxidnn_ops::engines::activation::PARAMETERS;

use super::stage::Stage;
use super::{Fusion, empty_chain};
use crate::{Args, Device, PlanOptions, Result};

/// A chain as a program.
#[derive(Default)]
pub struct Lowered {
    pub program: Program,
    /// Each stage's plan, and its scalars unless a run changes them.
    pub stages: Vec<(Arc<core::Plan>, Scalars)>,
    /// The tensors that a run is given.
    pub parameters: Vec<Parameter>,
    /// The tensors that the plan holds instead.
    pub constants: Vec<(&'static str, Buffer)>,
    /// The scalars that a run may change.
    pub scalar_names: Vec<&'static str>,
}

/// A stage's plan as a step. It runs as a plan does, so each stage has its line in the command log.
struct PlanStep(Arc<core::Plan>);

impl Solution for PlanStep {
    fn config(&self) -> String {
        self.0.candidate().label()
    }

    fn cost(&self) -> Cost {
        self.0.candidate().solution().cost()
    }

    fn workspace(&self) -> usize {
        self.0.workspace()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.run(call) }
    }
}

/// Numbers the names that occur more than once: `w`, `w.2`, `w.3`.
#[derive(Default)]
struct Names(HashMap<&'static str, usize>);

impl Names {
    fn next(&mut self, name: &'static str) -> &'static str {
        // Operands have static names. These are kept for good, but there are only as many as the longest chain has.
        static NUMBERED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let count = self.0.entry(name).or_default();
        *count += 1;
        if *count == 1 {
            return name;
        }
        let numbered = format!("{name}.{count}");
        let mut known = NUMBERED.lock().unwrap_or_else(PoisonError::into_inner);
        let name = known.get(&*numbered).copied().unwrap_or_else(|| numbered.leak());
        known.insert(name);
        name
    }
}

/// Where a stage's operand comes from.
enum Source {
    /// The caller, in a run or as a constant.
    Caller(Parameter),
    /// The workspace, since it passes between two stages.
    Workspace(Place),
}

/// A stage that is planned, and does not hold its constants yet.
struct Planned {
    plan: Arc<core::Plan>,
    defaults: Scalars,
    /// For each of the plan's operands.
    sources: Vec<Source>,
    /// The operation's name and the chain's for each scalar that the caller may set.
    scalars: Vec<(&'static str, &'static str)>,
}

pub fn lower(device: &Device, fusion: &Fusion, constants: &Args, options: &PlanOptions) -> Result<Lowered> {
    let (_, earlier) = fusion.stages.split_last().ok_or_else(empty_chain)?;
    let mut lowered = Lowered::default();
    // The results between stages ping-pong between two buffers.
    let largest = earlier.iter().map(|stage| stage.output().span_bytes()).max().unwrap_or(0);
    let buffers = Vec::from_iter(earlier.iter().take(2).map(|_| lowered.program.allocate(largest)));
    let mut names = Names::default();
    let mut stages = Vec::new();
    for (index, stage) in fusion.stages.iter().enumerate() {
        let input = index.checked_sub(1).map(|previous| buffers[previous % 2]);
        let output = (index < earlier.len()).then(|| buffers[index % 2]);
        stages.push(Planned::new(device, stage, [input, output], &mut names, constants, options)?);
    }

    let binder = constants_binder(device, &stages, constants)?;
    let binding = binder.bind(&device.stream().0, &constants.tensors, None)?;
    let no_scalars = Scalars::default();
    for stage in stages {
        // SAFETY: the binder checked each constant, and its owner now outlives this stream's work.
        unsafe { lowered.push(stage, constants, &binding.call(&no_scalars))? };
    }
    Ok(lowered)
}

fn is_constant(constants: &Args, parameter: &Parameter) -> bool {
    constants.tensors.iter().any(|(name, _)| *name == parameter.name)
}

/// Checks the names in `constants`, and returns a binder for its tensors.
fn constants_binder(device: &Device, stages: &[Planned], constants: &Args) -> Result<Binder> {
    let parameters = Vec::from_iter(stages.iter().flat_map(Planned::parameters));
    check_names("tensor", &constants.tensors, &Vec::from_iter(parameters.iter().map(|parameter| parameter.name)))?;
    let scalars = stages.iter().flat_map(|stage| &stage.scalars).map(|&(_, name)| name);
    check_names("scalar", &constants.scalars, &Vec::from_iter(scalars))?;

    let held = Vec::from_iter(parameters.into_iter().filter(|parameter| is_constant(constants, parameter)).cloned());
    for Parameter { name, is_output, .. } in &held {
        require(!is_output, "a constant", "an input", format_args!("the output {name}"))?;
    }
    Ok(Binder::new(device.core(), held, 0))
}

/// Fails unless each of the `given` arguments has a `known` name.
pub fn check_names<T>(kind: &str, given: &[(&str, T)], known: &[&str]) -> Result<()> {
    match given.iter().find(|(name, _)| !known.contains(name)) {
        Some((stray, _)) => Err(unknown_name(kind, stray, known.iter().copied())),
        None => Ok(()),
    }
}

impl Planned {
    /// `input` and `output` are where the stage's ends are, unless they are the chain's.
    fn new(
        device: &Device,
        stage: &Stage,
        [input, output]: [Option<Place>; 2],
        names: &mut Names,
        constants: &Args,
        options: &PlanOptions,
    ) -> Result<Self> {
        let mut operation = stage.lower(true)?;
        let operands = operation.key.problem.operands();
        let source = |operand: &Operand| match (stage.outside(operand.name, operand.desc), input, output) {
            (("x", _), Some(place), _) | (("y", _), _, Some(place)) => Source::Workspace(place),
            ((name, desc), ..) => {
                let desc = desc.aligned_to(operand.desc.alignment());
                Source::Caller(Parameter::new(names.next(name), desc, operand.is_output()))
            }
        };
        let sources = Vec::from_iter(operands.iter().map(source));

        // The filter can be packed only if all that goes into the packing is constant.
        let prevents_packing = |(operand, source): (&Operand, &Source)| {
            let is_held = matches!(source, Source::Caller(parameter) if is_constant(constants, parameter));
            matches!(operand.access, Access::Packed | Access::Folded) && !is_held
        };
        if operands.iter().zip(&sources).any(prevents_packing) {
            operation = stage.lower(false)?;
        }
        let plan = Arc::new(core::Plan::new(&operation.key.problem, device.core(), &options.0)?);

        let is_settable = |name: &&str| PARAMETERS.contains(name) || ["epsilon", "eps", "momentum"].contains(name);
        let settable = operation.scalars.iter().map(|(name, _)| name).filter(is_settable);
        let scalars = settable.map(|name| (name, names.next(if name == "eps" { "epsilon" } else { name }))).collect();
        Ok(Self { plan, defaults: operation.scalars, sources, scalars })
    }

    fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.sources.iter().filter_map(|source| match source {
            Source::Caller(parameter) => Some(parameter),
            Source::Workspace(_) => None,
        })
    }
}

impl Lowered {
    /// Appends a stage, and takes its constants: a copy of each, or their packed form.
    ///
    /// # Safety
    /// `held` must hold each tensor of `constants` as the stage describes it, until its stream's work is done.
    unsafe fn push(&mut self, stage: Planned, constants: &Args, held: &Call) -> Result<()> {
        let Planned { plan, mut defaults, sources, scalars } = stage;
        let mut step = Step::new(Arc::new(PlanStep(plan.clone())));
        let folds = plan.operands().iter().any(|operand| operand.access == Access::Folded);
        for (inner, outer) in scalars {
            for &(_, value) in constants.scalars.iter().filter(|(name, _)| *name == outer) {
                defaults.set(inner, value)?;
            }
            // Folding a norm fixes its epsilon.
            if !(folds && inner == "epsilon") {
                step = step.forward_scalar(inner, outer);
                self.scalar_names.push(outer);
            }
        }

        let mut to_pack = Vec::new();
        let mut packed_name = None;
        for (operand, source) in plan.operands().iter().zip(sources) {
            let parameter = match source {
                Source::Caller(parameter) => parameter,
                Source::Workspace(place) => {
                    step = step.tensor(operand.name, place);
                    continue;
                }
            };
            let name = parameter.name;
            match operand.access {
                Access::Folded => {
                    to_pack.push((operand.name, held.tensor(name)));
                    continue;
                }
                Access::Packed => {
                    to_pack.push((operand.name, held.tensor(name)));
                    packed_name = Some(name);
                }
                _ if is_constant(constants, &parameter) => {
                    // SAFETY: the caller's promise.
                    let copy = unsafe { copy_of(held.stream, held.tensor(name), parameter.desc.span_bytes())? };
                    self.constants.push((name, copy));
                }
                _ => self.parameters.push(parameter),
            }
            step = step.tensor(operand.name, Place::operand(name));
        }
        if let Some(name) = packed_name {
            // SAFETY: the stage was planned for packing only because every tensor that packing reads is a constant.
            let packed = unsafe { plan.pack_folding(&Call { tensors: &to_pack, scalars: &defaults, ..*held })? };
            self.constants.push((name, packed.buffer));
        }
        self.program.push(step.scalars(defaults));
        self.stages.push((plan, defaults));
        Ok(())
    }
}

/// # Safety
/// `from` must be readable for `bytes` until the stream's work is done.
unsafe fn copy_of(stream: &Stream, from: Address, bytes: usize) -> Result<Buffer> {
    let copy = Buffer::uninitialized(stream, bytes)?;
    // SAFETY: the caller's promise, and a new buffer of that size.
    unsafe { stream.copy(copy.address(), from, bytes)? };
    Ok(copy)
}
