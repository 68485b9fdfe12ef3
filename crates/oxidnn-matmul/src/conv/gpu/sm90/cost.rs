//! The counts of one configuration of the implicit GEMM on `wgmma`.

use oxidnn_core::cost::Cost;
use oxidnn_core::prices;
use oxidnn_core::tensor::DType;

use super::load::LoadMode;
use super::stages::Stages;
use super::store::{LONGEST_RUN, StoreMode, is_scattered};
use super::warpgroups::{Schedule, consumer_warpgroups, stages_being_transposed};
use super::{BLOCK, ROW_BYTES};
use crate::conv::correlation::{Correlation, Kind};
use crate::conv::gpu::igemm::{Tile, Tiling, instructions_of};
use crate::post_ops::PostOp;

prices! {
    /// One multiply-add of 16-bit values on the tensor cores.
    PRODUCT = "wgmma.product";
    /// Their reads of shared memory, for each row, each step along K and each column of one instruction's operands.
    SHARED_READ = "wgmma.shared_read";
    /// A row of 128 bytes that TMA loads from L2.
    A_ROW = "wgmma.a_row";
    /// A row of B is cheaper, since every block reads the same ones at about the same time.
    B_ROW = "wgmma.b_row";
    /// A row past the end of B, which TMA fills with zeros.
    B_ROW_OUTSIDE = "wgmma.b_row_outside";
    /// Producer warps loading and transposing one stage of an NCHW input, an element at a time.
    TRANSPOSE_LATENCY = "wgmma.transpose_latency";
    /// The issue slots that one of their accesses takes from the consumer warpgroups.
    TRANSPOSE_ACCESS = "wgmma.transpose_access";
    /// Producer warps copying one access of each of a row's planes, and the issue slots that this takes.
    COPY_LOAD = "wgmma.copy_load";
    COPY_ISSUE = "wgmma.copy_issue";
    /// A load's latency, which the stages in flight share.
    LOAD_LATENCY = "wgmma.load_latency";
    /// The shortest step.
    STEP_LATENCY = "wgmma.step_latency";
    /// Loads and products overlap, but they share a power budget: the more there is of both, the lower the clock.
    EXPOSED = "wgmma.exposed";
    /// The barriers of a step.
    STEP = "wgmma.step";
    /// Starting a tile's epilogue.
    TILE = "wgmma.tile";
    /// The least that a tile costs beyond its steps when the other consumer hides its epilogue.
    PING_PONG_TILE = "wgmma.ping_pong_tile";

    /// Adding one of a step's accumulators to its total, when no other warpgroup keeps the tensor cores busy.
    PROMOTION = "wgmma.promotion";
    /// The same for a tile so large that it is promoted in two halves, with a wait for each.
    PROMOTION_IN_HALVES = "wgmma.promotion_in_halves";
    /// Launching a cluster and waiting for its sums, each step of its blocks, which drift apart, and each of the sums.
    CLUSTER_WAIT = "wgmma.cluster.wait";
    CLUSTER_STEP = "wgmma.cluster.step";
    CLUSTER_SUM = "wgmma.cluster.sum";

    /// Launching clusters that multicast, and what each step then waits for the slower block.
    MULTICAST_LAUNCH = "wgmma.multicast.launch";
    MULTICAST_STEP = "wgmma.multicast.step";
    /// A row that a block loads while all others do so too, and the same where a row is not whole cache lines.
    L2_ROW = "wgmma.l2_row";
    RAGGED_ROW = "wgmma.ragged_row";

    /// What a weight gradient's row costs more, since no block reads it again soon.
    GRADIENT_ROW = "wgmma.gradient_row";
    /// The latency of a load that comes from DRAM, which the stages in flight share.
    UNCACHED_LATENCY = "wgmma.uncached_latency";
    /// Storing an output where a tile's rows are not whole cache lines.
    RAGGED_STORE = "wgmma.store.ragged";

    /// What a byte of DRAM costs more if loads cut its cache line, and if ping-pong consumers store parts of it at different times.
    RAGGED_INPUT_BYTE = "wgmma.ragged_input_byte";
    RAGGED_OUTPUT_BYTE = "wgmma.ragged_output_byte";

    /// The whole GPU has one budget of power, which idle SMs leave to the others. These are the shares of it that a multiply-add,
    /// an operand's read of shared memory, and a row from L2 take.
    PRODUCT_ENERGY = "wgmma.energy.product";
    READ_ENERGY = "wgmma.energy.shared_read";
    ROW_ENERGY = "wgmma.energy.row";
    /// A problem that nears both that limit and an SM's own is slower than either.
    THROTTLED = "wgmma.energy.exposed";

    /// One instruction for one output, in post-ops that the prices of stores do not cover, and its latency in a lone warpgroup.
    POST_OP_INSTRUCTION = "wgmma.post_op_instruction";
    POST_OP_LATENCY = "wgmma.post_op_latency";

    // One output, stored by eight warps in each of the store modes.
    STORE_PARTIAL = "wgmma.store.partial";
    STORE_GENERAL_ALONG_M = "wgmma.store.general_along_m";
    STORE_GENERAL = "wgmma.store.general";
    STORE_DIRECT_SCATTERED = "wgmma.store.direct_scattered";
    STORE_DIRECT_ALONG_M = "wgmma.store.direct_along_m";
    STORE_DIRECT = "wgmma.store.direct";
    STORE_TMA = "wgmma.store.tma";
    STORE_ROWS = "wgmma.store.rows";
    STORE_SCATTERED = "wgmma.store.scattered";
    STORE_COLUMNS = "wgmma.store.columns";
    STORE_COLUMN_ACCESS = "wgmma.store.column_access";
}

