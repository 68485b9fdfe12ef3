//! Matrix products, and the ops that are built on them: convolution, its fusion with a norm, and recurrent layers.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

pub mod bias_gradient;
pub mod conv;
pub mod conv_norm;
pub mod gemm;
pub mod rnn;
