//! Base commands as data: one table of flags gives both the printer and the parser.
//!
//! Each [`Row`] ties flags to a part of the op's [`Registration`]: a tensor, a setting or a scalar. A line prints the
//! rows in order, and `driver/table.rs` reads them back. A base whose flags depend on each other is written as code.

use oxidnn_core::plan::{Problem, Scalars};
use oxidnn_core::tensor::{Dims, TensorDesc};
use oxidnn_ops::registration::{Registration, Tensors};
use serde_json::Value;

use crate::flag::{Flag, integer, placement};
use crate::line::Line;
use crate::wording::Wording;

/// The base command of an op that has an input `x`, whose type is the base's, and a setting `pass`.
pub struct Table {
    pub name: &'static str,
    pub about: &'static str,
    pub op: Registration,
    pub rows: &'static [Row],
    pub wording: Wording,
    /// What a verified backward pass prints, if that differs.
    pub backward_success: Option<&'static str>,
    /// Rewrites a line from MIOpen's logger into the driver's terms, and says what the logger lost.
    pub from_logger: fn(&mut [String]) -> Vec<String>,
    /// For `oxidnn selftest`: lines with no elements in some tensor.
    pub empty: &'static [&'static str],
    /// Lines with a tensor of more than 2^31 elements, shaped so that the host's reference takes only seconds.
    pub huge: &'static [&'static str],
}

impl Table {
    /// A table with no rows yet, the usual wording under `title`, and a logger that needs no mending.
    pub const fn new(name: &'static str, title: &'static str, op: Registration) -> Self {
        Self {
            name,
            about: "",
            op,
            rows: &[],
            wording: Wording::usual(title),
            backward_success: None,
            from_logger: |_| Vec::new(),
            empty: &[],
            huge: &[],
        }
    }
}

/// Some flags, and what they stand for. Where there is a name, it is that of a tensor, a setting or a scalar.
pub enum Row {
    /// The shape of `x`, as lengths joined by x.
    Shape(Flag),
    /// The shape of `x` as `-n -c -H -W`, and its layout.
    Nchw,
    /// The layout of the first of these tensors that a pass has.
    Layout(&'static [Flag; 3], &'static [&'static str]),
    /// A whole tensor.
    Tensor(Flag, &'static str),
    /// A whole tensor that is left out if it is what the function gives for `x`.
    TensorOr(Flag, &'static str, fn(&TensorDesc) -> oxidnn_core::Result<TensorDesc>),
    /// A setting that is an axis of `x`.
    Axis(Flag, &'static str),
    /// A setting that is at least 1.
    Count(Flag, &'static str),
    /// A setting that is a list of numbers, joined by x.
    List(Flag, &'static str),
    /// A setting that is on or off, and is left out if it is off.
    Switch(Flag, &'static str),
    /// A setting that has one of these names, and is left out if it has the flag's default.
    Choice(Flag, &'static str, &'static [&'static str]),
    /// One of these names, or its number among them. It is printed as a name.
    NameOrNumber(Flag, &'static str, &'static [&'static str]),
    /// The same, printed as a number.
    NumberOrName(Flag, &'static str, &'static [&'static str]),
    /// A scalar, which is printed whenever the problem takes it.
    Scalar(Flag, &'static str),
    /// Scalars that are named as their flags, and are left out where they have their defaults.
    Scalars(&'static [Flag]),
    /// The passes, as `-F`.
    Passes(Flag),
    /// A flag that is no part of the problem: one that is ignored, or a common one with another default.
    Other(Flag),
}

const PASSES_HELP: &str = "0: both passes; 1: forward; 2: backward";
/// `-F`, with both passes as its default.
pub const BOTH_PASSES: Row = Row::Passes(integer("forw", 'F', "0", PASSES_HELP));
/// `-F`, with the forward pass as its default.
pub const FORWARD_PASS: Row = Row::Passes(integer("forw", 'F', "1", PASSES_HELP));

pub const IN_FLAGS: &[Flag; 3] = placement!("in");
/// If the backward pass does not read `x`, this is the layout of `dx`.
pub const IN: Row = Row::Layout(IN_FLAGS, &["x", "dx"]);
pub const OUT: Row = Row::Layout(placement!("out"), &["y", "dy"]);
pub const DIN: Row = Row::Layout(placement!("din"), &["dx"]);

/// What the names of three layout flags start with.
pub fn layout_prefix(flags: &[Flag; 3]) -> &'static str {
    flags[0].long.trim_end_matches("_layout")
}

impl Table {
    /// The line of `problem`, if that is one of this op.
    pub fn print(&self, problem: &dyn Problem, scalars: &Scalars) -> Option<String> {
        let settings = self.op.settings(problem)?;
        let tensors = Tensors::from_operands(&problem.operands());
        let x = &tensors["x"];
        let mut line = Line::new(self.name, x.dtype());
        let name_of = |setting: &str| settings[setting].as_str().unwrap_or_default();
        for row in self.rows {
            match *row {
                Row::Shape(flag) => line.flag(flag.printed_name(), Dims(x.shape())),
                Row::Nchw => line.nchw(x),
                Row::Layout(flags, names) => match names.iter().find_map(|name| tensors.exactly(name)) {
                    Some(desc) => line.placement(layout_prefix(flags), &desc),
                    None => continue,
                },
                Row::TensorOr(_, name, usual) if usual(x) == Ok(tensors[name]) => continue,
                Row::Tensor(flag, name) | Row::TensorOr(flag, name, _) => {
                    line.tensor(flag.printed_name(), &tensors[name], x.dtype())
                }
                Row::Axis(flag, name) | Row::Count(flag, name) => line.flag(flag.printed_name(), &settings[name]),
                Row::List(flag, name) => {
                    let numbers: Vec<usize> = serde_json::from_value(settings[name].clone()).ok()?;
                    line.flag(flag.printed_name(), Dims(&numbers))
                }
                Row::Switch(flag, name) => line.switch(flag.printed_name(), settings[name] == Value::Bool(true)),
                Row::Choice(flag, name, _) => line.unless_default(flag.printed_name(), name_of(name), flag.default),
                Row::NameOrNumber(flag, name, _) => line.flag(flag.printed_name(), name_of(name)),
                Row::NumberOrName(flag, name, choices) => {
                    line.flag(flag.printed_name(), choices.iter().position(|&choice| choice == name_of(name))?)
                }
                Row::Scalar(flag, name) => match scalars.get(name) {
                    Some(value) => line.flag(flag.printed_name(), value),
                    None => continue,
                },
                Row::Scalars(_) => line.scalars(scalars, &problem.scalars()),
                Row::Passes(_) => line.direction(name_of("pass").parse().ok()?),
                Row::Other(_) => continue,
            };
        }
        Some(line.finish())
    }
}
