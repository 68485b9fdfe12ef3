//! A barrier that cannot deadlock.
//!
//! The pool may run its tasks one after another, and the system may take a core away. So a thread that has waited a
//! while for a part that nobody has started does that part itself.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The spins before a thread takes over another's part: some microseconds.
const PATIENCE: usize = 400;

/// The phases of one part that have been started and finished, in a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
struct Progress {
    started: AtomicUsize,
    finished: AtomicUsize,
}

/// The threads that work through the same phases, each on its own part.
pub struct Crew(Vec<Progress>);

impl Crew {
    pub fn new(parts: usize) -> Self {
        Self((0..parts).map(|_| Progress::default()).collect())
    }

    /// Sees `phases` through. Over all threads, `task(phase, part)` is called once for each pair, and only after every
    /// call for the phase before has returned.
    pub fn work(&self, own: usize, phases: usize, task: impl Fn(usize, usize)) {
        let attempt = |phase, part: usize| {
            let is_ours = self.0[part].started.compare_exchange(phase, phase + 1, Relaxed, Relaxed).is_ok();
            if is_ours {
                task(phase, part);
                self.0[part].finished.store(phase + 1, Release);
            }
            is_ours
        };
        for phase in 0..phases {
            attempt(phase, own);
            let mut spins = 0;
            for (part, progress) in self.0.iter().enumerate() {
                while progress.finished.load(Acquire) <= phase {
                    spins += 1;
                    if spins < PATIENCE {
                        std::hint::spin_loop();
                    } else if !attempt(phase, part) {
                        std::thread::yield_now();
                    }
                }
            }
        }
    }
}
