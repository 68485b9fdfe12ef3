//! Which calls oxidnn takes, and a count of what became of them.
//!
//! A call is in a scope if its thread has entered one, as a converted model's hooks do, or if the whole process is
//! enabled. The backward pass runs in no hook, and often on another thread. But autograd numbers its nodes in the order
//! of their making, so a call is also in the scope that made the node which is now running.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::host::Host;

/// The most spans of nodes that are remembered. The backward pass of an older one runs on PyTorch.
const MOST_SPANS: usize = 1 << 16;
/// Each thread numbers its nodes from zero, so a few spans may overlap.
const MOST_OVERLAPS: usize = 4;

/// What becomes of a call that oxidnn cannot run, or would run slower. `_script.py` mirrors this.
#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    /// Both go to PyTorch.
    Decline,
    /// Only the first kind does.
    Insist,
    /// The first kind is an error.
    Raise,
}

struct Tally {
    is_strict: bool,
    /// The calls with each outcome.
    counts: Mutex<Vec<u64>>,
}

/// A scope that this thread has entered.
struct Frame {
    tally: Arc<Tally>,
    /// Who entered it.
    owner: usize,
    /// The first node that it has made since it became the innermost.
    first_node: u64,
    /// Whether each call is attributed to its layer, which is slow.
    watches_layers: bool,
}

/// The scope that made the nodes from a span's key up to `end`.
struct Span {
    end: u64,
    tally: Arc<Tally>,
}

static IS_ENABLED: AtomicBool = AtomicBool::new(false);
/// It counts the calls of every scope.
static PROCESS: LazyLock<Arc<Tally>> = LazyLock::new(|| Tally::new(false));
static SPANS: Mutex<BTreeMap<u64, Span>> = Mutex::new(BTreeMap::new());

