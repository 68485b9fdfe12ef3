//! Ops that normalise their input by statistics of it.

pub mod batch_norm;
pub mod layer_norm;
pub mod lrn;
pub mod softmax;

use crate::registration::Registration;

/// The ops of this family.
pub const OPS: &[Registration] =
    &[batch_norm::OP, softmax::OP, layer_norm::LAYER_NORM, layer_norm::GROUP_NORM, lrn::OP];
