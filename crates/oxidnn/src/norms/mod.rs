//! The norms and softmax.

mod batch_norm;
mod lrn;
mod norm;
mod softmax;

pub use oxidnn_ops::norms::lrn::LrnMode;

pub use self::batch_norm::*;
pub use self::lrn::*;
pub use self::norm::*;
pub use self::softmax::*;
