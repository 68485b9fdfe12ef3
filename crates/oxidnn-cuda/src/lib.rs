//! oxidnn's back end for NVIDIA GPUs: the CUDA driver, NVRTC, the architectures, and the headers that hold all the PTX.
//!
//! Both libraries are loaded at run time, so one binary runs with or without a GPU, and needs no toolkit.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

mod allocator;
mod api;
mod architecture;
mod cards;
mod compiler;
mod driver;
mod matrix_instructions;
mod nvrtc;
mod occupancy;
mod sys;

pub use cards::{target, target_names};
pub use compiler::CudaCompiler;
pub use driver::Cuda;
pub use nvrtc::Nvrtc;
pub use oxidnn_vendor::Compiled;

/// What the names of this back end's folders in the kernel cache start with.
pub const KERNEL_FOLDER_PREFIX: &str = "sm_";
