//! The core of oxidnn: tensors, devices, targets and plans. It knows no op, and no vendor's driver.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

pub mod cost;
pub mod cpu;
pub mod device;
mod error;
pub mod gpu;
pub mod memory;
mod named;
mod notation;
pub mod plan;
pub mod staged_file;
pub mod store;
pub mod tensor;

pub use error::{Error, Result, backend as backend_error, invalid, out_of_memory, require, unavailable};
pub use notation::Notation;
#[doc(hidden)]
pub use serde;
