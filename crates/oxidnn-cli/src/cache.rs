//! `oxidnn tune`, `warm` and `cache`: filling the cache folder, and looking after it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Subcommand;
use oxidnn_core::device::{Device, DeviceName, DeviceOptions};
use oxidnn_core::plan::database::Database;
use oxidnn_core::plan::{Choice, Plan, PlanOptions};
use oxidnn_core::require;
use oxidnn_core::store::{first_loss, write_whole};

use crate::driver::{Step, precompile};
use crate::workload::Sources;
use crate::{Failure, Result, devices, print};

/// Room for some hundred thousand entries.
const LARGEST_EXPORT: u64 = 256 << 20;

#[derive(Subcommand, Default)]
pub enum Action {
    /// Say where the cache is and what it holds (the default)
    #[default]
    Info,
    /// List the tuning database
    List,
    /// Write the tuning database to one file
    Export { file: PathBuf },
    /// Add an exported file's entries to the tuning database
    Import { file: PathBuf },
    /// Delete the compiled kernels and the tuning database
    Clear,
}

fn folder(device: &Device) -> Result<&Path> {
    device.cache_dir().ok_or_else(|| Failure::Run("there is no cache folder: set OXIDNN_CACHE_DIR".into()))
}

/// Compiles what the files need, then calls `prepare` for each step, and prints what it returns.
fn for_each_step(
    sources: &Sources,
    device: Option<DeviceName>,
    afresh: bool,
    prepare: fn(&Step, &Device, &PlanOptions) -> Result<String>,
) -> Result<()> {
    let (workloads, device) = (sources.read(true)?, devices::open(device)?);
    Database::at(folder(&device)?).check_writable()?;
    let (progress, mut passed) = (workloads.progress(), workloads.complete);
    precompile(&device, workloads.jobs(), afresh)?;
    for line in workloads.lines() {
        let outcome = line.job.as_ref().map_err(String::clone).and_then(|job| {
            job.steps.iter().try_for_each(|step| {
                progress.set_message(format!("{} {}", job.label, step.pass));
                let done = prepare(step, &device, &step.plan_options(&job.settings, &device).0);
                progress.inc(1);
                let done = done.map_err(|failure| failure.message().to_owned())?;
                progress.suspend(|| say!("{} {}: {done}", job.label, step.pass));
                Ok(())
            })
        });
        passed &= outcome.inspect_err(|why| progress.suspend(|| line.tell("error", why))).is_ok();
    }
    progress.finish_and_clear();
    first_loss().map_or(Ok(()), |why| Err(Failure::Run(why.into())))?;
    Failure::unless(passed)
}

pub fn tune(sources: &Sources, device: Option<DeviceName>) -> Result<()> {
    for_each_step(sources, device, true, |step, device, options| {
        let ranking = Choice::afresh(&step.case.problem, device, options)?.rank()?;
        Ok(format!("{}, {:.1} us, the fastest of {}", ranking[0].0.candidate().label(), ranking[0].1, ranking.len()))
    })
}

pub fn warm(sources: &Sources, device: Option<DeviceName>) -> Result<()> {
    for_each_step(sources, device, false, |step, device, options| {
        Ok(Plan::new(&step.case.problem, device, options)?.candidate().label())
    })
}

/// The number and the bytes of the files in `folder` and below it.
fn usage(folder: &Path) -> (usize, u64) {
    let entries = folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)));
    let each = entries.map(|(path, metadata)| if metadata.is_dir() { usage(&path) } else { (1, metadata.len()) });
    each.fold((0, 0), |total, (files, bytes)| (total.0 + files, total.1 + bytes))
}

impl Action {
    pub fn run(&self) -> Result<()> {
        let device = Device::open(DeviceName::Cpu, &DeviceOptions::default())?;
        let folder = folder(&device)?;
        let database = Database::at(folder);
        let entries = || {
            let (entries, damaged) = database.entries();
            if damaged > 0 {
                tell!("note: {damaged} damaged entries are left out");
            }
            entries
        };
        match self {
            Self::Info => {
                let (kernels, bytes) = usage(&folder.join("kernels"));
                say!(
                    "{}\n{kernels} compiled kernels, {:.1} MB\n{} tuned problems",
                    folder.display(),
                    bytes as f64 / 1e6,
                    entries().len()
                );
            }
            Self::List => {
                let rows = entries().into_iter().filter_map(|entry| {
                    let (solution, time) = entry.ranking.into_iter().next()?;
                    Some(vec![entry.key.device, solution, format!("{time:.1}"), entry.key.problem])
                });
                say!("{}", print::table(&["device", "solution", ">time us", "problem"], rows));
            }
            Self::Export { file } => {
                let entries = entries();
                write_whole(file, Database::export(&entries).as_bytes()).map_err(Failure::writing(file))?;
                say!("exported {} entries", entries.len());
            }
            Self::Import { file } => {
                let mut text = String::new();
                File::open(file)
                    .and_then(|opened| opened.take(LARGEST_EXPORT + 1).read_to_string(&mut text))
                    .map_err(Failure::reading(file))?;
                let limit = format_args!("at most {LARGEST_EXPORT} bytes long");
                require(text.len() as u64 <= LARGEST_EXPORT, "an export", limit, "a longer one")?;
                say!("imported {} entries", database.import(&text)?);
            }
            // Only our own two folders, since the cache may have been pointed at one that holds other things.
            Self::Clear => {
                for own in ["kernels", "tuning"].map(|name| folder.join(name)).iter().filter(|own| own.exists()) {
                    std::fs::remove_dir_all(own).map_err(Failure::writing(own))?;
                }
            }
        }
        Ok(())
    }
}
