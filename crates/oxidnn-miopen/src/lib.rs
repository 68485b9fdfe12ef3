//! MIOpenDriver's command lines: every problem prints as one, and with the feature `parser` lines and logs are read.
//!
//! Lines name problems in logs and in the tuning database, so what a problem prints as never changes.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

// Tables and flags also hold what only the parser reads.
#![cfg_attr(not(feature = "parser"), allow(dead_code, unused_imports, unused_macros))]

pub mod bases;
#[cfg(feature = "parser")]
pub mod driver;
#[cfg(feature = "parser")]
mod failure;
mod flag;
mod line;
#[cfg(feature = "parser")]
pub mod log;
mod printer;
mod table;
#[cfg(feature = "parser")]
pub mod text;
mod wording;

use oxidnn_core::Notation;
use oxidnn_core::plan::{Problem, Scalars};

#[cfg(feature = "parser")]
pub use crate::failure::{Failure, Result};
use crate::printer::Run;

/// Makes a device log its runs, and key its tuning database, by driver lines.
pub const NOTATION: Notation = Notation { command, tuning_key, tuning_alias };

/// The line that runs this one pass again.
pub fn command(problem: &dyn Problem, scalars: &Scalars) -> String {
    format!("MIOpenDriver {}", base_and_flags(&Run { problem, scalars }))
}

/// A problem that is only ever a step of another's has no base command.
fn base_and_flags(run: &Run) -> String {
    run.first(bases::PRINTERS).unwrap_or_else(|| format!("{:?}", run.problem))
}

fn tuning_key(problem: &dyn Problem) -> String {
    let run = Run { problem, scalars: &problem.scalars() };
    run.first(bases::TUNING_KEYS).unwrap_or_else(|| base_and_flags(&run))
}

fn tuning_alias(problem: &dyn Problem) -> Option<String> {
    Run { problem, scalars: &problem.scalars() }.first(bases::TUNING_ALIASES)
}
