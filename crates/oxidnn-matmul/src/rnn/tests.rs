use std::collections::BTreeSet;

use fastrand::Rng;
use oxidnn_check::Selftest;
use oxidnn_core::device::{Device, DeviceOptions};
use oxidnn_core::plan::Case;

use super::random::{Chooser, Sizes, case};
use super::{RnnCell, RnnOptions, RnnPass, RnnProblem, SequenceLayout, Sequences};

const SIZES: Sizes = Sizes { hidden: &[67, 127], batch: &[1, 17], steps: &[1, 3, 23, 25, 51] };

/// Each pair of (option, value) in a full set of choices.
fn pairs(choices: &[usize]) -> impl Iterator<Item = [(usize, usize); 2]> {
    (0..choices.len()).flat_map(move |a| (0..a).map(move |b| [(a, choices[a]), (b, choices[b])]))
}

/// Cases in which every value of each option meets every value of each other.
fn covering_every_pair(cell: RnnCell) -> Vec<Case> {
    let mut rng = Rng::with_seed(cell as u64);
    let mut counts = Vec::new();
    let mut note = |count| {
        counts.push(count);
        0
    };
    case(cell, &SIZES, Chooser(&mut note), &mut rng).unwrap();
    let all: usize = pairs(&counts).map(|[a, b]| a.1 * b.1).sum();

    let mut covered = BTreeSet::new();
    let mut cases = Vec::new();
    while covered.len() < all {
        let drawn = (0..100).map(|_| counts.iter().map(|&count| rng.usize(..count)).collect::<Vec<_>>());
        let best = drawn.max_by_key(|choices| pairs(choices).filter(|pair| !covered.contains(pair)).count()).unwrap();
        covered.extend(pairs(&best));
        let mut answers = best.into_iter();
        cases.push(case(cell, &SIZES, Chooser(&mut |_| answers.next().unwrap()), &mut rng).unwrap());
    }
    cases
}

fn every_pair() -> Selftest {
    Selftest::of(RnnCell::ALL.iter().copied().flat_map(covering_every_pair).collect())
}

fn cpu() -> Device {
    Device::cpu(&DeviceOptions { threads: Some(2), ..Default::default() }).unwrap()
}

#[test]
fn every_cpu_solution_matches_the_reference() {
    oxidnn_check::check_every_cpu_solution(super::random, 100);
}

#[test]
fn every_pair_of_options_on_the_cpu() {
    every_pair().run(&cpu()).unwrap().assert_passed();
}

#[test]
fn every_pair_of_options_on_a_gpu() {
    let Some(device) = oxidnn_check::gpu_or_skip("the recurrent GPU solvers") else { return };
    let mut test = every_pair();
    // Nearly every solution here is a kernel of its own to compile.
    test.solutions_per_solver = 1;
    test.run(&device).unwrap().assert_passed();
}

#[test]
fn more_than_65536_steps() {
    let options = RnnOptions::new(RnnCell::Lstm, 2, 3).bidirectional(true);
    let sequences = Sequences::new(SequenceLayout::Packed, 66_000, &[66_000, 9]).unwrap();
    let problem =
        |pass| RnnProblem::new(&options, &sequences, oxidnn_ops::random::FLOATS[0], Default::default(), false, pass);
    Selftest::of(RnnPass::ALL[1..].iter().map(|&pass| Case::new(problem(pass).unwrap())).collect())
        .run(&cpu())
        .unwrap()
        .assert_passed();
}
