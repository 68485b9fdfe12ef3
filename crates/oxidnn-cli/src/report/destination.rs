//! Where a report goes: never over a file that is not a report, and never over the report of a better run.

use std::path::{Path, PathBuf};

use crate::output::{Format, is_same_file};
use crate::{Failure, Result};

const REPORT: Format = Format {
    name: "a report of oxidnn's",
    recognises: |head| head.starts_with("<!doctype html>") && head.contains("<title>oxidnn replay</title>"),
};

/// How a replay ended, from worst to best.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Ending {
    NothingPassed,
    Interrupted,
    Failed,
    Passed,
}

impl Ending {
    const ALL: [Self; 4] = [Self::NothingPassed, Self::Interrupted, Self::Failed, Self::Passed];

    /// The tag in which a page records how its run ended.
    pub fn meta_tag(self) -> String {
        let name = match self {
            Self::NothingPassed => "nothing passed",
            Self::Interrupted => "interrupted",
            Self::Failed => "failed",
            Self::Passed => "passed",
        };
        format!("<meta name=\"oxidnn-run\" content=\"{name}\">")
    }

    fn of_page(head: &str) -> Self {
        Self::ALL.into_iter().find(|ending| head.contains(&ending.meta_tag())).unwrap_or(Self::Passed)
    }
}

/// Fails now, rather than after the run, if a report cannot go to `path`.
pub fn check<'a>(path: &Path, mut inputs: impl Iterator<Item = &'a Path>) -> Result<()> {
    if path.is_file() && inputs.any(|input| is_same_file(input, path)) {
        return Err(Failure::Usage(format!("{} cannot be both an input and the report", path.display())));
    }
    REPORT.check(path).map(drop)
}

/// Writes the page to `path`, or beside it if the report there is of a run that ended better.
pub fn write(path: &Path, page: &str, ending: Ending) -> Result<()> {
    if REPORT.check(path)?.is_none_or(|head| ending >= Ending::of_page(&head)) {
        return REPORT.write(path, page);
    }
    let beside: PathBuf = path.with_extension("incomplete.html");
    REPORT.write(&beside, page)?;
    tell!("note: {} is kept, since its run ended better; this report is in {}", path.display(), beside.display());
    Ok(())
}
