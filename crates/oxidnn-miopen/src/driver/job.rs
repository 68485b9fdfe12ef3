//! From a command line to the work that it asks for.

use std::path::PathBuf;

use oxidnn_check::Verdict;
use oxidnn_core::device::{Device, DeviceName};
use oxidnn_core::invalid;
use oxidnn_core::plan::{Candidate, Candidates, Case, Operand, PlanOptions, Scalar};
use oxidnn_core::tensor::{Dims, Layout, TensorDesc};

use super::{Flags, files};
use crate::Result;

/// How long a step took.
pub struct Timing {
    /// What ran.
    pub candidate: Candidate,
    /// One run on the device.
    pub time_us: f64,
    /// If asked for: a call's time on the host, and the time that planning took.
    pub wall_us: Option<(f64, f64)>,
}

/// A step's lines in MIOpenDriver's words, which scripts parse.
pub trait Lines {
    /// For `-t 1`.
    fn timing(&self, timing: &Timing) -> Vec<String>;
    /// For `-V 1`.
    fn verdict(&self, verdict: &Verdict) -> String;
    /// For `-S 0`.
    fn solutions(&self, _solutions: &[Candidate]) -> Vec<String> {
        Vec::new()
    }
}

type Maker = Box<dyn Fn() -> Vec<u8>>;

