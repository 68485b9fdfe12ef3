//! The ways to spread R and the samples over a GPU for `persistent.cu`, and a model of what a step costs in each.

use oxidnn_core::cost::Cost;
use oxidnn_core::gpu::GpuInfo;
use oxidnn_core::prices;

use crate::rnn::{RnnPass, RnnProblem};

prices! {
    /// Starting a sweep, and loading one of a thread's fragments of R.
    START = "rnn.persistent.launch";
    WEIGHT_FRAGMENT = "rnn.persistent.weight_fragment";
    /// Multiplying one fragment of R by one column of fragments of the state.
    HALF_PRODUCT = "rnn.persistent.half_product";
    FP32_PRODUCT = "rnn.persistent.fp32_product";
    /// A cycle in which shared memory serves a warp.
    SHARED_READ = "rnn.persistent.shared_read";
    /// The least time for a chunk of the state.
    CHUNK_LATENCY = "rnn.persistent.chunk_latency";
    /// Passing the state on within a block, within a cluster or through L2, and each byte or batch of loads of that.
    BLOCK_EXCHANGE = "rnn.persistent.block_exchange";
    CLUSTER_EXCHANGE = "rnn.persistent.cluster_exchange";
    CLUSTER_BYTE = "rnn.persistent.cluster_byte";
    L2_EXCHANGE = "rnn.persistent.l2_exchange";
    L2_BATCH = "rnn.persistent.l2_batch";
    L2_BYTE = "rnn.persistent.l2_byte";
    /// A step's barriers.
    STEP = "rnn.persistent.step";
    /// One cell of a thread, each partial sum that it adds up, and each value that it sends.
    CELL = "rnn.persistent.cell";
    PARTIAL_SUM = "rnn.persistent.partial_sum";
    SENT_VALUE = "rnn.persistent.sent_value";
}

pub const THREADS: usize = 256;
/// The messages in a ring in global memory.
pub const SLOTS: usize = 8;
const WARPS: usize = THREADS / 32;
/// The registers that a thread has for weights, sums, the message and its cells.
const REGISTERS: usize = 216;
/// Sizes of shared memory are rounded up to this, which keeps the number of kernel variants down.
const SHARED_UNIT: usize = 32 << 10;

/// In the order of `exchange.cuh`.
#[derive(Clone, Copy, PartialEq)]
pub enum Exchange {
    Block,
    Cluster,
    L2,
}

/// What is chosen. The fields are settings of `persistent.cu`, which explains them.
#[derive(Clone, Copy)]
pub struct Shape {
    pub exchange: Exchange,
    pub units: usize,
    pub samples: usize,
    pub warps_m: usize,
}

/// What follows from it. The names are the kernel's.
pub struct Placement {
    pub shape: Shape,
    pub blocks: usize,
    pub held: usize,
    pub chunks_in_flight: usize,
    pub shared_bytes: usize,
    pub message_bytes: usize,
    pub groups: usize,
    /// The groups of blocks that the GPU runs at once.
    pub resident_groups: usize,
    pub sweep_cost: Cost,
}

/// Every placement that fits, fastest first by the model.
pub fn placements(problem: &RnnProblem, gpu: &GpuInfo) -> Vec<Placement> {
    let hidden = problem.options.hidden;
    let batch = problem.sequences.batch();
    // Times are not negative, so their bits sort as they do.
    let time = |placement: &Placement| gpu.estimate_us(&placement.sweep_cost).to_bits();
    let mut all = Vec::new();
    let whole = hidden.next_multiple_of(32);
    for units in [8, 16, 32, 48, 64, 128].into_iter().filter(|&units| units < hidden).chain([whole]) {
        let exchanges: &[_] = if units == whole { &[Exchange::Block] } else { &[Exchange::Cluster, Exchange::L2] };
        for samples in [1, 2, 4, 8, 16, 24, 32, 64].into_iter().filter(|&samples| samples < 2 * batch.max(1)) {
            for &exchange in exchanges {
                let shapes = [1, 2, 4, 8].map(|warps_m| Shape { exchange, units, samples, warps_m });
                let fitting = shapes.into_iter().filter_map(|shape| Placement::new(problem, gpu, shape));
                all.extend(fitting.min_by_key(time));
            }
        }
    }
    all.sort_by_cached_key(time);
    all
}

