//! Layer, RMS and group normalisation: `y = activation((x + residual - mean) rstd weight + bias)`, and the gradients.
//! Going forward, [post-ops](crate::post_ops) may follow.
//!
//! They differ only in which elements share a mean and which share a weight, so each is [rows](crate::engines::rows) over
//! a view of the tensors. Group norm's view splits the channels into groups and the channels of each.

mod cpu;
mod cpu_groups;
mod cpu_rows;
mod cpu_rows_backward;
mod gpu;
mod layer;
mod problem;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;
mod registration;
mod statistics;

pub use layer::{Kind, NormLayer};
pub use problem::{NormProblem, Pass};
#[cfg(feature = "generators")]
pub use random::huge_cases;
pub use registration::{GROUP_NORM, LAYER_NORM, NormKind, NormPass, Settings};

use crate::engines::rows::INPUTS;

/// The slots of the inputs. norm.cu has the same.
mod slot {
    pub const RESIDUAL: usize = 1;
    pub const WEIGHT: usize = 2;
    pub const BIAS: usize = 3;
    pub const MEAN: usize = 4;
    pub const RSTD: usize = 5;
    pub const DY: usize = 6;
    /// Going forward, the inputs of the post-ops take those last three.
    pub const FIRST_POST_OP: usize = MEAN;
}

/// What they read as when the layer has none.
const ABSENT: [f32; INPUTS] = [0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0];
