//! Seeded fuzzing of the parsers. `OXIDNN_FUZZ=n` makes it n times as long.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use oxidnn_check::Selftest;
use oxidnn_core::device::{Device, Target};
use oxidnn_core::plan::database::Database;
use oxidnn_core::plan::{Candidates, Operand};
use oxidnn_registry::OPS;

use super::{command_of, cpu, words};
use crate::driver::{Job, Switches};
use crate::{bases, log};

/// Numbers at the edges of each integer type, and of our own limits.
const NUMBERS: &str = "0 1 2 3 -1 7 255 256 32767 65535 65536 16777216 268435455 536870911 1073741823 1073741824 \
    2147483647 2147483648 4294967296 1099511627776 9007199254740992 9223372036854775807 -9223372036854775808 \
    18446744073709551615";
const OTHER_VALUES: &str = " () x , 1x 0x0 1x1x1x1x1x1x1x1 1x1x1x1x1x1x1x1x1 2,0 2x3,0x0 4,align3 4,int8 4,fp64 2x2,NC \
    NHWC NWC nan inf 1e300 -1e-300 fp16 int32 uint8 \u{e9}\u{e9} full channel same trans relu - --";

/// Makes `rounds` inputs, and fails with those on which `check` panics.
fn fuzz<Input: std::fmt::Debug>(rounds: usize, mut make: impl FnMut(&mut Rng) -> Input, check: impl Fn(&Input)) {
    let times = std::env::var("OXIDNN_FUZZ").map_or(1, |times| times.parse().unwrap());
    let mut rng = Rng::with_seed(1);
    let inputs = std::iter::repeat_with(|| make(&mut rng)).take(rounds * times);
    let fails =
        |input: &Input| catch_unwind(AssertUnwindSafe(|| check(input))).inspect_err(|_| println!("{input:?}")).is_err();
    assert_eq!(inputs.filter(fails).count(), 0, "inputs that panicked");
}

fn one_of<'a>(rng: &mut Rng, choices: &'a str) -> &'a str {
    rng.choice(Vec::from_iter(choices.split(' '))).unwrap()
}

/// Lines that run, for every base.
fn sound_lines() -> Vec<String> {
    let tests = OPS.iter().map(|&(_, generator)| Selftest::draw(generator, 3, 20).unwrap());
    let random = tests.flat_map(|test| Vec::from_iter(test.cases().iter().map(command_of)));
    random.chain(bases::BASES.iter().cycle().take(200).map(|base| format!("MIOpenDriver {}", base.name))).collect()
}

/// Replaces one of the numbers in a value, or adds a flag of the base with any value.
fn change_a_flag(rng: &mut Rng, words: &mut Vec<String>) {
    if words.len() > 2 && rng.bool() {
        let value = rng.choice(words[2..].iter_mut().step_by(2)).unwrap();
        let mut parts = Vec::from_iter(value.split_inclusive(['x', ',']).map(str::to_owned));
        if let Some(part) = rng.choice(&mut parts) {
            *part = one_of(rng, NUMBERS).to_owned() + part.trim_start_matches(|c: char| c.is_ascii_digit());
        }
        *value = parts.concat();
    } else {
        let flag = rng.choice(bases::find(&words[0]).unwrap().0.table()).unwrap();
        let values = if rng.usize(..4) == 0 { OTHER_VALUES } else { NUMBERS };
        words.extend([format!("--{}", flag.long), one_of(rng, values).into()]);
    }
}

