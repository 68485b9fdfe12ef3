//! How the implicit GEMM's kernel spends its shared memory and registers; see `sm90_stages.cuh`.

use oxidnn_core::gpu::{GpuInfo, Kernel};

use super::BLOCK;
use super::maps::{Source, takes_transposed};
use super::output::{WayOut, math_warpgroups};
use crate::conv::correlation::Kind;
use crate::conv::gpu::igemm::{Tile, Tiling};

const MOST_STAGES: usize = 8;
const BARRIER_BYTES: usize = 256;
/// What shared memory does not take is L1, where the lines that threads load wait.
const FETCHING_L1_BYTES: usize = 32 << 10;

/// One configuration's use of an SM.
pub struct Stages {
    pub warpgroups: usize,
    pub teams: usize,
    pub parts: usize,
    /// The columns of a tile that are computed.
    pub width: usize,
    /// The rows of 128 bytes in one stage of each operand.
    pub source_rows: usize,
    pub factor_rows: usize,
    /// The steps that one load of the source serves.
    pub steps_per_source: usize,
    /// Whether the factor is loaded in whole blocks, whatever the width.
    pub in_blocks: bool,
    pub count: usize,
    source_count: usize,
    fetch_registers: usize,
    bytes: usize,
}

/// How many stages are being fetched at once.
pub fn crews(tile: Tile) -> usize {
    4 * BLOCK / tile.rows
}

/// For a fetching thread, unless that would leave too few to hold `sums`.
fn fetch_registers(tile: Tile, mode: Source, sums: usize) -> Option<usize> {
    let chunks = tile.step / 8;
    let threads = tile.rows / 2;
    let halo_lanes = mode.halo() / mode.run();
    let halo_chunks = (chunks * halo_lanes).div_ceil(threads);
    let registers = 8 * (chunks + halo_chunks) + 32;
    (halo_lanes <= threads && registers <= if sums > 96 { 104 } else { 128 }).then_some(registers)
}

impl Stages {
    pub fn new(tiling: &Tiling, mode: Source, teams: usize, parts: usize, gpu: &GpuInfo) -> Option<Self> {
        let of = &tiling.of;
        let tile @ Tile { rows, columns, .. } = tiling.tile;
        let width = [16, 32, 96].into_iter().find(|width| (of.columns..columns).contains(width)).unwrap_or(columns);
        let in_blocks = of.kind == Kind::Weights || (of.kind == Kind::Data && takes_transposed(of));
        let source_rows = parts * (rows + mode.halo());
        let factor_rows = parts * if in_blocks { columns } else { width };
        let steps_per_source = if mode.halo() > 0 { of.axes[2].taps } else { 1 };

        let warpgroups = 1 + math_warpgroups(tile) + usize::from(mode.is_fetched());
        let through_registers = !takes_transposed(of) && (of.kind == Kind::Weights) != (mode == Source::Planes);
        // Four warpgroups leave no registers for a fifth, or for a source beside the widest sums.
        if warpgroups > 4 || (warpgroups == 4 && through_registers && width > 2 * BLOCK) {
            return None;
        }
        let mut fetched_stages = None;
        let mut registers = 0;
        if mode.is_fetched() {
            let short_steps = steps_per_source == 1 && rows <= 2 * BLOCK && columns <= 2 * BLOCK;
            fetched_stages = Some(if short_steps { 4 } else { crews(tile).max(2) });
            registers = fetch_registers(tile, mode, rows * width * teams / 256)?;
        }
        let source_count = |count: usize| fetched_stages.unwrap_or(1 + (count - 1).div_ceil(steps_per_source));
        let fixed_bytes = WayOut::shared_bytes(tiling, teams) + BARRIER_BYTES;
        let bytes = |count| (source_count(count) * source_rows + count * factor_rows) * 128 + fixed_bytes;
        let most = |room| (2..=MOST_STAGES).rfind(|&count| bytes(count) <= room);
        let beside_l1 = most(gpu.shared_bytes - FETCHING_L1_BYTES);
        let count = match mode {
            Source::Fetched { .. } => beside_l1?,
            Source::Copied { .. } => beside_l1.filter(|&count| count > 2).or(most(gpu.shared_bytes))?,
            _ => most(gpu.shared_bytes)?,
        };
        Some(Self {
            warpgroups,
            teams,
            parts,
            width,
            source_rows,
            factor_rows,
            steps_per_source,
            in_blocks,
            count,
            source_count: source_count(count),
            fetch_registers: registers,
            bytes: bytes(count),
        })
    }

    pub fn configure(&self, kernel: Kernel) -> Kernel {
        kernel
            .number("PARTS", self.parts)
            .number("STAGES", self.count)
            .number("SOURCE_STAGES", self.source_count)
            .number("FETCH_REGISTERS", self.fetch_registers)
            .shared_memory(self.bytes)
    }
}
