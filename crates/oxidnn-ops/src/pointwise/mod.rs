//! Ops in which each output depends on the inputs at its own place.

pub mod activation;
pub mod adam;
pub mod dropout;
pub mod glu;
pub mod prelu;
pub mod rope;
pub mod tensor_op;
