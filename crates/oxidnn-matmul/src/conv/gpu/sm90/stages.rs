//! The pipeline of one configuration of the `wgmma` kernel: how many stages fit, and their size. See `sm90_stages.cuh`.

use oxidnn_core::gpu::{GpuInfo, Kernel};

use super::load::{LoadMode, wgmma_can_transpose};
use super::shared_memory::{BARRIER_BYTES, epilogue_bytes};
use super::warpgroups::{self, MOST_WARPGROUPS, Schedule};
use super::{BLOCK, ROW_BYTES};
use crate::conv::correlation::Kind;
use crate::conv::gpu::igemm::Tiling;

const MOST_STAGES: usize = 8;
const MOST_TRANSPOSED_STAGES: usize = 4;
/// What shared memory does not take is L1, where the cache lines that producer warps load must wait.
const PRODUCER_L1_BYTES: usize = 32 << 10;
/// The instructions that are worth using where N is narrower than the tile.
const NARROW_MMA_N: [usize; 4] = [16, 32, 96, 160];

/// One configuration's use of an SM.
#[derive(Clone)]
pub struct Stages {
    pub warpgroups: usize,
    pub schedule: Schedule,
    pub parts: usize,
    /// The columns of a tile that are computed.
    pub mma_n: usize,
    /// The rows of shared memory in one stage of each operand.
    pub a_rows: usize,
    pub b_rows: usize,
    /// With a halo, one load of A serves several steps.
    pub steps_per_a_load: usize,
    /// Whether B is loaded in whole blocks, whatever `mma_n` is.
    pub loads_whole_b: bool,
    pub count: usize,
    a_count: usize,
    transposer_registers: usize,
    bytes: usize,
}

impl Stages {
    /// Returns `None` if the configuration does not fit in an SM.
    pub fn new(tiling: &Tiling, mode: LoadMode, schedule: Schedule, parts: usize, gpu: &GpuInfo) -> Option<Self> {
        let problem = &tiling.problem;
        let tile = tiling.tile;
        let is_weights = problem.kind == Kind::Weights;
        let narrow_n = NARROW_MMA_N.into_iter().find(|n| (problem.gemm_n..tile.n).contains(n));
        let mma_n = if problem.is_gated { 2 * tile.n } else { narrow_n.unwrap_or(tile.n) };
        let loads_whole_b = is_weights || (problem.kind == Kind::Data && wgmma_can_transpose(problem));
        let a_rows = parts * (tile.m + mode.halo());
        let b_rows = parts * if loads_whole_b { tile.n.next_multiple_of(BLOCK) } else { mma_n };
        let steps_per_a_load = if mode.halo() > 0 { problem.axes[2].taps } else { 1 };

        let warpgroups = warpgroups::producer_warpgroups(mode) + warpgroups::consumer_warpgroups(tile);
        let is_a_m_major = is_weights != (mode == LoadMode::Planes);
        let a_in_registers = (is_a_m_major && !wgmma_can_transpose(problem)) || problem.extras.has_prologue();
        // A full block has no registers left for A beside the widest accumulators.
        if warpgroups > MOST_WARPGROUPS || (warpgroups == MOST_WARPGROUPS && a_in_registers && mma_n > 2 * BLOCK) {
            return None;
        }

        // Only TMA loads part of a block of B, and only its producer leaves the registers for the most accumulators.
        let has_most_accumulators = tile.m * mma_n * schedule.tiles_in_flight() > 4 * BLOCK * 2 * BLOCK;
        if (mode.is_copied() && !tile.n.is_multiple_of(BLOCK)) || (mode.is_transposed() && has_most_accumulators) {
            return None;
        }

        let mut transposed_stages = None;
        let mut transposer_registers = 0;
        if mode.is_transposed() {
            let has_short_steps = steps_per_a_load == 1 && tile.m <= 2 * BLOCK && tile.n <= 2 * BLOCK;
            let fewest = warpgroups::stages_being_transposed(tile).max(2);
            transposed_stages = Some(if has_short_steps { MOST_TRANSPOSED_STAGES } else { fewest });
            transposer_registers = warpgroups::transposer_registers(tile, mode, mma_n, schedule)?;
        }

        let a_count = |count: usize| transposed_stages.unwrap_or(1 + (count - 1).div_ceil(steps_per_a_load));
        let fixed_bytes = epilogue_bytes(tiling, schedule) + problem.extras.shared_bytes(tiling) + BARRIER_BYTES;
        let bytes = |count| (a_count(count) * a_rows + count * b_rows) * ROW_BYTES + fixed_bytes;
        let most_within = |room| (2..=MOST_STAGES).rfind(|&count| bytes(count) <= room);
        let count = match (mode, most_within(gpu.shared_bytes - PRODUCER_L1_BYTES)) {
            (LoadMode::Transposed { .. }, beside_l1) => beside_l1?,
            (LoadMode::Copied { .. }, Some(beside_l1)) if beside_l1 > 2 => beside_l1,
            _ => most_within(gpu.shared_bytes)?,
        };
        // A cluster's sums land in the stages. A block gets those of at most this many rows from each of the others.
        let collected_rows = tile.m.next_multiple_of(2 * BLOCK) / tiling.cluster_k;
        if bytes(count) - fixed_bytes < (tiling.cluster_k - 1) * collected_rows * mma_n * size_of::<f32>() {
            return None;
        }
        Some(Self {
            warpgroups,
            schedule,
            parts,
            mma_n,
            a_rows,
            b_rows,
            steps_per_a_load,
            loads_whole_b,
            count,
            a_count: a_count(count),
            transposer_registers,
            bytes: bytes(count),
        })
    }

    pub fn configure(&self, kernel: Kernel) -> Kernel {
        kernel
            .number("PARTS", self.parts)
            .number("STAGES", self.count)
            .number("A_STAGES", self.a_count)
            .number("TRANSPOSER_REGISTERS", self.transposer_registers)
            .shared_memory(self.bytes)
    }
}
