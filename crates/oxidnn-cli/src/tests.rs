//! What must hold for every op, checked through its driver lines.

use std::collections::HashMap;
use std::path::Path;

use oxidnn_check::{Reference, Selftest, Trial};
use oxidnn_core::device::{Device, DeviceName, DeviceOptions, Stream};
use oxidnn_core::plan::Operand;
use oxidnn_core::tensor::Walk;
use serde::Deserialize;

use crate::Switches;
use crate::driver::Job;

fn parse(command: &str) -> Job {
    let words: Vec<_> = command.split(' ').skip(1).map(str::to_owned).collect();
    Job::parse(&words, Switches::default(), false).unwrap_or_else(|why| panic!("{command}: {}", why.message())).unwrap()
}

#[test]
fn a_logged_line_gives_the_same_problem_again() {
    for &(_, generator) in oxidnn_ops::OPS {
        for case in Selftest::draw(generator, 7, 300).unwrap().cases() {
            let (command, job) = (case.command(), parse(&case.command()));
            let step = job.steps.iter().find(|step| step.case.command() == command);
            let again = &step.unwrap_or_else(|| panic!("{command}\nbecame\n{}", job.command)).case;
            assert_eq!((again.scalars, again.problem.work()), (case.scalars, case.problem.work()), "{command}");
            assert_eq!(parse(&job.command).command, job.command);
        }
    }
}

/// One line of a file in `tests/pytorch`, which the script of the same name wrote.
#[derive(Deserialize)]
struct Recording {
    command: String,
    /// Row-major values by operand name. `NAME.before` is what an output that is also read starts as.
    tensors: HashMap<String, Vec<f64>>,
}

impl Recording {
    /// Each element's offset and value.
    fn elements(&self, key: &str, Operand { desc, .. }: &Operand) -> Option<Vec<(usize, f64)>> {
        let (values, walk) = (self.tensors.get(key)?, Walk::in_order(desc, &Vec::from_iter(0..desc.rank())));
        assert_eq!(values.len(), desc.len(), "{}: the length of {key}", self.command);
        Some(values.iter().enumerate().map(|(index, &value)| (walk.offset(index), value)).collect())
    }

    fn check(&mut self, stream: &Stream) {
        let (job, mut compared) = (parse(&self.command), 0);
        for step in &job.steps {
            let (mut trial, operands) = (Trial::new(&step.case, stream, 0).unwrap(), step.case.problem.operands());
            for operand @ Operand { name, desc, .. } in operands.iter().filter(|it| it.is_read(&step.case.scalars)) {
                let key = if operand.is_output() { format!("{name}.before") } else { name.to_string() };
                let (mut bytes, size) = (vec![0; desc.span_bytes()], desc.dtype().size());
                for (offset, value) in
                    self.elements(&key, operand).unwrap_or_else(|| panic!("{}: no {key}", self.command))
                {
                    desc.dtype().encode(value, &mut bytes[offset * size..][..size]);
                }
                trial.write(name, &bytes).unwrap();
            }
            let answers = trial.answers(Reference::Cpu).unwrap();
            for output in operands.iter().filter(|operand| operand.is_output()) {
                let Some(mut theirs) = self.elements(output.name, output) else {
                    // PyTorch has no such tensor, but a later pass may read it.
                    self.tensors
                        .extend(answers.values(stream, output.name).unwrap().map(|ours| (output.name.into(), ours)));
                    continue;
                };
                theirs.sort_by_key(|&(offset, _)| offset);
                for (ours, (offset, theirs)) in
                    answers.values(stream, output.name).unwrap().unwrap().into_iter().zip(theirs)
                {
                    let (command, name) = (&self.command, output.name);
                    assert!(
                        (ours - theirs).abs() <= 1e-6 * (1.0 + theirs.abs()),
                        "{command}: {name} at {offset} is {ours}, not {theirs}"
                    );
                    compared += 1;
                }
            }
        }
        assert!(compared > 0, "{}: no output was compared", self.command);
    }
}

#[test]
fn the_references_match_pytorch() {
    let stream = Stream::new(&Device::open(DeviceName::Cpu, &DeviceOptions::default()).unwrap()).unwrap();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/pytorch").read_dir().unwrap();
    let files =
        folder.map(|entry| entry.unwrap().path()).filter(|path| path.extension().is_some_and(|it| it == "jsonl"));
    let text: String = files.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    assert!(!text.is_empty());
    text.lines().for_each(|line| serde_json::from_str::<Recording>(line).unwrap().check(&stream));
}
