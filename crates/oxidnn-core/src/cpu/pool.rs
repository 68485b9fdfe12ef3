//! A small spin-then-park thread pool.
//!
//! Layers follow each other within microseconds, sooner than a parked thread wakes, so workers spin briefly between
//! jobs. The caller takes tasks too and waits only for workers that are inside one, so a worker that is asleep or has
//! lost its core delays nobody.

use std::fmt;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, TryLockError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::{Result, memory};

/// How long a worker waits for the next job before it parks.
const SPIN: Duration = Duration::from_micros(200);

/// The threads of a host program, such as rayon's or OpenMP's, for CPU kernels to run on.
///
/// Two pools that both spin between jobs take each other's cores, so a program that has one should lend it.
pub trait Executor: Send + Sync {
    /// Calls `work` at least once and on up to `threads` threads at a time, and returns when every call has returned.
    ///
    /// The calls share one queue of tasks, so they may also follow each other. `work` never panics, and may call this
    /// function again.
    fn broadcast(&self, threads: usize, work: &(dyn Fn() + Sync));
}

impl fmt::Debug for dyn Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Executor")
    }
}

/// The threads of one device. They are the host's, or else they start with the first parallel job.
pub struct Pool {
    threads: usize,
    executor: Option<Arc<dyn Executor>>,
    /// Locked for the length of a job.
    workers: Mutex<Option<Workers>>,
}

struct Workers {
    /// Threads do not survive `fork`; a child sees another id here and starts its own.
    process: u32,
    shared: Arc<Shared>,
    threads: Vec<Thread>,
}

#[derive(Default)]
struct Shared {
    job: AtomicPtr<Job<'static>>,
    /// Counts the jobs that have been published.
    generation: AtomicUsize,
    /// Workers that may hold a pointer to the job.
    active: AtomicUsize,
    shut_down: AtomicBool,
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    count: usize,
    next: AtomicUsize,
    panic: Mutex<Option<Box<dyn std::any::Any + Send>>>,
}

impl Job<'_> {
    /// Never unwinds.
    fn drain(&self) {
        let claim = || Some(self.next.fetch_add(1, Relaxed)).filter(|&index| index < self.count);
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| std::iter::from_fn(claim).for_each(self.task))) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    }
}

impl Shared {
    fn work(&self) {
        let mut seen = 0;
        while !self.shut_down.load(Relaxed) {
            let idle_since = Instant::now();
            while self.generation.load(SeqCst) == seen {
                match idle_since.elapsed() {
                    idle if idle < SPIN / 8 => std::hint::spin_loop(),
                    // If there are more threads than cores, the one that has work to do gets this core.
                    idle if idle < SPIN => thread::yield_now(),
                    _ => thread::park(),
                }
            }
            seen = self.generation.load(SeqCst);
            self.active.fetch_add(1, SeqCst);
            // SAFETY: a job lives until its owner has withdrawn it and then seen `active` at zero. We counted ourselves
            // in before this load, so either the owner waits for us or we see null.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                job.drain();
            }
            self.active.fetch_sub(1, SeqCst);
        }
    }
}

impl Workers {
    fn start(count: usize) -> Self {
        let shared = Arc::<Shared>::default();
        let spawn = |index| {
            let shared = Arc::clone(&shared);
            let spawned = thread::Builder::new().name(format!("oxidnn-{index}")).spawn(move || shared.work());
            // With fewer threads than asked for, the work is only slower.
            spawned.ok().map(|handle| handle.thread().clone())
        };
        Self { process: std::process::id(), threads: (0..count).map_while(spawn).collect(), shared }
    }

    fn run(&self, job: &Job) {
        let shared = &self.shared;
        shared.job.store(ptr::from_ref(job).cast_mut().cast(), SeqCst);
        shared.generation.fetch_add(1, SeqCst);
        self.threads.iter().take(job.count - 1).for_each(Thread::unpark);
        job.drain();
        shared.job.store(ptr::null_mut(), SeqCst);
        let done_since = Instant::now();
        while shared.active.load(SeqCst) != 0 {
            match done_since.elapsed() {
                waited if waited < SPIN / 8 => std::hint::spin_loop(),
                waited if waited < 100 * SPIN => thread::yield_now(),
                _ => thread::sleep(SPIN),
            }
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            self.shared.shut_down.store(true, SeqCst);
            self.shared.generation.fetch_add(1, SeqCst);
            self.threads.iter().for_each(Thread::unpark);
        }
    }
}

impl Pool {
    /// A pool of `threads`, the caller's included. A pool of one never starts a thread.
    pub fn new(threads: usize) -> Self {
        Self::with_executor(threads, None)
    }

    /// A pool that takes its `threads` from the executor, if there is one.
    pub fn with_executor(threads: usize, executor: Option<Arc<dyn Executor>>) -> Self {
        Self { threads, executor, workers: Mutex::new(None) }
    }

    /// The threads that a job may use.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `task` once with each of `0..count`, and returns when all are done. While the workers are busy with
    /// another job, the caller does this one alone.
    pub fn for_each(&self, count: usize, task: impl Fn(usize) + Sync) {
        self.run(count, &task);
    }

    /// Calls `task` on `0..length`, split into ranges of `chunk`.
    pub fn for_each_range(&self, length: usize, chunk: usize, task: impl Fn(Range<usize>) + Sync) {
        let chunk = chunk.max(1);
        self.for_each(length.div_ceil(chunk), |index| task(index * chunk..length.min((index + 1) * chunk)));
    }