impl Placement {
    fn new(problem: &RnnProblem, gpu: &GpuInfo, shape: Shape) -> Option<Self> {
        let Shape { exchange, units, samples, warps_m } = shape;
        let options = &problem.options;
        let size = problem.dtype.size();
        let warps_k = WARPS / warps_m;
        let (sums, sent) =
            if problem.pass == RnnPass::BackwardData { (1, options.gates()) } else { (options.gates(), 1) };
        let chunk = 64 / size;
        let is_half = size == 2;
        let blocks = (options.hidden.div_ceil(units)..).find(|blocks| (blocks * units).is_multiple_of(chunk))?;
        let chunks = sent * blocks * units / chunk;
        let tiles_m = (sums * units).div_ceil(16 * warps_m);
        let own_chunks = chunks.div_ceil(warps_k);
        let fragments = 2 * tiles_m * own_chunks;
        let cells = (units * samples).div_ceil(THREADS);
        let tiles_n = if is_half { samples.div_ceil(8) } else { samples };

        let most_loads = if exchange == Exchange::L2 { 16 } else { 4 };
        let batches = own_chunks.div_ceil((most_loads / tiles_n).max(1));
        let chunks_in_flight = own_chunks.div_ceil(batches);
        let busy =
            (tiles_m * tiles_n).max(4) * if is_half { 4 } else { 2 } + 4 * chunks_in_flight * tiles_n + 14 * cells;
        let held = fragments.min(REGISTERS.checked_sub(busy)? / 4);

        let message_bytes = chunks * samples * 64;
        let mailbox = [1, 2, 0][exchange as usize] * message_bytes + 16;
        let partial = warps_k * samples * (16 * tiles_m * warps_m + 4) * size_of::<f32>();
        let shared_bytes = mailbox + partial + (fragments - held).max(1) * THREADS * 16;

        let resident_groups = match exchange {
            Exchange::Block => gpu.sms / blocks,
            Exchange::Cluster => gpu.resident_clusters(blocks),
            Exchange::L2 => gpu.cooperative_blocks() / blocks,
        };
        if resident_groups == 0 || held == 0 || cells > 4 || tiles_n > 16 || shared_bytes > gpu.shared_bytes {
            return None;
        }

        let groups = options.directions * problem.sequences.batch().div_ceil(samples);
        let product = if is_half { &HALF_PRODUCT } else { &FP32_PRODUCT };
        let multiplying = Cost::longest([
            product.times(fragments * tiles_n),
            SHARED_READ.times(WARPS * 4 * (fragments - held)),
            CHUNK_LATENCY.times(own_chunks),
        ]);
        let reads_of_chunk = if is_half { samples.clamp(2, 8) / 2 } else { 1 };
        let reading = SHARED_READ.times(WARPS * own_chunks * tiles_n * reads_of_chunk);
        let exchanging = match exchange {
            Exchange::Block => BLOCK_EXCHANGE.once() + reading,
            Exchange::Cluster => CLUSTER_EXCHANGE.once() + CLUSTER_BYTE.times(message_bytes) + reading,
            Exchange::L2 => {
                L2_EXCHANGE.once() + L2_BATCH.times(batches) + L2_BYTE.times(message_bytes * warps_m * size / 2)
            }
        };
        let cell = CELL.once() + PARTIAL_SUM.times(sums * warps_k) + SENT_VALUE.times(sent);
        let step = STEP.once() + exchanging + multiplying + cell * cells;
        let sweep = START.once() + WEIGHT_FRAGMENT.times(fragments) + step * (problem.sequences.steps() + 1);
        let sweep_cost = sweep * groups.div_ceil(resident_groups);
        let shared_bytes = shared_bytes.next_multiple_of(SHARED_UNIT).min(gpu.shared_bytes);
        Some(Self {
            shape,
            blocks,
            held,
            chunks_in_flight,
            shared_bytes,
            message_bytes,
            groups,
            resident_groups,
            sweep_cost,
        })
    }
}
