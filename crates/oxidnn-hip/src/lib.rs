//! oxidnn's back end for AMD GPUs: the HIP runtime, hiprtc, the architectures, and the headers that hold all of AMD's
//! built-ins.
//!
//! Both libraries are loaded at run time, so one binary runs with or without ROCm, and with any release from 6.0 on.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

mod api;
mod architecture;
mod cards;
mod compiler;
mod hiprtc;
mod matrix_instructions;
mod pool;
mod rocm;
mod runtime;
mod sys;

pub use cards::{target, target_names};
pub use compiler::HipCompiler;
pub use hiprtc::Hiprtc;
pub use oxidnn_vendor::Compiled;
pub use runtime::Hip;

/// What the names of this back end's folders in the kernel cache start with.
pub const KERNEL_FOLDER_PREFIX: &str = "gfx";

/// The [vendor](oxidnn_core::gpu::Architecture::vendor) of this back end's architectures.
pub const VENDOR: &str = "AMD";
