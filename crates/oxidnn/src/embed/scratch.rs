//! Workspaces that are kept from call to call.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use oxidnn_core::device::{Address, StreamSlots};
use oxidnn_core::{out_of_memory, require};

use crate::{DType, Device, Error, Result, Stream, Tensor, TensorDesc};

/// The host program's source of device memory.
///
/// It is called seldom, since blocks are kept. It may be called while a stream is being captured.
///
/// # Safety
/// A block must be memory of the device that it is asked for, with at least the size that is asked for. From the return of
/// [`allocate`](Self::allocate) until it is given back, any stream must be able to use it, and nothing else may.
pub unsafe trait Allocator: Send + Sync {
    /// A block that is aligned to 16 bytes, or null to refuse.
    fn allocate(&self, device: &Device, bytes: usize) -> *mut c_void;

    /// Takes a block back. All work on it is done.
    ///
    /// # Safety
    /// `memory` must come from `allocate` with the same device and size, and must not be used again.
    unsafe fn deallocate(&self, device: &Device, memory: *mut c_void, bytes: usize);
}

struct Block {
    address: Address,
    bytes: usize,
    owner: Owner,
}

enum Owner {
    Library(#[expect(dead_code, reason = "dropping it frees the block")] Box<Tensor>),
    Host(Arc<dyn Allocator>, Device),
}

impl Block {
    fn new(device: &Device, allocator: Option<&Arc<dyn Allocator>>, bytes: usize) -> Result<Self> {
        let Some(allocator) = allocator else {
            let mut tensor = Tensor::zeros(device, &TensorDesc::new(DType::U8, &[bytes])?)?;
            // It was made on the device's own stream, and is used on the caller's.
            device.stream().synchronize()?;
            let address = tensor.as_view_mut().as_raw().into();
            return Ok(Self { address, bytes, owner: Owner::Library(Box::new(tensor)) });
        };
        match allocator.allocate(device, bytes).into() {
            Address::NULL => {
                Err(out_of_memory(format_args!("{}, by the word of its allocator", device.name()), bytes, 0))
            }
            address => Ok(Self { address, bytes, owner: Owner::Host(allocator.clone(), device.clone()) }),
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Owner::Host(allocator, device) = &self.owner {
            // SAFETY: what that allocator returned, and a scratch drops a block only when no work uses it any more.
            unsafe { allocator.deallocate(device, self.address.cast(), self.bytes) }
        }
    }
}

/// A block of device memory for each stream and each captured graph, since their work may overlap.
///
/// A block grows as needed. Beyond 64 streams, they take turns with the blocks. Dropping it waits for the device, if it
/// has any block.
pub struct Scratch {
    device: Device,
    allocator: Option<Arc<dyn Allocator>>,
    /// The newest block of a slot comes last. A GPU keeps the outgrown ones, which queued work and graphs may use.
    slots: StreamSlots<Vec<Block>>,
}

impl Scratch {
    /// It allocates nothing yet.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), allocator: None, slots: StreamSlots::default() }
    }

    /// Takes new blocks from `allocator`, or from oxidnn's own. Each block goes back to where it came from.
    pub fn set_allocator(&mut self, allocator: Option<Arc<dyn Allocator>>) {
        self.allocator = allocator;
    }

    /// Calls `queue` with a block of at least `bytes`, which may hold anything. Work that `queue` puts on `stream` has
    /// that block to itself.
    pub fn with<T, E: From<Error>>(
        &mut self,
        stream: &Stream,
        bytes: usize,
        queue: impl FnOnce(*mut c_void) -> Result<T, E>,
    ) -> Result<T, E> {
        let queued = queue(self.acquire(stream, bytes)?.cast());
        // Also after a failure, since part of the work may have been queued.
        let released = self.slots.release(&stream.0);
        let result = queued?;
        released?;
        Ok(result)
    }

    fn acquire(&mut self, stream: &Stream, bytes: usize) -> Result<Address> {
        let device = self.device.core();
        let theirs = stream.0.device().name();
        require(theirs == device.name(), "the device of the stream", device.name(), theirs)?;
        let blocks = self.slots.acquire(&stream.0)?;
        let bytes = match blocks.last() {
            Some(block) if block.bytes >= bytes => return Ok(block.address),
            Some(outgrown) => bytes.max(outgrown.bytes / 2 * 3),
            None => bytes.max(1),
        };
        if !device.is_gpu() {
            blocks.clear();
        }
        // A graph's block is allocated while that graph is being captured.
        let block = device.relax_capture(|| Block::new(&self.device, self.allocator.as_ref(), bytes))?;
        let address = block.address;
        blocks.push(block);
        Ok(address)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if !self.slots.is_empty() {
            // As `cudaFree` waits. The caller's streams cannot be asked: they may be gone. After a fault, nothing runs.
            let _ = self.device.synchronize();
        }
    }
}

impl fmt::Debug for Scratch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "scratch memory on {}", self.device.name())
    }
}
