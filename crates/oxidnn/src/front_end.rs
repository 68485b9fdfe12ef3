//! What oxidnn's own C library and Python package need beyond the public API.
//!
//! **Internal.** Anything here may change in any release.

use std::ffi::c_void;

pub use oxidnn_backends::Platform;
pub use oxidnn_core::cpu::pages::prefer_large_pages;
use oxidnn_core::device as core;
pub use oxidnn_core::device::{Address, DeviceName};
pub use oxidnn_core::gpu::Memory;
pub use oxidnn_core::memory;
use oxidnn_core::plan::{Binder, Binding, Op};
pub use oxidnn_core::plan::{Family, PLAN_CACHE_BYTES, PlanCache, Span};
use oxidnn_core::require;

use crate::{Args, Device, Plan, Result, Stream};

/// The device of this name that the whole process shares.
pub fn shared_device(name: DeviceName) -> Result<Device> {
    Device::shared(name)
}

/// Where an address lies, if the device's driver can tell.
pub fn locate(device: &Device, address: usize) -> Option<Memory> {
    device.core().locate(Address(address))
}

/// The family of the convolution solver with this number, if there is one.
#[cfg(feature = "conv")]
pub fn conv_family(solver_id: u64) -> Option<Family> {
    oxidnn_matmul::conv::ConvProblem::SOLVERS.iter().find(|solver| u64::from(solver.id()) == solver_id)?.family()
}

/// An operation from what an op's registration has built.
pub fn operation(case: oxidnn_core::plan::Case) -> crate::Operation {
    crate::Operation::from_case(case)
}

/// Queues a copy of `bytes` bytes. Either side may be host memory.
///
/// # Safety
/// The two ranges must not overlap, and must be valid until the copy is done. Ordering it after work on other streams is
/// up to the caller.
pub unsafe fn copy(stream: &Stream, to: *mut c_void, from: *const c_void, bytes: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { stream.0.copy(to.into(), from.into(), bytes) }
}

/// Calls `work`, which may allocate and wait for other streams although a capture is under way.
pub fn relax_capture<T>(device: &Device, work: impl FnOnce() -> T) -> T {
    device.core().relax_capture(work)
}

/// Values, such as blocks of memory, of which no two pieces of work that may overlap get the same one.
#[derive(Default)]
pub struct StreamSlots<T>(core::StreamSlots<T>);

impl<T: Default> StreamSlots<T> {
    /// Whether nothing has been acquired yet.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The value for work on `stream`. Call [`release`](Self::release) once that work is queued.
    pub fn acquire(&mut self, stream: &Stream) -> Result<&mut T> {
        self.0.acquire(&stream.0)
    }

    /// Marks the end of the work that uses what was acquired last.
    pub fn release(&mut self, stream: &Stream) -> Result<()> {
        self.0.release(&stream.0)
    }
}

/// What counts against [`PLAN_CACHE_BYTES`] in a cache.
pub trait HostBytes {
    /// A bound on the host memory that it holds.
    fn host_bytes(&self) -> usize;
}

#[doc(hidden)]
impl HostBytes for Plan {
    fn host_bytes(&self) -> usize {
        self.core.host_bytes()
    }
}

/// A plan that runs for a caller which has compared the descriptions of its tensors itself.
pub trait RunRaw {
    /// Runs on bare addresses. `args` gives only the scalars and the stream.
    ///
    /// # Safety
    /// `tensors` must hold the plan's inputs and then its outputs, each as [`View::from_raw`](crate::View::from_raw) or
    /// [`ViewMut::from_raw`](crate::ViewMut::from_raw) requires for its description. `workspace` must likewise have the
    /// plan's workspace bytes. Alignment and overlap are checked.
    unsafe fn run_raw(&self, args: &Args, tensors: &[*mut c_void], workspace: *mut c_void) -> Result<()>;
}

#[doc(hidden)]
impl RunRaw for Plan {
    unsafe fn run_raw(&self, args: &Args, tensors: &[*mut c_void], workspace: *mut c_void) -> Result<()> {
        let scalars = args.scalars_over(&self.scalars)?;
        let binding = args.bind_addresses(self.device(), self.core.binder(), tensors, workspace)?;
        // SAFETY: the caller's promise, and the binder's checks.
        unsafe { self.core.run(&binding.call(&scalars)) }
    }
}

impl<'a> Args<'a> {
    /// Checks the addresses and the stream of a raw run.
    pub(crate) fn bind_addresses(
        &self,
        device: &'a Device,
        binder: &Binder,
        tensors: &[*mut c_void],
        workspace: *mut c_void,
    ) -> Result<Binding<'a>> {
        let views = self.tensors.len() + usize::from(self.workspace.is_some());
        require(views == 0, "the number of views in a raw run", "0, since it takes addresses", views)?;
        binder.bind_addresses(self.stream_on(device), tensors.iter().map(|&tensor| tensor.into()), workspace.into())
    }
}
