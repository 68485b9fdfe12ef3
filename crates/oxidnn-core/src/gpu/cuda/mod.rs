//! NVIDIA's driver and compiler, both loaded at run time.

mod driver;
mod nvrtc;
mod sys;

pub use driver::Cuda;
pub use nvrtc::{Compiled, Nvrtc};
