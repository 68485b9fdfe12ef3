//! `oxidnn replay`.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use oxidnn_core::device::{DeviceName, Stream};

use crate::driver::{Job, precompile};
use crate::log::{self, Entry};
use crate::summary::{self, Row};
use crate::{Failure, Result, Switches, devices};

#[derive(Args)]
pub struct Replay {
    /// Logs or workload files; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    switches: Switches,
    /// Force a solver by its name, its id or NAME:CONFIGURATION
    #[arg(long, short = 'S')]
    solution: Option<String>,
    /// Do not compare with the reference
    #[arg(long)]
    no_verify: bool,
    /// Print the distinct commands, each after its count, and run nothing
    #[arg(long)]
    list: bool,
    /// Print one JSON object a line for each command and pass, in place of the table
    #[arg(long)]
    json: bool,
}

/// A distinct command of a file.
pub struct Line {
    pub file: String,
    pub number: usize,
    pub count: u64,
    /// As the file has it.
    pub written: String,
    pub job: std::result::Result<Job, String>,
}

fn read(path: &Path) -> Result<Vec<Entry>> {
    let entries =
        if path == "-" { log::read(io::stdin().lock()) } else { std::fs::File::open(path).and_then(log::read) };
    entries.map_err(|error| Failure::Usage(format!("cannot read {}: {error}", path.display())))
}

impl Replay {
    pub fn run(&self, device: Option<DeviceName>) -> Result<()> {
        let (mut files, mut told, mut passed) = (Vec::new(), HashSet::new(), true);
        for path in &self.files {
            files.push(self.lines_of(path, &mut told)?);
            if files.last().is_some_and(Vec::is_empty) {
                tell!("error: {} has no line with \"MIOpenDriver BASE FLAGS\" in it", path.display());
                passed = false;
            }
        }
        if self.list {
            for line in files.iter().flatten() {
                match &line.job {
                    Err(why) if line.written.is_empty() => {
                        (passed, _) = (false, tell!("{}:{}: error: {why}", line.file, line.number))
                    }
                    _ => say!("{} {}", line.count, line.written),
                }
            }
            return Failure::unless(passed);
        }

        let stream = Stream::new(&devices::open(device)?)?;
        let jobs = || files.iter().flatten().filter_map(|line| line.job.as_ref().ok());
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed:>4} {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let progress = ProgressBar::new(jobs().map(|job| job.steps.len() as u64).sum())
            .with_style(style)
            .with_message("compiling kernels");
        progress.enable_steady_tick(Duration::from_secs(1));
        precompile(stream.device(), jobs())?;
        for lines in files.iter().filter(|lines| !lines.is_empty()) {
            let rows: Vec<_> = lines.iter().flat_map(|line| self.run_line(line, &stream, &progress)).collect();
            passed &= rows.iter().all(Row::passed);
            if !self.json {
                progress.suspend(|| summary::print(&rows));
            }
        }
        progress.finish_and_clear();
        Failure::unless(passed)
    }

    /// Reads a file. Lines that spell one job differently are merged. Each notice is told once.
    fn lines_of(&self, path: &Path, told: &mut HashSet<String>) -> Result<Vec<Line>> {
        let (mut lines, mut places) = (Vec::<Line>::new(), HashMap::<_, usize>::new());
        for Entry { line: number, count, words, mut notices } in read(path)? {
            let written = words.as_ref().map_or(String::new(), |words| format!("MIOpenDriver {}", words.join(" ")));
            let job = words.and_then(|words| self.job(&words, &mut notices));
            for notice in notices.into_iter().filter(|notice| told.insert(notice.clone())) {
                tell!("{}:{number}: note: {notice}", path.display());
            }
            let identity = |job: &Job| {
                (
                    job.command.clone(),
                    job.settings.plan.solver.clone(),
                    job.steps.iter().flat_map(|step| step.files.clone()).collect::<Vec<_>>(),
                )
            };
            match job.as_ref().ok().map(|job| *places.entry(identity(job)).or_insert(lines.len())) {
                Some(place) if place < lines.len() => lines[place].count = lines[place].count.saturating_add(count),
                _ => lines.push(Line { file: path.display().to_string(), number, count, written, job }),
            }
        }
        Ok(lines)
    }

    /// A line's own choices about timing, verifying and dumping give way to those of the replay.
    fn job(&self, words: &[String], notices: &mut Vec<String>) -> std::result::Result<Job, String> {
        let mut job = Job::parse(words, self.switches, false)
            .map_err(|failure| failure.message().to_owned())?
            .unwrap_or_default();
        notices.extend(job.notices.drain(..).chain(job.closing_line.map(str::to_owned)));
        let settings = &mut job.settings;
        notices.extend(settings.dump.then(|| "replay writes no dumps; run the command alone for them".into()));
        notices.extend(settings.device.map(|_| "a line's own --device has no effect in a replay".into()));
        (settings.verify, settings.time, settings.wall, settings.dump, settings.iterations) =
            (!self.no_verify, true, false, false, None);
        settings.plan.solver = self.solution.clone().or(settings.plan.solver.take());
        Ok(job)
    }

    fn run_line<'a>(&self, line: &'a Line, stream: &Stream, progress: &ProgressBar) -> Vec<Row<'a>> {
        let report = |row: Row<'a>| {
            progress.suspend(|| {
                row.complaint().iter().for_each(|why| tell!("{}:{}: error: {why}", line.file, line.number));
                if self.json {
                    say!("{}", row.json());
                }
            });
            row
        };
        let job = match &line.job {
            Ok(job) => job,
            Err(why) => return vec![report(Row::new(line, stream.device(), None, Err(why.clone())))],
        };
        let run_step = |step: &crate::driver::Step| {
            progress.set_message(format!("{} {}", job.label, step.pass));
            let (options, warning) = step.plan_options(&job.settings, stream.device());
            progress
                .suspend(|| warning.iter().for_each(|warning| tell!("{}:{}: note: {warning}", line.file, line.number)));
            let outcome = step.measure(&job.settings, &options, stream).map_err(|failure| failure.message().to_owned());
            progress.inc(1);
            report(Row::new(line, stream.device(), Some(step), outcome))
        };
        job.steps.iter().map(run_step).collect()
    }
}
