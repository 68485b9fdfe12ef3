//! Runs the kernels for matrix cores against the references, with the emulator's models for the instructions.
//!
//! `OXIDNN_MATRIX_CASES=n` takes more random cases, `OXIDNN_MATRIX_SEED=n` other ones, and `--nocapture` shows what ran.
#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

mod attention;
mod batch_norm;

use std::sync::Arc;

use oxidnn_check::{Reference, Selftest, Skew, Trial, is_thorough, sampled, skip};
use oxidnn_core::Error;
use oxidnn_core::device::{Device, Stream};
use oxidnn_core::gpu::{Architecture, FragmentLayout, GpuInfo, Kernel, MatrixInstruction, Mode};
use oxidnn_core::plan::{Candidates, Case, Plan};
use oxidnn_miopen::bases;
use oxidnn_registry::OPS;

const SOLVERS: [&str; 9] = [
    "igemm_wave",
    "merged_groups_wave",
    "bf16x3_wave",
    "igemm_sm80",
    "merged_groups_sm80",
    "bf16x3_sm80",
    "patches_sm80",
    "depthwise_sm80",
    "narrow_groups",
];
/// One of each generation.
const TARGETS: [&str; 7] = ["gfx1100", "gfx1201", "gfx90a", "gfx942", "gfx950", "sm_75", "sm_89"];
const MOST_FLOPS: f64 = 4e6;

fn open(target: &GpuInfo) -> Option<Device> {
    match oxidnn_emulator::open_as(target, env!("CARGO_TARGET_TMPDIR").as_ref()) {
        Err(why @ Error::Unavailable { .. }) => {
            skip("running the kernels for matrix cores", &why);
            None
        }
        device => Some(device.unwrap()),
    }
}

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn cases_of(line: &str) -> Vec<Case> {
    let words = Vec::from_iter(line.split_whitespace().map(String::from));
    let job = bases::parse(&words, Default::default()).unwrap_or_else(|why| panic!("{line}: {}", why.message()));
    job.steps.into_iter().map(|step| step.case).collect()
}

fn of_matrix_solvers(mut test: Selftest, solutions_per_solver: usize) -> Selftest {
    test.solvers = SOLVERS.map(String::from).into();
    test.solutions_per_solver = solutions_per_solver;
    test
}

#[test]
fn random_convolutions_match_the_reference() {
    let &(_, generator) = OPS.iter().find(|(name, _)| *name == "conv").unwrap();
    // Compiling takes most of the time, and nearly every case needs kernels of its own.
    let usual_count = if is_thorough() { 4 } else { 0 };
    let count = setting("OXIDNN_MATRIX_CASES", usual_count);
    for (index, name) in sampled(TARGETS.into_iter().enumerate(), 2, 1) {
        let Some(device) = open(&oxidnn_backends::target(name).unwrap()) else { return };
        let seed = (setting("OXIDNN_MATRIX_SEED", 0) * TARGETS.len() + index) as u64;
        let test = Selftest::covering(generator, (seed, count), MOST_FLOPS, device.target()).unwrap();
        let test = of_matrix_solvers(test, usize::from(count > 0));
        let summary = test.run(&device).unwrap();
        println!("{name}: {:?}", summary.checked);
        summary.assert_passed();
        // These take several runs each, and test what all generations share. This one has every solver.
        if name == "gfx1201" || count != usual_count {
            test.run_on_special_values(&device).unwrap().assert_passed();
        }
    }
}

/// Each line reaches a path that random problems seldom do.
#[test]
fn each_loader_and_each_store_matches_the_reference() {
    let lines = include_str!("paths.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    for line in sampled(lines, 3, 0) {
        let [name, wanted, command] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let Some(device) = open(&oxidnn_backends::target(name).unwrap()) else { return };
        for case in cases_of(command) {
            check_solution(&device, &case, wanted).unwrap_or_else(|fault| panic!("{line}: {fault}"));
        }
    }
}

/// Checks the cheapest solution whose label has each of the pieces of `wanted`, which stars separate.
fn check_solution(device: &Device, case: &Case, wanted: &str) -> Result<(), String> {
    let offered = Candidates::of(&*case.problem, device.target()).offered;
    let labels = Vec::from_iter(offered.iter().map(|it| it.label() + "$"));
    let found = labels.iter().position(|label| wanted.split('*').all(|piece| label.contains(piece)));
    let candidate = offered[found.unwrap_or_else(|| panic!("{wanted} is not among {labels:?}"))].clone();
    println!("{}: {}", device.target().kind(), candidate.label());
    let check = || {
        let mut trial = Trial::new(case, &Stream::new(device)?, 0)?;
        let answers = trial.answers(Reference::Cpu)?;
        trial.run(&Plan::load(device, candidate)?, false)?;
        Ok::<_, Error>(trial.verify(&answers)?.fault)
    };
    check().map_err(|error| error.to_string())?.map_or(Ok(()), Err)
}

/// Terms of one sign, whose rounding errors add up.
#[test]
fn long_sums_of_fp32_keep_their_accuracy() {
    let Some(device) = open(&oxidnn_hip::target("gfx942").unwrap()) else { return };
    let test = of_matrix_solvers(Selftest::of(cases_of("conv -n 1 -c 12000 -H 2 -W 2 -k 4 -y 1 -x 1 -F 1")), 1);
    test.run_on_skewed_data(&device, &[Skew::Constant]).unwrap().assert_passed();
}

