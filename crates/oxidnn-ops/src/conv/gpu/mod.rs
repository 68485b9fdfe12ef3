//! Convolution on the GPU. All solvers share one epilogue. The implicit GEMMs also share a description of the product
//! and its schedule (`igemm`), and differ in how tiles reach the multiplier.

pub mod depthwise;
mod epilogue;
mod igemm;
pub mod igemm_gather;
mod reference;
pub mod sm90;

pub use reference::Reference;
