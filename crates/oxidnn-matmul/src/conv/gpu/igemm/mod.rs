//! What every implicit GEMM shares on the host: the tiling and its schedule, the cost, the parameters and the launch.

mod cost;
mod launch;
mod params;
mod predicate;
mod tiling;

use oxidnn_core::gpu::SourceFile;
use oxidnn_core::source_file;

pub use self::cost::instructions_of;
pub use self::launch::Igemm;
pub use self::params::{GemmParams, Scratch};
pub use self::predicate::{FallbackFlag, Predicate};
pub use self::tiling::{LONGEST_TENSOR_CORE_SUM, RowDigits, SplitK, Tile, Tiling, places};
use super::epilogue;

pub static SOURCE: SourceFile = source_file!("igemm.cuh", epilogue::SOURCE);
pub static FRAGMENTS: SourceFile = source_file!("fragments.cuh", SOURCE);
