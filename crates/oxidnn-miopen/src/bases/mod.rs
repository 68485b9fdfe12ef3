//! The base commands, by family. Each prints a problem as its line, and beside that parses the line again.

mod conv;
mod fusion;
mod gemm;
mod indexing;
mod losses;
mod norms;
#[cfg(feature = "parser")]
mod parse;
mod pointwise;
mod pool;
mod reductions;
mod rnn;

#[cfg(feature = "parser")]
pub use self::parse::{BASES, empty_cases, find, huge_cases, is_miopen_base, overview, parse};
use crate::printer::Printer;

pub(crate) const PRINTERS: &[&[Printer]] = &[
    &[|run| run.print(conv::print::print), |run| run.print(conv::print::print_bias_gradient)],
    &[|run| run.print(fusion::print)],
    &[|run| run.print(gemm::print)],
    &[|run| run.print(rnn::print)],
    &[|run| run.print(pool::print)],
    norms::PRINTERS,
    pointwise::PRINTERS,
    reductions::PRINTERS,
    losses::PRINTERS,
    indexing::PRINTERS,
];

/// For the problems whose stored key is not their line.
pub(crate) const TUNING_KEYS: &[&[Printer]] = &[&[|run| run.print(pool::tuning_key)]];

/// For the problems whose line has changed since users stored it.
pub(crate) const TUNING_ALIASES: &[&[Printer]] =
    &[&[|run| run.print(conv::print::tuning_alias)], &[|run| run.print(fusion::tuning_alias)]];
