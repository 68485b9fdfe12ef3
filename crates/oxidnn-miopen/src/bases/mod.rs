//! The base commands, by family. Each prints a problem as its line, and beside that parses the line again.

#[cfg(feature = "attention")]
mod attention;
#[cfg(feature = "conv")]
mod conv;
#[cfg(feature = "fusion")]
mod fusion;
#[cfg(feature = "gemm")]
mod gemm;
#[cfg(feature = "indexing")]
mod indexing;
#[cfg(feature = "gemm")]
mod linear;
#[cfg(feature = "losses")]
mod losses;
#[cfg(feature = "norms")]
mod norms;
#[cfg(feature = "parser")]
mod parse;
#[cfg(feature = "pointwise")]
mod pointwise;
#[cfg(feature = "pool")]
mod pool;
#[cfg(any(feature = "conv", feature = "norms"))]
mod post_ops;
#[cfg(feature = "reductions")]
mod reductions;
#[cfg(feature = "rnn")]
mod rnn;

#[cfg(feature = "parser")]
pub use self::parse::{BASES, empty_cases, find, huge_cases, is_miopen_base, overview, parse};
use crate::printer::Printer;

pub(crate) const PRINTERS: &[&[Printer]] = &[
    #[cfg(feature = "conv")]
    &[
        |run| run.print(conv::print::print),
        |run| run.print(conv::print::print_bias_gradient),
        |run| run.print(conv::print::print_formats),
    ],
    #[cfg(feature = "fusion")]
    &[|run| run.print(fusion::print)],
    #[cfg(feature = "gemm")]
    &[|run| run.print(gemm::print), |run| run.print(linear::print)],
    #[cfg(feature = "rnn")]
    &[|run| run.print(rnn::print)],
    #[cfg(feature = "attention")]
    &[|run| run.print(attention::print)],
    #[cfg(feature = "pool")]
    &[|run| run.print(pool::print)],
    #[cfg(feature = "norms")]
    norms::PRINTERS,
    #[cfg(feature = "pointwise")]
    pointwise::PRINTERS,
    #[cfg(feature = "reductions")]
    reductions::PRINTERS,
    #[cfg(feature = "losses")]
    losses::PRINTERS,
    #[cfg(feature = "indexing")]
    indexing::PRINTERS,
];

/// For the problems whose stored key is not their line.
pub(crate) const TUNING_KEYS: &[&[Printer]] = &[
    #[cfg(feature = "pool")]
    &[|run| run.print(pool::tuning_key)],
];

/// For the problems whose line has changed since users stored it.
pub(crate) const TUNING_ALIASES: &[&[Printer]] = &[
    #[cfg(feature = "conv")]
    &[|run| run.print(conv::print::tuning_alias)],
    #[cfg(feature = "fusion")]
    &[|run| run.print(fusion::tuning_alias)],
];
