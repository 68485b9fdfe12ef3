//! The ops that are not matrix products, by family. An op is one folder: problem, reference, solvers, kernels and tests.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

pub mod engines;
pub mod indexing;
pub mod losses;
pub mod norms;
pub mod pointwise;
pub mod pool;
pub mod random;
pub mod reductions;
pub mod registration;
pub mod status;
