//! Joining and indexing.

pub mod cat;
pub mod getitem;

use crate::printer::Printer;

pub const PRINTERS: &[Printer] = &[|run| run.print(cat::print), |run| run.print(getitem::print)];
