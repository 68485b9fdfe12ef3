//! Handles, streams, allocators, timing and errors.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use super::prelude::*;
use crate::failure::last_message;
use crate::run::{Allocate, Allocator, Deallocate, Queue};

/// The MIOpen release whose interface this is.
pub const VERSION: [usize; 3] = [3, 5, 0];

struct AllocatorFunction;
struct DeallocatorFunction;
/// A C string.
struct Text;

param!(AllocatorFunction, "miopenAllocatorFunction", Option<Allocate> => Option<Allocate>, |raw, _name| Ok(raw));
param!(DeallocatorFunction, "miopenDeallocatorFunction", Option<Deallocate> => Option<Deallocate>, |raw, _name| {
    Ok(raw)
});

impl Param for Text {
    type Raw = *const c_char;
    type Value = String;

    #[cfg(test)]
    fn c_type() -> String {
        "const char*".into()
    }

    unsafe fn from_c(raw: *const c_char, name: &'static str) -> Result<String> {
        require(!raw.is_null(), name, "a string", "null")?;
        // SAFETY: the caller's promise.
        Ok(unsafe { CStr::from_ptr(raw) }.to_string_lossy().into())
    }
}

#[unsafe(no_mangle)]
extern "C" fn miopenGetErrorString(status: u32) -> *const c_char {
    Status::try_from(status).map_or(c"Unknown error status", Status::c_name).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn oxidnnGetLastErrorMessage() -> *const c_char {
    last_message()
}

exported! {
    /// The MIOpen release whose interface this is. Any pointer may be null.
    fn miopenGetVersion(major: Option<Out<usize>>, minor: Option<Out<usize>>, patch: Option<Out<usize>>) {
        [major, minor, patch].into_iter().zip(VERSION).try_for_each(|(out, part)| out.set(part))
    }

    /// Makes a handle on the device that OXIDNN_DEVICE names, or else on the current GPU, or else on the CPU.
    fn miopenCreate(handle: Out<Ptr<Handle>>) {
        handle.create(Handle::new(None, Queue::DEFAULT)?)
    }

    /// Likewise, with a stream other than the default one.
    fn miopenCreateWithStream(handle: Out<Ptr<Handle>>, stream: Queue) {
        handle.create(Handle::new(None, stream)?)
    }

    /// Makes a handle on "cpu", "cuda", "cuda:N", "hip", "hip:N" or "auto".
    fn oxidnnCreateOnDevice(handle: Out<Ptr<Handle>>, device: Text) {
        handle.create(Handle::new(Some(&device), Queue::DEFAULT)?)
    }

    /// The CUDA or HIP ordinal of the handle's GPU, or -1 for the CPU.
    fn oxidnnGetDevice(handle: &Handle, ordinal: Out<i32>) {
        ordinal.set(handle.gpu().map_or(Ok(-1), int)?)
    }

    /// Frees the handle. If it has scratch memory on a GPU, it waits for that GPU first.
    fn miopenDestroy(handle: Option<Owned<Handle>>) {
        Ok(())
    }

    /// Sets the stream of later calls. The CPU ignores it.
    fn miopenSetStream(handle: &Handle, stream: Queue) {
        handle.set_queue(stream);
        Ok(())
    }

    /// The stream that was set last.
    fn miopenGetStream(handle: &Handle, stream: Out<Queue>) {
        stream.set(Queue(handle.state().stream.as_raw()))
    }

    /// Takes new scratch memory from these functions, which must align it to 16 bytes. Two nulls restore the default.
    fn miopenSetAllocator(
        handle: &Handle, allocate: AllocatorFunction, deallocate: DeallocatorFunction, context: DataMut,
    ) {
        require(allocate.is_some() == deallocate.is_some(), "the two functions", "both given or both null", "one")?;
        let allocator = |(allocate, deallocate)| Arc::new(Allocator { allocate, deallocate, context }) as _;
        handle.state().scratch.set_allocator(allocate.zip(deallocate).map(allocator));
        Ok(())
    }

    /// Makes each later call wait for its work and time it.
    fn miopenEnableProfiling(handle: &Handle, enable: bool) {
        handle.state().profiling = enable;
        Ok(())
    }

    /// The device's time for the last call that was profiled.
    fn miopenGetKernelTime(handle: &Handle, milliseconds: Out<f32>) {
        milliseconds.set(handle.state().last_time.as_secs_f32() * 1e3)
    }

    /// With either search policy, every Find on this handle times its solutions.
    fn miopenSetTuningPolicy(handle: &Handle, policy: TuningPolicy) {
        handle.state().tuning = policy;
        Ok(())
    }

    /// The policy that was set last.
    fn miopenGetTuningPolicy(handle: &Handle, policy: Out<TuningPolicy>) {
        policy.set(handle.state().tuning)
    }
}
