//! Checked calls of the HIP runtime, and guards for the state that it keeps for each thread.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

use oxidnn_core::gpu::Handle;
use oxidnn_core::{Error, Result, backend_error, unavailable};
use oxidnn_vendor::{call, fetch};

use crate::rocm::RUNTIME;
use crate::sys::{self, RuntimeApi};

/// The runtime's name for a stream. Its null stream is the legacy one, which has no other name before 6.2.
pub fn queue(stream: Handle) -> Handle {
    if stream == Handle::LEGACY_STREAM { Handle::NULL } else { stream }
}

impl RuntimeApi {
    /// The runtime of this process.
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<RuntimeApi>> = OnceLock::new();
        let open = || RUNTIME.open(Self::open).map_err(|why| unavailable("HIP", why));
        API.get_or_init(open).as_ref().map_err(Error::clone)
    }

    pub fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: neither takes a pointer, and the text is a static string.
        let words = unsafe {
            // The runtime keeps an error until it is read, and the host program would take ours for its own.
            (self.hipGetLastError)();
            let text = (self.hipGetErrorString)(status);
            if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
        };
        Err(backend_error(function, format_args!("{words} (HIP error {status})")))
    }

    /// Makes a GPU the thread's current one, until the result is dropped.
    pub fn enter(&'static self, device: c_int) -> Result<Current> {
        // SAFETY: the first writes one integer, and the second takes no pointer.
        unsafe {
            let previous = Some(fetch!(self, hipGetDevice())?).filter(|&previous| previous != device);
            if previous.is_some() {
                call!(self, hipSetDevice(device))?;
            }
            Ok(Current { api: self, previous })
        }
    }

    /// Calls `work`, which may allocate, free and wait without ending any capture that is under way.
    pub fn relax_capture<T>(&self, work: impl FnOnce() -> T) -> T {
        let swap_mode = |mut mode: c_int| {
            // SAFETY: it swaps one integer with the thread's. If it fails, so do the calls that needed the mode.
            let _ = unsafe { call!(self, hipThreadExchangeStreamCaptureMode(&mut mode)) };
            mode
        };
        let previous = swap_mode(sys::CAPTURE_RELAXED);
        let result = work();
        swap_mode(previous);
        result
    }

    /// The number of the capture that `stream` is part of, if any.
    ///
    /// # Safety
    /// `stream` must be live.
    pub unsafe fn capture_id(&self, stream: Handle) -> Result<Option<u64>> {
        let mut status = 0;
        let mut id = 0;
        // SAFETY: a live stream, and two locals of the types that it writes.
        unsafe { call!(self, hipStreamGetCaptureInfo(queue(stream), &mut status, &mut id))? };
        Ok((status == sys::CAPTURE_STATUS_ACTIVE).then_some(id))
    }

    /// A new event that follows what is on `stream` now.
    ///
    /// # Safety
    /// `stream` must be live, and its GPU the current one.
    pub unsafe fn record(&'static self, stream: Handle, flags: u32) -> Result<Event> {
        // SAFETY: a live stream, and the event just made.
        unsafe {
            let event = Event { api: self, handle: fetch!(self, hipEventCreateWithFlags(flags))? };
            call!(self, hipEventRecord(event.handle, queue(stream)))?;
            Ok(event)
        }
    }
}

/// Gives the thread its own choice of GPU back.
pub struct Current {
    api: &'static RuntimeApi,
    previous: Option<c_int>,
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: it takes no pointer.
            let _ = unsafe { call!(self.api, hipSetDevice(previous)) };
        }
    }
}

/// Destroyed on drop; the runtime defers that while a stream still refers to it.
pub struct Event {
    api: &'static RuntimeApi,
    pub handle: Handle,
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: our own event.
        let _ = unsafe { call!(self.api, hipEventDestroy(self.handle)) };
    }
}
