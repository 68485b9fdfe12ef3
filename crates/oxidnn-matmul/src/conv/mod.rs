//! Convolution: cross-correlation over one to three spatial axes, its two gradients, and its transpose.
//!
//! ```text
//! y[n, k, o] = sum over c, f of x[n, group(k) C/g + c, o stride - pad + f dilation] w[k, c, f]
//! ```
//!
//! A [`Layer`] checks the shapes once. A [`ConvProblem`] is one pass of a layer. Solvers see it as a `Correlation`, in
//! which every pass of a plain or transposed layer is one of three matrix products.

mod correlation;
mod cpu;
mod epilogue;
mod gpu;
mod layer;
mod options;
mod problem;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;
mod registration;
mod solvers;
mod view;

pub(crate) use gpu::LONGEST_TENSOR_CORE_SUM;
pub(crate) use gpu::products::{
    Named, batched_candidates, gated_candidates, reducing_candidates, subnormal_safe_candidates,
};
pub(crate) use gpu::sm90::UNITS as SM90_UNITS;
pub use layer::{AxisGeometry, Layer};
pub use options::ConvOptions;
pub use problem::{ConvProblem, Pass};
#[cfg(feature = "generators")]
pub use random::huge_cases;
#[cfg(feature = "reference")]
pub(crate) use reference::FP8_TRUNCATION;
pub use registration::{OP, Settings};
