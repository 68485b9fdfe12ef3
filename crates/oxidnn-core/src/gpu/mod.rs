//! GPUs of any vendor: what solvers know of them, kernels as source, the kernel cache, and the seam to the back ends.

mod backend;
mod clusters;
mod divisor;
mod features;
mod info;
mod kernel;
mod loader;
mod matrix;
mod offline;
mod tensor_map;

pub use backend::{Backend, Compiler, Handle, Launch, Memory};
pub use clusters::ClusterCounts;
pub use divisor::Divisor;
pub use features::{Feature, Features};
pub use info::{Architecture, GpuInfo};
pub use kernel::{Kernel, SourceFile};
pub(crate) use loader::Gpu;
pub use loader::{compile_ahead, has_missing_kernels, load_kernels};
pub use matrix::{FragmentLayout, MatrixInstruction, MatrixShape, Mode};
pub use offline::Offline;
pub use tensor_map::{Access as TensorAccess, TensorMap, TensorMapSpec};

/// Types, conversions and index arithmetic. Every kernel may include it without listing it.
pub static PRELUDE: SourceFile = crate::source_file!("prelude.cuh");