/// All that happens to a job before its memory is allocated. A small one is also run, with every solver.
fn exercise(job: &Job, device: &Device) {
    for case in job.steps.iter().map(|step| &step.case) {
        for target in [
            device.target(),
            &Target::Gpu(oxidnn_backends::target("h100").unwrap()),
            &Target::Gpu(oxidnn_backends::target("a100").unwrap()),
        ] {
            for candidate in Candidates::of(&*case.problem, target).offered {
                let _ = (candidate.label(), candidate.solution().workspace(), candidate.solution().packing());
            }
        }
        let work = case.problem.work();
        let bytes = Operand::total_bytes(&case.problem.operands());
        if work.flops < 1e5 && work.bytes < 1e5 && bytes < 100_000 {
            let mut test = Selftest::of(vec![case.clone()]);
            test.solutions_per_solver = 1;
            // Extreme scalars may put results out of bounds, but nothing may put a write there.
            let failures = test.run(device).unwrap_or_default().failures;
            assert!(failures.iter().all(|failure| !failure.contains("out of bounds")), "{failures:?}");
        }
    }
}

#[test]
fn no_flags_make_anything_panic() {
    let lines = sound_lines();
    let device = cpu();
    let make = |rng: &mut Rng| {
        let mut words = words(rng.choice(&lines).unwrap());
        (0..rng.usize(1..=3)).for_each(|_| change_a_flag(rng, &mut words));
        words.join(" ")
    };
    fuzz(4000, make, |line| match bases::parse(&words(&format!(" {line}")), Switches::default()) {
        Ok(job) => exercise(&job, &device),
        Err(why) => assert!(!why.message().is_empty()),
    });
}

/// Cuts, repeats, overwrites or inserts a few bytes.
fn garble(rng: &mut Rng, bytes: &mut Vec<u8>, insertions: &[&str]) {
    let start = rng.usize(..=bytes.len());
    let range = start..bytes.len().min(start + rng.usize(..12));
    let replacement = match rng.usize(..5) {
        0 => Vec::new(),
        1 => bytes[range.clone()].repeat(2),
        2 => vec![rng.u8(..)],
        3 => one_of(rng, NUMBERS).into(),
        _ => [rng.choice(insertions).unwrap().as_bytes(), &bytes[range.clone()]].concat(),
    };
    bytes.splice(range, replacement);
}

#[test]
fn no_log_makes_the_reader_panic() {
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
    let logged = sound_lines().into_iter().map(|line| format!("MIOpen(HIP): Command [X] ./bin/{line}"));
    let messy = include_str!("../../tests/logs/messy.log").lines().cycle().take(700).map(str::to_owned);
    let lines = Vec::from_iter(logged.chain(messy));
    let make = |rng: &mut Rng| {
        let mut bytes = [(); 3].map(|()| rng.choice(&lines).unwrap().as_str()).join("\n").into_bytes();
        (0..rng.usize(1..12)).for_each(|_| garble(rng, &mut bytes, MARKS));
        bytes
    };
    fuzz(2000, make, |bytes| {
        let last_line = 1 + bytes.iter().filter(|byte| b"\r\n".contains(byte)).count();
        for entry in log::read(&bytes[..]).unwrap().entries {
            assert!((1..=last_line).contains(&entry.line));
            entry.words.iter().for_each(|words| drop(bases::parse(words, Switches::default())));
        }
    });
}

#[test]
fn an_export_is_imported_whole_or_not_at_all() {
    const EXPORT: &str = r#"{"format":"oxidnn tuning","version":1,"entries":2}
{"device":"d","problem":"conv -n 1","workspace_limit":null,"choices":"0","ranking":[["a:b",1.5],["c:d",2]]}
{"device":"d","problem":"conv -n 2","workspace_limit":64,"choices":"1f","ranking":[]}"#;
    let make = |rng: &mut Rng| {
        let mut bytes = EXPORT.into();
        garble(rng, &mut bytes, &["[", "{", "\"", ",", "\n", "null", "1e999", "\\ud800", "../"]);
        String::from_utf8_lossy(&bytes).into_owned()
    };
    fuzz(1000, make, |text| {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::at(folder.path());
        let imported = Database::parse_export(text).unwrap_or_default();
        database.import(&imported).unwrap();
        let (entries, damaged) = database.entries().unwrap();
        assert_eq!((entries.len(), damaged), (imported.len(), 0));
        assert_eq!(Database::parse_export(&Database::export(&entries)), Ok(entries));
    });
}
