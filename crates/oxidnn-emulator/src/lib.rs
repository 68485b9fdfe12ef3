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
use oxidnn_core::gpu::GpuInfo;

/// A device with warps of `warp` threads, which keeps its compiled kernels under `folder`.
///
/// It fails with `Error::Unavailable` if there is no C++ compiler: `$CXX`, or else `c++`.
pub fn open(warp: usize, folder: &Path) -> Result<Device> {
    open_with(warp, None, folder)
}

/// Like [`open`], with the wave width and the matrix instructions of `target`. `matrix.h` has the models of AMD's, and
/// `mma.h` those of sm_75, sm_80 and sm_89.
pub fn open_as(target: &GpuInfo, folder: &Path) -> Result<Device> {
    open_with(target.warp, Some(target), folder)
}

fn open_with(warp: usize, target: Option<&GpuInfo>, folder: &Path) -> Result<Device> {
    let architecture = target.map_or("portable", |target| &target.architecture.name);
    let compiler = compiler::HostCompiler::find(warp, architecture, folder)?;
    let options = DeviceOptions { cache_dir: Some(compiler.folder().into()), ..Default::default() };
    let mut emulator = backend::Emulator::new(warp, compiler);
    if let Some(target) = target {
        emulator.take_matrix_cores_of(target);
    }
    Device::with_backend(Box::new(emulator), &options)
}
