//! The ops that are not matrix products, by family. An op is one folder: problem, reference, solvers, kernels and tests.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

// What only some families, the references or the generators use is not worth a `cfg` each.
#![cfg_attr(not(feature = "all"), allow(dead_code, unused_imports, unused_macros))]

pub mod engines;
#[cfg(feature = "indexing")]
pub mod indexing;
#[cfg(feature = "losses")]
pub mod losses;
#[cfg(feature = "norms")]
pub mod norms;
#[cfg(feature = "pointwise")]
pub mod pointwise;
#[cfg(feature = "pool")]
pub mod pool;
#[cfg(feature = "rows")]
pub mod post_ops;
#[cfg(feature = "map")]
pub mod prologue;
#[cfg(feature = "generators")]
pub mod random;
#[cfg(feature = "reduce")]
pub mod reductions;
pub mod registration;
pub mod status;