    /// [`for_each`](Self::for_each) for tasks that can fail. After a failure, those that have not started are skipped.
    pub fn try_for_each(&self, count: usize, task: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
        let failure = OnceLock::new();
        self.for_each(count, |index| {
            if failure.get().is_none()
                && let Err(error) = task(index)
            {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// [`for_each_range`](Self::for_each_range) for tasks that can fail.
    pub fn try_for_each_range(
        &self,
        length: usize,
        chunk: usize,
        task: impl Fn(Range<usize>) -> Result<()> + Sync,
    ) -> Result<()> {
        let chunk = chunk.max(1);
        self.try_for_each(length.div_ceil(chunk), |index| task(index * chunk..length.min((index + 1) * chunk)))
    }

    /// [`map`](Self::map) for tasks that can fail, or whose number grows with the tensors.
    pub fn try_map<T: Send + Sync>(&self, count: usize, task: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
        let results = memory::collect((0..count).map(|_| OnceLock::new()))?;
        self.try_for_each(count, |index| task(index).map(|result| drop(results[index].set(result))))?;
        memory::collect(results.into_iter().filter_map(OnceLock::into_inner))
    }

    /// [`map_ranges`](Self::map_ranges), likewise.
    pub fn try_map_ranges<T: Send + Sync>(
        &self,
        length: usize,
        chunk: usize,
        task: impl Fn(Range<usize>) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let chunk = chunk.max(1);
        self.try_map(length.div_ceil(chunk), |index| task(index * chunk..length.min((index + 1) * chunk)))
    }

    /// The results of `task` for `0..count`, in order.
    pub fn map<T: Send + Sync>(&self, count: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let results: Vec<OnceLock<T>> = (0..count).map(|_| OnceLock::new()).collect();
        self.for_each(count, |index| drop(results[index].set(task(index))));
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    /// The results of `task` for `0..length` split into ranges of `chunk`, in order.
    pub fn map_ranges<T: Send + Sync>(
        &self,
        length: usize,
        chunk: usize,
        task: impl Fn(Range<usize>) -> T + Sync,
    ) -> Vec<T> {
        let chunk = chunk.max(1);
        self.map(length.div_ceil(chunk), |index| task(index * chunk..length.min((index + 1) * chunk)))
    }

    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        if count <= 1 || self.threads == 1 {
            return (0..count).for_each(task);
        }
        let job = Job { task, count, next: AtomicUsize::new(0), panic: Mutex::new(None) };
        match &self.executor {
            Some(executor) => executor.broadcast(self.threads.min(count), &|| job.drain()),
            None => self.share_with_workers(&job),
        }
        // Callers rely on every task having run, also if the workers were busy or an executor did nothing.
        job.drain();
        if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(payload);
        }
    }

    /// Does nothing while the workers have another job.
    fn share_with_workers(&self, job: &Job) {
        let mut workers = match self.workers.try_lock() {
            Ok(workers) => workers,
            Err(TryLockError::Poisoned(workers)) => workers.into_inner(),
            Err(TryLockError::WouldBlock) => return,
        };
        workers.take_if(|workers| workers.process != std::process::id());
        workers.get_or_insert_with(|| Workers::start(self.threads - 1)).run(job);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_under_concurrent_and_nested_calls() {
        let pool = Pool::new(4);
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for count in 0..200 {
                        let sums = pool.map(count, |outer| pool.map(3, |inner| outer + inner).iter().sum::<usize>());
                        assert!(sums.into_iter().eq((0..count).map(|outer| 3 * outer + 3)));
                    }
                });
            }
        });
    }

    #[test]
    fn a_task_that_fails_fails_the_job() {
        let pool = Pool::new(3);
        let below = |limit| move |index| crate::require(index < limit, "the index", "small", "more").map(|()| index);
        assert_eq!(pool.try_map(3, below(3)), Ok(vec![0, 1, 2]));
        assert_eq!(pool.try_map(50, below(20)), Err(crate::invalid("the index", "small", "more")));
    }

    #[test]
    fn parked_workers_wake() {
        let pool = Pool::new(2);
        let meeting = std::sync::Barrier::new(2);
        for _ in 0..2 {
            let ids = pool.map(2, |_| (meeting.wait(), thread::current().id()).1);
            assert_ne!(ids[0], ids[1]);
            thread::sleep(50 * SPIN);
        }
    }

    #[test]
    fn one_thread_starts_none() {
        let pool = Pool::new(1);
        assert_eq!(pool.map(3, |_| thread::current().id()), [thread::current().id(); 3]);
        assert!(pool.workers.lock().unwrap().is_none());
    }

    #[test]
    fn an_executor_replaces_the_workers() {
        struct Scoped;
        impl Executor for Scoped {
            fn broadcast(&self, threads: usize, work: &(dyn Fn() + Sync)) {
                let lent = || thread::Builder::new().name("lent".into());
                thread::scope(|scope| (0..threads).for_each(|_| drop(lent().spawn_scoped(scope, work))));
            }
        }
        let pool = Pool::with_executor(3, Some(Arc::new(Scoped)));
        assert_eq!(pool.map(20, |_| thread::current().name() == Some("lent")), [true; 20]);
        assert!(pool.workers.lock().unwrap().is_none());
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let pool = Pool::new(3);
        assert!(panic::catch_unwind(AssertUnwindSafe(|| pool.for_each(50, |index| assert_ne!(index, 20)))).is_err());
        assert_eq!(pool.map(3, |index| index), [0, 1, 2]);
    }
}
