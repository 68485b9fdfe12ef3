//! `oxidnn selftest`: checks every solver on this device against the reference.

mod report;

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use oxidnn_check::{Selftest, Skew, Summary};
use oxidnn_core::device::Device;
use oxidnn_core::plan::Case;
use oxidnn_core::{invalid, require};
use oxidnn_registry::OPS;

use self::report::Report;
use crate::driver::Switches;
use crate::{Failure, Result, bases, devices};

// In these lists, each line that is not a comment has an op's name and a driver line.
pub const CORNERS: &str = include_str!("corners.txt");
pub const LONG: &str = include_str!("long.txt");

/// How often `--check repeat` runs each solution.
const RUNS: usize = 100;

#[derive(Args)]
pub struct Settings {
    /// What to check; several are joined by commas
    #[arg(long, value_delimiter = ',', default_value = "results,skewed,long")]
    check: Vec<Check>,
    /// Random problems for each op, besides those that it takes to reach every solver and kernel
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    cases: u32,
    /// Chooses the problems
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Test only these ops
    #[arg(long, value_delimiter = ',')]
    op: Vec<String>,
    /// Leave out these ops
    #[arg(long, value_delimiter = ',')]
    skip_op: Vec<String>,
    /// Test only the solvers of these names
    #[arg(long, value_delimiter = ',')]
    solver: Vec<String>,
    /// Check only this many of each solver's configurations for a problem [default: all]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    configs: Option<u32>,
    /// Also write the results to this file, with the versions and the self-checks' verdicts, for a bug report
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Check {
    /// Every result against the reference
    Results,
    /// The results with constant, positive, large-mean and mostly zero inputs, and huge and tiny ones for the norms
    Skewed,
    /// The results with all of those inputs and sums of up to millions of terms
    Long,
    /// The results with NaN, infinities and subnormal numbers in the inputs
    Special,
    /// The results with tensors that have no elements
    Empty,
    /// The same bits from 100 runs, made by 16 threads that share a plan
    Repeat,
    /// Running out of a GPU's memory, and carrying on; it fills the GPU
    Memory,
    /// Tensors of more than 2^31 elements; it takes 15 GB on the device, and 25 GB on the host
    Huge,
    /// Small tensors that span more than 2^31 elements, with every solver; it takes 10 GB
    Spread,
}

/// One check of one op, which gives one line of the output.
struct Suite {
    check: Check,
    op: &'static str,
    test: Selftest,
}

impl Suite {
    fn run(&self, device: &Device) -> oxidnn_core::Result<Summary> {
        match self.check {
            Check::Results | Check::Empty | Check::Huge | Check::Spread => self.test.run(device),
            Check::Skewed => self.test.run_on_skewed_data(device, &Skew::ALL[1..]),
            Check::Long => self.test.run_on_skewed_data(device, &Skew::ALL),
            Check::Special => self.test.run_on_special_values(device),
            Check::Repeat => self.test.run_repeatedly(device, RUNS),
            Check::Memory => self.test.run_out_of_memory(device),
        }
    }

    fn print(&self, Summary { checked, failures }: &Summary, report: &mut Report) -> Result<()> {
        for failure in failures {
            report.say(format!("FAILED {failure}"))?;
        }
        if checked.is_empty() {
            return Ok(());
        }
        let check = format!("{:?}", self.check).to_lowercase();
        let problems = self.test.cases().len();
        let counts = Vec::from_iter(checked.iter().map(|(solver, count)| format!("{solver} {count}"))).join(", ");
        let failed = failures.len();
        report.say(format!("{check}, {}: {problems} problems; solutions checked: {counts}; {failed} failed", self.op))
    }
}

/// Parses the lines that `list` has for `op`, and returns a case for each of their passes.
pub fn listed(list: &str, op: &str) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for line in list.lines().filter(|line| line.split(' ').next() == Some(op)) {
        let words = Vec::from_iter(line.split_whitespace().skip(2).map(str::to_owned));
        cases.extend(bases::parse(&words, Switches::default())?.steps.into_iter().map(|step| step.case));
    }
    Ok(cases)
}

