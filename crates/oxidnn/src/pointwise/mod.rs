//! The element-wise ops.

mod activations;
mod adam;
mod copy;
mod dropout;
mod rope;
mod tensor_op;

pub use self::activations::*;
pub use self::adam::*;
pub use self::dropout::*;
pub use self::rope::*;
pub use self::tensor_op::*;
