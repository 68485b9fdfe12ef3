//! Warp specialisation in the `wgmma` kernel: how many warpgroups have each role, and the registers that they need.

use super::BLOCK;
use super::load::LoadMode;
use crate::conv::gpu::igemm::Tile;

pub const WARPGROUP_THREADS: usize = 128;
pub const WARPGROUP_WARPS: usize = 4;
/// A fifth warpgroup would leave too few registers for the accumulators.
pub const MOST_WARPGROUPS: usize = 4;

/// How the consumer warpgroups share the tiles.
#[derive(Clone, Copy, PartialEq)]
pub enum Schedule {
    /// They all work on each tile, which loads the fewest bytes for a product.
    Cooperative,
    /// Two of them take alternate tiles, so that one's epilogue hides behind the other's main loop.
    PingPong,
}

impl Schedule {
    /// How many tiles a block has accumulators for at once.
    pub fn tiles_in_flight(self) -> usize {
        match self {
            Self::Cooperative => 1,
            Self::PingPong => 2,
        }
    }
}

/// Each consumer warpgroup takes whole blocks of a tile's rows.
pub fn consumer_warpgroups(tile: Tile) -> usize {
    if tile.m == 3 * BLOCK { 3 } else { 2 }
}

/// One warpgroup issues TMA's loads or copies planes. Transposing takes another.
pub fn producer_warpgroups(mode: LoadMode) -> usize {
    if mode.is_transposed() { 2 } else { 1 }
}

/// How many stages the transposing warps fill at once. Each warp takes one block of a stage's rows.
pub fn stages_being_transposed(tile: Tile) -> usize {
    WARPGROUP_WARPS * BLOCK / tile.m
}

/// The registers of a transposing thread, or `None` if that would leave the consumers too few for their accumulators.
pub fn transposer_registers(tile: Tile, mode: LoadMode, mma_n: usize, schedule: Schedule) -> Option<usize> {
    const CHUNK_CHANNELS: usize = 8;
    const ADDRESS_REGISTERS: usize = 32;
    let chunks = tile.k / CHUNK_CHANNELS;
    let threads_in_stage = tile.m / 2;
    let halo_lanes = mode.halo() / mode.run();
    let halo_chunks = (chunks * halo_lanes).div_ceil(threads_in_stage);
    let registers = CHUNK_CHANNELS * (chunks + halo_chunks) + ADDRESS_REGISTERS;

    let accumulators = tile.m * mma_n * schedule.tiles_in_flight() / (2 * WARPGROUP_THREADS);
    let available = if accumulators > 96 { 104 } else { 128 };
    (halo_lanes <= threads_in_stage && registers <= available).then_some(registers)
}
