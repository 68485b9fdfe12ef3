//! Fills, verifies and times any op of oxidnn, through what its problem says about itself.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

mod answers;
mod guards;
mod memory;
mod repeat;
mod selftest;
mod skew;
mod special;
mod tally;
mod testing;
mod trial;

pub use answers::{Answers, Reference};
pub use selftest::{Selftest, Summary};
pub use skew::Skew;
pub use testing::{check_every_cpu_solution, gpu_or_skip, is_thorough, is_wanted, sampled, skip, skip_without_gpu};
pub use trial::{Trial, Verdict, kernels_for_checking};
