//! Choosing among solutions: from the tuning database, by estimate, or by timing them.

use std::sync::Arc;

use super::children::choose_children;
use super::database::{Database, Entry, Key};
use super::fallback::{self, Fallback};
use super::{Candidate, Candidates, Effort, Plan, PlanOptions, Problem, Sample, self_check};
use crate::device::{Device, Stream};
use crate::gpu::load_kernels;
use crate::{Error, Result};

/// Tuning skips what is estimated to be this many times slower than the best.
const MAX_SLOWDOWN: f64 = 1.8;
/// Tuning times at most this many solutions.
const MAX_TIMED: usize = 16;
/// The fastest few of the quick timings are timed again with care.
const FINALISTS: usize = 3;

/// Where a choice comes from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// From the tuning database, or else from the estimates.
    Recall,
    /// From the tuning database if its entry is current, or else from timings.
    Tune,
    /// From timings.
    Retune,
}

/// The candidates that a plan may still take. Making one compiles and runs nothing.
pub struct Choice<'a> {
    device: &'a Device,
    /// One, or several to be timed. Never none.
    pub candidates: Vec<Candidate>,
    /// What to store their ranking as.
    entry: Option<Entry>,
    mode: Mode,
    options: PlanOptions,
}

impl<'a> Choice<'a> {
    /// The database's answer if it has one, else the best estimate, or the likely solutions if the options ask to tune.
    pub fn new(problem: &Arc<dyn Problem>, device: &'a Device, options: &PlanOptions) -> Result<Self> {
        Self::make(problem, device, options, if options.tune { Mode::Tune } else { Mode::Recall })
    }

    /// The likely solutions, whatever the database says.
    pub fn afresh(problem: &Arc<dyn Problem>, device: &'a Device, options: &PlanOptions) -> Result<Self> {
        Self::make(problem, device, options, Mode::Retune)
    }

    fn make(problem: &Arc<dyn Problem>, device: &'a Device, options: &PlanOptions, mode: Mode) -> Result<Self> {
        let workspace_limit = options.workspace_limit;
        let (allowed, is_limited) = Candidates::allowed(problem, device.target(), options)?;
        let key = Key::new(&**problem, device, workspace_limit.filter(|_| is_limited));
        let mut stored = None;
        if mode != Mode::Retune && allowed.offered.len() > 1 {
            stored = stored_choice(stored_entries(device, &key, &**problem), &key, &allowed, mode == Mode::Tune);
        }

        let mut candidates = allowed.offered;
        let mut entry = None;
        if let Some(fastest) = stored {
            candidates = vec![fastest];
        } else if mode == Mode::Recall {
            candidates.truncate(1);
        } else {
            // One solver's best says nothing about the problem's.
            if options.solver.is_none() {
                entry = Some(Entry { key, choices: Entry::choices_of(&candidates), ranking: Vec::new() });
            }
            candidates.truncate(MAX_TIMED);
            let slowest = MAX_SLOWDOWN * candidates[0].estimate_us;
            candidates.truncate(1 + candidates[1..].partition_point(|candidate| candidate.estimate_us <= slowest));
        }
        if mode == Mode::Recall {
            choose_children(device, &mut candidates, mode, workspace_limit)?;
        }
        Ok(Self { device, candidates, entry, mode, options: options.clone() })
    }

    /// Whether the database has any entry that a choice for `problem` would consider.
    pub(super) fn is_stored(problem: &dyn Problem, device: &Device, workspace_limit: Option<usize>) -> bool {
        !stored_entries(device, &Key::new(problem, device, workspace_limit), problem).is_empty()
    }

    /// Loads the only candidate, or the fastest.
    pub fn plan(mut self) -> Result<Plan> {
        if self.candidates.len() > 1 {
            return Ok(self.rank()?.swap_remove(0).0);
        }
        self.tune_children()?;
        self_check::keep_trusted(self.device, &mut self.candidates, self.options.workspace_limit)?;
        Fallback::new(&self.options).load(self.device, self.candidates.swap_remove(0))
    }

    /// Children are tuned first, so that a program is timed as it will run.
    fn tune_children(&mut self) -> Result<()> {
        match self.mode {
            Mode::Recall => Ok(()),
            mode => choose_children(self.device, &mut self.candidates, mode, self.options.workspace_limit),
        }
    }

