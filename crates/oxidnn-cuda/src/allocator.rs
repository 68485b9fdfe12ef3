//! Device memory: from a pool, in stream order, or else from the driver's plain allocator.

use std::ffi::c_int;

use oxidnn_core::Result;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::Handle;
use oxidnn_vendor::{call, fetch};

use crate::sys::{self, DriverApi};

/// Every method needs the GPU's context to be current.
pub struct Allocator {
    api: &'static DriverApi,
    /// Our own, so that keeping freed memory at hand changes nothing for the rest of the process. Virtual GPUs and
    /// Windows' TCC mode may have no pools.
    pool: Option<Handle>,
}

impl Allocator {
    pub fn new(api: &'static DriverApi, device: c_int) -> Result<Self> {
        if api.attribute(device, sys::DEVICE_HAS_MEMORY_POOLS)? == 0 {
            return Ok(Self { api, pool: None });
        }
        let properties = sys::PoolProperties {
            allocation_type: sys::ALLOCATION_PINNED,
            handle_types: 0,
            location_type: sys::LOCATION_DEVICE,
            location: device,
            reserved: [0; 9],
        };
        let mut total = 0;
        // SAFETY: every pointer is to a local of the type that its function takes.
        unsafe {
            fetch!(api, cuMemGetInfo_v2(&mut total))?;
            let pool = fetch!(api, cuMemPoolCreate(&properties))?;
            call!(api, cuMemPoolSetAttribute(pool, sys::POOL_RELEASE_THRESHOLD, &mut (total as u64 / 16)))?;
            Ok(Self { api, pool: Some(pool) })
        }
    }

    /// What the driver has free, and what the pool keeps at hand.
    pub fn free_bytes(&self) -> Result<usize> {
        let mut reserved = 0;
        let mut used = 0;
        // SAFETY: each call writes 64-bit counts to locals.
        unsafe {
            if let Some(pool) = self.pool {
                call!(self.api, cuMemPoolGetAttribute(pool, sys::POOL_RESERVED_BYTES, &mut reserved))?;
                call!(self.api, cuMemPoolGetAttribute(pool, sys::POOL_USED_BYTES, &mut used))?;
            }
            Ok(fetch!(self.api, cuMemGetInfo_v2(&mut 0))? + reserved.saturating_sub(used) as usize)
        }
    }

    /// `None` if memory is short.
    ///
    /// # Safety
    /// `stream` must be live.
    pub unsafe fn allocate(&self, stream: Handle, bytes: usize) -> Result<Option<Address>> {
        let api = self.api;
        let mut address = Address::NULL;
        // SAFETY: a live stream; either call writes one address.
        let (function, status) = unsafe {
            match self.pool {
                Some(pool) => {
                    ("cuMemAllocFromPoolAsync", (api.cuMemAllocFromPoolAsync)(&mut address, bytes, pool, stream))
                }
                None => ("cuMemAlloc", api.relax_capture(|| (api.cuMemAlloc_v2)(&mut address, bytes))),
            }
        };
        match status {
            sys::ERROR_OUT_OF_MEMORY => Ok(None),
            status => api.check(function, status).map(|()| Some(address)),
        }
    }

    /// Without a pool, this waits for the stream.
    ///
    /// # Safety
    /// `stream` must be live, `address` must come from `allocate`, and every use of it must precede this point of the stream.
    pub unsafe fn free(&self, stream: Handle, address: Address) -> Result<()> {
        let api = self.api;
        // SAFETY: the caller's promise. The plain call frees at once, so it comes after the stream's work is done.
        unsafe {
            match self.pool {
                Some(_) => call!(api, cuMemFreeAsync(address, stream)),
                // The graph may use the memory at any time, so it stays allocated.
                None if api.active_capture(stream)?.is_some() => Ok(()),
                None => api.relax_capture(|| {
                    call!(api, cuStreamSynchronize(stream))?;
                    call!(api, cuMemFree_v2(address))
                }),
            }
        }
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        if let Some(pool) = self.pool {
            // SAFETY: our own pool, which belongs to no context. The driver waits for frees that are still queued.
            let _ = unsafe { call!(self.api, cuMemPoolDestroy(pool)) };
        }
    }
}
