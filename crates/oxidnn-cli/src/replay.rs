//! `oxidnn replay`: verifies and times every distinct command of some logs or workload files.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use clap::Args;
use indicatif::ProgressBar;
use oxidnn_core::device::{Device, Stream};

use crate::driver::{measure, precompile};
use crate::report::{Ending, Peaks, Report};
use crate::summary::{self, Row};
use crate::workload::{Line, Sources, Workloads};
use crate::{Failure, Result, devices, interrupt};

#[derive(Args)]
pub struct Replay {
    #[command(flatten)]
    sources: Sources,
    /// Do not compare with the reference
    #[arg(long)]
    no_verify: bool,
    /// Print the distinct commands, each after its count, and run nothing
    #[arg(long)]
    list: bool,
    /// Print one JSON object a line for each command and pass, in place of the table
    #[arg(long)]
    json: bool,
    /// Also write the results as one self-contained web page
    #[arg(long, value_name = "HTML", conflicts_with = "list")]
    report: Option<PathBuf>,
    /// Show these rows from bench/peer.py beside ours in the report
    #[arg(long, value_name = "JSONL", requires = "report")]
    peer: Option<PathBuf>,
}

impl Replay {
    pub fn run(&self, device: devices::DeviceFlags) -> Result<()> {
        let report = self.report.as_deref().map(|path| Report::new(path, self.sources.files(), self.peer.as_deref()));
        let report = report.transpose()?;
        let workloads = self.sources.read(!self.no_verify)?;
        if self.list {
            return list(&workloads);
        }
        if workloads.files.is_empty() {
            return Failure::unless(false);
        }

        let device = devices::open(device)?;
        let stream = Stream::new(&device)?;
        let progress = workloads.progress();
        let results = Mutex::new(Results {
            files: Vec::new(),
            current: Vec::new(),
            json: self.json,
            report,
            peaks: Peaks::default(),
            device: &device,
            progress: &progress,
        });
        let lock = || results.lock().unwrap_or_else(PoisonError::into_inner);
        let on_interrupt = || {
            let mut results = lock();
            results.interrupt();
            results
        };
        interrupt::guard(on_interrupt, || {
            precompile(&device, workloads.jobs(), false)?;
            if self.report.is_some() {
                let steps = workloads.jobs().flat_map(|job| &job.steps);
                let peaks = Peaks::measure(&stream, steps, self.sources.allows_tf32());
                lock().peaks = peaks;
            }
            for lines in &workloads.files {
                for line in lines {
                    run_line(line, &stream, &progress, |row| lock().add(line, row));
                }
                lock().end_file();
            }
            lock().finish(workloads.complete)
        })
    }
}

/// Runs each pass of a line, and hands its row to `finished`.
fn run_line<'a>(line: &'a Line, stream: &Stream, progress: &ProgressBar, finished: impl Fn(Row<'a>)) {
    let job = match &line.job {
        Ok(job) => job,
        Err(why) => return finished(Row::new(line, stream.device(), None, Err(why.clone()))),
    };
    for step in &job.steps {
        progress.set_message(format!("{} {}", job.label, step.pass));
        let (options, warning) = step.plan_options(&job.settings, stream.device());
        if let Some(warning) = warning {
            progress.suspend(|| line.tell("note", &warning));
        }
        let outcome = measure(step, &job.settings, &options, stream, None);
        progress.inc(1);
        finished(Row::new(line, stream.device(), Some(step), outcome.map_err(|failure| failure.message().to_owned())));
    }
}

/// The rows so far, and where they go. The thread that handles Ctrl-C shares them.
struct Results<'a> {
    /// The rows of each file that is done.
    files: Vec<Vec<Row<'a>>>,
    /// The rows of the file that is running.
    current: Vec<Row<'a>>,
    json: bool,
    /// It is `None` if none was asked for, and once it is written.
    report: Option<Report<'a>>,
    peaks: Peaks,
    device: &'a Device,
    progress: &'a ProgressBar,
}

impl<'a> Results<'a> {
    fn add(&mut self, line: &Line, row: Row<'a>) {
        self.progress.suspend(|| {
            if let Some(why) = row.complaint() {
                line.tell("error", &why);
            }
            if self.json {
                say!("{}", row.json());
            }
        });
        self.current.push(row);
    }

    fn end_file(&mut self) {
        self.files.push(std::mem::take(&mut self.current));
        self.print_last_table();
    }

    fn print_last_table(&self) {
        if let Some(rows) = self.files.last().filter(|_| !self.json) {
            self.progress.suspend(|| summary::print(rows));
        }
    }

    fn write_report(&mut self, ending: Ending) -> Result<()> {
        self.progress.finish_and_clear();
        self.report.take().map_or(Ok(()), |report| report.write(self.device, &self.peaks, &self.files, ending))
    }

    fn finish(&mut self, every_file_had_commands: bool) -> Result<()> {
        let passed = every_file_had_commands && self.files.iter().flatten().all(Row::passed);
        self.write_report(if passed { Ending::Passed } else { Ending::Failed })?;
        Failure::unless(passed)
    }

    fn interrupt(&mut self) {
        self.files.push(std::mem::take(&mut self.current));
        // The report comes first: Ctrl-C also ends the reader of a pipe, and printing to that ends this process.
        if let Err(failure) = self.write_report(Ending::Interrupted) {
            crate::report_failure(&failure);
        }
        self.print_last_table();
        tell!("interrupted after {} passes", self.files.iter().map(Vec::len).sum::<usize>());
    }
}

/// A command is listed whether or not it can run. Only one that cannot be read is an error.
fn list(workloads: &Workloads) -> Result<()> {
    for line in workloads.lines() {
        match &line.job {
            Err(why) if line.written.is_empty() => line.tell("error", why),
            _ => say!("{} {}", line.count, line.written),
        }
    }
    Failure::unless(workloads.complete && workloads.lines().all(|line| !line.written.is_empty()))
}
