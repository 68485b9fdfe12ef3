//! The solver that runs on any GPU, in fp32 arithmetic.

use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Solutions, boxed};
use oxidnn_core::{prices, source_file};

use super::FMA_TILES;
use super::launch::{Params, Stage, Step, Steps};
use crate::attention::Attention;
use crate::attention::problem::SCALES;

prices! {
    /// A multiplication and an addition in fp32, on one multiprocessor.
    PRODUCT = "attention.fma_product";
}

static SOURCE: SourceFile = source_file!("attention_portable.cu", FMA_TILES);

const THREADS: usize = 256;
/// These two mirror fma_tiles.cuh.
const GROUP_THREADS: usize = 16;
const CHUNK: usize = 64;

/// Defines the settings of fma_tiles.cuh, for `threads` that each have a tile of `[own, others]` tokens.
pub fn with_fma_tiles(
    kernel: Kernel,
    problem: &Attention,
    stage: Stage,
    threads: usize,
    [own, others]: [usize; 2],
) -> Kernel {
    kernel
        .dtype("In", problem.dtype())
        .dtype("T", problem.result_dtype())
        .number("STAGE", stage as usize)
        .flag("HAS_SCALES", SCALES.iter().any(|name| problem.tensor(name).is_some()))
        .number("HEAD_CHUNKS", problem.sizes.head_size.div_ceil(CHUNK))
        .number("VALUE_CHUNKS", problem.sizes.value_size.div_ceil(CHUNK))
        .number("TILE_THREADS", threads)
        .number("THREAD_OWN", own)
        .number("THREAD_OTHERS", others)
}

/// The shared memory of fma_tiles.cuh in a block of `threads`, and the block's tile.
pub fn fma_tiles(threads: usize, [own, others]: [usize; 2]) -> (usize, [usize; 2]) {
    let tile = [threads / GROUP_THREADS * own, GROUP_THREADS * others];
    (size_of::<f32>() * ((tile[0] + tile[1]) * (CHUNK + 4) + 2 * tile[0].max(tile[1])), tile)
}

pub fn step(problem: &Attention, gpu: &GpuInfo, stage: Stage) -> Step {
    let [head_chunks, value_chunks] = [problem.sizes.head_size, problem.sizes.value_size].map(|it| it.div_ceil(CHUNK));
    let (entry, summed_chunks) = match stage {
        Stage::Forward => ("attention_forward", value_chunks),
        Stage::QueryGradient => ("attention_query_gradient", head_chunks),
        Stage::KeyGradients => ("attention_key_gradients", head_chunks + value_chunks),
        Stage::BiasGradient => ("attention_bias_gradient", 1),
    };
    // A token's chunk takes a thread 8 registers, and its sums get up to 128.
    let own = [4, 2].into_iter().find(|own| own * summed_chunks <= 8).unwrap_or(1);
    let (shared_bytes, tile) = fma_tiles(THREADS, [own, 4]);
    let kernel = Kernel::new::<Params>(&SOURCE, entry, THREADS).text("ENTRY", entry).shared_memory(shared_bytes);
    let arithmetic = PRODUCT.times(stage.products(problem, tile, 1, gpu.sms));
    Step { stage, kernel: with_fma_tiles(kernel, problem, stage, THREADS, [own, 4]), tile, splits: 1, arithmetic }
}

pub fn solve(problem: &Attention, gpu: &GpuInfo) -> Solutions {
    let steps = Stage::all(problem).iter().map(|&stage| step(problem, gpu, stage)).collect();
    boxed([Steps { problem: problem.clone(), config: "tiles".into(), steps, workspace: 0 }])
}
