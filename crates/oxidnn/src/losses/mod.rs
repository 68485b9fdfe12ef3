//! The losses.

mod ctc;
mod margin;

pub use oxidnn_ops::losses::LossReduction;
pub use oxidnn_ops::losses::ctc::{CtcInput, Infeasible};

pub use self::ctc::*;
pub use self::margin::*;
