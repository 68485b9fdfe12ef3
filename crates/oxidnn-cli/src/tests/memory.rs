//! Plans stay small, runs need no more memory than their tensors warrant, and a failed allocation is an error.
//!
//! The allocator counts and refuses for a whole process, and a refusal that goes unchecked aborts. So each test runs in a
//! process of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use oxidnn_core::device::{Buffer, Device, DeviceOptions, Stream, Target};
use oxidnn_core::plan::{Call, Candidates, Case, Operand, Plan, Sample};
use oxidnn_core::{Error, Result};
use oxidnn_registry::OPS;

use super::command_of;
use crate::bases;
use crate::selftest::listed;

const LARGE: &str = include_str!("large.txt");
/// Allocations of this size grow with the tensors, and so must be able to fail.
const LARGE_BYTES: usize = 256 << 10;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);
/// No allocation may take the live bytes beyond this.
static CAP_BYTES: AtomicUsize = AtomicUsize::new(usize::MAX);
/// How many more large allocations succeed.
static LARGE_LEFT: AtomicUsize = AtomicUsize::new(usize::MAX);

thread_local! {
    /// By this thread alone, since the workers of a closed device free their scratch memory at any time.
    static FREED_BYTES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it hands every request to the system's allocator, or refuses it with a null pointer.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let bytes = layout.size();
        let is_allowed =
            bytes < LARGE_BYTES || LARGE_LEFT.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        if !is_allowed || LIVE_BYTES.load(Relaxed) + bytes > CAP_BYTES.load(Relaxed) {
            return std::ptr::null_mut();
        }
        PEAK_BYTES.fetch_max(LIVE_BYTES.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        FREED_BYTES.set(FREED_BYTES.get().wrapping_add(layout.size()));
        // SAFETY: the caller's promise, and the system's allocator gave the pointer.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Gives the cases of an op.
type List = fn(&str) -> crate::Result<Vec<Case>>;

/// Calls `check` on each pass of these lists, in a child process that runs only the calling test.
fn in_a_child(lists: &[List], check: impl Fn(&Case)) {
    const IS_CHILD: &str = "OXIDNN_MEMORY_TEST";
    if std::env::var_os(IS_CHILD).is_none() {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output =
            child.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(IS_CHILD, "1").output();
        let output = output.unwrap();
        let [passed, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        return assert!(passed.contains("1 passed"), "{}\n{log}", output.status);
    }
    let mut failures = 0;
    for &(op, _) in OPS.iter() {
        for list in lists {
            let cases = list(op).unwrap_or_else(|why| panic!("{op}: {}", why.message()));
            assert!(!cases.is_empty(), "a list has no line for {op}");
            for case in cases {
                // An abort does not say where it happened.
                eprintln!("{}", command_of(&case));
                failures += usize::from(catch_unwind(AssertUnwindSafe(|| check(&case))).is_err());
            }
        }
    }
    assert_eq!(failures, 0);
}

fn large_cases(op: &str) -> crate::Result<Vec<Case>> {
    listed(LARGE, op)
}

fn two_threads() -> Device {
    Device::cpu(&DeviceOptions { threads: Some(2), ..Default::default() }).unwrap()
}

fn bytes_freed_by_dropping<T>(value: T) -> usize {
    FREED_BYTES.set(0);
    drop(value);
    FREED_BYTES.get()
}

#[test]
fn planning_takes_little_memory_at_any_size() {
    in_a_child(&[large_cases, bases::huge_cases], |case| {
        for target in [
            two_threads().target().clone(),
            Target::Gpu(oxidnn_backends::target("h100").unwrap()),
            Target::Gpu(oxidnn_backends::target("a100").unwrap()),
        ] {
            let before = LIVE_BYTES.load(Relaxed);
            PEAK_BYTES.store(before, Relaxed);
            let candidates = Candidates::of(&*case.problem, &target).best_of_each();
            let peak = PEAK_BYTES.load(Relaxed) - before;
            assert!(peak < 2 << 20, "planning took {peak} bytes");
            for candidate in candidates {
                // Some solutions describe their kernels only when asked.
                let label = format!("{} with {} kernels", candidate.label(), candidate.solution().kernels().len());
                let held = bytes_freed_by_dropping(candidate);
                assert!(held <= Plan::host_bytes_for(&*case.problem), "{label} holds {held} bytes");
            }
        }
    });
}

/// Runs on new threads, which have no scratch memory yet, with a cap on the bytes and on the large allocations.
fn run_within(plan: &Plan, sample: &Sample, most_bytes: usize, most_large: usize) -> Result<()> {
    let stream = &Stream::new(&two_threads())?;
    let (tensors, _packed) = sample.bind(plan)?;
    let workspace = Buffer::uninitialized(stream, plan.workspace())?;
    let call = Call { stream, tensors: &tensors, scalars: &sample.scalars, workspace: workspace.address() };
    CAP_BYTES.store(LIVE_BYTES.load(Relaxed) + most_bytes, Relaxed);
    LARGE_LEFT.store(most_large, Relaxed);
    // SAFETY: `bind` checked the sample against the plan, and the workspace has the plan's size.
    let outcome = thread::scope(|scope| scope.spawn(|| unsafe { plan.run(&call) }).join());
    CAP_BYTES.store(usize::MAX, Relaxed);
    LARGE_LEFT.store(usize::MAX, Relaxed);
    outcome.unwrap()
}

#[test]
fn large_problems_run_under_a_cap_and_too_little_memory_is_an_error() {
    in_a_child(&[large_cases], |case| {
        let device = two_threads();
        let operands = case.problem.operands();
        let cap = 8 * Operand::total_bytes(&operands) + (64 << 20);
        let sample = Sample::new(&Stream::new(&device).unwrap(), operands, case.scalars, 1).unwrap();
        for candidate in Candidates::of(&*case.problem, device.target()).best_of_each() {
            eprintln!("    {}", candidate.label());
            let plan = Plan::load(&device, candidate).unwrap();
            // Each of the first large allocations is the one that fails, and at last none is.
            let mut outcomes =
                (0..12).chain([usize::MAX]).map(|most_large| run_within(&plan, &sample, cap, most_large));
            assert_eq!(outcomes.find(|outcome| !matches!(outcome, Err(Error::OutOfMemory { .. }))), Some(Ok(())));
            let bound = plan.host_bytes();
            let held = bytes_freed_by_dropping(plan);
            assert!(held <= bound, "after a run the plan holds {held} bytes");
        }
    });
}
