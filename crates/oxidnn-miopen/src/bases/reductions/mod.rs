//! Reductions and selection.

pub mod kthvalue;
pub mod reduce;

use crate::printer::Printer;

pub const PRINTERS: &[Printer] = &[|run| run.print(kthvalue::print), |run| run.print(reduce::print)];
