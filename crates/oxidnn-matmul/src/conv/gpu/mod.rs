//! Convolution on the GPU. All solvers share one epilogue. The implicit GEMMs also share a description of the product
//! and its schedule (`igemm`), and differ in how tiles reach the multiplier. `rewrites` stand above them.

pub mod depthwise;
mod epilogue;
mod fallback;
mod igemm;
pub mod igemm_gather;
pub mod mma_sync;
pub mod products;
#[cfg(feature = "reference")]
mod reference;
pub mod rewrites;
pub mod sm90;
mod subnormals;
mod totals;
pub mod wave;

pub use self::igemm::LONGEST_TENSOR_CORE_SUM;
#[cfg(feature = "reference")]
pub use reference::Reference;
