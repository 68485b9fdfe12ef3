//! The matrix instructions of each generation.

use oxidnn_core::gpu::MatrixInstruction;

use crate::architecture::Generation;

/// The instructions that kernels may use on `generation`.
pub fn of(_generation: Generation) -> Vec<&'static MatrixInstruction> {
    Vec::new()
}
