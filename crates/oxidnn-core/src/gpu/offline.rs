//! A target without its GPU.

use super::{Backend, Compiler, GpuInfo, Handle, Kernel, Launch, SourceFile};
use crate::device::{Address, DeviceName};
use crate::{Result, unavailable};

/// A back end that is only a compiler. Plans for it choose their solutions and fill the kernel cache, but cannot run.
pub struct Offline<C>(pub C);

impl<C: Compiler> Offline<C> {
    fn refuse<T>(&self) -> Result<T> {
        let target = &self.info().architecture.name;
        Err(unavailable(
            "a GPU to run on",
            format_args!("the target {target} was named without one; name a device too"),
        ))
    }
}

impl<C: Compiler> Compiler for Offline<C> {
    fn info(&self) -> &GpuInfo {
        self.0.info()
    }

    fn headers(&self) -> &'static [SourceFile] {
        self.0.headers()
    }

    fn compile(&self, kernel: &Kernel) -> Result<Vec<u8>> {
        self.0.compile(kernel)
    }
}

// SAFETY: it gives out no memory, and refuses all work.
unsafe impl<C: Compiler> Backend for Offline<C> {
    fn name(&self) -> DeviceName {
        DeviceName::Virtual("offline")
    }

    fn free_memory(&self) -> Result<usize> {
        self.refuse()
    }

    unsafe fn allocate(&self, _: Handle, _: usize) -> Result<Option<Address>> {
        self.refuse()
    }

    unsafe fn free(&self, _: Handle, _: Address) {}

    unsafe fn copy(&self, _: Handle, _: Address, _: Address, _: usize) -> Result<()> {
        self.refuse()
    }

    unsafe fn set(&self, _: Handle, _: Address, _: u8, _: usize) -> Result<()> {
        self.refuse()
    }

    fn create_stream(&self) -> Result<Handle> {
        self.refuse()
    }

    unsafe fn time_each(&self, _: Handle, _: usize, _: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        self.refuse()
    }

    unsafe fn load(&self, _: &Kernel, _: &[u8]) -> Result<Handle> {
        Ok(Handle::NULL)
    }

    unsafe fn launch(&self, _: Handle, _: &Launch) -> Result<()> {
        self.refuse()
    }
}
