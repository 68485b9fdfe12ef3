//! Ops in which each output depends on the inputs at its own place.

pub mod activation;
pub mod adam;
pub mod dropout;
pub mod glu;
pub mod prelu;
pub mod rope;
pub mod tensor_op;

use crate::registration::Registration;

/// The ops of this family.
pub const OPS: &[Registration] = &[activation::OP, glu::OP, tensor_op::OP, dropout::OP, adam::OP, rope::OP, prelu::OP];