/// One pass of a command.
pub struct Step {
    /// As `--json` names it.
    pub pass: &'static str,
    /// What runs.
    pub case: Case,
    /// What is printed about it.
    pub lines: Box<dyn Lines>,
    /// Inputs that come from files: the operand and the path.
    pub files: Vec<(&'static str, PathBuf)>,
    /// Inputs whose bytes the flags decide, each with what makes them.
    pub data: Vec<(&'static str, Maker)>,
    /// For `-o`: each operand, and the name of its dump.
    pub dumps: Vec<(&'static str, &'static str)>,
}

impl Step {
    pub(crate) fn new(pass: &'static str, case: Case, lines: impl Lines + 'static) -> Self {
        Self { pass, case, lines: Box::new(lines), files: Vec::new(), data: Vec::new(), dumps: Vec::new() }
    }

    /// The line that runs this one pass.
    pub(crate) fn command(&self) -> String {
        crate::command(&*self.case.problem, &self.case.scalars)
    }

    /// Takes each scalar for which the command line has a flag of the same name.
    pub(crate) fn with_scalars(mut self, flags: &Flags) -> Result<Self> {
        for (name, default) in
            self.case.problem.scalars().iter().filter(|(name, _)| flags.has(name) && flags.given(name))
        {
            match default {
                Scalar::Float(_) => self.case.scalars.set(name, flags.float(name))?,
                Scalar::Integer(_) => self.case.scalars.set(name, flags.unsigned(name)?)?,
            }
        }
        Ok(self)
    }

    /// For each (scalar, flag) whose scalar this step has: takes the flag's value, or its default.
    pub(crate) fn with_renamed_scalars(mut self, flags: &Flags, table: &[(&str, &str)]) -> Result<Self> {
        for (name, flag) in table {
            if self.case.scalars.get(name).is_some() {
                self.case.scalars.set(name, flags.float(flag))?;
            }
        }
        Ok(self)
    }

    /// For each (operand, file flag, dump name) whose operand this step has: names its dump, and if it is an input,
    /// reads it from the file that the flag gives. An operand without such a flag has "" for it.
    pub(crate) fn with_files(mut self, flags: &Flags, table: &[(&'static str, &str, &'static str)]) -> Result<Self> {
        for operand in self.case.problem.operands() {
            let Some(&(name, flag, dump)) = table.iter().find(|row| row.0 == operand.name) else { continue };
            self.dumps.push((name, dump));
            if !flag.is_empty() && !flags.text(flag).is_empty() {
                files::check_size(flags.text(flag).as_ref(), &operand)?;
                self.files.push((name, flags.text(flag).into()));
            }
        }
        Ok(self)
    }

    /// The best estimate of each solver that accepts this step, best first.
    pub fn solutions(&self, device: &Device) -> Vec<Candidate> {
        Candidates::of(&*self.case.problem, device.target()).best_of_each()
    }

    /// The options to plan with. Logs name MIOpen's solvers, by number or in CamelCase: those get the default choice,
    /// and a warning.
    pub fn plan_options(&self, settings: &Settings, device: &Device) -> (PlanOptions, Option<String>) {
        let is_miopens = |wanted: &&String| match wanted.parse::<u64>() {
            Ok(id) => Candidates::of(&*self.case.problem, device.target())
                .solvers()
                .iter()
                .all(|&(_, ours)| u64::from(ours) != id),
            Err(_) => ["Conv", "Gemm", "fft"].iter().any(|prefix| wanted.starts_with(prefix)),
        };
        match settings.plan.solver.as_ref().filter(is_miopens) {
            Some(wanted) => {
                let warning = format!("Solution id ({wanted}) is not one of oxidnn's, so the default choice runs");
                (PlanOptions { solver: None, ..settings.plan.clone() }, Some(warning))
            }
            None => (settings.plan.clone(), None),
        }
    }
}

/// How to run a job's steps.
#[derive(Clone, Default)]
pub struct Settings {
    /// From `--device`.
    pub device: Option<DeviceName>,
    /// How to choose a solution.
    pub plan: PlanOptions,
    /// Whether to print the solutions first.
    pub lists_solutions: bool,
    /// Whether to compare with the reference.
    pub verify: bool,
    /// Whether to time it on the device.
    pub time: bool,
    /// Whether to time it on the host too.
    pub wall: bool,
    /// `None` for the standard method.
    pub iterations: Option<usize>,
    /// Whether to keep the tensors out of the cache between calls.
    pub cold: bool,
    /// Whether to write the tensors to files.
    pub dump: bool,
    /// For the random inputs.
    pub seed: u64,
}

/// What one command line asks for.
#[derive(Default)]
pub struct Job {
    /// The canonical line, which gives this job again.
    pub command: String,
    /// A few words for tables: the op, its type, its sizes and its layout.
    pub label: String,
    /// The passes, in order.
    pub steps: Vec<Step>,
    /// Printed before the steps.
    pub opening_line: Option<&'static str>,
    /// Printed after the steps.
    pub closing_line: Option<&'static str>,
    /// How to run them.
    pub settings: Settings,
    /// What to tell the user about the line.
    pub notices: Vec<String>,
}

impl Job {
    /// The passes that `-F` asks for: 0 both, 1 forward, 2 backward. `step` is told whether to make the forward one.
    pub(crate) fn both_ways(flags: &Flags, step: impl Fn(bool) -> Result<Step>) -> Result<Self> {
        let passes: &[bool] = [&[true, false][..], &[true], &[false]][flags.within("forw", 0..=2)?];
        Ok(Self::from_steps(passes.iter().map(|&forward| step(forward)).collect::<Result<_>>()?))
    }

    /// A job whose canonical line has the flags of all its steps, and `-F 0` if there are several.
    pub(crate) fn from_steps(steps: Vec<Step>) -> Self {
        let Some(Step { case, .. }) = steps.first() else { return Self::default() };
        let commands: Vec<_> = steps.iter().map(|step| step.command()).collect();
        let mut words: Vec<_> = commands[0].split(' ').collect();
        for later in &commands[1..] {
            for pair in Vec::from_iter(later.split(' ').skip(2)).chunks(2) {
                if !words.contains(&pair[0]) {
                    words.extend(pair);
                }
            }
        }
        if let Some(at) = words.iter().position(|&word| word == "-F").filter(|_| steps.len() > 1) {
            words[at + 1] = "0";
        }
        let base = crate::bases::find(words[1]).map_or(words[1], |(base, _)| base.name);
        let label = case.problem.operands().first().map_or(base.into(), |Operand { desc, .. }| {
            format!("{base} {} {} {}", desc.dtype(), Dims(desc.shape()), layout_name(desc))
        });
        Self { command: words.join(" "), label, steps, ..Self::default() }
    }
}

/// PyTorch's word for a layout, since not every op's axes are N, C, H and W.
fn layout_name(desc: &TensorDesc) -> &'static str {
    if desc.is_packed(Layout::ChannelsFirst) {
        "contiguous"
    } else if desc.rank() >= 4 && desc.is_packed(Layout::ChannelsLast) {
        "channels-last"
    } else if desc.span_bytes() == desc.bytes() {
        "transposed"
    } else {
        "strided"
    }
}

impl Settings {
    pub(super) fn from_flags(flags: &Flags) -> Result<Self> {
        let solution = flags.text("solution");
        let number = solution.parse::<i64>().ok();
        let plan = PlanOptions {
            tune: flags.switches.tune || flags.has("search") && flags.is_on("search"),
            solver: number.is_none_or(|id| id > 0).then(|| solution.to_owned()),
            workspace_limit: flags
                .given("workspace_limit")
                .then(|| flags.at_least("workspace_limit", 0))
                .transpose()?,
        };
        Ok(Self {
            device: flags.device(),
            plan,
            lists_solutions: number.is_none_or(|id| id >= 0),
            verify: flags.within("verify", 0..=1)? == 1,
            time: flags.is_on("time") || flags.is_on("wall"),
            wall: flags.is_on("wall"),
            iterations: Some(flags.at_least("iter", 1)?),
            cold: flags.switches.cold,
            dump: flags.has("dump_output") && flags.is_on("dump_output"),
            seed: seed()?,
        })
    }
}

/// MIOpenDriver's seed, where 0 asks for a new one each time.
fn seed() -> Result<u64> {
    const NAME: &str = "MIOPEN_DEBUG_DRIVER_PRNG_SEED";
    match std::env::var(NAME)
        .ok()
        .filter(|text| !text.is_empty())
        .map(|text| text.parse().map_err(|_| invalid(NAME, "a whole number", text)))
    {
        None => Ok(12_345_678),
        Some(Ok(0)) => Ok(std::time::UNIX_EPOCH.elapsed().map_or(1, |since| u64::from(since.subsec_nanos()) + 1)),
        Some(seed) => Ok(seed?),
    }
}
