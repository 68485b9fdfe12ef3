//! The tuning database: what was fastest for each problem on each kind of device.
//!
//! An entry is one JSON object in a file of the [store](crate::store), named after its key. An export is JSON lines: a
//! header, then the entries.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::{Candidate, Problem};
use crate::device::Device;
use crate::staged_file::StagedFile;
use crate::store::Store;
use crate::{Error, Result, invalid, require, unavailable};

/// The first line of an export.
#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
    entries: usize,
}

impl Header {
    fn parse(line: &str) -> Option<Self> {
        serde_json::from_str::<Self>(line).ok().filter(|header| header.format == FORMAT)
    }
}

const FORMAT: &str = "oxidnn tuning";
const VERSION: u32 = 1;

/// What an entry is about.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    /// The kind of device: results carry over to every other of its kind.
    pub device: String,
    /// The problem in the device's notation, numerics included.
    pub problem: String,
    /// The limit that the solutions were chosen under, if it ruled any out.
    pub workspace_limit: Option<usize>,
}

/// The result of tuning one problem.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// What was tuned.
    #[serde(flatten)]
    pub key: Key,
    /// A digest of the solutions that there were to choose from. Tuning is repeated when it no longer matches.
    pub choices: String,
    /// Each `solver:config` that was timed and its microseconds, fastest first.
    pub ranking: Vec<(String, f64)>,
}

impl Key {
    /// The key of `problem` on devices of the same kind as `device`.
    pub fn new(problem: &dyn Problem, device: &Device, workspace_limit: Option<usize>) -> Self {
        Self { device: device.target().kind(), problem: (device.notation().tuning_key)(problem), workspace_limit }
    }

    fn file_name(&self) -> String {
        let limit = self.workspace_limit.map_or(String::new(), |bytes| bytes.to_string());
        format!("{:032x}", xxh3_128([&*self.device, &self.problem, &limit].join("\n").as_bytes()))
    }
}

impl Entry {
    /// A digest of `candidates`, whatever their order.
    pub(super) fn choices_of<'a>(candidates: impl IntoIterator<Item = &'a Candidate>) -> String {
        let digest = candidates.into_iter().fold(0, |digest, candidate| digest ^ xxh3_64(candidate.label().as_bytes()));
        format!("{digest:016x}")
    }

    /// The fastest of `candidates`. A solution that no longer exists is passed over.
    pub(super) fn fastest(&self, candidates: &[Candidate]) -> Option<Candidate> {
        let find = |(label, _): &(String, f64)| {
            let (solver, config) = label.split_once(':')?;
            candidates.iter().find(|candidate| candidate.solver == solver && candidate.solution().config() == config)
        };
        self.ranking.iter().find_map(find).cloned()
    }

    fn json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

/// The database in one cache folder.
pub struct Database(Store);

impl Database {
    /// Opening touches nothing.
    pub fn at(cache_dir: &Path) -> Self {
        Self(Store::tuning(cache_dir))
    }

    pub(super) fn of(device: &Device) -> Option<Self> {
        device.cache_dir().map(Self::at)
    }

    fn read(&self, name: &str) -> Option<Entry> {
        serde_json::from_slice(&self.0.read(name)?).ok()
    }

    pub(super) fn get(&self, key: &Key) -> Option<Entry> {
        self.read(&key.file_name()).filter(|entry| entry.key == *key)
    }

    /// A full or read-only disk only means tuning again next time.
    pub(super) fn offer(&self, entry: &Entry) {
        self.0.offer(&entry.key.file_name(), entry.json().as_bytes());
    }

    /// Fails if entries cannot be stored, for callers whose whole purpose that is.
    pub fn check_writable(&self) -> Result<()> {
        self.0.stage("probe", &[]).map(drop).map_err(store_error)
    }

    /// Every sound entry, and the number of damaged or unreadable ones.
    pub fn entries(&self) -> Result<(Vec<Entry>, usize)> {
        let names = self.0.names().map_err(store_error)?;
        let mut entries: Vec<_> = names.iter().filter_map(|name| self.read(name)).collect();
        entries.sort_by(|a, b| (&a.key.device, &a.key.problem).cmp(&(&b.key.device, &b.key.problem)));
        let damaged = names.len() - entries.len();
        Ok((entries, damaged))
    }

    /// Whether a text starts as an export does, of any version.
    pub fn is_export(text: &str) -> bool {
        text.lines().find(|line| !line.trim().is_empty()).and_then(Header::parse).is_some()
    }

    /// Entries as the text of one file.
    pub fn export(entries: &[Entry]) -> String {
        let header = serde_json::to_string(&Header { format: FORMAT.into(), version: VERSION, entries: entries.len() });
        header.into_iter().chain(entries.iter().map(Entry::json)).map(|line| line + "\n").collect()
    }

    /// The entries of an export, if its whole text is sound.
    pub fn parse_export(text: &str) -> Result<Vec<Entry>> {
        let mut lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
        let (_, first) = lines.next().unwrap_or_default();
        let expected = "the header of a tuning export, as `oxidnn cache export` writes it";
        let start = || String::from_iter(first.chars().take(40));
        let header =
            Header::parse(first).ok_or_else(|| invalid("the first line", expected, format_args!("{:?}", start())))?;
        require(header.version == VERSION, "the export's version", VERSION, header.version)?;
        let parse = |(number, line)| {
            serde_json::from_str(line).map_err(|why| invalid(format_args!("line {number}"), "an entry", why))
        };
        let entries = lines.map(parse).collect::<Result<Vec<Entry>>>()?;
        require(
            entries.len() == header.entries,
            "the number of entries",
            format_args!("the header's {}", header.entries),
            entries.len(),
        )?;
        Ok(entries)
    }

    /// Adds entries, replacing those with the same key. Nothing is written unless the disk has room for all of them.
    pub fn import(&self, entries: &[Entry]) -> Result<()> {
        let stage = |entry: &Entry| self.0.stage(&entry.key.file_name(), entry.json().as_bytes());
        let staged = entries.iter().map(stage).collect::<io::Result<Vec<_>>>().map_err(store_error)?;
        staged.into_iter().try_for_each(StagedFile::commit).map_err(store_error)
    }
}

fn store_error(error: io::Error) -> Error {
    unavailable("the tuning database", error)
}
