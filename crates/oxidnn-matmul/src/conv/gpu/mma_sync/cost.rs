//! The counts of one configuration of `igemm_sm80.cu`. Each price is the time of a whole multiprocessor.

use oxidnn_core::cost::{Cost, Price};
use oxidnn_core::prices;
use oxidnn_core::tensor::DType;

use super::tiles::Block;
use crate::conv::gpu::igemm::{Tile, Tiling};
use crate::conv::gpu::wave::{Loader, Store};
use crate::wave_mma::Instruction;

prices! {
    /// One multiply-add on the tensor cores, by the instruction's type.
    pub HALF_PRODUCT = "mma.half_product";
    TF32_PRODUCT = "mma.tf32_product";
    INT8_PRODUCT = "mma.int8_product";
    FP8_PRODUCT = "mma.fp8_product";
    /// A byte that a lane reads of shared memory.
    SHARED_BYTE = "mma.shared_byte";
    /// A byte that threads copy from L2, and one that TMA does.
    COPIED_BYTE = "mma.copied_byte";
    TMA_BYTE = "mma.tma_byte";
    /// One thread's load, what it costs more through registers, and more again if its neighbours read other cache lines.
    LOAD = "mma.load";
    STAGED_LOAD = "mma.staged_load";
    SCATTERED_LOAD = "mma.scattered_load";
    /// One thread's splitting K into digits, where that differs between lanes.
    K_DIGITS = "mma.k_digits";
    /// One thread's work on one value: gathering it without `ldmatrix`, rounding it to TF32, or adding it to a total.
    VALUE = "mma.value";
    /// The share of the loads and of shared memory's work that the products fail to hide.
    EXPOSED = "mma.exposed";
    /// The share by which a step is longer if no other warp hides a warp's waits.
    LONE_WARP = "mma.lone_warp";
    /// The wait for the thread that issues a box.
    TMA_BOX = "mma.tma_box";
    /// The barrier of a step, and the wait for a load, which the stages in flight divide between them.
    STEP = "mma.step";
    LOAD_LATENCY = "mma.load_latency";
    /// Locating a tile and filling the pipeline. A persistent block hides the second half of that after its first tile.
    TILE = "mma.tile";
    /// The epilogue's work on one output, and one thread's store.
    OUTPUT = "mma.output";
    STORE = "mma.store";
    /// One instruction for one output, in post-ops that those do not cover.
    POST_OP_INSTRUCTION = "mma.post_op_instruction";
    /// The share of a block's start and end that another block on its SM fails to hide.
    EXPOSED_ENDS = "mma.exposed_ends";
    /// The share by which an estimate is raised on a GPU with `wgmma`. That has been timed on far more layers, and so is
    /// given up only for a clear gain.
    pub MARGIN = "mma.margin_beside_wgmma";
    /// The same for several groups, whose short rows cost more than their bytes suggest.
    pub MARGIN_FOR_GROUPS = "mma.margin_for_groups";
    /// The same for a weight gradient that TMA can read in place, and then loads faster.
    pub MARGIN_FOR_GRADIENTS = "mma.margin_for_gradients";
}

/// The threads that give each of an SM's schedulers one warp.
const ONE_WARP_FOR_EACH_SCHEDULER: f64 = 128.0;

/// The whole GEMM.
pub fn product(
    tiling: &Tiling,
    block: &Block,
    loader: &Loader,
    instruction: &Instruction,
    store: Store,
    sms: usize,
) -> Cost {
    // A block starts as soon as another ends, so the last wave takes only as long as its blocks need. Persistent blocks
    // stay where they are, and all those of one SM may have a tile in the last wave.
    let work_tiles = if tiling.split.is_some() { tiling.blocks(1) } else { tiling.tiles() }.max(1);
    let waves = work_tiles.div_ceil(tiling.resident);
    let slots = if block.is_persistent { waves * tiling.resident } else { work_tiles };
    let blocks_on_sm = slots.div_ceil(sms) as f64 / waves as f64;
    let mut busy = step(block, loader, instruction) * blocks_on_sm;
    if block.threads as f64 * blocks_on_sm <= ONE_WARP_FOR_EACH_SCHEDULER {
        busy = raised(busy, &LONE_WARP);
    }
    let is_async = block.maps.is_some() || block.loads.iter().all(|loads| loads.is_async);
    let latency = LOAD_LATENCY.times(1.0 / if is_async { block.stages - 1 } else { 1 } as f64);
    let step = Cost::longest([busy, latency]) + STEP.once() + TMA_BOX.times(block.maps.map_or(0, |maps| maps.boxes));
    let starts = if block.is_persistent { (1 + waves) as f64 / (2 * waves) as f64 } else { 1.0 };
    let ends = TILE.times(starts) + epilogue(tiling, store) * blocks_on_sm;
    tiling.cost(|steps| match blocks_on_sm > 1.0 {
        true => Cost::overlapped([step * steps, ends], &EXPOSED_ENDS),
        false => step * steps + ends,
    })
}

/// A cost with a share of itself added.
pub fn raised(cost: Cost, share: &'static Price) -> Cost {
    Cost::overlapped([cost.clone(), cost], share)
}

/// One block's epilogue.
pub fn epilogue(tiling: &Tiling, store: Store) -> Cost {
    let output = OUTPUT.once() + POST_OP_INSTRUCTION.times(tiling.post_op_instructions());
    output * (tiling.tile.m * tiling.tile.n) + STORE.times(store.accesses(tiling))
}

/// One block's step along K.
fn step(block: &Block, loader: &Loader, instruction: &Instruction) -> Cost {
    let Block { tile: Tile { m, n, k }, threads, parts, halo, .. } = *block;
    let terms = k * halo.taps;
    let size = instruction.loaded.size();
    let product = match instruction.input {
        DType::F32 => &TF32_PRODUCT,
        DType::I8 => &INT8_PRODUCT,
        input if input.is_fp8() => &FP8_PRODUCT,
        _ => &HALF_PRODUCT,
    };
    let products = product.times(m * n * terms * parts * (parts + 1) / 2);

    let mut read_words = 0;
    let mut values = block.chain.map_or(0, |chain| m * n * k / chain);
    let mut issuing = Cost::ZERO;
    for (loads, registers) in block.loads.into_iter().zip(block.slice_registers(instruction)) {
        let words = registers * threads * terms / instruction.k();
        read_words += words;
        if block.maps.is_some() {
            continue;
        }
        let is_gathered = !loads.access.k_major && size != 2;
        values += words * (usize::from(is_gathered) * size_of::<u32>() / size + usize::from(size == 4));
        let count = loads.count() * threads;
        issuing += LOAD.times(count)
            + STAGED_LOAD.times(if loads.is_async { 0 } else { count })
            + SCATTERED_LOAD.times(if loads.access.is_scattered { count } else { 0 })
            + K_DIGITS.times(if loader.has_steps_in_run(k) { 0 } else { loads.along_k * threads });
    }
    let loading = if block.maps.is_some() { &TMA_BYTE } else { &COPIED_BYTE }.times(block.stage_bytes);
    let shared = SHARED_BYTE.times(read_words * size_of::<u32>());
    Cost::overlapped([products, shared, loading, issuing + VALUE.times(values)], &EXPOSED)
}
