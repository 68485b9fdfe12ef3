//! From a command line to the work that it asks for.

use std::path::PathBuf;

use oxidnn_check::Verdict;
use oxidnn_core::device::DeviceName;
use oxidnn_core::invalid;
use oxidnn_core::plan::{Candidate, Case, PlanOptions, Scalar};
use oxidnn_core::tensor::{DType, Dims};

use super::{Flag, Flags, Switches, Timing, files, integer, text};
use crate::Result;

/// A base command: a flag table, and how its flags become problems.
pub struct Base {
    pub name: &'static str,
    pub about: &'static str,
    /// It also gets those of [`COMMON`] that it does not name itself.
    pub flags: &'static [&'static [Flag]],
    pub build: fn(&Flags) -> Result<Job>,
    /// Rewrites a line from MIOpen's logger into the driver's terms, and says what the logger lost.
    pub from_logger: fn(&mut [String]) -> Vec<String>,
}

const COMMON: &[Flag] = &[
    integer("iter", 'i', "10", "Calls in each timing"),
    integer("verify", 'V', "1", "1: compare with the reference"),
    integer("time", 't', "0", "1: print times"),
    integer("wall", 'w', "0", "1 or 2: also print the time on the host"),
    text(
        "solution",
        ' ',
        "-1",
        "Force a solver by its name, its id or NAME:CONFIGURATION; 0 lists them and takes the best estimate",
    ),
    integer("workspace_limit", ' ', "", "The most scratch bytes that a solution may use"),
];

/// A step's lines in MIOpenDriver's words, which scripts parse.
pub trait Lines {
    fn timing(&self, timing: &Timing) -> Vec<String>;
    fn verdict(&self, verdict: &Verdict) -> String;
    fn solutions(&self, _solutions: &[Candidate]) -> Vec<String> {
        Vec::new()
    }
}

type Maker = Box<dyn Fn() -> Vec<u8>>;

/// One pass of a command.
pub struct Step {
    /// As `--json` names it.
    pub pass: &'static str,
    pub case: Case,
    pub lines: Box<dyn Lines>,
    /// Inputs that come from files: the operand and the path.
    pub files: Vec<(&'static str, PathBuf)>,
    /// Inputs whose bytes the flags decide, each with what makes them.
    pub data: Vec<(&'static str, Maker)>,
    /// For `-o`: each operand, and the name of its dump.
    pub dumps: Vec<(&'static str, &'static str)>,
}

impl Step {
    pub fn new(pass: &'static str, case: Case, lines: impl Lines + 'static) -> Self {
        Self { pass, case, lines: Box::new(lines), files: Vec::new(), data: Vec::new(), dumps: Vec::new() }
    }

    /// Takes each scalar for which the command line has a flag of the same name.
    pub fn with_scalars(mut self, flags: &Flags) -> Result<Self> {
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
    pub fn with_renamed_scalars(mut self, flags: &Flags, table: &[(&str, &str)]) -> Result<Self> {
        for (name, flag) in table {
            if self.case.scalars.get(name).is_some() {
                self.case.scalars.set(name, flags.float(flag))?;
            }
        }
        Ok(self)
    }

    /// For each (operand, file flag, dump name) whose operand this step has: names its dump, and if it is an input,
    /// reads it from the file that the flag gives. An operand without such a flag has "" for it.
    pub fn with_files(mut self, flags: &Flags, table: &[(&'static str, &str, &'static str)]) -> Result<Self> {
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
}

/// How to run a job's steps.
#[derive(Clone, Default)]
pub struct Settings {
    pub device: Option<DeviceName>,
    pub plan: PlanOptions,
    pub lists_solutions: bool,
    pub verify: bool,
    pub time: bool,
    pub wall: bool,
    /// `None` for the standard method.
    pub iterations: Option<usize>,
    pub cold: bool,
    pub dump: bool,
    pub seed: u64,
}

/// What one command line asks for.
#[derive(Default)]
pub struct Job {
    /// The canonical line, which gives this job again.
    pub command: String,
    /// A few words for tables.
    pub label: String,
    pub steps: Vec<Step>,
    /// Printed before the steps.
    pub opening_line: Option<&'static str>,
    /// Printed after the steps.
    pub closing_line: Option<&'static str>,
    pub settings: Settings,
    pub notices: Vec<String>,
}

impl Job {
    /// The passes that `-F` asks for: 0 both, 1 forward, 2 backward. `step` is told whether to make the forward one.
    pub fn both_ways(flags: &Flags, step: impl Fn(bool) -> Result<Step>) -> Result<Self> {
        let passes: &[bool] = [&[true, false][..], &[true], &[false]][flags.within("forw", 0..=2)?];
        Ok(Self::of(passes.iter().map(|&forward| step(forward)).collect::<Result<_>>()?))
    }

    /// A job whose canonical line has the flags of all its steps, and `-F 0` if there are several.
    pub fn of(steps: Vec<Step>) -> Self {
        let Some(Step { case, .. }) = steps.first() else { return Self::default() };
        let commands: Vec<_> = steps.iter().map(|step| step.case.command()).collect();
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
        let shape = case.problem.operands().first().map(|operand| Dims(operand.desc.shape()).to_string());
        let label = format!("{} {}", words[1], shape.unwrap_or_default());
        Self { command: words.join(" "), label, steps, ..Self::default() }
    }
}

impl Base {
    /// The job for `words`, which start with this base's name and a suffix for `dtype`.
    pub fn job(&self, words: &[String], dtype: DType, switches: Switches) -> Result<Job> {
        let flags = Flags::parse(words, dtype, self.table(), switches)?;
        let job = Job { settings: Settings::from_flags(&flags)?, ..(self.build)(&flags)? };
        Ok(Job { notices: flags.into_notices(), ..job })
    }

    /// The flag that is spelled `-s` or `--long`.
    pub fn flag(&self, spelling: &str) -> Option<&'static Flag> {
        self.flags.iter().copied().chain([COMMON]).flatten().find(|flag| flag.is_spelled(spelling))
    }

    /// Every flag that it takes.
    pub fn table(&self) -> Vec<Flag> {
        Flag::merged(self.flags.iter().copied().chain([COMMON]).flatten())
    }
}

impl Settings {
    fn from_flags(flags: &Flags) -> Result<Self> {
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
