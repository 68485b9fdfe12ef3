//! The caller's own functions for scratch memory.

use std::ffi::c_void;

use oxidnn::Device;

use crate::abi::DataMut;

pub type Allocate = unsafe extern "C" fn(context: *mut c_void, bytes: usize) -> *mut c_void;
pub type Deallocate = unsafe extern "C" fn(context: *mut c_void, memory: *mut c_void);

pub struct Allocator {
    pub allocate: Allocate,
    pub deallocate: Deallocate,
    pub context: DataMut,
}

// SAFETY: C promises that its function returns memory of the handle's device, and leaves that alone until it is freed.
unsafe impl oxidnn::embed::Allocator for Allocator {
    fn allocate(&self, _: &Device, bytes: usize) -> *mut c_void {
        // SAFETY: the caller's own function and context.
        unsafe { (self.allocate)(self.context.pointer(), bytes) }
    }

    unsafe fn deallocate(&self, _: &Device, memory: *mut c_void, _: usize) {
        // SAFETY: what the matching function returned, and no work uses it any more.
        unsafe { (self.deallocate)(self.context.pointer(), memory) }
    }
}
