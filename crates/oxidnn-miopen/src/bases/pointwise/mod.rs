//! The element-wise ops.

pub mod adam;
pub mod dropout;
pub mod tables;
pub mod tensorop;

use crate::printer::Printer;

pub const PRINTERS: &[Printer] = &[
    |run| run.print(adam::print),
    |run| run.print(dropout::print),
    |run| run.print(tensorop::print),
    |run| run.print_tables(tables::TABLES),
];
