//! The counts of one configuration of `igemm_wave.cu`. Each price is the time of a whole multiprocessor.

use oxidnn_core::cost::Cost;
use oxidnn_core::prices;
use oxidnn_core::tensor::DType;

use super::loader::Loader;
use super::store::Store;
use super::tiles::Block;
use crate::conv::gpu::igemm::{Tile, Tiling};
use crate::wave_mma::Instruction;

prices! {
    /// One multiply-add on the matrix cores, by the instruction's type.
    HALF_PRODUCT = "wave.half_product";
    FP32_PRODUCT = "wave.fp32_product";
    INT8_PRODUCT = "wave.int8_product";
    /// A byte that is written to shared memory, or that a lane reads of it.
    SHARED_BYTE = "wave.shared_byte";
    /// One thread's load, and what it costs more if its neighbours read other cache lines.
    LOAD = "wave.load";
    SCATTERED_LOAD = "wave.scattered_load";
    /// A byte that comes from L2.
    LOADED_BYTE = "wave.loaded_byte";
    /// One thread's splitting K into digits, where that differs between lanes.
    K_DIGITS = "wave.k_digits";
    /// The share of the loads and of shared memory's work that the products fail to hide.
    EXPOSED = "wave.exposed";
    /// The barriers of a step, and the shortest step, which waits for its loads.
    STEP = "wave.step";
    STEP_LATENCY = "wave.step_latency";
    /// Filling the pipeline and draining it.
    TILE = "wave.tile";
    /// The epilogue's work on one output, and one thread's store.
    OUTPUT = "wave.output";
    STORE = "wave.store";
}

/// The whole GEMM.
pub fn product(
    tiling: &Tiling,
    block: &Block,
    loader: &Loader,
    instruction: &Instruction,
    store: Store,
    sms: usize,
) -> Cost {
    let Tile { m, n, .. } = tiling.tile;
    let blocks_on_sm = tiling.blocks(tiling.problem.phase_count().max(1)).div_ceil(sms).clamp(1, block.blocks_per_sm);
    let step = Cost::longest([step(block, loader, instruction) * blocks_on_sm, STEP_LATENCY.once()]) + STEP.once();
    let epilogue = (OUTPUT.times(m * n) + STORE.times(store.accesses(tiling))) * blocks_on_sm;
    tiling.cost(|steps| step * steps + TILE.once() + epilogue)
}

/// One block's step along K.
fn step(block: &Block, loader: &Loader, instruction: &Instruction) -> Cost {
    let Block { tile: Tile { m, n, k }, waves: [waves_m, waves_n], parts, stage_bytes, .. } = *block;
    let size = instruction.loaded.size();
    let product = match instruction.input {
        DType::F32 => &FP32_PRODUCT,
        DType::I8 => &INT8_PRODUCT,
        _ => &HALF_PRODUCT,
    };
    let products = product.times(m * n * k * parts * (parts + 1) / 2);

    let read_bytes = parts * (m * waves_n + n * waves_m) * k * size * instruction.copies();
    let shared = SHARED_BYTE.times(stage_bytes + read_bytes);

    let mut loads = K_DIGITS.times(if loader.has_steps_in_run(k) { 0 } else { block.threads });
    for (access, side) in block.accesses.into_iter().zip([m, n]) {
        let count = parts * side * k / access.vector;
        loads += LOAD.times(count) + SCATTERED_LOAD.times(if access.is_scattered { count } else { 0 });
    }
    Cost::overlapped([products, shared, Cost::longest([loads, LOADED_BYTE.times(stage_bytes)])], &EXPOSED)
}
