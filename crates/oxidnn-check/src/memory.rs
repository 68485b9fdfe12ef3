//! Checks that a run reports when a GPU's memory is exhausted, and works again once memory is free.

use oxidnn_core::device::{Buffer, Stream};
use oxidnn_core::{Error, Result};

use crate::selftest::Fault;

/// The smallest and the largest piece that is freed between attempts, as powers of two. Together they hold any random case.
const PIECES: std::ops::RangeInclusive<u32> = 12..=26;

/// Holds allocations whose only purpose is to leave no memory free.
pub struct MemoryFiller<'a> {
    stream: &'a Stream,
    /// The allocations that fill all memory besides the pieces.
    bulk: Vec<Buffer>,
}

impl<'a> MemoryFiller<'a> {
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, bulk: Vec::new() }
    }

    /// Takes all memory, and frees ever larger pieces until `attempt` no longer says that it is out of memory.
    /// That makes it fail at each of its allocations in turn.
    pub fn free_until_it_fits(&mut self, attempt: impl Fn() -> Fault) -> Fault {
        let mut pieces = Vec::new();
        for bytes in PIECES.rev().map(|power| 1 << power) {
            pieces.push(self.allocate_evicting(bytes)?);
        }
        let earlier_bulk = self.bulk.len();
        let mut bytes = self.stream.device().free_memory()?.max(1 << PIECES.end());
        while bytes >= 1 << PIECES.start() {
            match self.try_allocate(bytes)? {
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
        // The first filling is slow, so it is kept. Later ones only plug holes, and would fragment the pieces.
        if earlier_bulk > 0 {
            self.bulk.truncate(earlier_bulk);
        }
        outcome
    }

    /// Allocates, and frees some of the bulk if that is necessary.
    fn allocate_evicting(&mut self, bytes: usize) -> Result<Buffer> {
        loop {
            match Buffer::uninitialized(self.stream, bytes) {
                Err(Error::OutOfMemory { .. }) if self.bulk.pop().is_some() => {}
                outcome => return outcome,
            }
        }
    }

    fn try_allocate(&self, bytes: usize) -> Result<Option<Buffer>> {
        match Buffer::uninitialized(self.stream, bytes) {
            Err(Error::OutOfMemory { .. }) => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}
