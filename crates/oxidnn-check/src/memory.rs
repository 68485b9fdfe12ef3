//! Running out of a GPU's memory, and carrying on.

use oxidnn_core::device::{Buffer, Stream};
use oxidnn_core::{Error, Result};

use crate::selftest::Fault;

/// The smallest and the largest piece that is given back, as powers of two. Together they hold any random case.
const PIECES: std::ops::RangeInclusive<u32> = 12..=26;

/// Allocations that only take up room.
pub struct Ballast<'a> {
    stream: &'a Stream,
    /// All the memory besides the pieces.
    bulk: Vec<Buffer>,
}

impl<'a> Ballast<'a> {
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, bulk: Vec::new() }
    }

    /// Takes all memory, and gives ever larger pieces back until `attempt` no longer says that it is out of memory.
    /// That makes it fail at each of its allocations in turn.
    pub fn lighten_until(&mut self, attempt: impl Fn() -> Fault) -> Fault {
        let mut pieces = Vec::new();
        for bytes in PIECES.rev().map(|power| 1 << power) {
            pieces.push(self.take_back(bytes)?);
        }
        let kept = self.bulk.len();
        let mut bytes = self.stream.device().free_memory()?.max(1 << PIECES.end());
        while bytes >= 1 << PIECES.start() {
            match self.take(bytes)? {
                Some(buffer) => self.bulk.push(buffer),
                None => bytes /= 2,
            }
        }
        let mut outcome = match attempt() {
            Ok(_) => Ok(Some("it ran although no memory was free".into())),
            failure => failure,
        };
        while matches!(outcome, Err(Error::OutOfMemory { .. })) && pieces.pop().is_some() {
            outcome = attempt();
        }
        // The first filling takes a while, so it stays. Later ones only plug holes, which would split the pieces up.
        self.bulk.truncate(if kept == 0 { usize::MAX } else { kept });
        outcome
    }

    /// Allocates, at the expense of the bulk if need be.
    fn take_back(&mut self, bytes: usize) -> Result<Buffer> {
        loop {
            match Buffer::uninitialized(self.stream, bytes) {
                Err(Error::OutOfMemory { .. }) if self.bulk.pop().is_some() => {}
                outcome => return outcome,
            }
        }
    }

    fn take(&self, bytes: usize) -> Result<Option<Buffer>> {
        match Buffer::uninitialized(self.stream, bytes) {
            Err(Error::OutOfMemory { .. }) => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}
