//! Ops that normalise their input by statistics of it.

pub mod batch_norm;
pub mod layer_norm;
pub mod lrn;
pub mod softmax;
