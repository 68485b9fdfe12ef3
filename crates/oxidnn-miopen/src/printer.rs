//! From a problem of any type to the printer for its type.

use std::any::Any;

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_ops::registration::Tensors;

use crate::table::Table;

/// Gives the base and the flags of a run, if its problem is of the printer's op.
pub type Printer = fn(&Run) -> Option<String>;

/// What a line describes.
pub struct Run<'a> {
    pub problem: &'a dyn Problem,
    pub scalars: &'a Scalars,
}

impl Run<'_> {
    /// Calls `print` with the problem and its operands, if it is a `P`.
    pub fn print<P: Problem>(&self, print: fn(&P, &Tensors, &Scalars) -> String) -> Option<String> {
        let problem = (self.problem as &dyn Any).downcast_ref::<P>()?;
        Some(print(problem, &Tensors::from_operands(&problem.operands()), self.scalars))
    }

    /// Prints by the table for the problem's op, if that is among these.
    pub fn print_tables(&self, tables: &[Table]) -> Option<String> {
        tables.iter().find_map(|table| table.print(self.problem, self.scalars))
    }

    /// What the first printer that knows the problem gives.
    pub fn first(&self, printers: &[&[Printer]]) -> Option<String> {
        printers.iter().copied().flatten().find_map(|print| print(self))
    }
}
