//! The GPU back end: kernels as source, their compilation and cache, and the seam that hides the vendor's driver.

mod backend;
pub mod cuda;
mod divisor;
mod kernel;
mod loader;
mod tensor_map;

use std::fmt;
use std::sync::Arc;

pub use backend::{Backend, CaptureMode, Handle, Launch, Memory};
pub use divisor::Divisor;
pub use kernel::{Kernel, SourceFile};
pub(crate) use loader::Gpu;
pub use loader::load_kernels;
pub use tensor_map::{Access as TensorAccess, TensorMap, TensorMapSpec};

use crate::cost::{Cost, CostTable};
use crate::source_file;

/// Types, conversions and index arithmetic. Every kernel may include it without listing it.
pub static PRELUDE: SourceFile = source_file!("prelude.cuh");
/// `cp.async`, `ldmatrix` and `mma.sync`.
pub static SM80: SourceFile = source_file!("sm80.cuh");
/// Barriers and TMA.
pub static SM90: SourceFile = source_file!("sm90.cuh", SM80);
/// Warpgroup matrix instructions.
pub static WGMMA: SourceFile = source_file!("wgmma.cuh", SM90);

/// What solvers know about a GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct GpuInfo {
    /// The product's name.
    pub model: String,
    /// The compute capability, as in `sm_90`. Zero on a GPU that runs only portable kernels.
    pub arch: u32,
    /// Multiprocessors.
    pub sms: usize,
    /// Threads in a warp.
    pub warp: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    /// The L2 cache.
    pub l2_bytes: usize,
    /// Cycles in a microsecond.
    pub clock_mhz: f64,
    /// Device memory's peak bandwidth.
    pub bytes_per_us: f64,
    /// What each count of a solver's work costs here.
    pub costs: Arc<CostTable>,
}

impl GpuInfo {
    /// An H100 SXM, for listing and compiling kernels where there is no GPU.
    pub fn h100() -> Self {
        let model = "H100".into();
        let shared_bytes = 227 << 10;
        let l2_bytes = 50 << 20;
        let clock_mhz = 1980.0;
        let bytes_per_us = 3.35e6;
        let costs = CostTable::shipped("sm_90", clock_mhz, bytes_per_us).into();
        Self { model, arch: 90, sms: 132, warp: 32, shared_bytes, l2_bytes, clock_mhz, bytes_per_us, costs }
    }

    /// An A100 SXM, likewise.
    pub fn a100() -> Self {
        let model = "A100".into();
        let shared_bytes = 163 << 10;
        let l2_bytes = 40 << 20;
        let clock_mhz = 1410.0;
        let bytes_per_us = 2.04e6;
        let costs = CostTable::shipped("sm_80", clock_mhz, bytes_per_us).into();
        Self { model, arch: 80, sms: 108, warp: 32, shared_bytes, l2_bytes, clock_mhz, bytes_per_us, costs }
    }

    /// The compiler's name for this architecture. Hopper's own instructions need the `a`.
    pub fn arch_name(&self) -> String {
        format!("sm_{}{}", self.arch, if self.arch == 90 { "a" } else { "" })
    }

    /// The estimated microseconds of `cost`, for a solver that must narrow its own configurations down.
    pub fn estimate_us(&self, cost: &Cost) -> f64 {
        self.costs.microseconds(cost)
    }
}

impl fmt::Display for GpuInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, sm_{}, {} SMs", self.model, self.arch, self.sms)
    }
}
