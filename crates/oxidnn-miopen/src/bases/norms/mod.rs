//! The norms and softmax.

pub mod bnorm;
pub mod lrn;
pub mod norm;
pub mod softmax;

use crate::printer::Printer;

pub const PRINTERS: &[Printer] = &[
    |run| run.print(bnorm::print),
    |run| run.print(norm::print),
    |run| run.print(softmax::print),
    |run| run.print_tables(&[lrn::TABLE]),
];