/// The block-diagonal filter's zeros, and those of a region that hangs over an edge, meet each infinity.
#[test]
fn an_infinity_stays_in_its_narrow_group() {
    let Some(device) = open(&oxidnn_backends::target("sm_80").unwrap()) else { return };
    let line = "convfp16 -n 2 -c 24 -H 3 -W 5 -k 24 -g 12 -y 2 -x 3 -p 1 -q 1 -I NHWC -f NHWC -O NHWC";
    let mut test = of_matrix_solvers(Selftest::of(cases_of(line)), 1);
    test.solvers = vec!["narrow_groups".into()];
    test.run_on_special_values(&device).unwrap().assert_passed();
}

/// The model of gfx90a flushes them as the hardware does, so this fails if its 16-bit instructions ever get one.
#[test]
fn subnormal_inputs_count_on_cdna_2() {
    let target = oxidnn_hip::target("gfx90a").unwrap();
    let heedless = mistaken("gfx90a", |instruction| instruction.flushes_subnormals = false);
    for base in sampled(["convfp16", "convbfp16"], 2, 0) {
        let cases = cases_of(&format!("{base} -n 4 -c 16 -H 64 -W 64 -k 16 -y 1 -x 1 -F 4 --out_type fp32"));
        let test = of_matrix_solvers(Selftest::of(cases), 1);
        let [Some(right), Some(wrong)] = [&target, &heedless].map(open) else { return };
        test.run_on_special_values(&right).unwrap().assert_passed();
        let failures = test.run_on_special_values(&wrong).unwrap().failures;
        assert!(failures.iter().any(|failure| failure.contains("with subnormal numbers")), "{base}: {failures:?}");
    }
}

/// Matrix products reach the same kernels through convolution. A recurrent layer has a kernel of its own besides.
#[test]
fn matrix_products_and_recurrent_layers_use_them_too() {
    let lines = [
        ("gfx1100", "igemm_wave", "gemmfp16 -m 70 -n 136 -k 96"),
        ("gfx942", "igemm_wave", "rnnfp16 -n 8 -W 32 -H 32 -l 1 -k 4 -m lstm -F 1"),
        ("gfx1100", "rnn_step", "rnnbfp16 -n 35 -W 8 -H 72 -l 1 -k 3 -m lstm -F 3"),
        ("gfx1201", "rnn_step", "rnnfp16 -n 19 -W 8 -H 37 -l 1 -k 3 -m gru -F 3"),
        ("gfx90a", "rnn_step", "rnnfp16 -n 19 -W 8 -H 40 -l 1 -k 3 -m tanh -F 1"),
        ("gfx950", "rnn_step", "rnn -n 19 -W 8 -H 72 -l 1 -k 3 -m lstm -F 3"),
    ];
    for (name, entry, line) in lines {
        let Some(device) = open(&oxidnn_hip::target(name).unwrap()) else { return };
        for case in cases_of(line) {
            let best = Candidates::of(&*case.problem, device.target()).into_best().unwrap();
            let is_wanted = |it: &&Kernel| it.entry() == entry && it.settings().any(|(name, _)| name == "MmaIn");
            assert!(best.solution().kernels().iter().any(is_wanted), "{line}");
            assert_eq!(check_solution(&device, &case, &best.label()), Ok(()), "{line}");
        }
    }
}

/// `name` with a mistake in its table of instructions.
fn mistaken(name: &str, change: impl Fn(&mut MatrixInstruction)) -> GpuInfo {
    let target = oxidnn_hip::target(name).unwrap();
    let changed = target.architecture.matrix_instructions.iter().map(|&&instruction| {
        let instruction = Box::leak(Box::new(instruction));
        change(instruction);
        &*instruction
    });
    let architecture = Architecture { matrix_instructions: changed.collect(), ..(*target.architecture).clone() };
    GpuInfo { architecture: Arc::new(architecture), ..target }
}

#[test]
fn a_wrong_layout_fails() {
    const RDNA4_C: FragmentLayout =
        FragmentLayout { threads: &[Mode::across(16, 1), Mode::down(2, 8)], values: &[Mode::down(8, 1)] };
    const TRANSPOSED_C: FragmentLayout =
        FragmentLayout { threads: &[Mode::down(16, 1), Mode::across(4, 4)], values: &[Mode::across(4, 1)] };
    const INTERLEAVED_A: FragmentLayout = FragmentLayout {
        threads: &[Mode::across(2, 4), Mode::down(16, 1)],
        values: &[Mode::across(4, 1), Mode::across(2, 8)],
    };
    let case = &cases_of("convfp16 -n 1 -c 32 -H 8 -W 8 -k 32 -y 1 -x 1 -F 1")[0];
    let targets = [
        ("gfx1100", mistaken("gfx1100", |instruction| instruction.c = RDNA4_C)),
        ("gfx942", mistaken("gfx942", |instruction| instruction.c = TRANSPOSED_C)),
        ("gfx1201", mistaken("gfx1201", |instruction| instruction.a = Some(INTERLEAVED_A))),
    ];
    for (name, wrong) in targets {
        let [Some(right), Some(wrong)] = [&oxidnn_hip::target(name).unwrap(), &wrong].map(open) else { return };
        assert_eq!(check_solution(&right, case, "igemm_wave"), Ok(()), "{name}");
        let fault = check_solution(&wrong, case, "igemm_wave").unwrap_err();
        println!("{name}: {fault}");
        assert!(!fault.contains("compiling"), "{name}: {fault}");
    }
}
