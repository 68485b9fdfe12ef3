//! Convolution on the GPU. All solvers share one description of the product, one schedule and one epilogue (`igemm`),
//! and differ in how tiles reach the multiplier.

mod igemm;
pub mod igemm_gather;
pub mod igemm_sm90;
mod reference;
mod repack;

pub use reference::Reference;
