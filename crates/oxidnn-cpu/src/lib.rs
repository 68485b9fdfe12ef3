//! What CPU solvers are built from: the matrix microkernel, conversions, vector maths and scratch memory.
//!
//! **Internal.** Use the `oxidnn` crate; anything here may change in any release.

mod convert;
pub mod dot;
pub mod element;
pub mod gemm;
pub mod math;
mod output;
pub mod planar;
mod prefetch_region;
pub mod product;
mod scratch;
pub mod sums;
mod tasks;
pub mod vector;

pub use convert::{Floats, transpose};
pub use output::Output;
pub use oxidnn_core::cpu::{CpuInfo, Isa, multiply_add, prefetch};
pub use prefetch_region::{PrefetchRegion, prefetch_bytes};
pub use scratch::{try_with_scratch, with_scratch};
pub use tasks::{BATCH, batches, items_per_task, runs};

/// Whether this crate was compiled with optimisation. If not, only the plain f32 matrix kernel is fast.
pub const IS_OPTIMISED: bool = !cfg!(unoptimized);
