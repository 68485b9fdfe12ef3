use std::collections::BTreeSet;

use fastrand::Rng;
use oxidnn_check::{Reference, Selftest, Trial};
use oxidnn_core::device::{Device, DeviceOptions, Stream};
use oxidnn_core::plan::database::{Database, Key};
use oxidnn_core::plan::{Candidate, Candidates, Case, Choice, Plan, PlanOptions};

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

fn children(plan: &Plan) -> Vec<&Candidate> {
    plan.candidate().solution().as_program().unwrap().children().collect()
}

#[test]
fn tuning_stores_each_product_under_its_own_key_and_later_plans_use_it() -> oxidnn_core::Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let options = DeviceOptions { threads: Some(2), cache_dir: Some(folder.path().into()), ..Default::default() };
    let device = Device::cpu(&options)?;
    let database = Database::at(folder.path());
    let mut cases = covering_every_pair(RnnCell::Gru);
    cases.retain(|case| (1e6..2e7).contains(&case.problem.work().flops));
    let plan_of = |case: &Case, options: &PlanOptions| Plan::new(&case.problem, &device, options).unwrap();
    let has_a_choice = |child: &&Candidate| Candidates::of(&**child.problem(), device.target()).offered.len() > 1;
    let untuned = PlanOptions::default();
    let case = cases.iter().find(|case| children(&plan_of(case, &untuned)).iter().any(has_a_choice)).unwrap();
    let by_estimate = plan_of(case, &untuned);

    let tuned = &Choice::afresh(&case.problem, &device, &untuned)?.rank()?[0].0;
    let (mut entries, _) = database.entries()?;
    let key_of = |child: &Candidate| Key::new(&**child.problem(), &device, None);
    for child in children(tuned) {
        let entry = entries.iter().find(|entry| entry.key == key_of(child)).expect("a child was not stored");
        assert_eq!(entry.ranking[0].0, child.label());
    }

    // Timings would mostly agree with the estimates, so pretend that each child's worst estimate was the fastest.
    let worst = |child: &Candidate| Candidates::of(&**child.problem(), device.target()).offered.pop().unwrap().label();
    for child in children(tuned) {
        entries.iter_mut().find(|entry| entry.key == key_of(child)).unwrap().ranking = vec![(worst(child), 1.0)];
    }
    database.import(&entries)?;
    let named = PlanOptions { solver: Some(by_estimate.candidate().label()), ..Default::default() };
    let labels = |plan: &Plan| Vec::from_iter(children(plan).into_iter().map(Candidate::label));
    for options in [&untuned, &named, &PlanOptions { tune: true, ..Default::default() }] {
        let plan = plan_of(case, options);
        assert_eq!(labels(&plan), Vec::from_iter(children(&plan).into_iter().map(worst)));
        assert_ne!(labels(&plan), labels(&by_estimate));
        let trial = Trial::new(case, &Stream::new(&device)?, 0)?;
        let answers = trial.answers(Reference::Gpu)?;
        assert_eq!(trial.fault_of(&plan, &answers)?, None);
    }

    let limit = by_estimate.workspace();
    assert!(plan_of(case, &PlanOptions { workspace_limit: Some(limit), ..named }).workspace() <= limit);
    Ok(())
}

#[test]
fn a_candidate_does_not_load_on_another_kind_of_device() {
    let case = covering_every_pair(RnnCell::Gru).swap_remove(0);
    let candidate = Candidates::of(&*case.problem, cpu().target()).into_best().unwrap();
    let one_thread = Device::cpu(&DeviceOptions { threads: Some(1), ..Default::default() }).unwrap();
    let error = Plan::load(&one_thread, candidate).err().unwrap().to_string();
    assert!(error.contains("the kind that it was solved for") && error.ends_with("x1"), "{error}");
}
