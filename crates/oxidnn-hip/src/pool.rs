//! Allocation in stream order, on top of `hipMalloc`.
//!
//! The runtime's own stream-ordered allocator is reported to zero buffers and to crash on consumer cards. `hipFree` waits
//! for the whole GPU, so freed blocks are kept, and each serves a later allocation on the stream that freed it.

use std::collections::HashMap;

use oxidnn_core::Result;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::Handle;
use oxidnn_vendor::call;

use crate::api::{Event, queue};
use crate::sys::{self, RuntimeApi};

/// It bounds the search, and the number of events.
const MAX_SPARES: usize = 1024;

/// A block that was freed, and that queued work may still use.
struct Spare {
    address: Address,
    bytes: usize,
    /// The stream that freed it, and the end of that work. Without them the block only waits for `hipFree`.
    last_use: Option<(Handle, Event)>,
}

/// One GPU's blocks. That GPU must be the current one in every call.
pub struct Pool {
    api: &'static RuntimeApi,
    /// The size of each block that is in use.
    sizes: HashMap<usize, usize>,
    spares: Vec<Spare>,
    max_spare_bytes: usize,
}

impl Pool {
    pub fn new(api: &'static RuntimeApi, max_spare_bytes: usize) -> Self {
        Self { api, sizes: HashMap::new(), spares: Vec::new(), max_spare_bytes }
    }

    /// The bytes that the runtime counts as taken, but that an allocation could get.
    pub fn spare_bytes(&self) -> usize {
        self.spares.iter().map(|spare| spare.bytes).sum()
    }

    /// `None` if memory is short.
    ///
    /// # Safety
    /// `stream` must be live.
    pub unsafe fn allocate(&mut self, stream: Handle, bytes: usize) -> Result<Option<Address>> {
        let fits = |spare: &Spare| {
            let is_ours = spare.last_use.as_ref().is_some_and(|(freed_on, _)| *freed_on == stream);
            is_ours && spare.bytes >= bytes && spare.bytes - bytes <= bytes / 4
        };
        if let Some(index) = self.spares.iter().rposition(fits) {
            // An equal handle may be another queue: that of another thread, or a new stream in an old one's place.
            if let Some((_, event)) = &self.spares[index].last_use {
                // SAFETY: a live stream, and our own event.
                unsafe { call!(self.api, hipStreamWaitEvent(queue(stream), event.handle, 0))? };
            }
            let spare = self.spares.remove(index);
            self.sizes.insert(spare.address.0, spare.bytes);
            return Ok(Some(spare.address));
        }
        let mut address = self.new_block(bytes)?;
        if address.is_none() && !self.spares.is_empty() {
            self.release_spares();
            address = self.new_block(bytes)?;
        }
        self.sizes.extend(address.map(|address| (address.0, bytes)));
        Ok(address)
    }

    fn new_block(&self, bytes: usize) -> Result<Option<Address>> {
        let mut address = Address::NULL;
        // SAFETY: it writes one address.
        let status = self.api.relax_capture(|| unsafe { (self.api.hipMalloc)(&mut address, bytes) });
        match self.api.check("hipMalloc", status) {
            Err(_) if status == sys::ERROR_OUT_OF_MEMORY => Ok(None),
            checked => checked.map(|()| Some(address)),
        }
    }

    /// Takes a block back.
    ///
    /// # Safety
    /// `stream` must be live, and every use of the block must precede this point of it.
    pub unsafe fn free(&mut self, stream: Handle, address: Address) {
        let Some(bytes) = self.sizes.remove(&address.0) else { return };
        // SAFETY: a live stream. During a capture, an event would belong to the graph.
        let event = unsafe {
            let is_queueing = self.api.capture_id(stream).is_ok_and(|capture| capture.is_none());
            is_queueing.then(|| self.api.record(stream, sys::EVENT_UNTIMED).ok()).flatten()
        };
        self.spares.push(Spare { address, bytes, last_use: event.map(|event| (stream, event)) });
        if self.spares.len() > MAX_SPARES || self.spare_bytes() > self.max_spare_bytes {
            self.release_spares();
        }
    }

    /// Gives every spare block back to the runtime. All go together, since the first has waited for the GPU already.
    pub fn release_spares(&mut self) {
        for spare in self.spares.drain(..) {
            // SAFETY: our own block, and `hipFree` waits for all work that is queued.
            let _ = self.api.relax_capture(|| unsafe { call!(self.api, hipFree(spare.address)) });
        }
    }
}
