//! `oxidnn replay`.

use std::path::PathBuf;

use clap::Args;
use indicatif::ProgressBar;
use oxidnn_core::device::{DeviceName, Stream};

use crate::driver::{Step, precompile};
use crate::report::Report;
use crate::summary::{self, Row};
use crate::workload::{Line, Sources, Workloads};
use crate::{Failure, Result, devices};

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
    pub fn run(&self, device: Option<DeviceName>) -> Result<()> {
        let workloads = self.sources.read(!self.no_verify)?;
        if self.list {
            return list(&workloads);
        }
        let report = self.report.as_deref().map(|path| Report::new(path, self.peer.as_deref())).transpose()?;
        let (stream, progress) = (Stream::new(&devices::open(device)?)?, workloads.progress());
        precompile(stream.device(), workloads.jobs(), false)?;

        let mut files = Vec::new();
        for lines in &workloads.files {
            let rows: Vec<_> = lines.iter().flat_map(|line| self.run_line(line, &stream, &progress)).collect();
            if !self.json {
                progress.suspend(|| summary::print(&rows));
            }
            files.push(rows);
        }
        progress.finish_and_clear();
        report.iter().try_for_each(|report| report.write(stream.device(), &files))?;
        Failure::unless(workloads.complete && files.iter().flatten().all(Row::passed))
    }

    fn run_line<'a>(&self, line: &'a Line, stream: &Stream, progress: &ProgressBar) -> Vec<Row<'a>> {
        let announce = |row: Row<'a>| {
            progress.suspend(|| {
                row.complaint().iter().for_each(|why| line.tell("error", why));
                if self.json {
                    say!("{}", row.json());
                }
            });
            row
        };
        let job = match &line.job {
            Ok(job) => job,
            Err(why) => return vec![announce(Row::new(line, stream.device(), None, Err(why.clone())))],
        };
        let run_step = |step: &Step| {
            progress.set_message(format!("{} {}", job.label, step.pass));
            let (options, warning) = step.plan_options(&job.settings, stream.device());
            progress.suspend(|| warning.iter().for_each(|warning| line.tell("note", warning)));
            let outcome = step.measure(&job.settings, &options, stream).map_err(|failure| failure.message().to_owned());
            progress.inc(1);
            announce(Row::new(line, stream.device(), Some(step), outcome))
        };
        job.steps.iter().map(run_step).collect()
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