    /// Times each candidate, and stores the result. Returns their plans and microseconds, fastest first.
    pub fn rank(mut self) -> Result<Vec<(Plan, f64)>> {
        self.tune_children()?;
        self_check::keep_trusted(self.device, &mut self.candidates, self.options.workspace_limit)?;
        let timed = time_candidates(self.device, &self.candidates, &self.options)?;
        // A ranking that lacks a failed solution would outlast the compiler or the driver that is to blame.
        let is_whole = self.candidates.iter().all(|candidate| fallback::failed_entries(candidate).is_empty());
        if let Some((database, entry)) = Database::of(self.device).zip(self.entry).filter(|_| is_whole) {
            let ranking =
                timed.iter().map(|(plan, time)| (plan.candidate().label(), (time * 100.0).round() / 100.0)).collect();
            database.offer(&Entry { ranking, ..entry });
        }
        Ok(timed)
    }
}

/// The entries for `key` and for the problem's alias, and then for both without a workspace limit.
fn stored_entries(device: &Device, key: &Key, problem: &dyn Problem) -> Vec<Entry> {
    let Some(database) = Database::of(device) else { return Vec::new() };
    let mut keys = vec![key.clone()];
    let alias = (device.notation().tuning_alias)(problem);
    keys.extend(alias.map(|problem| Key { problem, ..key.clone() }));
    if key.workspace_limit.is_some() {
        keys.extend(keys.clone().into_iter().map(|key| Key { workspace_limit: None, ..key }));
    }
    keys.iter().filter_map(|key| database.get(key)).collect()
}

/// The fastest solution on offer that `entries` know of.
///
/// An entry is current if it was tuned among today's solutions, with or without those that are withheld. Current entries
/// come first, and with `current_only` no other counts.
fn stored_choice(mut entries: Vec<Entry>, key: &Key, allowed: &Candidates, current_only: bool) -> Option<Candidate> {
    if entries.is_empty() {
        return None;
    }
    let Candidates { offered: candidates, withheld, .. } = allowed;
    let digests = [Entry::choices_of(candidates), Entry::choices_of(candidates.iter().chain(withheld))];
    let staleness = |entry: &Entry| digests.iter().position(|digest| *digest == entry.choices).unwrap_or(digests.len());
    // The alias may have been tuned without the opt-in solutions. Its choice would then undo the user's opting in.
    let opt_in: Vec<_> = candidates.iter().filter(|it| it.solution().opt_in().is_some()).cloned().collect();
    let covers_opt_in =
        |entry: &Entry| entry.key.problem == key.problem || opt_in.is_empty() || entry.fastest(&opt_in).is_some();
    entries.retain(|entry| staleness(entry) < digests.len() || (!current_only && covers_opt_in(entry)));
    entries.sort_by_key(staleness);
    entries.iter().find_map(|entry| entry.fastest(candidates))
}

/// Times `candidates` on random data, and returns their plans with their times, fastest first.
///
/// It passes over those whose kernels fail. If all do, the best other solution takes their place.
fn time_candidates(device: &Device, candidates: &[Candidate], options: &PlanOptions) -> Result<Vec<(Plan, f64)>> {
    // This only compiles them in parallel. Loading each plan reports its own failure.
    let _ = load_kernels(device, candidates.iter().flat_map(|candidate| candidate.solution().kernels()));
    let problem = candidates[0].problem();
    let sample = Sample::new(&Stream::new(device)?, problem.operands(), problem.scalars(), 0)?;
    let time = |plan: Plan| plan.time_us(&[&sample], Effort::QUICK).map(|time| (plan, time));
    let mut timed = Vec::new();
    let mut out_of_memory = None;
    let mut failure = None;
    for candidate in candidates {
        match Plan::load(device, candidate.clone()).and_then(time) {
            Ok(result) => timed.push(result),
            Err(error @ Error::OutOfMemory { .. }) => out_of_memory = Some(error),
            Err(error) if fallback::failed_entries(candidate).is_empty() => return Err(error),
            Err(error) => failure = failure.or(Some((candidate, error))),
        }
    }
    if let Some((candidate, error)) = failure {
        if timed.is_empty() {
            timed.push(time(Fallback::new(options).replace(device, candidate, &error, None).ok_or(error)?)?);
        } else {
            fallback::give_notice(device, candidate, &error);
        }
    }
    timed.sort_by(|a, b| a.1.total_cmp(&b.1));
    let finalists = timed.len().min(FINALISTS);
    for (plan, time) in &mut timed[..finalists] {
        *time = plan.time_us(&[&sample], Effort { most_us: 1e5, ..Effort::STANDARD })?;
    }
    timed[..finalists].sort_by(|a, b| a.1.total_cmp(&b.1));
    for (plan, time_us) in &timed {
        tracing::debug!(solution = plan.candidate().label(), time_us, "timed");
    }
    match out_of_memory {
        Some(error) if timed.is_empty() => Err(error),
        _ => Ok(timed),
    }
}
