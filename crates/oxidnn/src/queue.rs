//! What a stream does besides running plans.

use std::ffi::c_void;
use std::time::Duration;

use crate::{Result, Stream};

impl Stream {
    /// Queues a copy of `bytes` bytes. Either side may be host memory.
    ///
    /// # Safety
    /// The two ranges must not overlap, and must be valid until the copy is done. Ordering it after work on other streams
    /// is up to the caller.
    pub unsafe fn copy(&self, to: *mut c_void, from: *const c_void, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.copy(to.into(), from.into(), bytes) }
    }

    /// Waits for the work that `queue` puts on this stream, and returns the time that the device spent on it.
    pub fn time(&self, mut queue: impl FnMut() -> Result<()>) -> Result<Duration> {
        Ok(Duration::from_nanos((self.0.time_each(1, &mut queue)?[0] * 1e3) as u64))
    }
}
