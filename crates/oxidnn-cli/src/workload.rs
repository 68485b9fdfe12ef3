//! The jobs that a log or a workload file asks for.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use clap::Args;
use indicatif::ProgressBar;

use crate::driver::{Job, Switches};
use crate::log::{self, Entry, Log, Remark};
use crate::{Failure, Result, bases, text};

/// The arguments that `replay`, `tune` and `warm` share.
#[derive(Args)]
pub struct Sources {
    /// Logs or workload files; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    switches: Switches,
    /// Allow Winograd's method on a CPU, except on lines with --winograd 0
    #[arg(long)]
    winograd: bool,
    /// Force a solver by its name, its id or NAME:CONFIGURATION
    #[arg(long, short = 'S')]
    solution: Option<String>,
}

/// A distinct command of a file.
pub struct Line {
    pub file: String,
    pub number: usize,
    pub count: u64,
    /// Whether a Find call logged it.
    is_searched: bool,
    /// As the file has it.
    pub written: String,
    pub job: std::result::Result<Job, String>,
}

impl Line {
    /// Says something about this line on standard error.
    pub fn tell(&self, kind: &str, message: &str) {
        tell!("{}:{}: {kind}: {message}", self.file, self.number);
    }
}

/// The lines of each file that has any.
pub struct Workloads {
    pub files: Vec<Vec<Line>>,
    /// Whether every file had some.
    pub complete: bool,
}

impl Workloads {
    pub fn lines(&self) -> impl Iterator<Item = &Line> {
        self.files.iter().flatten()
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.lines().filter_map(|line| line.job.as_ref().ok())
    }

    /// A bar with a tick for each step. It shows only on a terminal.
    pub fn progress(&self) -> ProgressBar {
        crate::print::progress_bar(self.jobs().map(|job| job.steps.len()).sum())
    }
}

impl Sources {
    /// These files, with no flag.
    pub fn plain(files: &[PathBuf]) -> Self {
        Self { files: files.to_vec(), switches: Switches::default(), winograd: false, solution: None }
    }

    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    pub fn allows_tf32(&self) -> bool {
        self.switches.tf32
    }

    /// Reads every file, and tells each notice once.
    pub fn read(&self, verify: bool) -> Result<Workloads> {
        let mut workloads = Workloads { files: Vec::new(), complete: true };
        let mut told = HashSet::new();
        for path in &self.files {
            let log = if path == "-" { log::read(io::stdin().lock()) } else { File::open(path).and_then(log::read) };
            let Log { entries, remarks, garbled_line } = log.map_err(Failure::reading(path))?;
            for Remark { line, message, lines, .. } in remarks {
                let others = if lines > 1 { format!(" (the first of {lines} such lines)") } else { String::new() };
                tell!("{}:{line}: note: {message}{others}", path.display());
            }
            if !entries.is_empty() {
                workloads.files.push(self.lines_of(path, entries, verify, &mut told));
                continue;
            }
            workloads.complete = false;
            match garbled_line {
                Some(line) => tell!("{}:{line}: error: the file does not decode: {}", path.display(), text::NOT_TEXT),
                None => tell!("error: {} has no line with a command, such as \"conv -n 1\"", path.display()),
            }
        }
        Ok(workloads)
    }

    /// Lines that specify one job in different ways are merged.
    fn lines_of(&self, path: &Path, entries: Vec<Entry>, verify: bool, told: &mut HashSet<String>) -> Vec<Line> {
        let (mut lines, mut places) = (Vec::<Line>::new(), HashMap::<_, usize>::new());
        for Entry { line: number, count, is_searched, words, mut notices } in entries {
            let written = words.as_ref().map_or(String::new(), |words| format!("MIOpenDriver {}", words.join(" ")));
            let job = words.and_then(|words| self.job(&words, verify, &mut notices));
            let line = Line { file: path.display().to_string(), number, count, is_searched, written, job };
            notices
                .into_iter()
                .filter(|notice| told.insert(notice.clone()))
                .for_each(|notice| line.tell("note", &notice));

            let identity = |job: &Job| {
                let files: Vec<_> = job.steps.iter().flat_map(|step| step.files.clone()).collect();
                (job.command.clone(), job.settings.plan.solver.clone(), files)
            };
            match line.job.as_ref().ok().map(|job| *places.entry(identity(job)).or_insert(lines.len())) {
                Some(place) if place < lines.len() => {
                    lines[place].count = lines[place].count.saturating_add(count);
                    lines[place].is_searched |= is_searched;
                }
                _ => lines.push(line),
            }
        }
        settle_searches(&mut lines);
        lines
    }

    /// A line's own choices about timing, verifying and dumping give way to those of the whole run.
    fn job(&self, words: &[String], verify: bool, notices: &mut Vec<String>) -> std::result::Result<Job, String> {
        let switches = Switches { winograd: self.winograd, ..self.switches };
        let mut job = bases::parse(words, switches).map_err(|failure| failure.message().to_owned())?;
        notices.extend(job.notices.drain(..).chain(job.closing_line.map(str::to_owned)));
        let settings = &mut job.settings;
        notices.extend(settings.dump.then(|| "a line in a file writes no dumps; run it alone for them".into()));
        notices.extend(settings.device.map(|_| "--device has no effect on a line in a file".into()));
        settings.verify = verify;
        settings.time = true;
        settings.wall = false;
        settings.dump = false;
        settings.iterations = None;
        settings.plan.solver = self.solution.clone().or(settings.plan.solver.take());
        Ok(job)
    }
}

/// A problem that a Find call logged is dropped if the log also runs it, with whatever solver, and otherwise counts once.
fn settle_searches(lines: &mut Vec<Line>) {
    let command = |line: &Line| line.job.as_ref().map_or(&line.written, |job| &job.command).clone();
    let mut counted: HashSet<_> = lines.iter().filter(|line| line.count > 0).map(command).collect();
    lines.retain_mut(|line| {
        if !line.is_searched || line.count > 0 {
            return true;
        }
        line.count = 1;
        counted.insert(command(line))
    });
}
