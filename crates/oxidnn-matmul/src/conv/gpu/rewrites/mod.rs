//! Rewrites of a problem into one that a main loop runs faster. They stand above the choice of main loop.
//!
//! | Rewrite      | Turns                                      | Into                                          |
//! | ------------ | ------------------------------------------ | --------------------------------------------- |
//! | `repack`     | An input that cannot be loaded in vectors  | A channels-last copy, which may be folded     |
//! | `merge`      | Narrow groups                              | Wide ones with a block-diagonal filter        |
//! | `bf16x3`     | fp32 inputs                                | Three bf16 parts each                         |
//! | `interleave` | A strided gradient's channels-first output | Dense phases, which a second kernel interleaves |

pub mod bf16x3;
pub mod interleave;
pub mod merge;
mod repack;
mod staging;

use oxidnn_core::gpu::GpuInfo;
use oxidnn_core::plan::{Decline, Solution};

pub use self::repack::{Precision, Repacked};
pub use self::staging::Staging;
use super::fallback::Predicated;
use crate::conv::correlation::Correlation;

/// An implicit GEMM on matrix instructions. A value is one of its configurations.
pub trait MainLoop: Predicated + Clone + 'static {
    /// It runs well on groups whose channels are multiples of this.
    const GROUP_UNIT: usize;

    /// Declines a GPU that it cannot run on, and a problem that no rewrite would make it take.
    fn check(problem: &Correlation, precision: Precision, gpu: &GpuInfo) -> Result<(), Decline>;

    /// Its configurations for a problem that passed the check, each with the copies of the inputs that it reads.
    fn configurations(problem: &Correlation, precision: Precision, gpu: &GpuInfo) -> Result<Vec<Self>, Decline>;

    /// The solutions of special kernels for a weight gradient, on the same instructions.
    fn special_weight_gradients(_problem: &Correlation, _gpu: &GpuInfo) -> Vec<Box<dyn Solution>> {
        Vec::new()
    }

    /// Like [`check`](Self::check), and declines inputs that are not 16-bit.
    fn check_halves(problem: &Correlation, gpu: &GpuInfo) -> Result<(), Decline> {
        Self::check(problem, Precision::AsStored, gpu)?;
        if problem.a.dtype.size() != 2 {
            return Err(Decline::DType { need: "fp16 or bf16", have: problem.a.dtype });
        }
        Ok(())
    }
}
