//! The references against results that were recorded from PyTorch.

use std::collections::HashMap;
use std::path::Path;

use oxidnn_check::{Reference, Trial};
use oxidnn_core::device::Stream;
use oxidnn_core::plan::{NanPolicy, Operand, Problem};
use oxidnn_core::tensor::Walk;
use serde::{Deserialize, Deserializer};

use super::{cpu, parse};

/// A number, or the name of one that JSON lacks.
#[derive(Clone, Copy)]
struct Value(f64);

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let value = serde_json::Value::deserialize(from)?;
        Ok(Self(value.as_f64().or_else(|| value.as_str()?.parse().ok()).expect("a number")))
    }
}

/// One line of a file in `tests/pytorch`, which the script of the same name wrote.
#[derive(Deserialize)]
struct Recording {
    command: String,
    /// Row-major values by operand name. `NAME.before` is what an output that is also read starts as.
    tensors: HashMap<String, Vec<Value>>,
}

/// With `tolerates_nan`, NaN on either side agrees with anything.
fn agree(ours: f64, theirs: f64, tolerates_nan: bool) -> bool {
    let close = theirs.is_finite() && (ours - theirs).abs() <= 1e-6 * (1.0 + theirs.abs());
    close
        || ours == theirs
        || if tolerates_nan { ours.is_nan() || theirs.is_nan() } else { ours.is_nan() && theirs.is_nan() }
}

impl Recording {
    /// Each element's offset and value.
    fn elements(&self, key: &str, Operand { desc, .. }: &Operand) -> Option<Vec<(usize, f64)>> {
        let values = self.tensors.get(key)?;
        let walk = Walk::in_order(desc, &Vec::from_iter(0..desc.rank()));
        assert_eq!(values.len(), desc.len(), "{}: the length of {key}", self.command);
        Some(values.iter().enumerate().map(|(index, value)| (walk.offset(index), value.0)).collect())
    }

    fn write(&self, trial: &mut Trial, input @ Operand { name, desc, .. }: &Operand) {
        let key = if input.is_output() { format!("{name}.before") } else { name.to_string() };
        let mut bytes = vec![0; desc.span_bytes()];
        let size = desc.dtype().size();
        for (offset, value) in self.elements(&key, input).unwrap_or_else(|| panic!("{}: no {key}", self.command)) {
            desc.dtype().encode(value, &mut bytes[offset * size..][..size]);
        }
        trial.write(name, &bytes).unwrap();
    }

    /// Whether some input has a value for which the problem tolerates a stray NaN.
    fn tolerates_nan(&self, problem: &dyn Problem) -> bool {
        problem.operands().iter().filter(|operand| !operand.is_output()).any(|Operand { name, .. }| {
            self.tensors[*name].iter().any(|Value(value)| match problem.nan_policy(name) {
                NanPolicy::None => false,
                NanPolicy::Infinities => value.is_infinite(),
                NanPolicy::Padding => !value.is_finite(),
            })
        })
    }

    /// The first difference in each output.
    fn differences(mut self, stream: &Stream) -> Vec<String> {
        let mut differences = Vec::new();
        let mut compared = 0;
        for step in &parse(&self.command).steps {
            let mut trial = Trial::new(&step.case, stream, 0).unwrap();
            let operands = step.case.problem.operands();
            operands.iter().filter(|it| it.is_read(&step.case.scalars)).for_each(|input| self.write(&mut trial, input));
            let answers = trial.answers(Reference::Cpu).unwrap();
            let tolerates_nan = self.tolerates_nan(&*step.case.problem);
            for output @ Operand { name, .. } in operands.iter().filter(|operand| operand.is_output()) {
                let ours = answers.values(stream, name).unwrap().unwrap();
                let Some(mut theirs) = self.elements(name, output) else {
                    // PyTorch has no such tensor, but a later pass may read it.
                    self.tensors.insert(name.to_string(), ours.into_iter().map(Value).collect());
                    continue;
                };
                theirs.sort_by_key(|&(offset, _)| offset);
                let different =
                    ours.into_iter().zip(theirs).find(|&(ours, (_, theirs))| !agree(ours, theirs, tolerates_nan));
                differences.extend(different.map(|(ours, (offset, theirs))| {
                    format!("{}: {name} at {offset} is {ours}, not {theirs}", self.command)
                }));
                compared += 1;
            }
        }
        assert!(compared > 0, "{}: no output was compared", self.command);
        differences
    }
}

#[test]
fn the_references_match_pytorch() {
    let stream = Stream::new(&cpu()).unwrap();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/pytorch").read_dir().unwrap();
    let files =
        folder.map(|entry| entry.unwrap().path()).filter(|path| path.extension().is_some_and(|it| it == "jsonl"));
    let text: String = files.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    assert!(!text.is_empty());
    let recordings = text.lines().map(|line| serde_json::from_str::<Recording>(line).unwrap());
    let differences = Vec::from_iter(recordings.flat_map(|recording| recording.differences(&stream)));
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
