//! PyTorch's threads, as an executor for our CPU kernels.

use std::ffi::c_void;

use oxidnn::Executor;

type Work<'a> = &'a (dyn Fn() + Sync);
type Body = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);

/// `torch_parallel_for`, from PyTorch's stable C interface.
#[repr(transparent)]
pub struct ParallelFor(unsafe extern "C" fn(begin: i64, end: i64, grain: i64, Body, context: *mut c_void) -> i32);

impl ParallelFor {
    /// # Safety
    /// `address` must be that of the function, in a library that is never unloaded.
    pub unsafe fn at(address: usize) -> Self {
        // SAFETY: the caller's promise, and the struct is a function pointer.
        unsafe { std::mem::transmute::<*const c_void, Self>(std::ptr::with_exposed_provenance(address)) }
    }
}

impl Executor for ParallelFor {
    fn broadcast(&self, threads: usize, work: Work) {
        unsafe extern "C" fn body(_: i64, _: i64, context: *mut c_void) {
            // SAFETY: the context is the reference below, which outlives the loop.
            unsafe { (*context.cast::<Work>())() }
        }
        // SAFETY: the loop has ended when this returns. If it fails, the pool runs the remaining tasks itself.
        unsafe { (self.0)(0, threads as i64, 1, body, (&raw const work).cast_mut().cast()) };
    }
}
