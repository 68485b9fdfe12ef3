//! Planning, running, verifying and timing one step.

use std::time::Instant;

use oxidnn_check::{Answers, Reference, Trial, Verdict, kernels_for_checking};
use oxidnn_core::Error;
use oxidnn_core::device::{Device, Stream};
use oxidnn_core::gpu::load_kernels;
use oxidnn_core::plan::{Choice, Effort, Operand, Plan, PlanOptions};
use oxidnn_core::tensor::DType;
use oxidnn_miopen::driver::{Job, Settings, Step, Timing, files};

use super::dumps::Dumps;
use crate::Result;

/// What became of a step.
pub struct Measurement {
    pub timing: Option<Timing>,
    pub verdict: Option<Verdict>,
    /// About the files read.
    pub remarks: Vec<String>,
}

/// Compiles all that `jobs` will need at once, on all cores. Only a missing compiler is an error here: each step
/// reports its own. With `afresh`, they will be tuned whatever the database holds.
pub fn precompile<'a>(device: &Device, jobs: impl IntoIterator<Item = &'a Job>, afresh: bool) -> Result<()> {
    if !device.is_gpu() {
        return Ok(());
    }
    let mut candidates = Vec::new();
    let mut references = Vec::new();
    let mut helpers = Vec::new();
    for (settings, step) in jobs.into_iter().flat_map(|job| job.steps.iter().map(move |step| (&job.settings, step))) {
        let problem = &step.case.problem;
        let choose = if afresh { Choice::afresh } else { Choice::new };
        candidates.extend(
            choose(problem, device, &step.plan_options(settings, device).0).into_iter().flat_map(|it| it.candidates),
        );
        references.extend(problem.gpu_reference().filter(|_| settings.verify));
        helpers.extend(kernels_for_checking(&**problem));
    }
    let own = candidates.iter().flat_map(|candidate| candidate.solution().kernels());
    match load_kernels(device, own.chain(references.iter().flat_map(|reference| reference.kernels())).chain(&helpers)) {
        Err(missing @ Error::Unavailable { .. }) => Err(missing.into()),
        _ => Ok(()),
    }
}

/// Runs the step, and adds its tensors to `dumps` if there are any.
pub fn measure(
    step: &Step,
    settings: &Settings,
    options: &PlanOptions,
    stream: &Stream,
    dumps: Option<&mut Dumps>,
) -> Result<Measurement> {
    let device = stream.device();
    let problem = &step.case.problem;
    device.ensure_room(Operand::total_bytes(&problem.operands()))?;
    let started = Instant::now();
    let plan = Plan::new(problem, device, options)?;
    let planning_us = started.elapsed().as_secs_f64() * 1e6;

    let mut trial = Trial::new(&step.case, stream, settings.seed)?;
    let mut remarks = Vec::new();
    step.data.iter().try_for_each(|(name, make)| trial.write(name, &make()))?;
    for (name, path) in &step.files {
        trial.write(name, &files::read(path)?)?;
        remarks.push(format!("Read data from input file {}", path.display()));
    }
    let answers = settings.verify.then(|| trial.answers(Reference::from_environment())).transpose()?;
    trial.run(&plan, true)?;
    let verdict = answers.as_ref().map(|answers| trial.verify(answers)).transpose()?;
    if let Some(dumps) = dumps {
        dump(step, &plan, &trial, answers.as_ref(), dumps)?;
    }
    drop(answers);

    let effort = match settings.iterations {
        Some(calls) if device.is_gpu() => Effort { calls: calls.min(1000), ..Effort::STANDARD },
        Some(rounds) => Effort { rounds, least_us: 0.0, ..Effort::STANDARD },
        None => Effort::STANDARD,
    };
    let mut timing = None;
    if settings.time {
        let time_us = trial.time_us(&plan, effort, settings.cold)?;
        let wall_us =
            settings.wall.then(|| trial.time_us(&plan, Effort { wall: true, ..effort }, settings.cold)).transpose()?;
        timing = Some(Timing {
            candidate: plan.candidate().clone(),
            time_us,
            wall_us: wall_us.map(|wall| (wall, planning_us)),
        });
    }
    Ok(Measurement { timing, verdict, remarks })
}

/// As MIOpenDriver names them: a result ends in `_gpu` on any device, and its reference in `_cpu` or `_gpu_ref`.
fn dump(step: &Step, plan: &Plan, trial: &Trial, answers: Option<&Answers>, dumps: &mut Dumps) -> Result<()> {
    for operand in plan.operands() {
        let Some(&(name, stem)) = step.dumps.iter().find(|(name, _)| *name == operand.name) else { continue };
        let suffix = if operand.is_output() { "_gpu" } else { "" };
        dumps.stage(&format!("{stem}{suffix}"), &trial.read(name)?)?;

        let Some(answers) = answers.filter(|_| operand.is_output()) else { continue };
        let Some(values) = answers.values(trial.sample().stream(), name)? else {
            tell!("note: only a sample of the reference was computed, so it is not dumped");
            continue;
        };
        let dtype = if operand.desc.dtype().is_float() { DType::F32 } else { operand.desc.dtype() };
        let mut bytes = vec![0; values.len() * dtype.size()];
        bytes.chunks_exact_mut(dtype.size()).zip(values).for_each(|(to, value)| dtype.encode(value, to));
        let suffix = if answers.reference() == Reference::Gpu { "gpu_ref" } else { "cpu" };
        dumps.stage(&format!("{stem}_{suffix}"), &bytes)?;
    }
    Ok(())
}
