//! The seam: all that oxidnn asks of a GPU's compiler and driver.

use std::sync::Arc;

use super::{GpuInfo, Kernel, SourceFile, TensorMap, TensorMapSpec};
use crate::Result;
use crate::device::{Address, DeviceName};

/// The driver's name for a stream, an event, a function or a graph. Holding one grants nothing: every call that takes
/// one is `unsafe`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    /// No object, or the default stream.
    pub const NULL: Self = Self(0);
    /// The legacy default stream. Its work follows all that is on the per-thread streams, whichever thread queued it.
    pub const LEGACY_STREAM: Self = Self(1);
    /// The per-thread default stream, which is another queue in each thread.
    pub const PER_THREAD_STREAM: Self = Self(2);
}

/// The memory that an address points into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// The host's.
    Host,
    /// That of the GPU with this ordinal.
    Gpu(usize),
    /// Memory that any device can use.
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

/// The half of a back end that needs no GPU.
pub trait Compiler: Send + Sync {
    /// The GPU that it compiles for.
    fn info(&self) -> &GpuInfo;
    /// The headers that it supplies: `backend.cuh`, which the prelude includes, and those of its features. A kernel
    /// includes them by name, so its crate depends on no back end.
    fn headers(&self) -> &'static [SourceFile];
    /// Compiles a kernel to an image that can be stored.
    fn compile(&self, kernel: &Kernel) -> Result<Vec<u8>>;
}

/// One GPU.
///
/// # Safety
/// Safe code relies on an implementation to do as each method says, and on its [name](Self::name).
///
/// A caller of any `unsafe` method must pass only *live* handles: those of the right kind that a back end of this name
/// gave out and that have not been destroyed. The three default streams, and streams that the user made on this GPU,
/// count too. A method that asks for more says so.
#[allow(clippy::missing_safety_doc, reason = "the trait states what all its methods require")]
pub unsafe trait Backend: Compiler {
    /// The device's name. Back ends of one name share their addresses and their handles.
    fn name(&self) -> DeviceName;
    /// Whether our matrix kernels have never run on this architecture. Each family then checks itself at its first use.
    fn is_untried(&self) -> bool {
        false
    }

    /// The bytes that can still be allocated.
    fn free_memory(&self) -> Result<usize>;
    /// Allocates in stream order, aligned to 256 bytes. `None` if memory is short.
    unsafe fn allocate(&self, stream: Handle, bytes: usize) -> Result<Option<Address>>;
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
    /// The memory that an address points into, if the driver can tell.
    fn locate(&self, _address: Address) -> Option<Memory> {
        None
    }

    /// A new stream.
    fn create_stream(&self) -> Result<Handle>;
    /// Releases a stream once its work is done. The defaults for streams and events suit a GPU with one queue, whose work
    /// is done by the time that its call returns.
    unsafe fn destroy_stream(&self, _stream: Handle) {}
    /// Blocks until a stream is empty.
    unsafe fn synchronize(&self, _stream: Handle) -> Result<()> {
        Ok(())
    }
    /// Blocks until every stream of the GPU is empty, whoever made it.
    fn synchronize_all(&self) -> Result<()> {
        Ok(())
    }
    /// Makes later work on `then` wait for what is on `first` now.
    unsafe fn order(&self, _first: Handle, _then: Handle) -> Result<()> {
        Ok(())
    }
    /// A new event that follows what is on `stream` now.
    unsafe fn record_event(&self, _stream: Handle) -> Result<Handle> {
        Ok(Handle::NULL)
    }
    /// Makes later work on `stream` wait for an event, whose own stream may be gone.
    unsafe fn wait_for_event(&self, _stream: Handle, _event: Handle) -> Result<()> {
        Ok(())
    }
    /// Releases an event once nothing waits for it.
    unsafe fn destroy_event(&self, _event: Handle) {}
    /// The microseconds that the work of each of `count` calls of `queue` takes.
    unsafe fn time_each(&self, stream: Handle, count: usize, queue: &mut dyn FnMut() -> Result<()>)
    -> Result<Vec<f64>>;

    /// Records what `queue` puts on `stream` as a graph. The defaults for graphs suit a GPU that has none.
    unsafe fn capture(&self, _stream: Handle, _queue: &mut dyn FnMut() -> Result<()>) -> Result<Handle> {
        Err(no_graphs(self.name()))
    }
    /// The number of the capture that `stream` is part of, if any. No two captures in a process share a number.
    unsafe fn capture_id(&self, _stream: Handle) -> Result<Option<u64>> {
        Ok(None)
    }
    /// Keeps `token` until the graph that `stream` is capturing, its copies and their launches are all gone.
    unsafe fn attach_to_capture(&self, _stream: Handle, _token: Arc<()>) -> Result<()> {
        Ok(())
    }
    /// Calls `work` once, and lets it allocate and wait for other streams although a capture is under way.
    fn relax_capture(&self, work: &mut dyn FnMut()) {
        work();
    }
    /// Queues a graph.
    ///
    /// # Safety
    /// Every address in it must still be valid.
    unsafe fn launch_graph(&self, _graph: Handle, _stream: Handle) -> Result<()> {
        Err(no_graphs(self.name()))
    }
    /// Releases a graph once its launches are done.
    unsafe fn destroy_graph(&self, _graph: Handle) {}

    /// Loads an image. It stays loaded for the life of the process, since queued work and graphs may refer to it.
    ///
    /// # Safety
    /// `image` must be all that [`compile`](Compiler::compile) gave for this kernel, in this process or another.
    unsafe fn load(&self, kernel: &Kernel, image: &[u8]) -> Result<Handle>;
    /// Queues a kernel. If the driver refuses this kernel and would take others, the error is `Unavailable`.
    ///
    /// # Safety
    /// The parameters must be of the kernel's type, and valid for all that it does with them.
    unsafe fn launch(&self, stream: Handle, launch: &Launch) -> Result<()>;
    /// Describes a tensor to the copy engine. The default suits a GPU without [one](super::Feature::Tma).
    fn encode_tensor_map(&self, _spec: &TensorMapSpec, _data: Address) -> Result<TensorMap> {
        Err(crate::unavailable("a tensor map", format_args!("the device {} has no TMA", self.name())))
    }
}

fn no_graphs(device: DeviceName) -> crate::Error {
    crate::unavailable("graph capture", format_args!("the device {device} queues no work"))
}
