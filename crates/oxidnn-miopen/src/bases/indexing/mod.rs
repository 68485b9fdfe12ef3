//! Joining, indexing, padding and resizing.

pub mod cat;
pub mod getitem;
pub mod tables;

use crate::printer::Printer;

pub const PRINTERS: &[Printer] =
    &[|run| run.print(cat::print), |run| run.print(getitem::print), |run| run.print_tables(tables::TABLES)];
