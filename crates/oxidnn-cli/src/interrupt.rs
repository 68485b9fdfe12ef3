//! Handing over finished work when the user presses Ctrl-C, or a scheduler sends SIGTERM.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use crate::{Failure, Result};

/// How often the watching thread looks for a signal.
const POLL: Duration = Duration::from_millis(50);

/// `timeout` and some launchers send each signal twice, so one that follows the first this closely is no second Ctrl-C.
const DUPLICATE_WINDOW: Duration = Duration::from_millis(200);

/// Runs `work`. If a signal comes meanwhile, another thread calls `wrap_up`, since a kernel or a reference cannot be
/// stopped halfway, and then ends the process by that signal. A second signal ends it at once.
///
/// What `wrap_up` returns lives until the end, so a lock guard keeps `work` from printing any more.
pub fn guard<T, Held>(wrap_up: impl FnOnce() -> Held + Send, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let received = Arc::new(AtomicUsize::new(0));
    let ends_at_once = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, Arc::clone(&ends_at_once))
            .and_then(|_| flag::register_usize(signal, Arc::clone(&received), signal as usize))
            .map_err(|error| Failure::Run(format!("cannot handle signal {signal}: {error}")))?;
    }

    let received = &received;
    let ends_at_once = &ends_at_once;
    let outcome = thread::scope(|scope| {
        // Dropping the sender, also in a panic, tells the watcher that the work is over.
        let (_working, work_ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while work_ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                let signal = received.load(Ordering::SeqCst) as c_int;
                if signal != 0 {
                    scope.spawn(move || {
                        thread::sleep(DUPLICATE_WINDOW);
                        ends_at_once.store(true, Ordering::SeqCst);
                    });
                    let _held = wrap_up();
                    // Dying by the signal, and not by a status, also stops a shell's loop around the command.
                    let _ = low_level::emulate_default_handler(signal);
                    low_level::exit(128 + signal);
                }
            }
        });
        work()
    });
    // The handlers stay installed, so from here on they must act as if they were not.
    ends_at_once.store(true, Ordering::SeqCst);
    outcome
}
