//! A barrier that cannot deadlock.
//!
//! The pool may run its tasks one after another, and the system may take a core away. So a thread that has waited a
//! while for a part that nobody has started does that part itself.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// How long a thread spins before it takes over another's part. This is some microseconds.
const SPINS_BEFORE_STEALING: usize = 400;

/// The phases of one part that have been started and finished, in a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
struct Progress {
    started: AtomicUsize,
    finished: AtomicUsize,
}

/// Keeps in step the threads that work through the same phases, each on its own part.
pub struct StealingBarrier {
    parts: Vec<Progress>,
}

impl StealingBarrier {
    pub fn new(parts: usize) -> Self {
        Self { parts: (0..parts).map(|_| Progress::default()).collect() }
    }

    /// Runs this thread's part of each phase. Over all threads, `task(phase, part)` is called once for each pair, and only
    /// after every call for the phase before has returned.
    pub fn run_phases(&self, own_part: usize, phases: usize, task: impl Fn(usize, usize)) {
        let try_run = |phase, part: usize| {
            let is_claimed = self.parts[part].started.compare_exchange(phase, phase + 1, Relaxed, Relaxed).is_ok();
            if is_claimed {
                task(phase, part);
                self.parts[part].finished.store(phase + 1, Release);
            }
            is_claimed
        };
        for phase in 0..phases {
            try_run(phase, own_part);
            let mut spins = 0;
            for (part, progress) in self.parts.iter().enumerate() {
                while progress.finished.load(Acquire) <= phase {
                    spins += 1;
                    if spins < SPINS_BEFORE_STEALING {
                        std::hint::spin_loop();
                    } else if !try_run(phase, part) {
                        std::thread::yield_now();
                    }
                }
            }
        }
    }
}
