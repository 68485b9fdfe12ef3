//! Running one driver command line.

mod dumps;
mod measure;

use oxidnn_core::device::Stream;
pub use oxidnn_miopen::driver::{Job, Step, Switches};

pub use measure::{Measurement, measure, precompile};

use self::dumps::Dumps;
use crate::{Failure, Result, devices};

/// `oxidnn BASE FLAGS`, with MIOpenDriver's output.
pub fn run(words: &[String], job: &Job, device: devices::DeviceFlags) -> Result<()> {
    let device = devices::open(device.with_device(job.settings.device))?;
    let stream = Stream::new(&device)?;
    say!("MIOpenDriver {}", words.join(" "));
    say!("PRNG seed: {}", job.settings.seed);
    job.opening_line.iter().for_each(|line| say!("{line}"));
    precompile(&device, [job], false)?;

    let mut passed = true;
    let mut every_step_ran = true;
    let mut dumps = Dumps::default();
    for step in &job.steps {
        if job.settings.lists_solutions {
            step.lines.solutions(&step.solutions(&device)).iter().for_each(|line| say!("{line}"));
        }
        let (options, warning) = step.plan_options(&job.settings, &device);
        warning.iter().for_each(|warning| say!("Warning: {warning}"));
        match measure(step, &job.settings, &options, &stream, job.settings.dump.then_some(&mut dumps)) {
            Ok(measurement) => {
                measurement.remarks.iter().for_each(|remark| say!("{remark}"));
                measurement.timing.iter().flat_map(|timing| step.lines.timing(timing)).for_each(|line| say!("{line}"));
                if let Some(verdict) = &measurement.verdict {
                    say!("{}", step.lines.verdict(verdict));
                    verdict.fault.iter().for_each(|fault| tell!("{fault}"));
                    verdict.sampled.iter().for_each(|count| {
                        tell!("note: the reference is slow here, so a sample of {count} elements was compared")
                    });
                    passed &= verdict.fault.is_none();
                }
            }
            Err(Failure::Run(message)) => {
                say!("Run{}GPU() FAILED, rc = 0x1", if step.pass == "forward" { "Forward" } else { "Backward" });
                tell!("error: {message}");
                every_step_ran = false;
            }
            Err(usage) => return Err(usage),
        }
    }
    if every_step_ran {
        let inputs = Vec::from_iter(job.steps.iter().flat_map(|step| &step.files).map(|(_, path)| path.as_path()));
        dumps.commit(&inputs, passed)?.iter().for_each(|path| say!("Wrote output to file {path}"));
    }
    job.closing_line.iter().for_each(|line| say!("{line}"));
    Failure::unless(passed && every_step_ran)
}
