//! A replay's results, as JSON rows and as a table.

use oxidnn_core::device::{Device, DeviceName};
use serde::Serialize;

use crate::driver::{Measurement, Step};
use crate::print;
use crate::workload::Line;

/// One pass of one command. The field names are the keys of `--json`, and never change.
#[derive(Serialize)]
pub struct Row<'a> {
    pub file: &'a str,
    pub line: usize,
    pub count: u64,
    pub device: &'static str,
    pub command: &'a str,
    pub pass: Option<&'static str>,
    pub solver: Option<&'static str>,
    config: Option<String>,
    workspace: Option<usize>,
    pub time_us: Option<f64>,
    pub flops: Option<u64>,
    pub bytes: Option<u64>,
    pub verified: Option<bool>,
    error: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sampled: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mismatch: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    failure: Option<String>,
    #[serde(skip)]
    pub label: &'a str,
    /// How many passes the line has.
    #[serde(skip)]
    pub passes: usize,
}

impl<'a> Row<'a> {
    pub fn new(line: &'a Line, device: &Device, step: Option<&Step>, outcome: Result<Measurement, String>) -> Self {
        let job = line.job.as_ref().ok();
        let work = step.map(|step| step.case.problem.work());
        let timing = outcome.as_ref().ok().and_then(|measurement| measurement.timing.as_ref());
        let verdict = outcome.as_ref().ok().and_then(|measurement| measurement.verdict.as_ref());
        Self {
            file: &line.file,
            line: line.number,
            count: line.count,
            device: match device.name() {
                DeviceName::Cpu => "cpu",
                DeviceName::Hip(_) => "hip",
                _ => "cuda",
            },
            command: job.map_or(&line.written, |job| &job.command),
            pass: step.map(|step| step.pass),
            solver: timing.map(|timing| timing.candidate.solver),
            config: timing.map(|timing| timing.candidate.solution().config()),
            workspace: timing.map(|timing| timing.candidate.solution().workspace()),
            time_us: timing.map(|timing| (timing.time_us * 1e3).round() / 1e3),
            flops: work.map(|work| work.flops as u64),
            bytes: work.map(|work| work.bytes as u64),
            verified: verdict.map(|verdict| verdict.fault.is_none()),
            error: verdict.map(|verdict| verdict.rms),
            sampled: verdict.and_then(|verdict| verdict.sampled),
            mismatch: verdict.and_then(|verdict| verdict.fault.clone()),
            label: job.map_or_else(|| line.written.split(' ').nth(1).unwrap_or(""), |job| &job.label),
            passes: job.map_or(0, |job| job.steps.len()),
            failure: outcome.err(),
        }
    }

    pub fn passed(&self) -> bool {
        self.complaint().is_none()
    }

    pub fn complaint(&self) -> Option<String> {
        let why = self.failure.as_ref().or(self.mismatch.as_ref())?;
        Some(self.pass.map_or(why.clone(), |pass| format!("{pass}: {why}")))
    }

    pub fn json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// With the count.
    pub fn total_us(&self) -> f64 {
        self.time_us.unwrap_or(0.0) * self.count as f64
    }

    fn cells(&self, whole_us: f64) -> Vec<String> {
        let timed = |cell: &dyn Fn(f64) -> String| self.time_us.map_or(String::new(), |time| cell(time.max(1e-3)));
        let check = match (self.verified, self.sampled) {
            _ if !self.passed() => "FAILED",
            (None, _) => "-",
            (_, None) => "ok",
            (_, Some(_)) => "ok (sample)",
        };
        vec![
            self.line.to_string(),
            self.count.to_string(),
            self.label.into(),
            self.pass.unwrap_or("").into(),
            self.solver.unwrap_or("").into(),
            timed(&|time| format!("{time:.1}")),
            timed(&|time| format!("{:.0}", self.flops.unwrap_or(0) as f64 / time / 1e3)),
            timed(&|time| format!("{:.0}", self.bytes.unwrap_or(0) as f64 / time / 1e3)),
            timed(&|_| format!("{:.1}%", 100.0 * self.total_us() / whole_us.max(1e-3))),
            check.into(),
        ]
    }
}

/// The table for one file's rows, and their total.
pub fn print(rows: &[Row]) {
    let Some(first) = rows.first() else { return };
    let total_us: f64 = rows.iter().map(Row::total_us).sum();
    let headings = [">line", ">count", "problem", "pass", "solver", ">time us", ">GFLOP/s", ">GB/s", ">share", "check"];
    say!("{}\n{}", first.file, print::table(&headings, rows.iter().map(|row| row.cells(total_us))));
    let count = |wanted: fn(&Row) -> bool| rows.iter().filter(|row| wanted(row)).count();
    let verified = count(|row| row.verified == Some(true));
    let failed = count(|row| !row.passed());
    say!(
        "total {:.3} ms with the counts; {} passes: {verified} verified, {failed} failed\n",
        total_us.abs() / 1e3,
        rows.len()
    );
}