thread_local! {
    static FRAMES: RefCell<Vec<Frame>> = const { RefCell::new(Vec::new()) };
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Tally {
    fn new(is_strict: bool) -> Arc<Self> {
        Arc::new(Self { is_strict, counts: Mutex::default() })
    }

    fn count(&self, outcome: usize) {
        let mut counts = lock(&self.counts);
        if counts.len() <= outcome {
            counts.resize(outcome + 1, 0);
        }
        counts[outcome] += 1;
    }

    /// Remembers that this scope made these nodes.
    fn claim(self: &Arc<Self>, start: u64, end: u64) {
        if start >= end {
            return;
        }
        let mut spans = lock(&SPANS);
        match spans.range_mut(..start).next_back() {
            Some((_, last)) if last.end == start && Arc::ptr_eq(&last.tally, self) => last.end = end,
            _ => drop(spans.insert(start, Span { end, tally: self.clone() })),
        }
        if spans.len() > MOST_SPANS {
            spans.pop_first();
        }
    }
}

/// The scope of one call.
pub struct Active {
    tally: Arc<Tally>,
    pub policy: Policy,
}

impl Active {
    /// Counts the call.
    pub fn count(&self, py: Python, host: &Host, outcome: usize) -> PyResult<()> {
        self.tally.count(outcome);
        if !Arc::ptr_eq(&self.tally, &PROCESS) {
            PROCESS.count(outcome);
        }
        if FRAMES.with_borrow(|frames| frames.iter().any(|frame| frame.watches_layers)) {
            host.untraced(py, || host.attribute_to_layer.call1(py, (outcome,)))?;
        }
        Ok(())
    }
}

/// The scope that a call is in now, if any.
pub fn active(py: Python, host: &Host) -> PyResult<Option<Active>> {
    if let Some(tally) = FRAMES.with_borrow(|frames| frames.last().map(|frame| frame.tally.clone())) {
        let policy = if tally.is_strict { Policy::Raise } else { Policy::Decline };
        return Ok(Some(Active { tally, policy }));
    }
    if let Some(tally) = maker_of_running_node(py, host)? {
        if host.is_grad_enabled.call0(py)?.is_truthy(py)? {
            // In a double backward or a checkpoint's second run, autograd has just made a node for this call.
            let next = next_node(py, host)?;
            tally.claim(next.saturating_sub(1), next);
        }
        // A checkpoint may run anything under this node, so nothing raises.
        let policy = if tally.is_strict { Policy::Insist } else { Policy::Decline };
        return Ok(Some(Active { tally, policy }));
    }
    Ok(IS_ENABLED.load(Relaxed).then(|| Active { tally: PROCESS.clone(), policy: Policy::Decline }))
}

fn maker_of_running_node(py: Python, host: &Host) -> PyResult<Option<Arc<Tally>>> {
    if lock(&SPANS).is_empty() {
        return Ok(None);
    }
    let node = host.running_node.call0(py)?;
    if node.is_none(py) {
        return Ok(None);
    }
    let number: u64 = host.node_number.call1(py, (node,))?.extract(py)?;
    let spans = lock(&SPANS);
    let mut earlier = spans.range(..=number).rev().take(MOST_OVERLAPS);
    Ok(earlier.find(|(_, span)| number < span.end).map(|(_, span)| span.tally.clone()))
}

fn next_node(py: Python, host: &Host) -> PyResult<u64> {
    host.next_node_number.call0(py)?.extract(py)
}

/// Attributes this thread's calls to their layers until it has left its outermost scope.
pub fn watch_layers() {
    FRAMES.with_borrow_mut(|frames| frames.first_mut().map(|frame| frame.watches_layers = !frame.tally.is_strict));
}

/// Changes this thread's frames, and gives the nodes made so far to the one that was innermost.
fn switch(py: Python, change: impl FnOnce(&mut Vec<Frame>)) -> PyResult<()> {
    let next = next_node(py, Host::get(py)?)?;
    FRAMES.with_borrow_mut(|frames| {
        if let Some(innermost) = frames.last() {
            innermost.tally.claim(innermost.first_node, next);
        }
        change(frames);
        if let Some(innermost) = frames.last_mut() {
            innermost.first_node = next;
        }
    });
    Ok(())
}

/// Drops the owner's frame, with any above it that an interrupt has left behind.
fn unwind(frames: &mut Vec<Frame>, owner: usize) {
    if let Some(place) = frames.iter().position(|frame| frame.owner == owner) {
        frames.truncate(place);
    }
}

/// A part of a program whose calls oxidnn takes.
#[pyclass(frozen, module = "oxidnn._native")]
pub struct Scope(Arc<Tally>);

#[pymethods]
impl Scope {
    /// In a strict scope, a call that oxidnn cannot run is an error.
    #[new]
    #[pyo3(signature = (*, strict = false))]
    fn new(strict: bool) -> Self {
        Self(Tally::new(strict))
    }

    /// The scope that counts all calls.
    #[staticmethod]
    fn process() -> Self {
        Self(PROCESS.clone())
    }

    /// Puts every call in a scope, or stops that. Returns the earlier setting.
    #[staticmethod]
    fn enable_process(is_enabled: bool) -> bool {
        IS_ENABLED.swap(is_enabled, Relaxed)
    }

    #[staticmethod]
    fn is_process_enabled() -> bool {
        IS_ENABLED.load(Relaxed)
    }

    /// The policy for a call made now, or `None` if it is in no scope.
    #[staticmethod]
    fn policy(py: Python) -> PyResult<Option<u8>> {
        Ok(active(py, Host::get(py)?)?.map(|active| active.policy as u8))
    }

    /// Counts a call made now that passes no `Kernel`.
    #[staticmethod]
    fn count(py: Python, outcome: usize) -> PyResult<()> {
        let host = Host::get(py)?;
        active(py, host)?.map_or(Ok(()), |active| active.count(py, host, outcome))
    }

    /// The number of calls with each outcome.
    #[getter]
    fn counts(&self) -> Vec<u64> {
        lock(&self.0.counts).clone()
    }

    /// Sets the counts to zero.
    fn reset(&self) {
        lock(&self.0.counts).clear();
    }

    /// Puts this thread's calls in the scope until `owner` leaves.
    fn enter(&self, owner: &Bound<PyAny>, watches_layers: bool) -> PyResult<()> {
        let py = owner.py();
        let owner = owner.as_ptr().addr();
        switch(py, |frames| {
            unwind(frames, owner);
            frames.push(Frame { tally: self.0.clone(), owner, first_node: 0, watches_layers });
        })
    }

    #[staticmethod]
    fn leave(owner: &Bound<PyAny>) -> PyResult<()> {
        switch(owner.py(), |frames| unwind(frames, owner.as_ptr().addr()))
    }

    /// Calls a function in the scope.
    fn call(
        &self,
        function: &Bound<PyAny>,
        arguments: &Bound<PyTuple>,
        keywords: &Bound<PyDict>,
    ) -> PyResult<Py<PyAny>> {
        // No other call that is under way has this dictionary.
        let owner = keywords.as_any();
        self.enter(owner, false)?;
        let result = function.call(arguments, Some(keywords));
        Self::leave(owner)?;
        Ok(result?.unbind())
    }
}
