//! Properties of the parsers, on random inputs from a fixed seed. `OXIDNN_FUZZ=n` tries n times as many.

use std::collections::BTreeMap;

use oxidnn_check::Selftest;
use oxidnn_core::device::{Device, Target};
use oxidnn_core::plan::database::Database;
use oxidnn_core::plan::{Candidates, Operand};
use oxidnn_registry::OPS;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::{command_of, cpu, words};
use crate::driver::{Job, Switches};
use crate::{bases, log};

/// Numbers at the edges of each integer type, and of our own limits.
const NUMBERS: &str = "0 1 2 3 -1 7 255 256 32767 65535 65536 16777216 268435455 536870911 1073741823 1073741824 \
    2147483647 2147483648 4294967296 1099511627776 9007199254740992 9223372036854775807 -9223372036854775808 \
    18446744073709551615";
const OTHER_VALUES: &str = " () x , 1x 0x0 1x1x1x1x1x1x1x1 1x1x1x1x1x1x1x1x1 2,0 2x3,0x0 4,align3 4,int8 4,fp64 2x2,NC \
    NHWC NWC nan inf 1e300 -1e-300 fp16 int32 uint8 \u{e9}\u{e9} full channel same trans relu - --";

/// Calls `check` on `cases` inputs. If it panics, this fails with the simplest input on which it does.
fn for_all<S: Strategy>(cases: u32, inputs: S, check: impl Fn(S::Value)) {
    let times: u32 = std::env::var("OXIDNN_FUZZ").map_or(1, |times| times.parse().unwrap());
    let config =
        Config { cases: cases * times, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&inputs, |input| {
        check(input);
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
}

/// Picks one of some choices that are separated by spaces.
fn one_of(choices: &'static str) -> impl Strategy<Value = &'static str> {
    select(Vec::from_iter(choices.split(' ')))
}

/// Lines that run, for every base.
fn valid_lines() -> Vec<String> {
    let mut lines = Vec::new();
    for &(_, generator) in OPS.iter() {
        lines.extend(Selftest::draw(generator, 3, 20).unwrap().cases().iter().map(command_of));
    }
    lines.extend(bases::BASES.iter().cycle().take(200).map(|base| format!("MIOpenDriver {}", base.name)));
    lines
}

/// A change to a command line.
#[derive(Clone, Debug)]
enum FlagEdit {
    /// Replaces one of the numbers in one of the values.
    Replace { value: Index, part: Index, number: &'static str },
    /// Adds one of the base's flags.
    Add { flag: Index, value: &'static str },
}

impl FlagEdit {
    fn any() -> impl Strategy<Value = Self> {
        let replace = (any::<Index>(), any::<Index>(), one_of(NUMBERS));
        let add = (any::<Index>(), prop_oneof![3 => one_of(NUMBERS), 1 => one_of(OTHER_VALUES)]);
        prop_oneof![
            replace.prop_map(|(value, part, number)| Self::Replace { value, part, number }),
            add.prop_map(|(flag, value)| Self::Add { flag, value }),
        ]
    }

    /// `words` are the base, and then pairs of a flag and its value.
    fn apply(&self, words: &mut Vec<String>) {
        match self {
            Self::Replace { .. } if words.len() < 3 => {}
            Self::Replace { value, part, number } => {
                let place = 2 + 2 * value.index((words.len() - 1) / 2);
                let mut parts = Vec::from_iter(words[place].split_inclusive(['x', ',']).map(str::to_owned));
                if !parts.is_empty() {
                    let part = part.get_mut(&mut parts);
                    *part = format!("{number}{}", part.trim_start_matches(|c: char| c.is_ascii_digit()));
                }
                words[place] = parts.concat();
            }
            Self::Add { flag, value } => {
                let (base, _) = bases::find(&words[0]).unwrap();
                let flags = Vec::from_iter(base.table());
                words.extend([format!("--{}", flag.get(&flags).long), value.to_string()]);
            }
        }
    }
}

/// Does all that happens to a job before its memory is allocated. A small one is also run, with every solver.
fn plan_and_run(job: &Job, device: &Device, targets: &[Target]) {
    for case in job.steps.iter().map(|step| &step.case) {
        for target in targets {
            for candidate in Candidates::of(&*case.problem, target).offered {
                let _ = (candidate.label(), candidate.solution().workspace(), candidate.solution().packing());
            }
        }
        let work = case.problem.work();
        let bytes = Operand::total_bytes(&case.problem.operands());
        if work.flops < 1e5 && work.bytes < 1e5 && bytes < 100_000 {
            let mut test = Selftest::of(vec![case.clone()]);
            test.solutions_per_solver = 1;
            for failure in test.run(device).unwrap().failures {
                // A plan may still refuse an argument by name, and an extreme scalar may take results beyond their
                // error bounds. Any other error is a fault, and so is any stray write.
                let is_refusal = failure.contains(" must be ");
                let is_inexact = failure.contains("elements are wrong") && case.scalars != case.problem.scalars();
                assert!((is_refusal || is_inexact) && !failure.contains("out of bounds"), "{failure}");
            }
        }
    }
}

#[test]
fn any_flags_are_refused_with_a_reason_or_give_a_job_that_runs() {
    let device = cpu();
    let [h100, a100] = ["h100", "a100"].map(|name| Target::Gpu(oxidnn_backends::target(name).unwrap()));
    let targets = [device.target().clone(), h100, a100];
    let lines = (select(valid_lines()), vec(FlagEdit::any(), 1..=3)).prop_map(|(line, edits)| {
        let mut words = words(&line);
        edits.iter().for_each(|edit| edit.apply(&mut words));
        words
    });
    for_all(4000, lines, |words| match bases::parse(&words, Switches::default()) {
        Ok(job) => plan_and_run(&job, &device, &targets),
        Err(why) => assert!(!why.message().is_empty()),
    });
}

/// A change to a few bytes of a file.
#[derive(Clone, Debug)]
enum Damage {
    Cut,
    Repeat,
    Overwrite(Vec<u8>),
    Insert(&'static str),
}

/// Damages `text` in up to `most` places. `insertions` are what means something to its parser.
fn damaged(
    text: impl Strategy<Value = String>,
    insertions: &'static [&'static str],
    most: usize,
) -> impl Strategy<Value = Vec<u8>> {
    let damage = prop_oneof![
        Just(Damage::Cut),
        Just(Damage::Repeat),
        any::<u8>().prop_map(|byte| Damage::Overwrite(vec![byte])),
        one_of(NUMBERS).prop_map(|number| Damage::Overwrite(number.into())),
        select(insertions).prop_map(Damage::Insert),
    ];
    (text, vec((damage, any::<Index>(), 0..12usize), 1..=most)).prop_map(|(text, damages)| {
        let mut bytes = text.into_bytes();
        for (damage, start, length) in damages {
            let start = start.index(bytes.len() + 1);
            let range = start..bytes.len().min(start + length);
            let replacement = match damage {
                Damage::Cut => Vec::new(),
                Damage::Repeat => bytes[range.clone()].repeat(2),
                Damage::Overwrite(other) => other,
                Damage::Insert(mark) => [mark.as_bytes(), &bytes[range.clone()]].concat(),
            };
            bytes.splice(range, replacement);
        }
        bytes
    })
}

#[test]
fn any_log_is_read_and_each_entry_names_one_of_its_lines() {
    const MARKS: &[&str] = &[
        "MIOpenDriver ",
        "Command [X] ",
        "\\\n",
        " ^\r\n",
        "\r",
        "'",
        "\"",
        "', '",
        "]",
        "\x1b[",
        "\0",
        "\u{2014}",
        "\u{feff}",
        "\u{a0}",
        " -T {1,2} ",
        " -Si {",
        " --weight ",
        " -dims ",
        " -n ",
        " -k ",
        " -g 2 -m trans ",
        "$X",
        "oxidnn ",
        "\nconv -n 1,",
        "\ncount,command\n",
        "\t",
        " | ",
        " 1,200x",
        "\u{d7}",
    ];
    let logged = valid_lines().into_iter().map(|line| format!("MIOpen(HIP): Command [X] ./bin/{line}"));
    let messy = include_str!("../../tests/logs/messy.log").lines().cycle().take(700).map(str::to_owned);
    let logs = vec(select(Vec::from_iter(logged.chain(messy))), 1..=3).prop_map(|lines| lines.join("\n"));
    for_all(2000, damaged(logs, MARKS, 11), |bytes| {
        let last_line = 1 + bytes.iter().filter(|byte| b"\r\n".contains(byte)).count();
        for entry in log::read(&bytes[..]).unwrap().entries {
            assert!((1..=last_line).contains(&entry.line));
            match entry.words.map(|words| bases::parse(&words, Switches::default())) {
                Ok(Ok(_)) => {}
                Ok(Err(why)) => assert!(!why.message().is_empty()),
                Err(why) => assert!(!why.is_empty()),
            }
        }
    });
}

#[test]
fn colours_line_ends_and_other_output_change_no_command_and_no_count() {
    let commands = Vec::from_iter(valid_lines().into_iter().filter(|line| words(line).len() > 1).step_by(40));
    let escape = || select(&["", "\x1b[0m", "\x1b[1;32m", "\x1b[38;5;208m", "\x1b[K", "\x1b]0;a title\x07"][..]);
    let other_output = select(&["", "epoch 3: loss 0.25\n", "\n", " 40%|####    | 2/5\r"][..]);
    let line = (select(commands), other_output, escape(), escape(), select(&["\n", "\r\n"][..]));
    for_all(300, vec(line, 1..20), |lines| {
        let mut text = String::new();
        let mut expected = BTreeMap::new();
        for (command, other_output, before, after, line_end) in lines {
            text += &format!("{other_output}{before}./bin/{command}{after}{line_end}");
            *expected.entry(words(&command)).or_insert(0) += 1;
        }
        let entries = log::read(text.as_bytes()).unwrap().entries;
        let counts = BTreeMap::from_iter(entries.into_iter().map(|entry| (entry.words.unwrap(), entry.count)));
        assert_eq!(counts, expected);
    });
}

#[test]
fn an_export_is_refused_with_a_reason_or_imported_whole() {
    const EXPORT: &str = r#"{"format":"oxidnn tuning","version":1,"entries":2}
{"device":"d","problem":"conv -n 1","workspace_limit":null,"choices":"0","ranking":[["a:b",1.5],["c:d",2]]}
{"device":"d","problem":"conv -n 2","workspace_limit":64,"choices":"1f","ranking":[]}"#;
    const MARKS: &[&str] = &["[", "{", "\"", ",", "\n", "null", "1e999", "\\ud800", "../"];
    for_all(1000, damaged(Just(EXPORT.to_owned()), MARKS, 1), |bytes| {
        let imported = match Database::parse_export(&String::from_utf8_lossy(&bytes)) {
            Ok(imported) => imported,
            Err(why) => return assert!(!why.to_string().is_empty()),
        };
        let folder = tempfile::tempdir().unwrap();
        let database = Database::at(folder.path());
        database.import(&imported).unwrap();
        let (entries, damaged) = database.entries().unwrap();
        assert_eq!((entries.len(), damaged), (imported.len(), 0));
        assert_eq!(Database::parse_export(&Database::export(&entries)), Ok(entries));
    });
}
