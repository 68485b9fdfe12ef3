//! Depthwise layers and other narrow groups, which are convolved directly: an implicit GEMM's tiles would be mostly empty.
//!
//! `direct`, `planar` and `staged` keep a thread's tile in registers, and differ in how the input reaches it. `narrow` uses
//! tensor cores.

pub mod direct;
mod launch;
mod layer;
pub mod narrow;
pub mod planar;
mod region;
pub mod staged;

use oxidnn_core::gpu::SourceFile;
use oxidnn_core::{prices, source_file};

use super::{epilogue, totals};

static PARAMS: SourceFile = source_file!("depthwise.cuh", epilogue::SOURCE);
static AXIS: SourceFile = source_file!("depthwise_axis.cuh", PARAMS);
static TILE: SourceFile = source_file!("depthwise_tile.cuh", AXIS, totals::SOURCE);

prices! {
    /// The second launch of a weight gradient.
    REDUCE_LAUNCH = "depthwise.combine";
}

const THREADS: usize = 128;

/// How many blocks fit in an SM's register file, if each thread has this many registers.
fn blocks_in_registers(registers: usize) -> usize {
    const REGISTERS_IN_SM: usize = 1 << 16;
    REGISTERS_IN_SM / THREADS / registers
}
