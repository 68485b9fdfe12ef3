//! How problems are written in logs, messages and the tuning database. The layer above the core decides that.

use crate::plan::{Problem, Scalars};

/// A way to write problems as text. A [`Device`](crate::device::Device) has one, as it has a tuning database.
#[derive(Clone, Copy, Debug)]
pub struct Notation {
    /// One line that describes a run of the problem.
    pub command: fn(&dyn Problem, &Scalars) -> String,
    /// What names the problem in the tuning database. Users store it, so it never changes.
    pub tuning_key: fn(&dyn Problem) -> String,
    /// Another key under which a database may hold the problem, because the default of a setting has changed.
    pub tuning_alias: fn(&dyn Problem) -> Option<String>,
}

/// Rust's `Debug` text, which is enough for tests.
impl Default for Notation {
    fn default() -> Self {
        Self {
            command: |problem, scalars| format!("{problem:?} with {:?}", Vec::from_iter(scalars.iter())),
            tuning_key: |problem| format!("{problem:?}"),
            tuning_alias: |_| None,
        }
    }
}
