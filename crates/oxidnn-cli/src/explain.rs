//! `oxidnn explain`.

use oxidnn_core::device::{Device, Stream};
use oxidnn_core::gpu::load_kernels;
use oxidnn_core::plan::{Candidate, Candidates, Case, Decline, Effort, Plan};

use crate::driver::Job;
use crate::{Result, devices, print};

/// With `--tune`, what is estimated to be this many times slower than the best is still not timed.
const MAX_SLOWDOWN: f64 = 5.0;

pub fn run(job: &Job, device: devices::DeviceFlags) -> Result<()> {
    let open = if job.settings.plan.tune { devices::open } else { devices::open_for_planning };
    let device = open(device.with_device(job.settings.device))?;
    say!("{}", job.command);
    for step in &job.steps {
        let Candidates { offered: candidates, mut declines, .. } = Candidates::of(&*step.case.problem, device.target());
        let times = if job.settings.plan.tune { time_each(&step.case, &device, &candidates)? } else { Vec::new() };
        let row = |(index, candidate): (usize, &Candidate)| {
            let solution = candidate.solution();
            let time = times.get(index).map_or(String::new(), |time| format!("{time:.1}"));
            vec![
                candidate.label(),
                candidate.id.to_string(),
                format!("{:.1}", candidate.estimate_us),
                solution.workspace().to_string(),
                time,
            ]
        };
        let headings = [
            "solver:configuration",
            ">id",
            ">estimate us",
            ">workspace",
            if times.is_empty() { "" } else { ">measured us" },
        ];
        say!(
            "\n{}, best estimate first:\n{}",
            step.pass,
            print::table(&headings, candidates.iter().enumerate().map(row))
        );
        declines.sort_by_key(|(_, _, why)| matches!(why, Decline::Device(_)));
        declines.iter().for_each(|(solver, _, why)| say!("{solver} declines: {why}"));
    }
    Ok(())
}

/// The times of the leading `candidates`.
fn time_each(case: &Case, device: &Device, candidates: &[Candidate]) -> Result<Vec<f64>> {
    let limit = candidates.first().map_or(0.0, |best| best.estimate_us * MAX_SLOWDOWN);
    let contenders = || candidates.iter().take_while(|candidate| candidate.estimate_us <= limit);
    let sample = case.sample(&Stream::new(device)?, 0)?;
    load_kernels(device, contenders().flat_map(|candidate| candidate.solution().kernels()))?;
    let time =
        |candidate: &Candidate| Ok(Plan::load(device, candidate.clone())?.time_us(&[&sample], Effort::STANDARD)?);
    contenders().map(time).collect()
}
