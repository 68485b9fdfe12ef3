//! The losses.

pub mod ctc;
pub mod multi_margin;
pub mod soft_margin;

use crate::printer::Printer;

pub const PRINTERS: &[Printer] =
    &[|run| run.print(ctc::print), |run| run.print(multi_margin::print), |run| run.print(soft_margin::print)];
