//! A base command: its flags, and how they become a job.

use oxidnn_core::tensor::DType;

use super::{Flag, Flags, Job, Settings, Switches, integer, text};
use crate::Result;
use crate::table::Table;

/// A base command, such as `conv`.
#[derive(Clone, Copy)]
pub struct Base {
    /// Without a type's suffix.
    pub name: &'static str,
    pub(crate) about: &'static str,
    pub(crate) syntax: Syntax,
    /// Rewrites a line from MIOpen's logger into the driver's terms, and says what the logger lost.
    pub(crate) from_logger: fn(&mut [String]) -> Vec<String>,
    pub(crate) edge_cases: &'static [EdgeCases],
}

/// Either way, a base also gets those flags of [`COMMON`] that it does not name itself.
#[derive(Clone, Copy)]
pub enum Syntax {
    /// Flags, and a function that reads them.
    Coded(&'static [&'static [Flag]], fn(&Flags) -> Result<Job>),
    Table(&'static Table),
}

/// The lines by which `oxidnn selftest` takes an op to its extremes.
pub struct EdgeCases {
    pub op: &'static str,
    /// With no elements in some tensor: an empty batch, and where the op allows it an empty sum.
    pub empty: &'static [&'static str],
    /// With a tensor of more than 2^31 elements, shaped so that the host's reference takes only seconds.
    pub huge: &'static [&'static str],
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

impl Base {
    pub(crate) fn from_table(table: &'static Table) -> Self {
        let Table { name, about, from_logger, .. } = *table;
        Self { name, about, syntax: Syntax::Table(table), from_logger, edge_cases: &[] }
    }

    /// The job for `words`, which start with this base's name and a suffix for `dtype`.
    pub(crate) fn job(&self, words: &[String], dtype: DType, switches: Switches) -> Result<Job> {
        let flags = Flags::parse(words, dtype, self.table(), switches)?;
        let settings = Settings::from_flags(&flags)?;
        let job = match self.syntax {
            Syntax::Coded(_, build) => build(&flags)?,
            Syntax::Table(table) => table.job(&flags)?,
        };
        Ok(Job { settings, notices: flags.into_notices(), ..job })
    }

    fn flags(&self) -> Vec<&'static Flag> {
        let mut flags = match self.syntax {
            Syntax::Coded(flags, _) => flags.iter().copied().flatten().collect(),
            Syntax::Table(table) => table.flags(),
        };
        flags.extend(COMMON);
        flags
    }

    /// The flag that `-s` or `--long` names.
    pub(crate) fn flag(&self, word: &str) -> Option<&'static Flag> {
        self.flags().into_iter().find(|flag| flag.is_named(word))
    }

    /// Every flag that it takes.
    pub fn table(&self) -> Vec<Flag> {
        Flag::merged(self.flags().into_iter())
    }

    /// The lines of `op` with empty tensors, and those with huge ones, if this base has them.
    pub(crate) fn edge_cases(&self, op: &str) -> Option<[&'static [&'static str]; 2]> {
        match self.syntax {
            Syntax::Table(table) if table.op.name == op => Some([table.empty, table.huge]),
            _ => self.edge_cases.iter().find(|cases| cases.op == op).map(|cases| [cases.empty, cases.huge]),
        }
    }
}
