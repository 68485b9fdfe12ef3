//! `oxidnn tune`, `warm` and `cache`: filling the cache folder, and looking after it.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use clap::Subcommand;
use oxidnn_backends::KERNEL_FOLDER_PREFIXES;
use oxidnn_core::device::Device;
use oxidnn_core::plan::database::{Database, Entry};
use oxidnn_core::plan::{Choice, Plan, PlanOptions};
use oxidnn_core::require;
use oxidnn_core::store::{self, first_loss};

use crate::driver::{Step, precompile};
use crate::output::Format;
use crate::workload::Sources;
use crate::{Failure, Result, devices, print, text};

/// Room for some hundred thousand entries.
const LARGEST_EXPORT: u64 = 256 << 20;

pub const EXPORT: Format = Format { name: "a tuning export", recognises: Database::is_export };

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
    /// Delete the compiled kernels, the tuning database and the calibration, and nothing else in their folder
    Clear,
}

pub fn folder(device: &Device) -> Result<&Path> {
    device.cache_dir().ok_or_else(|| Failure::Run("there is no cache folder: set OXIDNN_CACHE_DIR".into()))
}

/// Compiles what the files need, then calls `prepare` for each step, and prints what it returns.
fn for_each_step(
    sources: &Sources,
    open: impl FnOnce() -> Result<Device>,
    afresh: bool,
    prepare: impl Fn(&Step, &Device, &PlanOptions) -> Result<String>,
) -> Result<()> {
    let workloads = sources.read(true)?;
    let device = open()?;
    Database::at(folder(&device)?).check_writable()?;
    let progress = workloads.progress();
    let mut passed = workloads.complete;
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

pub fn tune(sources: &Sources, device: devices::DeviceFlags) -> Result<()> {
    for_each_step(
        sources,
        || devices::open(device),
        true,
        |step, device, options| {
            let ranking = Choice::afresh(&step.case.problem, device, options)?.rank()?;
            Ok(format!(
                "{}, {:.1} us, the fastest of {}",
                ranking[0].0.candidate().label(),
                ranking[0].1,
                ranking.len()
            ))
        },
    )
}

pub fn warm(sources: &Sources, device: devices::DeviceFlags) -> Result<()> {
    // Without a GPU, the candidates of tuning are compiled, but cannot be timed.
    let can_time = device.bare_target().is_none();
    for_each_step(
        sources,
        || devices::open_for_planning(device),
        false,
        |step, device, options| {
            let options = PlanOptions { tune: options.tune && can_time, ..options.clone() };
            Ok(Plan::new(&step.case.problem, device, &options)?.candidate().label())
        },
    )
}

impl Action {
    pub fn run(&self) -> Result<()> {
        let device = Device::cpu(&devices::options())?;
        let folder = folder(&device)?;
        match self {
            Self::Info => {
                let (kernels, bytes) =
                    store::kernel_usage(folder, KERNEL_FOLDER_PREFIXES).map_err(Failure::reading(folder))?;
                let (entries, _) = sound_entries(folder)?;
                say!("{}", folder.display());
                say!("{kernels} compiled kernels, {:.1} MB", bytes as f64 / 1e6);
                say!("{} tuned problems", entries.len());
            }
            Self::List => {
                let rows = sound_entries(folder)?.0.into_iter().filter_map(|entry| {
                    let (solution, time) = entry.ranking.into_iter().next()?;
                    Some(vec![entry.key.device, solution, format!("{time:.1}"), entry.key.problem])
                });
                say!("{}", print::table(&["device", "solution", ">time us", "problem"], rows));
            }
            Self::Export { file } => say!("exported {} entries", export(folder, file)?),
            Self::Import { file } => say!("imported {} entries", import(folder, file)?),
            Self::Clear => store::clear(folder, KERNEL_FOLDER_PREFIXES)
                .map_err(|error| Failure::Run(format!("cannot clear {}: {error}", folder.display())))?,
        }
        Ok(())
    }
}

/// The tuning database's entries, and the number of those that are left out.
fn sound_entries(folder: &Path) -> Result<(Vec<Entry>, usize)> {
    let (entries, damaged) = Database::at(folder).entries()?;
    if damaged > 0 {
        tell!("note: {damaged} damaged entries are left out");
    }
    Ok((entries, damaged))
}

fn export(folder: &Path, file: &Path) -> Result<usize> {
    let replaces_export = EXPORT.check(file)?.is_some();
    let (entries, damaged) = sound_entries(folder)?;
    if entries.is_empty() {
        let state = if folder.exists() { "holds no tuning results" } else { "does not exist" };
        return Err(Failure::Run(format!("nothing is exported, since the cache folder {} {state}", folder.display())));
    }
    if damaged > 0 && replaces_export {
        return Err(Failure::Run(format!(
            "{} is kept, since it may hold the entries that are damaged or unreadable here; export to a new file",
            file.display()
        )));
    }
    EXPORT.write(file, &Database::export(&entries))?;
    Ok(entries.len())
}

fn import(folder: &Path, file: &Path) -> Result<usize> {
    let entries = read_export(file)?;
    Database::at(folder).import(&entries)?;
    Ok(entries.len())
}

pub fn read_export(file: &Path) -> Result<Vec<Entry>> {
    let read = |opened| io::read_to_string(text::decoded(opened).take(LARGEST_EXPORT + 1));
    let export = File::open(file).and_then(read).map_err(Failure::reading(file))?;
    let limit = format_args!("at most {LARGEST_EXPORT} bytes long");
    require(export.len() as u64 <= LARGEST_EXPORT, "an export", limit, "a longer one")?;
    if text::is_garbled(&export) {
        return Err(Failure::Usage(format!("{} does not decode: {}", file.display(), text::NOT_TEXT)));
    }
    if !Database::is_export(&export) {
        let first_line: String = export.trim_start().lines().next().unwrap_or("").chars().take(80).collect();
        return Err(Failure::Usage(format!(
            "{} is not as `oxidnn cache export` wrote it: its first line must be the header, got {first_line:?}",
            file.display()
        )));
    }
    Ok(Database::parse_export(&export)?)
}
