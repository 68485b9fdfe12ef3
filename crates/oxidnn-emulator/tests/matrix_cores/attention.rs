//! Attention on every family of matrix cores, NVIDIA's mma.sync among them.

use oxidnn_check::{Reference, Selftest, Skew, Trial};
use oxidnn_core::device::{Device, Stream};
use oxidnn_core::plan::{Candidates, Case, Plan};
use oxidnn_registry::OPS;

use crate::{cases_of, check_solution, open, setting};

const SOLVER: &str = "attention_wave";

fn open_named(name: &str) -> Option<Device> {
    open(&oxidnn_backends::target(name).unwrap())
}

/// A target, pieces of a solution's label, and a command.
const PATHS: [[&str; 3]; 9] = [
    [
        "sm_80",
        "wave:128x*",
        "attentionfp16 -b 1 -H 2 -G 1 -n 70 -m 150 -d 40 -c 1 --diagonal bottom_right --log_sum_exp 1",
    ],
    // The scale spreads the scores, so that later tiles raise some rows' bases.
    ["sm_80", "wave:128x*", "attentionfp16 -F 1 -b 1 -H 2 -G 1 -n 70 -m 150 -d 40 --log_sum_exp 1 --scale 4"],
    ["sm_80", "wave", "attentionbfp16 -b 1 -H 1 -n 33 -m 70 -d 16 -e 24 --mask 33x70 --bias 70,fp32 --rate 0.3"],
    ["sm_80", "wave*split", "attentionfp16 -F 1 -b 1 -H 4 -G 1 -n 1 -m 300 -d 16 --key_lengths 1 --max_score 1x4x1"],
    ["gfx1100", "wave", "attentionfp16 -b 1 -H 1 -n 40 -m 70 -d 24 --left 20 --rate 0.3"],
    ["gfx1201", "wave", "attentionbfp16 -F 1 -b 2 -H 1 -n 20 -m 70 -d 16 --mask 2x1x1x70 --query_lengths 2"],
    ["gfx942", "wave", "attentionfp16 -b 1 -H 2 -G 1 -n 20 -m 70 -d 16 -c 1 --bias 2x20x70 --rate 0.3"],
    // Two waves share each tile of rows.
    ["gfx1201", "wave", "attentionfp16 -F 1 -b 1 -H 1 -n 5 -m 20 -d 16 -e 264"],
    ["sm_80", "widened", "attentione4m3 -b 2 -H 3 -G 1 -n 9 -m 40 -d 16 --q_scale 1 --k_scale 2x1 --v_scale 2x1"],
];

#[test]
fn each_path_matches_the_reference() {
    for [name, wanted, line] in PATHS {
        let Some(device) = open_named(name) else { return };
        for case in cases_of(line) {
            check_solution(&device, &case, wanted).unwrap_or_else(|fault| panic!("{name}: {line}: {fault}"));
            // The fallback would give the portable solver's bits, and so would hide any fault that makes a NaN.
            let [ours, portable] = [wanted, "portable"].map(|wanted| results(&device, &case, wanted));
            assert!(ours.iter().zip(portable).all(|(ours, portable)| differ_widely(ours, &portable)), "{name}: {line}");
        }
    }
}

/// Whether more elements differ than another order of fp32 sums would explain.
fn differ_widely(a: &[u8], b: &[u8]) -> bool {
    let pairs = a.as_chunks::<2>().0.iter().zip(b.as_chunks::<2>().0).filter(|(a, _)| **a != [0; 2]);
    20 * pairs.clone().filter(|(a, b)| a != b).count() > pairs.count()
}

/// The outputs that matrix cores sum.
fn results(device: &Device, case: &Case, wanted: &str) -> Vec<Vec<u8>> {
    let mut offered = Candidates::of(&*case.problem, device.target()).offered.into_iter();
    let candidate = offered.find(|it| wanted.split('*').all(|piece| it.label().contains(piece))).unwrap();
    let mut trial = Trial::new(case, &Stream::new(device).unwrap(), 0).unwrap();
    trial.run(&Plan::load(device, candidate).unwrap(), false).unwrap();
    let outputs = case.problem.operands().into_iter().filter(|it| it.is_output());
    let summed = outputs.filter(|it| ["y", "dq", "dk", "dv"].contains(&it.name));
    summed.map(|it| trial.read(it.name).unwrap()).collect()
}

/// The mask's line of `PATHS` again, so that nothing more is compiled. The last key and the last query are hidden.
#[test]
fn a_hidden_nan_reaches_no_result() {
    let [name, _, line] = PATHS.into_iter().find(|[.., line]| line.contains("--mask 33x70")).unwrap();
    let Some(device) = open_named(name) else { return };
    let mask = Vec::from_iter((0..33 * 70).map(|at| u8::from(at / 70 < 32 && at % 70 < 69)));
    for case in cases_of(line) {
        let mut trial = Trial::new(&case, &Stream::new(&device).unwrap(), 0).unwrap();
        trial.write("mask", &mask).unwrap();
        for input in case.problem.operands().iter().filter(|it| ["q", "k", "v", "dy"].contains(&it.name)) {
            let mut bytes = trial.read(input.name).unwrap();
            bytes.iter_mut().rev().take(2 * input.desc.shape()[3]).for_each(|byte| *byte = 0xff);
            trial.write(input.name, &bytes).unwrap();
        }
        let answers = trial.answers(Reference::Cpu).unwrap();
        let mut offered = Candidates::of(&*case.problem, device.target()).offered.into_iter();
        let plan = Plan::load(&device, offered.find(|it| it.solver == SOLVER).unwrap()).unwrap();
        assert_eq!(trial.fault_of(&plan, &answers).unwrap(), None);
    }
}

/// Each has just enough tokens for its chains to be carried.
#[test]
fn long_sums_are_carried() {
    let Some(device) = open_named("gfx942") else { return };
    for line in ["attentionfp16 -b 1 -H 1 -n 2 -m 4200 -d 8", "attentionfp16 -F 2 -b 1 -H 1 -n 4200 -m 2 -d 8"] {
        for case in cases_of(line) {
            assert_eq!(check_solution(&device, &case, "wave:64x64*64$"), Ok(()), "{line}");
        }
    }
}

#[test]
fn random_problems_match_the_reference() {
    let &(_, generator) = OPS.iter().find(|(name, _)| *name == "attention").unwrap();
    for (index, name) in ["sm_80", "gfx1100", "gfx1201", "gfx942"].into_iter().enumerate() {
        let Some(device) = open_named(name) else { return };
        let drawn = Selftest::draw(generator, (4 * setting("OXIDNN_MATRIX_SEED", 0) + index) as u64, 400).unwrap();
        let suits = |case: &&Case| {
            let offered = Candidates::of(&*case.problem, device.target()).offered;
            case.problem.work().flops < 4e6 && offered.iter().any(|it| it.solver == SOLVER)
        };
        let cases = drawn.cases().iter().filter(suits).take(setting("OXIDNN_MATRIX_CASES", 1));
        let mut test = Selftest::of(cases.cloned().collect());
        test.solvers = vec![SOLVER.into()];
        test.solutions_per_solver = 1;
        test.run(&device).unwrap().assert_passed();
        test.run_on_special_values(&device).unwrap().assert_passed();
        test.run_on_skewed_data(&device, &[Skew::Constant, Skew::LargeMean]).unwrap().assert_passed();
    }
}
