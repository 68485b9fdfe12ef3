//! Parsing a line by its base's [`Table`].

use oxidnn_core::plan::Case;
use oxidnn_core::tensor::TensorDesc;
use oxidnn_ops::registration::{Direction, Tensors};
use serde_json::{Value, json};

use super::{Flag, Flags, Job, NCHW, Step};
use crate::Result;
use crate::table::{IN_FLAGS, Row, Table, layout_prefix};
use crate::wording::Wording;

impl Table {
    pub(super) fn flags(&'static self) -> Vec<&'static Flag> {
        let mut all = Vec::new();
        for row in self.rows {
            match row {
                Row::Nchw => all.extend(NCHW.iter().chain(IN_FLAGS)),
                Row::Layout(flags, _) => all.extend(*flags),
                Row::Scalars(flags) => all.extend(*flags),
                Row::Shape(flag)
                | Row::Tensor(flag, _)
                | Row::TensorOr(flag, ..)
                | Row::Axis(flag, _)
                | Row::Count(flag, _)
                | Row::List(flag, _)
                | Row::Switch(flag, _)
                | Row::Choice(flag, ..)
                | Row::NameOrNumber(flag, ..)
                | Row::NumberOrName(flag, ..)
                | Row::Scalar(flag, _)
                | Row::Passes(flag)
                | Row::Other(flag) => all.push(flag),
            }
        }
        all
    }

    pub(super) fn job(&self, flags: &Flags) -> Result<Job> {
        Job::both_ways(flags, |forward| self.step(flags, Direction::backward_if(!forward)))
    }

    fn step(&self, flags: &Flags, pass: Direction) -> Result<Step> {
        let x = match self.rows.iter().find(|row| matches!(row, Row::Shape(_))) {
            Some(Row::Shape(flag)) => flags.placed_tensor(flag.long, "in")?,
            _ => flags.nchw()?,
        };
        let mut tensors = vec![("x", x)];
        let mut settings = json!({ "pass": pass });
        let mut scalars = Vec::new();
        for row in self.rows {
            match *row {
                Row::Tensor(flag, name) => tensors.push((name, flags.tensor(flag.long, flags.dtype)?)),
                Row::TensorOr(flag, name, usual) => {
                    tensors.push((name, flags.optional_tensor(flag.long, x.dtype())?.map_or_else(|| usual(&x), Ok)?));
                }
                Row::Axis(flag, name) => settings[name] = flags.axis(flag.long, x.rank())?.into(),
                Row::Count(flag, name) => settings[name] = flags.at_least(flag.long, 1)?.into(),
                Row::List(flag, name) => settings[name] = flags.lengths(flag.long, flags.text(flag.long))?.into(),
                Row::Switch(flag, name) => settings[name] = flags.is_on(flag.long).into(),
                Row::Choice(flag, name, choices) => settings[name] = by_name(flags, &flag, choices)?.into(),
                Row::NameOrNumber(flag, name, choices) | Row::NumberOrName(flag, name, choices) => {
                    settings[name] = by_name_or_number(flags, &flag, choices)?.into();
                }
                Row::Scalar(flag, name) => scalars.push((name, flag.long)),
                _ => {}
            }
        }
        let case = self.with_layouts(flags, &settings, tensors)?;
        let success = self.backward_success.filter(|_| pass.is_backward()).unwrap_or(self.wording.success);
        let step = Wording { success, ..self.wording }.step_for_case(flags, !pass.is_backward(), case)?;
        step.with_renamed_scalars(flags, &scalars)
    }

    /// The op infers the shapes of the tensors that are not `given`, and then the flags lay those out.
    fn with_layouts(&self, flags: &Flags, settings: &Value, mut given: Vec<(&str, TensorDesc)>) -> Result<Case> {
        let build = |tensors: &[(&str, TensorDesc)]| self.op.build(settings, &tensors.iter().copied().collect(), &[]);
        let inferred = Tensors::from_operands(&build(&given)?.problem.operands());
        for row in self.rows {
            let Row::Layout(layout, names) = *row else { continue };
            let found = names.iter().find_map(|&name| Some((name, inferred.exactly(name)?)));
            if let Some((name, desc)) = found.filter(|_| names[0] != "x") {
                given.push((name, flags.placed(layout_prefix(layout), desc.dtype(), desc.shape())?));
            }
        }
        Ok(build(&given)?)
    }
}

fn by_name(flags: &Flags, flag: &Flag, choices: &[&'static str]) -> Result<&'static str> {
    let found = choices.iter().find(|choice| choice.eq_ignore_ascii_case(flags.text(flag.long)));
    found.copied().ok_or_else(|| flags.refuse(flag.long, format_args!("one of {}", choices.join(", "))))
}

fn by_name_or_number(flags: &Flags, flag: &Flag, choices: &[&'static str]) -> Result<&'static str> {
    match flags.text(flag.long).parse::<i64>() {
        Ok(_) => Ok(choices[flags.within(flag.long, 0..=choices.len() - 1)?]),
        Err(_) => by_name(flags, flag, choices),
    }
}
