//! Choosing among solutions: from the tuning database, by estimate, or by timing them.

use std::sync::Arc;

use super::database::{Database, Entry, Key};
use super::{Candidate, Candidates, Effort, Plan, PlanOptions, Problem, Sample};
use crate::device::{Device, Stream};
use crate::gpu::load_kernels;
use crate::{Error, Result};

/// Tuning skips what is estimated to be this many times slower than the best.
const PLAUSIBLE: f64 = 1.8;
/// Tuning times at most this many solutions.
const MOST_TIMED: usize = 16;
/// The fastest few of the quick timings are timed again with care.
const FINALISTS: usize = 3;

/// The solutions still in the running for a plan. Making one compiles and runs nothing.
pub struct Choice<'a> {
    problem: &'a Arc<dyn Problem>,
    device: &'a Device,
    /// One, or several to be timed. Never none.
    pub candidates: Vec<Candidate>,
    /// What to store their ranking as.
    entry: Option<Entry>,
}

impl<'a> Choice<'a> {
    /// The database's answer if it has one, else the best estimate, or the likely solutions if the options ask to tune.
    pub fn new(problem: &'a Arc<dyn Problem>, device: &'a Device, options: &PlanOptions) -> Result<Self> {
        Self::make(problem, device, options, true)
    }

    /// The likely solutions, whatever the database says.
    pub fn afresh(problem: &'a Arc<dyn Problem>, device: &'a Device, options: &PlanOptions) -> Result<Self> {
        Self::make(problem, device, &PlanOptions { tune: true, ..options.clone() }, false)
    }

    fn make(problem: &'a Arc<dyn Problem>, device: &'a Device, options: &PlanOptions, recall: bool) -> Result<Self> {
        let (survey, limited) = Candidates::allowed(problem, device.target(), options)?;
        let key = Key::new(&**problem, device, options.workspace_limit.filter(|_| limited));
        let database = Database::of(device).filter(|_| recall && survey.offered.len() > 1);
        let alias = || (device.notation().tuning_alias)(&**problem);
        let stored = database.and_then(|database| stored_choice(&database, &key, alias(), &survey, options.tune));
        if let Some(fastest) = stored {
            return Ok(Self { problem, device, candidates: vec![fastest], entry: None });
        }

        let mut candidates = survey.offered;
        let choices = options.tune.then(|| Entry::choices_of(&candidates));
        candidates.truncate(if options.tune { MOST_TIMED } else { 1 });
        let limit = PLAUSIBLE * candidates[0].estimate_us;
        candidates.truncate(1 + candidates[1..].partition_point(|candidate| candidate.estimate_us <= limit));
        // One solver's best says nothing about the problem's.
        let entry =
            choices.filter(|_| options.solver.is_none()).map(|choices| Entry { key, choices, ranking: Vec::new() });
        Ok(Self { problem, device, candidates, entry })
    }

    /// Loads the only candidate, or the fastest.
    pub fn plan(mut self) -> Result<Plan> {
        match self.candidates.len() {
            1 => Plan::load(self.device, self.candidates.swap_remove(0)),
            _ => Ok(self.rank()?.swap_remove(0).0),
        }
    }

    /// Times each candidate, and stores the result. Returns their plans and microseconds, fastest first.
    pub fn rank(self) -> Result<Vec<(Plan, f64)>> {
        let timed = race(self.problem, self.device, self.candidates)?;
        if let Some((database, entry)) = Database::of(self.device).zip(self.entry) {
            let ranking =
                timed.iter().map(|(plan, time)| (plan.candidate().label(), (time * 100.0).round() / 100.0)).collect();
            database.offer(&Entry { ranking, ..entry });
        }
        Ok(timed)
    }
}

/// The fastest solution on offer that the database knows of.
///
/// An entry is current if it was tuned among today's solutions, with or without those that are withheld. Current entries
/// come first, and with `current_only` no other counts.
fn stored_choice(
    database: &Database,
    key: &Key,
    alias: Option<String>,
    survey: &Candidates,
    current_only: bool,
) -> Option<Candidate> {
    let mut keys = vec![key.clone()];
    keys.extend(alias.map(|problem| Key { problem, ..key.clone() }));
    if key.workspace_limit.is_some() {
        keys.extend(keys.clone().into_iter().map(|key| Key { workspace_limit: None, ..key }));
    }
    let mut entries: Vec<_> = keys.iter().filter_map(|key| database.get(key)).collect();
    if entries.is_empty() {
        return None;
    }

    let Candidates { offered: candidates, withheld, .. } = survey;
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
fn race(problem: &Arc<dyn Problem>, device: &Device, candidates: Vec<Candidate>) -> Result<Vec<(Plan, f64)>> {
    load_kernels(device, candidates.iter().flat_map(|candidate| candidate.solution().kernels()))?;
    let sample = Sample::new(&Stream::new(device)?, problem.operands(), problem.scalars(), 0)?;
    let mut timed = Vec::new();
    let mut shortage = None;
    for candidate in candidates {
        let plan = Plan::load(device, candidate)?;
        match plan.time_us(&[&sample], Effort::GLANCE) {
            Ok(time) => timed.push((plan, time)),
            Err(error @ Error::OutOfMemory { .. }) => shortage = Some(error),
            Err(error) => return Err(error),
        }
    }
    timed.sort_by(|a, b| a.1.total_cmp(&b.1));
    let finalists = timed.len().min(FINALISTS);
    for (plan, time) in &mut timed[..finalists] {
        *time = plan.time_us(&[&sample], Effort { most_us: 1e5, ..Effort::STANDARD })?;
    }
    timed[..finalists].sort_by(|a, b| a.1.total_cmp(&b.1));
    timed.iter().for_each(|(plan, time_us)| tracing::debug!(solution = plan.candidate().label(), time_us, "timed"));
    shortage.filter(|_| timed.is_empty()).map_or(Ok(timed), Err)
}