/// The accumulators of a warpgroup, as in `multiply_and_promote`.
const MOST_PROMOTED_AT_ONCE: usize = BLOCK * 192;

/// For each element of A: widening it, a scale and a bias, a ReLU, and rounding it.
const PROLOGUE_INSTRUCTIONS: usize = 4;

/// The whole GEMM.
pub fn product(tiling: &Tiling, mode: LoadMode, stages: &Stages, out: StoreMode) -> Cost {
    let step = step(tiling, mode, stages);
    let instructions = tiling.post_op_instructions() + tiling.problem.extras.totals.instructions();
    let stores_ragged = tiling.split.is_none() && tiling.n_tiles() > 1 && has_ragged_output(tiling);
    let output = store(out, tiling) + RAGGED_STORE.times(stores_ragged) + instruction(tiling) * instructions;
    let outputs = tiling.tile.m * stages.mma_n;
    let mut epilogue = TILE.once() + output * if tiling.problem.is_gated { outputs / 2 } else { outputs };
    if tiling.cluster_k > 1 {
        epilogue += CLUSTER_WAIT.once() + CLUSTER_SUM.times(outputs - outputs / tiling.cluster_k);
    }
    // Promoting fp8's short steps takes the issue slots that the other consumer's epilogue would need.
    let takes_turns = stages.schedule == Schedule::PingPong && !tiling.problem.a.dtype.is_fp8();
    let overlaps_epilogue = takes_turns && tiling.tiles() > tiling.resident;
    let unthrottled = tiling.cost(|steps| {
        if overlaps_epilogue {
            Cost::longest([epilogue + step.clone() * (steps / 2.0), PING_PONG_TILE.once() + step * steps])
        } else {
            epilogue * stages.schedule.tiles_in_flight() + step * steps
        }
    });
    MULTICAST_LAUNCH.times(tiling.cluster_m > 1)
        + Cost::overlapped([unthrottled, energy(tiling, stages)], &THROTTLED)
        + ragged_traffic(tiling, stages)
}

fn is_ragged(elements: usize, dtype: DType) -> bool {
    !(elements * dtype.size()).is_multiple_of(ROW_BYTES)
}

fn has_ragged_output(tiling: &Tiling) -> bool {
    let Correlation { gemm_n, out, .. } = tiling.problem;
    is_ragged(gemm_n, out.dtype) || (tiling.n_tiles() > 1 && is_ragged(tiling.tile.n, out.dtype))
}

fn ragged_traffic(tiling: &Tiling, stages: &Stages) -> Cost {
    let Correlation { a, out, channels, .. } = tiling.problem;
    let cuts_input = a.is_fastest(1) && channels * a.dtype.size() > ROW_BYTES && is_ragged(channels, a.dtype);
    let cuts_output = stages.schedule == Schedule::PingPong && !tiling.is_out_m_major() && has_ragged_output(tiling);
    (RAGGED_INPUT_BYTE.times(a.bytes()) * cuts_input + RAGGED_OUTPUT_BYTE.times(out.bytes()) * cuts_output)
        * !tiling.is_cached()
}

/// The K of one step's instructions, as if they took 16-bit values, times the tile's rows.
fn row_steps(tiling: &Tiling, stages: &Stages) -> usize {
    let products_of_parts = stages.parts * (stages.parts + 1) / 2;
    tiling.tile.m * tiling.tile.k * tiling.problem.a.dtype.size() / 2 * products_of_parts
}

/// The rows of A and of B that a block loads in one step.
fn loaded_rows(tiling: &Tiling, stages: &Stages) -> [f64; 2] {
    [stages.a_rows as f64 / stages.steps_per_a_load as f64, (stages.b_rows / tiling.cluster_m) as f64]
}

/// The time in which the GPU may spend the energy of all steps.
fn energy(tiling: &Tiling, stages: &Stages) -> Cost {
    let row_steps = row_steps(tiling, stages);
    let of_step = PRODUCT_ENERGY.times(row_steps * stages.mma_n)
        + READ_ENERGY.times(row_steps * (BLOCK + stages.mma_n))
        + ROW_ENERGY.times(loaded_rows(tiling, stages).iter().sum::<f64>());
    let skipped = if tiling.skips_padding { tiling.share_in_padding() } else { 0.0 };
    let steps = (tiling.tiles() / tiling.problem.phase_count()) as f64 * tiling.steps() as f64 * (1.0 - skipped);
    of_step * (steps / tiling.resident as f64)
}

