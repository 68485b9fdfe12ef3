//! Queues of work. On a CPU a stream is only a name for its device: every call runs at once.

use std::sync::Arc;
use std::time::Instant;

use super::{Address, Device};
use crate::Result;
use crate::gpu::{Backend, Handle};

/// A queue on one device. Clones are the same queue.
#[derive(Clone)]
pub struct Stream {
    pub(super) queue: Arc<Queue>,
    /// Lives while more work can come: buffers keep the queue, but not this. `None` if the queue is borrowed.
    pub(super) open: Option<Arc<()>>,
}

/// The driver's stream, which is live for as long as this is.
pub(super) struct Queue {
    device: Device,
    pub handle: Handle,
    owned: bool,
}

impl Stream {
    /// A new queue, which no other waits for unless told to.
    pub fn new(device: &Device) -> Result<Self> {
        let handle = device.backend().map_or(Ok(Handle::NULL), Backend::create_stream)?;
        Ok(Self { queue: Arc::new(Queue { device: device.clone(), handle, owned: true }), open: Some(Arc::new(())) })
    }

    /// Borrows the caller's queue. The per-thread stream is that of whichever thread queues the work.
    ///
    /// # Safety
    /// `handle` must be a stream of this device's primary context, and outlive every clone of the result and every
    /// [`Buffer`](super::Buffer) that is used on it.
    pub unsafe fn borrowed(device: &Device, handle: Handle) -> Self {
        Self { queue: Arc::new(Queue { device: device.clone(), handle, owned: false }), open: None }
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.queue.device
    }

    /// The driver's name for this queue.
    pub fn handle(&self) -> Handle {
        self.queue.handle
    }

    /// Blocks until all queued work is done, and reports any fault in it.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: our stream is live.
        self.backend().map_or(Ok(()), |backend| unsafe { backend.synchronize(self.handle()) })
    }

    /// Copies from the host, and blocks until it is done.
    ///
    /// # Safety
    /// `to` must be writable for `from.len()` bytes on this device.
    pub unsafe fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `to`, and `from` outlives the copy since we wait for it.
        unsafe { self.copy(to, from.as_ptr().into(), from.len())? };
        self.synchronize()
    }

    /// Copies to the host, and blocks until it is done.
    ///
    /// # Safety
    /// `from` must be readable for `to.len()` bytes on this device.
    pub unsafe fn download(&self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: the caller vouches for `from`, and `to` outlives the copy since we wait for it.
        unsafe { self.copy(to.as_mut_ptr().into(), from, to.len())? };
        self.synchronize()
    }

    /// Queues a copy. Either side may be on the host.
    ///
    /// # Safety
    /// Both ranges must be valid until the copy is done, and must not overlap.
    pub unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.backend() {
                _ if bytes == 0 => {}
                Some(backend) => backend.copy(self.handle(), to, from, bytes)?,
                None => to.cast::<u8>().copy_from_nonoverlapping(from.cast(), bytes),
            }
        }
        Ok(())
    }

    /// Queues setting `bytes` bytes to `value`.
    ///
    /// # Safety
    /// The range must be writable on this device until that is done.
    pub unsafe fn set(&self, to: Address, value: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.backend() {
                _ if bytes == 0 => {}
                Some(backend) => backend.set(self.handle(), to, value, bytes)?,
                None => to.cast::<u8>().write_bytes(value, bytes),
            }
        }
        Ok(())
    }

    /// Records the work that `queue` puts on this GPU stream, and runs none of it.
    ///
    /// # Safety
    /// `queue` may only launch kernels, copies and fills, and nothing else may use the stream meanwhile. An allocation or
    /// a wait for another stream would be recorded too, while its buffer took it as done.
    pub unsafe fn capture(&self, queue: &mut dyn FnMut() -> Result<()>) -> Result<Graph> {
        // SAFETY: our stream is live.
        let handle = unsafe { self.device().gpu()?.backend.capture(self.handle(), queue)? };
        Ok(Graph { device: self.device().clone(), handle })
    }

    /// Calls `queue` `count` times back to back, and returns the microseconds that the device spent on each.
    pub fn time_each(&self, count: usize, queue: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        if let Some(backend) = self.backend() {
            // SAFETY: our stream is live.
            return unsafe { backend.time_each(self.handle(), count, queue) };
        }
        let time = |_| {
            let start = Instant::now();
            queue().map(|()| start.elapsed().as_secs_f64() * 1e6)
        };
        (0..count).map(time).collect()
    }

    fn backend(&self) -> Option<&dyn Backend> {
        self.device().backend()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Some(backend) = self.device.backend().filter(|_| self.owned) {
            // SAFETY: our own stream, which nothing can name after this.
            unsafe { backend.destroy_stream(self.handle) };
        }
    }
}

/// Captured GPU work, ready to run again.
pub struct Graph {
    device: Device,
    handle: Handle,
}

impl Graph {
    /// Queues the captured work.
    ///
    /// # Safety
    /// Every address that it was captured with must still be valid, and not in conflicting use.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        self.device.require_own(stream)?;
        // SAFETY: our graph and the stream are live, and the caller vouches for the addresses.
        unsafe { self.device.gpu()?.backend.launch_graph(self.handle, stream.handle()) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Some(backend) = self.device.backend() {
            // SAFETY: our own graph, which nothing can name after this.
            unsafe { backend.destroy_graph(self.handle) };
        }
    }
}
