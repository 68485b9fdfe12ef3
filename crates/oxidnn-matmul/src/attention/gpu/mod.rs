//! Attention on GPUs.

mod launch;
pub mod portable;
mod scores;
pub mod sm90;
pub mod wave;
pub mod widened;

use oxidnn_core::gpu::SourceFile;
use oxidnn_core::source_file;
use oxidnn_ops::engines::philox;

static COMMON: SourceFile = source_file!("attention.cuh", philox::SOURCE);
static FMA_TILES: SourceFile = source_file!("fma_tiles.cuh", COMMON);
