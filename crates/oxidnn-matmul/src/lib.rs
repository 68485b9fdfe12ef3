//! Matrix products, and the ops that are built on them: convolution, its fusion with a norm, recurrent layers and
//! attention.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

// What only some families, the references or the generators use is not worth a `cfg` each.
#![cfg_attr(not(feature = "all"), allow(dead_code, unused_imports, unused_macros))]

#[cfg(feature = "attention")]
pub mod attention;
pub mod bias_gradient;
pub mod conv;
pub mod conv_formats;
#[cfg(feature = "fusion")]
pub mod conv_norm;
#[cfg(feature = "fusion")]
pub mod fusion;
#[cfg(feature = "gemm")]
pub mod gemm;
#[cfg(feature = "gemm")]
pub mod linear;
#[cfg(feature = "gemm")]
mod product;
#[cfg(feature = "rnn")]
pub mod rnn;
mod wave_mma;

pub use oxidnn_ops::post_ops;