impl Settings {
    fn includes(&self, op: &str) -> bool {
        let is_in = |names: &[String]| names.iter().any(|name| name == op);
        (self.op.is_empty() || is_in(&self.op)) && !is_in(&self.skip_op)
    }

    fn suites(&self, check: Check, device: &Device) -> Result<Vec<Suite>> {
        let ops = OPS.iter().filter(|(name, _)| self.includes(name));
        let random =
            |generator| Selftest::covering(generator, (self.seed, self.cases as usize), f64::MAX, device.target());
        let tests: Result<Vec<_>> = match check {
            Check::Huge => ops.map(|&(name, _)| Ok((name, Selftest::of_huge(bases::huge_cases(name)?)))).collect(),
            Check::Empty => ops.map(|&(name, _)| Ok((name, Selftest::of(bases::empty_cases(name)?)))).collect(),
            Check::Long => ops.map(|&(name, _)| Ok((name, Selftest::of(listed(LONG, name)?)))).collect(),
            Check::Spread => Ok(vec![("some ops", Selftest::of(oxidnn_registry::huge_cases()?))]),
            Check::Results | Check::Skewed | Check::Special => {
                ops.map(|&(name, generator)| Ok((name, random(generator)?.and(listed(CORNERS, name)?)))).collect()
            }
            Check::Repeat | Check::Memory => ops.map(|&(name, generator)| Ok((name, random(generator)?))).collect(),
        };
        let suite = |(op, mut test): (_, Selftest)| {
            test.solutions_per_solver = self.configs.map_or(usize::MAX, |configs| configs as usize);
            test.solvers.clone_from(&self.solver);
            Suite { check, op, test }
        };
        Ok(tests?.into_iter().map(suite).collect())
    }

    pub fn run(&self, device: devices::DeviceFlags) -> Result<()> {
        let names = Vec::from_iter(OPS.iter().map(|&(name, _)| name));
        for (flag, ops) in [("--op", &self.op), ("--skip-op", &self.skip_op)] {
            if let Some(unknown) = ops.iter().find(|op| !names.contains(&op.as_str())) {
                return Err(invalid(flag, format_args!("one of {}", names.join(", ")), unknown).into());
            }
        }
        let has_ops = names.iter().any(|name| self.includes(name));
        require(has_ops, "--skip-op", "a list that leaves an op to test", self.skip_op.join(","))?;
        let mut report = Report::new(self.report.as_deref())?;
        let outcome = self.run_suites(device, &mut report);
        report.finish(&outcome).and(outcome)
    }

    fn run_suites(&self, device: devices::DeviceFlags, report: &mut Report) -> Result<()> {
        let device = devices::open(device)?;
        let may_fill = device.is_gpu() || !self.check.contains(&Check::Memory);
        require(may_fill, "the device for --check memory", "a GPU", device.name())?;

        let mut suites = Vec::new();
        for &check in &self.check {
            suites.extend(self.suites(check, &device)?);
        }
        let chosen = Vec::from_iter(suites.iter().flat_map(|suite| suite.test.candidates(device.target())).flatten());
        if let Some(unused) = self.solver.iter().find(|&name| chosen.iter().all(|it| it.solver != name)) {
            return Err(invalid("--solver", "one that takes some of these problems on this device", unused).into());
        }
        report.describe(&device)?;
        if device.is_gpu() {
            // Nothing else is printed meanwhile, and so long a silence would look like a hang.
            tell!("note: kernels that are not in the cache are compiled first, which can take many minutes");
        }
        Selftest::load(suites.iter().map(|suite| &suite.test), &device)?;

        let mut failures = 0;
        for suite in &suites {
            let summary = suite.run(&device)?;
            suite.print(&summary, report)?;
            failures += summary.failures.len();
        }
        report.say(format!("selftest {}", if failures == 0 { "passed" } else { "FAILED" }))?;
        Failure::unless(failures == 0)
    }
}
