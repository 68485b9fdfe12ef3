//! What oxidnn's Python package needs beyond the public API.
//!
//! **Internal.** Anything here may change in any release.

pub use oxidnn_core::cpu::pages::prefer_large_pages;
pub use oxidnn_core::plan::PLAN_CACHE_BYTES;

pub use crate::embed::{HostBytes, PlanCache, RunRaw};

/// An operation from what an op's registration has built.
pub fn operation(case: oxidnn_core::plan::Case) -> crate::Operation {
    crate::Operation::from_case(case)
}
