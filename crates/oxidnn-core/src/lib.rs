//! The core of oxidnn: tensors, devices, plans and the two back ends. It knows no op.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

pub mod cost;
pub mod cpu;
pub mod device;
mod error;
pub mod gpu;
pub mod memory;
mod named;
pub mod plan;
pub mod staged_file;
pub mod store;
pub mod tensor;

pub use error::{Error, Result, backend as backend_error, invalid, require, unavailable};
