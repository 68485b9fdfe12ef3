//! The pool among the operating system's other guests.
#![cfg(target_os = "linux")]

use std::path::PathBuf;
use std::sync::Barrier;
use std::time::Duration;
use std::{fs, thread};

use oxidnn_core::cpu::Pool;
use oxidnn_core::device::{Device, DeviceOptions};

unsafe extern "C" {
    fn fork() -> i32;
    fn waitpid(process: i32, status: &mut i32, options: i32) -> i32;
    safe fn alarm(seconds: u32) -> u32;
    safe fn _exit(status: i32) -> !;
    safe fn sched_getcpu() -> i32;
    fn sched_setaffinity(thread: i32, bytes: usize, mask: &[u64; 64]) -> i32;
}

/// Confines this thread, and those that it starts, to the core that it is on.
fn keep_to_one_core() {
    let core = sched_getcpu() as usize;
    let mut mask = [0; 64];
    mask[core / 64] = 1 << (core % 64);
    // SAFETY: the mask has that many bytes.
    assert_eq!(unsafe { sched_setaffinity(0, size_of_val(&mask), &mask) }, 0);
}

/// Each thread's folder in /proc. It returns only if all of the pool's threads take part.
fn meet(pool: &Pool) -> Vec<PathBuf> {
    let meeting = Barrier::new(pool.threads());
    pool.map(pool.threads(), |_| (meeting.wait(), fs::canonicalize("/proc/thread-self").unwrap()).1)
}

#[test]
fn a_forked_child_starts_its_own_workers() {
    let pool = Pool::new(3);
    let mut status = -1;
    meet(&pool);
    // SAFETY: the child uses only the pool and the allocator, which the C library keeps usable, and never returns.
    let child = unsafe { fork() };
    if child == 0 {
        alarm(30);
        _exit(i32::from(meet(&pool).len() != 3));
    }
    // SAFETY: it writes one integer.
    assert_eq!((unsafe { waitpid(child, &mut status, 0) }, status), (child, 0));
    assert_eq!(meet(&pool).len(), 3);
}

#[test]
fn idle_workers_sleep() {
    let pool = Pool::new(3);
    let own = fs::canonicalize("/proc/thread-self").unwrap();
    let workers: Vec<_> = meet(&pool).into_iter().filter(|folder| *folder != own).collect();
    // A status holds the thread's state and its count of context switches.
    let statuses = || {
        let wanted = |line: &&str| line.starts_with("State") || line.contains("ctxt_switches");
        let status =
            |folder: &PathBuf| fs::read_to_string(folder.join("status")).unwrap().lines().filter(wanted).collect();
        thread::sleep(Duration::from_millis(50));
        workers.iter().map(status).collect::<Vec<String>>()
    };
    let at_rest = |_| {
        let before = statuses();
        before.iter().all(|status| status.contains("sleeping")) && before == statuses()
    };
    assert!(workers.len() == 2 && (0..100).any(at_rest));
}

#[test]
fn the_default_thread_count_follows_the_affinity_mask() {
    keep_to_one_core();
    let expected = std::env::var("OXIDNN_NUM_THREADS").ok().and_then(|text| text.parse().ok()).unwrap_or(1);
    assert_eq!(Device::cpu(&DeviceOptions::default()).unwrap().pool().threads(), expected);
}
