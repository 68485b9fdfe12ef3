//! Points in a stream's work, which other streams can wait for.

use super::{Device, Stream};
use crate::Result;
use crate::gpu::Handle;

/// The end of the work that a stream held when the event was recorded. It may outlive that stream.
pub struct Event {
    device: Device,
    handle: Handle,
}

impl Event {
    /// Follows what is on `stream` now.
    pub fn record(stream: &Stream) -> Result<Self> {
        let device = stream.device().clone();
        let handle = match device.backend() {
            // SAFETY: the stream is live, and is this back end's.
            Some(backend) => unsafe { backend.record_event(stream.handle())? },
            None => Handle::NULL,
        };
        Ok(Self { device, handle })
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Makes later work on `stream` wait for the event.
    pub fn precede(&self, stream: &Stream) -> Result<()> {
        self.device.require_own(stream)?;
        let Some(backend) = self.device.backend() else { return Ok(()) };
        // SAFETY: the stream and the event are live, and are both this device's.
        unsafe { backend.wait_for_event(stream.handle(), self.handle) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some(backend) = self.device.backend() {
            // SAFETY: our own event, which nothing can name after this.
            unsafe { backend.destroy_event(self.handle) };
        }
    }
}
