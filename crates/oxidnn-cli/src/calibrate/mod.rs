//! `oxidnn calibrate`: fitting the cost table to the GPU at hand.

mod measure;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use oxidnn_core::cost::{self, CostTable, Measurement};
use oxidnn_core::device::Target;
use oxidnn_core::plan::Candidates;
use oxidnn_core::plan::database::{Database, Entry};
use oxidnn_core::require;

use crate::cache::{EXPORT, read_export};
use crate::driver::Switches;
use crate::output::Format;
use crate::{Failure, Result, bases, devices};

const TABLE_HEADING: &str = "# oxidnn's prices for";
const TABLE: Format = Format { name: "a cost table", recognises: |text| text.starts_with(TABLE_HEADING) };

#[derive(Args)]
pub struct Settings {
    /// Time the lines of these logs or workload files, in place of typical layers
    #[arg(value_name = "FILE")]
    workloads: Vec<PathBuf>,
    /// Stop timing after about this long
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    seconds: u64,
    /// Also write the timings to this file, as a tuning export
    #[arg(long, value_name = "FILE")]
    timings: Option<PathBuf>,
    /// Time nothing, and fit to the timings in this tuning export
    #[arg(long, value_name = "FILE", conflicts_with_all = ["seconds", "timings", "workloads"])]
    from: Option<PathBuf>,
    /// Write the table to this file, and leave the cache alone
    #[arg(long, value_name = "FILE")]
    table: Option<PathBuf>,
}

impl Settings {
    pub fn run(&self, device: devices::DeviceFlags) -> Result<()> {
        let is_offline = self.from.is_some() && device.bare_target().is_some();
        let device = if is_offline { devices::open_for_planning(device)? } else { devices::open(device)? };
        require(device.is_gpu(), "the device to calibrate", "a GPU", device.name())?;
        // Better to fail now than after a minute's work.
        self.timings.iter().try_for_each(|file| EXPORT.check(file).map(drop))?;
        match &self.table {
            Some(file) => drop(TABLE.check(file)?),
            None => Database::at(crate::cache::folder(&device)?).check_writable()?,
        }

        let time = |cases| measure::time_solutions(cases, &device, Duration::from_secs(self.seconds));
        let timings = match &self.from {
            Some(file) => read_export(file)?,
            None if self.workloads.is_empty() => time(measure::built_in_cases()?)?,
            None => time(measure::cases_in(&self.workloads)?)?,
        };
        if let Some(file) = &self.timings {
            EXPORT.write(file, &Database::export(&timings))?;
        }
        let table = fit(device.target(), &timings, is_offline)?;
        match &self.table {
            Some(file) => TABLE.write(file, &format!("{TABLE_HEADING} {}\n{table}", device.target().kind())),
            None => {
                table.store(&device)?;
                say!("Plans on this kind of GPU now use the new table. `oxidnn cache clear` removes it.");
                Ok(())
            }
        }
    }
}

/// Fits the target's table, and prints how well the old one and the new one explain the timings. With `any_model`,
/// timings count if their GPU differs from the target only in its product name.
fn fit(target: &Target, timings: &[Entry], any_model: bool) -> Result<CostTable> {
    let kind = target.kind();
    // A kind is the model, a comma, and all that the solvers' counts depend on.
    let without_model = |kind: &str| kind.rsplit(", ").next().map(str::to_owned);
    let is_relevant = |other: &str| other == kind || any_model && without_model(other) == without_model(&kind);
    let mut problems = Vec::new();
    for entry in timings.iter().filter(|entry| is_relevant(&entry.key.device)) {
        problems.extend(measurements(target, entry)?);
    }
    if problems.is_empty() {
        let kinds = BTreeSet::from_iter(timings.iter().map(|entry| &entry.key.device));
        return Err(Failure::Run(format!("there are no timings for {kind}; the devices with timings are {kinds:?}")));
    }
    let table = cost::fit(target.costs(), &problems);
    say!("{} solutions of {} problems", problems.iter().map(Vec::len).sum::<usize>(), problems.len());
    for (when, table) in [("before", target.costs()), ("after", &table)] {
        let [error, regret] = cost::typical_error(table, &problems).map(|share| 100.0 * share);
        say!(
            "{when:>6}: estimates are {error:.1}% off, and the best estimate runs {regret:.1}% slower than the fastest"
        );
    }
    Ok(table)
}

/// The counts of each of an entry's solutions that is still on offer, with its time.
fn measurements(target: &Target, entry: &Entry) -> Result<Option<Vec<Measurement>>> {
    let words = Vec::from_iter(entry.key.problem.split(' ').map(str::to_owned));
    let job = bases::parse(&words, Switches::default())?;
    let Some(step) =
        job.steps.iter().find(|step| (oxidnn_miopen::NOTATION.tuning_key)(&*step.case.problem) == entry.key.problem)
    else {
        return Ok(None);
    };
    let candidates = Candidates::of(&*step.case.problem, target).offered;
    let measurement = |(label, microseconds): &(String, f64)| {
        let candidate = candidates.iter().find(|candidate| candidate.label() == *label)?;
        Some(Measurement { cost: candidate.solution().cost(), microseconds: *microseconds })
    };
    let timed = entry.ranking.iter().filter(|(_, microseconds)| *microseconds > 0.0);
    Ok(Some(Vec::from_iter(timed.filter_map(measurement))).filter(|solutions| !solutions.is_empty()))
}
