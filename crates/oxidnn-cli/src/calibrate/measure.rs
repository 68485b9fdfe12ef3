//! Timing a spread of solutions of the problems in `problems.txt`, or of the user's own.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use oxidnn_core::Error;
use oxidnn_core::device::{Device, Stream};
use oxidnn_core::gpu::load_kernels;
use oxidnn_core::plan::database::{Entry, Key};
use oxidnn_core::plan::{Candidate, Candidates, Case, Effort, Plan};

use crate::driver::Switches;
use crate::workload::Sources;
use crate::{Failure, Result, bases, print};

const PROBLEMS: &str = include_str!("problems.txt");

/// The solutions with the best estimates are timed, since those are what plans choose among.
const LEADERS: usize = 6;
/// So are this many of the others, which shows up estimates that are too high.
const OUTSIDERS: usize = 4;
/// What is estimated to be this many times slower than the best is not worth its compiling.
const HOPELESS: f64 = 2.0;
/// The problems whose kernels are compiled together, on all cores.
const BATCH: usize = 16;
const EFFORT: Effort = Effort { calls: 8, rounds: 3, least_us: 0.0, most_us: 8e3, wall: false };

/// Each pass of each built-in line.
pub fn built_in_cases() -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for line in PROBLEMS.lines().filter_map(|line| line.strip_prefix("MIOpenDriver ")) {
        let words = Vec::from_iter(line.split(' ').map(str::to_owned));
        cases.extend(bases::parse(&words, Switches::default())?.steps.into_iter().map(|step| step.case));
    }
    Ok(cases)
}

/// Each pass of each line of some logs, all of which must be valid.
pub fn cases_in(files: &[PathBuf]) -> Result<Vec<Case>> {
    let workloads = Sources::plain(files).read(false)?;
    let mut is_valid = workloads.complete;
    for line in workloads.lines() {
        if let Err(why) = &line.job {
            line.tell("error", why);
            is_valid = false;
        }
    }
    Failure::unless(is_valid)?;
    Ok(workloads.jobs().flat_map(|job| &job.steps).map(|step| step.case.clone()).collect())
}

/// Compiling takes most of the time, so a host with few cores gets through only some of the problems within `limit`.
/// They are shuffled, so that those are still of every kind.
pub fn time_solutions(mut cases: Vec<Case>, device: &Device, limit: Duration) -> Result<Vec<Entry>> {
    let start = Instant::now();
    let stream = Stream::new(device)?;
    fastrand::Rng::with_seed(0).shuffle(&mut cases);
    let progress = print::progress_bar(cases.len());
    let mut entries = Vec::new();
    for batch in cases.chunks(BATCH).take_while(|_| start.elapsed() < limit) {
        progress.set_message("compiling kernels");
        let chosen = Vec::from_iter(batch.iter().map(|case| choose(case, device)));
        load_kernels(device, chosen.iter().flatten().flat_map(|candidate| candidate.solution().kernels()))?;
        progress.set_message("timing");
        for (case, candidates) in batch.iter().zip(chosen) {
            match time(case, candidates, &stream) {
                // A small GPU makes do with the problems that fit.
                Err(Error::OutOfMemory { .. }) => {}
                entry => entries.push(entry?),
            }
            progress.inc(1);
        }
    }
    progress.finish_and_clear();
    Ok(entries)
}

/// The leaders, each solver's best, and some outsiders.
fn choose(case: &Case, device: &Device) -> Vec<Candidate> {
    let mut candidates = Candidates::of(&*case.problem, device.target()).offered;
    let limit = candidates.first().map_or(0.0, |best| HOPELESS * best.estimate_us);
    candidates.retain(|candidate| candidate.estimate_us <= limit);
    let mut others = candidates.split_off(LEADERS.min(candidates.len()));
    let mut solvers: HashSet<_> = candidates.iter().map(|candidate| candidate.solver).collect();
    candidates.extend(others.extract_if(.., |candidate| solvers.insert(candidate.solver)));
    // Problems of one kind then draw the same outsiders, and so share their kernels.
    others.sort_by_cached_key(|candidate| BuildHasherDefault::<DefaultHasher>::new().hash_one(candidate.label()));
    candidates.extend(others.into_iter().take(OUTSIDERS));
    candidates
}

fn time(case: &Case, candidates: Vec<Candidate>, stream: &Stream) -> oxidnn_core::Result<Entry> {
    let device = stream.device();
    let sample = case.sample(stream, 0)?;
    let mut ranking = Vec::new();
    for candidate in candidates {
        let label = candidate.label();
        let microseconds = Plan::load(device, candidate)?.time_us(&[&sample], EFFORT)?;
        ranking.push((label, (microseconds * 100.0).round() / 100.0));
    }
    ranking.sort_by(|a, b| a.1.total_cmp(&b.1));
    Ok(Entry { key: Key::new(&*case.problem, device, None), choices: String::new(), ranking })
}

#[test]
fn every_problem_has_solutions_to_time_on_an_h100() {
    let target = oxidnn_core::device::Target::Gpu(oxidnn_backends::target("h100").unwrap());
    for case in built_in_cases().ok().unwrap() {
        let candidates = Candidates::of(&*case.problem, &target).offered;
        assert!(candidates.first().is_some_and(|best| best.estimate_us < 2e4), "{case:?}");
    }
}
