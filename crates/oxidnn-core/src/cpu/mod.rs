//! The CPU as a device: its instruction sets, caches and threads.

mod caches;
mod isa;
pub mod pages;
mod pool;

use std::fmt;

pub use caches::Caches;
pub use isa::{Isa, enter, multiply_add, prefetch};
pub use pool::{Executor, Pool};

use crate::cost::{CPU_CYCLE, CPU_FORK, Cost};

/// What solvers know about a CPU.
#[derive(Clone, Copy, Debug)]
pub struct CpuInfo {
    /// The instruction set in use.
    pub isa: Isa,
    /// The threads that a run may use.
    pub threads: usize,
    /// The caches of one core.
    pub caches: Caches,
}

impl CpuInfo {
    /// This machine, with these settings.
    pub fn new(isa: Isa, threads: usize) -> Self {
        Self { isa, threads, caches: Caches::detect() }
    }

    /// The cost of `tasks` equal tasks of `cycles` each.
    pub fn parallel(&self, tasks: usize, cycles: f64) -> Cost {
        CPU_FORK.times(tasks > 1 && self.threads > 1) + CPU_CYCLE.times(tasks.div_ceil(self.threads) as f64 * cycles)
    }
}

impl fmt::Display for CpuInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} thread{}", self.isa.name(), self.threads, if self.threads == 1 { "" } else { "s" })
    }
}
