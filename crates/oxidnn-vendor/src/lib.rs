//! What oxidnn's GPU back ends share: finding a vendor's libraries, binding their functions, and run-time compilers.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

mod library;
mod rtc;
pub mod search;

pub use library::Library;
pub use rtc::{Compiled, Rtc};
