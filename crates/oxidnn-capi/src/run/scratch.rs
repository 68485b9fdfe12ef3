//! Memory that a handle keeps for calls that take no workspace.

use std::ffi::c_void;

use oxidnn::front_end::{self, StreamSlots};
use oxidnn::{DType, Device, Stream, Tensor, TensorDesc, ViewMut};

use crate::abi::DataMut;
use crate::enums::Status;
use crate::failure::{Failure, Result};

pub type Allocate = unsafe extern "C" fn(context: *mut c_void, bytes: usize) -> *mut c_void;
pub type Deallocate = unsafe extern "C" fn(context: *mut c_void, memory: *mut c_void);

/// The caller's callbacks.
#[derive(Clone, Copy)]
pub struct Allocator {
    pub allocate: Allocate,
    pub deallocate: Deallocate,
    pub context: DataMut,
}

struct Block {
    data: DataMut,
    bytes: usize,
    owner: Owner,
}

enum Owner {
    Library(#[expect(dead_code, reason = "dropping it frees the block")] Box<Tensor>),
    Caller(Allocator),
}

impl Block {
    fn new(device: &Device, allocator: Option<Allocator>, bytes: usize) -> Result<Self> {
        let (pointer, owner) = match allocator {
            // SAFETY: the caller's own function and context.
            Some(it) => (unsafe { (it.allocate)(it.context.pointer(), bytes) }, Owner::Caller(it)),
            None => {
                let mut tensor = Tensor::zeros(device, &TensorDesc::new(DType::U8, &[bytes])?)?;
                // It was made on the device's own stream, and is used on the caller's.
                device.stream().synchronize()?;
                (ViewMut::from(&mut tensor).as_raw(), Owner::Library(Box::new(tensor)))
            }
        };
        if pointer.is_null() {
            return Err(Failure::new(Status::AllocFailed, format_args!("the allocator refused {bytes} bytes")));
        }
        // SAFETY: the block lives until all work that is given it is done.
        Ok(Self { data: unsafe { DataMut::new(pointer) }, bytes, owner })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Owner::Caller(Allocator { deallocate, context, .. }) = self.owner {
            // SAFETY: what the matching function returned, and no work uses it any more.
            unsafe { deallocate(context.pointer(), self.data.pointer()) }
        }
    }
}

/// A block for each stream and each captured graph, since their work may overlap.
pub struct Scratch {
    device: Device,
    pub allocator: Option<Allocator>,
    /// The newest block of a slot comes last. A GPU keeps the outgrown ones, which queued work and graphs may use.
    slots: StreamSlots<Vec<Block>>,
}

impl Scratch {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), allocator: None, slots: StreamSlots::default() }
    }

    /// At least `bytes` for one call on `stream`. Call [`release`](Self::release) once its work is queued.
    pub fn acquire(&mut self, stream: &Stream, bytes: usize) -> Result<DataMut> {
        let blocks = self.slots.acquire(stream)?;
        let bytes = match blocks.last() {
            Some(block) if block.bytes >= bytes => return Ok(block.data),
            Some(outgrown) => bytes.max(outgrown.bytes / 2 * 3),
            None => bytes,
        };
        if !self.device.is_gpu() {
            blocks.clear();
        }
        // A graph's block is allocated while that graph is being captured.
        let block = front_end::relax_capture(&self.device, || Block::new(&self.device, self.allocator, bytes))?;
        let data = block.data;
        blocks.push(block);
        Ok(data)
    }

    pub fn release(&mut self, stream: &Stream) -> Result {
        Ok(self.slots.release(stream)?)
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
