//! Runs and copies on bare addresses.

use std::ffi::c_void;

use oxidnn_backends::Platform;
use oxidnn_core::device::DeviceName;
use oxidnn_core::plan::{Binder, Binding};
use oxidnn_core::require;

use super::Memory;
use crate::{Args, Device, Plan, Result, Stream};

/// The device of this name that the whole process shares. The names are those of [`Device::open`], and a GPU without a
/// number is the one that the host program has made current on this thread.
pub fn current_device(name: &str) -> Result<Device> {
    Device::shared(match name {
        "auto" => Platform::preferred().map_or(DeviceName::Cpu, Platform::current_gpu),
        "cuda" => Platform::Cuda.current_gpu(),
        "hip" => Platform::Hip.current_gpu(),
        _ => name.parse()?,
    })
}

/// The memory that an address points into, if the device's driver can tell. A CPU never can.
pub fn locate(device: &Device, address: *const c_void) -> Option<Memory> {
    device.core().locate(address.into())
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

/// What a plan counts for in a [`PlanCache`](super::PlanCache).
pub trait HostBytes {
    /// A bound on the host memory that it holds.
    fn host_bytes(&self) -> usize;
}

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
    /// `tensors` must hold the plan's `inputs()` and then its `outputs()`, each as [`View::from_raw`](crate::View::from_raw) or
    /// [`ViewMut::from_raw`](crate::ViewMut::from_raw) requires for its description. `workspace` must likewise have the
    /// plan's workspace bytes. Alignment and overlap are checked.
    unsafe fn run_raw(&self, args: &Args, tensors: &[*mut c_void], workspace: *mut c_void) -> Result<()>;
}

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
