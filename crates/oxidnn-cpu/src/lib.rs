//! What CPU solvers are built from: the matrix microkernel, conversions, vector maths and scratch memory.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

mod convert;
pub mod gemm;
pub mod math;
mod prefetch_region;
mod scratch;
pub mod sums;

pub use convert::{Floats, transpose};
pub use oxidnn_core::cpu::{CpuInfo, Isa, multiply_add, prefetch};
pub use prefetch_region::PrefetchRegion;
pub use scratch::{try_with_scratch, with_scratch};
