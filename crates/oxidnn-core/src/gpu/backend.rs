//! The seam: all that oxidnn asks of a GPU's driver and compiler.

use std::sync::Arc;

use super::{GpuInfo, Kernel, TensorMap, TensorMapSpec};
use crate::Result;
use crate::device::Address;

/// The driver's name for a stream, an event, a function or a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    /// No object, or the default stream.
    pub const NULL: Self = Self(0);
    /// `cudaStreamLegacy`. Its work follows all that is on the per-thread streams, whichever thread queued it.
    pub const LEGACY_STREAM: Self = Self(1);
    /// `cudaStreamPerThread`, which is another queue in each thread.
    pub const PER_THREAD_STREAM: Self = Self(2);
}

/// `CUstreamCaptureMode`: which calls a thread may make while a capture is under way.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct CaptureMode(i32);

impl CaptureMode {
    /// It may allocate, and wait for streams that are no part of the capture.
    pub const RELAXED: Self = Self(2);
}

/// Where an address lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// On the host.
    Host,
    /// On the GPU with this ordinal.
    Gpu(usize),
    /// In memory that any device can use.
    Managed,
}

/// One launch of a loaded kernel.
pub struct Launch<'a> {
    /// Its block size, shared memory and ordering.
    pub kernel: &'a Kernel,
    /// What [`Backend::load`] returned for it.
    pub function: Handle,
    /// The size of the one-dimensional grid.
    pub blocks: u32,
    /// The kernel's one argument, in host memory.
    pub params: Address,
}

/// One GPU. Handles passed in are ones that the same back end gave out and that are still alive.
pub trait Backend: Send + Sync {
    /// What solvers may know.
    fn info(&self) -> &GpuInfo;

    /// The bytes that can still be allocated.
    fn free_memory(&self) -> Result<usize>;
    /// Allocates in stream order, aligned to 256 bytes. `None` if memory is short.
    fn allocate(&self, stream: Handle, bytes: usize) -> Result<Option<Address>>;
    /// Frees in stream order.
    ///
    /// # Safety
    /// `address` must come from `allocate`, and every use of it must precede this point of the stream.
    unsafe fn free(&self, stream: Handle, address: Address);
    /// Queues a copy; either side may be host memory.
    ///
    /// # Safety
    /// Both ranges must be valid until it is done.
    unsafe fn copy(&self, stream: Handle, to: Address, from: Address, bytes: usize) -> Result<()>;
    /// Queues a fill.
    ///
    /// # Safety
    /// The range must be valid until it is done.
    unsafe fn set(&self, stream: Handle, to: Address, value: u8, bytes: usize) -> Result<()>;
    /// Where an address lies, if the driver can tell.
    fn locate(&self, _address: Address) -> Option<Memory> {
        None
    }

    /// A new stream.
    fn create_stream(&self) -> Result<Handle>;
    /// Releases a stream once its work is done.
    fn destroy_stream(&self, stream: Handle);
    /// Blocks until a stream is empty.
    fn synchronize(&self, stream: Handle) -> Result<()>;
    /// Blocks until every stream of the GPU is empty, whoever made it. The default suits a GPU with one queue.
    fn synchronize_all(&self) -> Result<()> {
        self.synchronize(Handle::NULL)
    }
    /// Makes later work on `then` wait for what is on `first` now.
    fn order(&self, first: Handle, then: Handle) -> Result<()>;
    /// A new event that follows what is on `stream` now. The defaults for events suit a GPU with one queue.
    fn record_event(&self, _stream: Handle) -> Result<Handle> {
        Ok(Handle::NULL)
    }
    /// Makes later work on `stream` wait for an event, whose own stream may be gone.
    fn wait_for_event(&self, _stream: Handle, _event: Handle) -> Result<()> {
        Ok(())
    }
    /// Releases an event once nothing waits for it.
    fn destroy_event(&self, _event: Handle) {}
    /// The microseconds that the work of each of `count` calls of `queue` takes.
    fn time_each(&self, stream: Handle, count: usize, queue: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>>;

    /// Records what `queue` puts on `stream` as a graph.
    fn capture(&self, stream: Handle, queue: &mut dyn FnMut() -> Result<()>) -> Result<Handle>;
    /// The number of the capture that `stream` is part of, if any. No two captures in a process share a number.
    fn capture_id(&self, _stream: Handle) -> Result<Option<u64>> {
        Ok(None)
    }
    /// Keeps `token` until the graph that `stream` is capturing, its copies and their launches are all gone.
    fn attach_to_capture(&self, _stream: Handle, _token: Arc<()>) -> Result<()> {
        Ok(())
    }
    /// Sets this thread's mode, and returns the one that it had.
    fn swap_capture_mode(&self, mode: CaptureMode) -> CaptureMode {
        mode
    }
    /// Queues a graph.
    ///
    /// # Safety
    /// Every address in it must still be valid.
    unsafe fn launch_graph(&self, graph: Handle, stream: Handle) -> Result<()>;
    /// Releases a graph once its launches are done.
    fn destroy_graph(&self, graph: Handle);

    /// Compiles a kernel to an image that can be stored.
    fn compile(&self, kernel: &Kernel) -> Result<Vec<u8>>;
    /// Loads an image. It stays loaded for the life of the process, since queued work and graphs may refer to it.
    fn load(&self, kernel: &Kernel, image: &[u8]) -> Result<Handle>;
    /// Queues a kernel.
    ///
    /// # Safety
    /// The parameters must be of the kernel's type, and valid for all that it does with them.
    unsafe fn launch(&self, stream: Handle, launch: &Launch) -> Result<()>;
    /// Describes a tensor to the copy engine.
    fn encode_tensor_map(&self, spec: &TensorMapSpec, data: Address) -> Result<TensorMap>;
}
