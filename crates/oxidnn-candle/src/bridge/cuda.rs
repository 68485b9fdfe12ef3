//! candle's CUDA device: its allocations and its stream, which by default is the calling thread's own.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut;

use candle::cuda::CudaStorageSlice;
use candle::cuda::cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut, DeviceRepr, ValidAsZeroBits};
use candle::{CudaDevice, CudaStorage, Error, Result, Storage, bail};
use oxidnn::{Device, Operation};

use super::launch::{Input, Operand, Output, Outputs, needs_zeros, queue};

pub fn run(device: &CudaDevice, operation: &Operation, inputs: &[Input]) -> Result<Outputs> {
    let stream = device.cuda_stream();
    let results = operation.outputs();
    let mut slices = Vec::new();
    for (name, desc) in &results {
        slices.push(new_storage!(CudaStorageSlice, desc.dtype(), allocate(device, desc.len(), needs_zeros(name))?));
    }

    // Asking for an address orders the stream after the buffer's other uses, and dropping the guard records this one.
    let mut guards = Vec::new();
    let mut read = Vec::new();
    for input in inputs {
        let Storage::Cuda(storage) = &*input.storage else { bail!("every tensor must be on the GPU") };
        let ((address, guard), length) =
            with_buffer!(CudaStorageSlice, &storage.slice, slice => (slice.device_ptr(&stream), slice.len()));
        guards.push(guard);
        read.push(input.within(pointer(address), length)?);
    }
    let mut written = Vec::new();
    for (&(name, desc), slice) in results.iter().zip(&mut slices) {
        let (address, guard) = with_buffer!(CudaStorageSlice, slice, slice => slice.device_ptr_mut(&stream));
        guards.push(guard);
        written.push(Operand { name, desc, address: pointer(address) });
    }

    let gpu = Device::cuda(stream.context().ordinal()).map_err(Error::wrap)?;
    // SAFETY: candle works in the primary context. The outputs are new and have room for their elements, and cudarc frees
    // or overwrites a buffer only after the uses that the guards record.
    unsafe { queue(&gpu, stream.cu_stream().cast(), operation, &read, &written)? };
    drop(guards);

    let storages = slices.into_iter().map(|slice| Storage::Cuda(CudaStorage { slice, device: device.clone() }));
    Ok(Outputs(
        results.into_iter().zip(storages).map(|((name, desc), storage)| Output { name, desc, storage }).collect(),
    ))
}

fn pointer(address: u64) -> *mut c_void {
    with_exposed_provenance_mut(address as usize)
}

fn allocate<T: DeviceRepr + ValidAsZeroBits>(device: &CudaDevice, length: usize, zeroed: bool) -> Result<CudaSlice<T>> {
    if zeroed {
        return device.alloc_zeros(length);
    }
    // SAFETY: it becomes a tensor only after a run has been queued that writes every element.
    unsafe { device.alloc(length) }
}
