//! A GPU for tests: it runs the portable kernels on the CPU, so that CI executes them without a card.
//!
//! The host's C++ compiler turns each kernel into a shared library, with `builtins.h` in the place of a GPU compiler's. Each
//! thread of a block is a fiber that yields at barriers and shuffles, and blocks run one after another. It is stricter
//! than a real GPU: new memory and shared memory are poisoned, a warp runs as far ahead of the others as barriers allow,
//! and a misaligned access or a shuffle that some lanes miss is an error.
#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

mod backend;
mod block;
mod compiler;
mod fiber;

use std::path::Path;

use oxidnn_core::Result;
use oxidnn_core::device::{Device, DeviceOptions};

/// A device with warps of `warp` threads, which keeps its compiled kernels under `folder`.
///
/// It fails with `Error::Unavailable` if there is no C++ compiler: `$CXX`, or else `c++`.
pub fn open(warp: usize, folder: &Path) -> Result<Device> {
    let compiler = compiler::HostCompiler::find(warp, folder)?;
    let options = DeviceOptions { cache_dir: Some(compiler.folder().into()), ..Default::default() };
    Device::with_backend(Box::new(backend::Emulator::new(warp, compiler)), &options)
}