/// One of the consumers' instructions, for one element.
fn instruction(tiling: &Tiling) -> Cost {
    POST_OP_INSTRUCTION.once() + POST_OP_LATENCY.times(1.0 / consumer_warpgroups(tiling.tile) as f64)
}

/// One step along K.
fn step(tiling: &Tiling, mode: LoadMode, stages: &Stages) -> Cost {
    let problem = &tiling.problem;
    let Tile { m, n, k } = tiling.tile;
    let Stages { parts, mma_n, a_rows, b_rows, steps_per_a_load, loads_whole_b, .. } = *stages;
    let row_steps = row_steps(tiling, stages);
    let mut multiplying =
        Cost::longest([PRODUCT.times(row_steps * mma_n), SHARED_READ.times(row_steps * (BLOCK + mma_n))]);

    if parts > 1 || problem.a.dtype.is_fp8() {
        let is_in_halves = m * mma_n > MOST_PROMOTED_AT_ONCE * consumer_warpgroups(tiling.tile);
        multiplying += PROMOTION.times(m * mma_n) * (stages.schedule == Schedule::PingPong);
        multiplying += PROMOTION_IN_HALVES.times(m * mma_n) * is_in_halves;
    }

    if problem.extras.has_prologue() {
        let activation = instructions_of(PostOp::Activation(problem.extras.prologue.activation));
        let consumers_at_work = if stages.schedule == Schedule::PingPong { 0.5 } else { 1.0 };
        multiplying +=
            instruction(tiling) * ((m * k * (PROLOGUE_INSTRUCTIONS + activation)) as f64 / consumers_at_work);
    }

    let sharing_tiles = if tiling.tiles() > 2 * tiling.resident { problem.gemm_n.div_ceil(n) } else { 1 };
    let outside =
        if loads_whole_b || problem.is_gated { 0 } else { problem.gemm_n.next_multiple_of(mma_n) - problem.gemm_n };
    let [of_a, of_b] = loaded_rows(tiling, stages);
    let mut loading = A_ROW.times(of_a)
        + B_ROW.times(of_b)
        + B_ROW_OUTSIDE.times(parts * outside / sharing_tiles)
        + RAGGED_ROW.times(of_a) * is_ragged(problem.channels, problem.a.dtype);

    // The blocks that are at work share the bandwidth of L2.
    let share_at_work = tiling.blocks(1).min(tiling.resident) as f64 / tiling.resident as f64;
    let row = L2_ROW.once() + GRADIENT_ROW.times(problem.kind == Kind::Weights && !tiling.is_cached());
    let from_l2 = row * ((of_a + of_b) * share_at_work);

    let load_latency = if tiling.is_cached() { &LOAD_LATENCY } else { &UNCACHED_LATENCY };
    let mut latency = load_latency.times(1.0 / (stages.count - 1) as f64);
    if mode.is_transposed() {
        let stages_per_step = 1.0 / (mode.run() * steps_per_a_load) as f64;
        latency = Cost::longest([
            latency,
            TRANSPOSE_LATENCY.times(stages_per_step / stages_being_transposed(tiling.tile) as f64),
        ]);
        multiplying += TRANSPOSE_ACCESS.times((a_rows * k) as f64 * stages_per_step);
    }
    if mode.is_copied() {
        let copied_rows = a_rows + if mode.tma_loads_b(problem) { 0 } else { b_rows };
        loading += COPY_LOAD.times(copied_rows / mode.run());
        multiplying += COPY_ISSUE.times(copied_rows / mode.run());
    }
    let loading = Cost::longest([loading, from_l2, latency, STEP_LATENCY.once()]);
    Cost::overlapped([multiplying, loading], &EXPOSED)
        + STEP.once()
        + MULTICAST_STEP.times(tiling.cluster_m > 1)
        + CLUSTER_STEP.times(tiling.cluster_k > 1)
}

/// Storing one output.
pub fn store(mode: StoreMode, tiling: &Tiling) -> Cost {
    let along_m = tiling.is_out_m_major();
    let scattered = is_scattered(&tiling.problem);
    match mode {
        StoreMode::General if tiling.split.is_some() => STORE_PARTIAL.once(),
        StoreMode::General if along_m => STORE_GENERAL_ALONG_M.once(),
        StoreMode::General => STORE_GENERAL.once(),
        StoreMode::Direct if along_m && scattered => STORE_DIRECT_SCATTERED.once(),
        StoreMode::Direct if along_m => STORE_DIRECT_ALONG_M.once(),
        StoreMode::Direct => STORE_DIRECT.once(),
        StoreMode::Tma(_) => STORE_TMA.once(),
        StoreMode::Rows(LONGEST_RUN..) => STORE_ROWS.once(),
        StoreMode::Rows(run) => STORE_ROWS.once() + STORE_COLUMN_ACCESS.times(1.0 / run as f64),
        // Each element lies alone between those of the other phases.
        StoreMode::Columns(_) if scattered => STORE_SCATTERED.times(tiling.problem.axes[2].phases.min(8)),
        StoreMode::Columns(run) => STORE_COLUMNS.once() + STORE_COLUMN_ACCESS.times(1.0 / run as f64),
    }
}
