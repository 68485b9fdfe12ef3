//! What the CUDA driver knows of the caller's own context and memory.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use libloading::Library;
use oxidnn::Stream;

const POINTER_MEMORY_TYPE: c_int = 2;
const POINTER_IS_MANAGED: c_int = 8;
const POINTER_DEVICE_ORDINAL: c_int = 9;
const MEMORY_TYPE_DEVICE: c_int = 2;

struct Driver {
    pointer_attributes: unsafe extern "C" fn(c_uint, *const c_int, *const *mut c_int, usize) -> c_int,
    context_device: unsafe extern "C" fn(*mut c_int) -> c_int,
    stream_context: unsafe extern "C" fn(*mut c_void, *mut *mut c_void) -> c_int,
    push_context: unsafe extern "C" fn(*mut c_void) -> c_int,
    pop_context: unsafe extern "C" fn(*mut *mut c_void) -> c_int,
    synchronize_context: unsafe extern "C" fn() -> c_int,
    _library: Library,
}

// SAFETY: the driver may be loaded at any time, each type is the one in its header, and the table keeps it loaded.
static DRIVER: LazyLock<Option<Driver>> = LazyLock::new(|| unsafe {
    let library = Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }).ok()?;
    Some(Driver {
        pointer_attributes: *library.get("cuPointerGetAttributes").ok()?,
        context_device: *library.get("cuCtxGetDevice").ok()?,
        stream_context: *library.get("cuStreamGetCtx").ok()?,
        push_context: *library.get("cuCtxPushCurrent_v2").ok()?,
        pop_context: *library.get("cuCtxPopCurrent_v2").ok()?,
        synchronize_context: *library.get("cuCtxSynchronize").ok()?,
        _library: library,
    })
});

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    Host,
    Gpu(usize),
    /// Any device can use it.
    Managed,
}

/// Where an address lies, if the driver can tell.
pub fn locate(address: usize) -> Option<Memory> {
    let (mut kind, mut managed, mut ordinal) = (0, 0, 0);
    let asked = [POINTER_MEMORY_TYPE, POINTER_IS_MANAGED, POINTER_DEVICE_ORDINAL];
    let answers = [&raw mut kind, &raw mut managed, &raw mut ordinal];
    // SAFETY: each answer takes at most four bytes, and the address is only looked up.
    let status = unsafe { (DRIVER.as_ref()?.pointer_attributes)(3, asked.as_ptr(), answers.as_ptr(), address) };
    (status == 0).then_some(match kind {
        _ if managed != 0 => Memory::Managed,
        MEMORY_TYPE_DEVICE => Memory::Gpu(ordinal as usize),
        _ => Memory::Host,
    })
}

/// The GPU that `cudaSetDevice` chose for this thread, if any.
pub fn current_ordinal() -> Option<usize> {
    let mut ordinal = 0;
    // SAFETY: it writes one integer.
    (unsafe { (DRIVER.as_ref()?.context_device)(&mut ordinal) } == 0).then_some(ordinal as usize)
}

/// Waits for all work on the GPU of `ours`, as `cudaFree` does. The caller's streams cannot be asked: they may be gone.
pub fn wait_for_device(ours: &Stream) {
    let (Some(driver), mut context) = (&*DRIVER, null_mut()) else { return };
    // SAFETY: a live stream and its context, which is popped again.
    unsafe {
        if (driver.stream_context)(ours.as_raw(), &mut context) == 0 && (driver.push_context)(context) == 0 {
            (driver.synchronize_context)();
            (driver.pop_context)(&mut context);
        }
    }
}
