//! What must hold for every op, checked through its driver lines.

mod fuzz;
mod memory;
mod pytorch;

use oxidnn_check::{Selftest, Skew, is_thorough, sampled};
use oxidnn_core::device::{Device, Target};
use oxidnn_core::plan::Case;
use oxidnn_registry::OPS;

use crate::driver::{Job, Switches};
use crate::selftest::{CORNERS, LONG, listed};
use crate::{Result, bases};

/// Without the program's name.
fn words(command: &str) -> Vec<String> {
    command.split(' ').skip(1).map(str::to_owned).collect()
}

fn parse(command: &str) -> Job {
    crate::bases::parse(&words(command), Switches::default())
        .unwrap_or_else(|why| panic!("{command}: {}", why.message()))
}

fn command_of(case: &Case) -> String {
    oxidnn_miopen::command(&*case.problem, &case.scalars)
}

fn cpu() -> Device {
    Device::cpu(&crate::devices::options()).unwrap()
}

#[test]
fn a_logged_line_gives_the_same_problem_again() {
    for &(_, generator) in OPS.iter() {
        for case in Selftest::draw(generator, 7, if is_thorough() { 300 } else { 100 }).unwrap().cases() {
            let command = command_of(case);
            let job = parse(&command_of(case));
            // A further step would make a replay count some pass more often than it ran.
            let [step] = &job.steps[..] else { panic!("{command}\nhas {} steps", job.steps.len()) };
            let again = &step.case;
            assert_eq!(command_of(again), command);
            assert_eq!((again.scalars, again.problem.work()), (case.scalars, case.problem.work()), "{command}");
            assert_eq!(parse(&job.command).command, job.command);
        }
    }
}

/// The cases that a list has for each op. Each must have a tensor whose number of elements is `fitting`.
fn every_op_in(list: fn(&str) -> Result<Vec<Case>>, fitting: fn(usize) -> bool) -> Vec<Case> {
    let of = |&(name, _): &(&str, _)| {
        let cases = list(name).unwrap_or_else(|why| panic!("{name}: {}", why.message()));
        let fits = |case: &Case| case.problem.operands().iter().any(|operand| fitting(operand.desc.len()));
        assert!(!cases.is_empty() && cases.iter().all(fits), "{name}");
        cases
    };
    OPS.iter().flat_map(of).collect()
}

#[test]
fn every_op_has_a_solver_for_more_than_2_to_the_31_elements() {
    let test = Selftest::of_huge(every_op_in(bases::huge_cases, |elements| elements > 1 << 31));
    for target in [
        cpu().target().clone(),
        Target::Gpu(oxidnn_backends::target("h100").unwrap()),
        Target::Gpu(oxidnn_backends::target("a100").unwrap()),
    ] {
        for (case, candidates) in test.cases().iter().zip(test.candidates(&target)) {
            assert!(!candidates.is_empty(), "{}", command_of(case));
        }
    }
}

#[test]
fn the_reference_does_not_walk_the_padding_of_an_empty_batch() {
    let job = parse("MIOpenDriver conv -n 0 -c 8 -k 8 -H 3 -W 3 -q 268435455 -F 4");
    Selftest::of(job.steps.into_iter().map(|step| step.case).collect()).run(&cpu()).unwrap().assert_passed();
}

#[test]
fn every_op_takes_empty_tensors() {
    Selftest::of(every_op_in(bases::empty_cases, |elements| elements == 0)).run(&cpu()).unwrap().assert_passed();
}

#[test]
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
fn every_portable_gpu_solver_takes_empty_tensors() {
    let folder = tempfile::tempdir().unwrap();
    let mut cases = every_op_in(bases::empty_cases, |elements| elements == 0);
    // With nothing to write, no solver is even called.
    cases.retain(|case| case.problem.operands().iter().any(|it| it.is_output() && !it.desc.is_empty()));
    let mut test = Selftest::of(cases);
    test.solutions_per_solver = 1;
    match oxidnn_emulator::open(32, folder.path()) {
        Ok(emulator) => test.run(&emulator).unwrap().assert_passed(),
        Err(why) => oxidnn_check::skip("empty tensors on the emulator", &why),
    }
}

fn corners() -> Vec<Case> {
    OPS.iter().flat_map(|(name, _)| listed(CORNERS, name).unwrap()).collect()
}

/// Each copy of a case runs another of each solver's solutions, and gets its special values in other places.
fn check_corners(device: &Device, corners: &[Case], copies: usize) {
    let repeated = |copies| {
        let mut test = Selftest::of((0..copies).flat_map(|_| corners.to_vec()).collect());
        test.solutions_per_solver = 1;
        test
    };
    repeated(copies).run(device).unwrap().assert_passed();
    repeated(copies).run_on_special_values(device).unwrap().assert_passed();
    // The first copies run the same solutions as above, so this compiles no further kernel.
    repeated(copies.min(2)).run_on_skewed_data(device, &[Skew::Constant]).unwrap().assert_passed();
}

#[test]
fn corner_cases_are_right_on_the_cpu() {
    check_corners(&cpu(), &corners(), if is_thorough() { 8 } else { 1 });
}

#[test]
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
fn corner_cases_are_right_on_the_portable_gpu_solvers() {
    let folder = tempfile::tempdir().unwrap();
    match oxidnn_emulator::open(32, folder.path()) {
        // Nearly every solution is a kernel of its own, and compiling those takes most of the time.
        Ok(emulator) => check_corners(&emulator, &sampled(corners(), 4, 0), if is_thorough() { 2 } else { 1 }),
        Err(why) => oxidnn_check::skip("corner cases on the emulator", &why),
    }
}

#[test]
fn long_sums_keep_their_accuracy_on_the_cpu() {
    let mut test = Selftest::of(OPS.iter().flat_map(|(name, _)| listed(LONG, name).ok().unwrap()).collect());
    test.solutions_per_solver = 1;
    test.run_on_skewed_data(&cpu(), &[Skew::Constant, Skew::LargeMean]).unwrap().assert_passed();
}

#[test]
fn long_pooling_sums_keep_their_accuracy_on_the_portable_gpu_solvers() {
    let folder = tempfile::tempdir().unwrap();
    let test = Selftest::of(listed(LONG, "pool").ok().unwrap());
    match oxidnn_emulator::open(32, folder.path()) {
        Ok(emulator) => test.run_on_skewed_data(&emulator, &[Skew::Constant]).unwrap().assert_passed(),
        Err(why) => oxidnn_check::skip("long pooling sums on the emulator", &why),
    }
}
