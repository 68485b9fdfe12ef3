//! The sizes of what the `wgmma` kernels keep in shared memory beside their stages.

use super::store::STRIP_M;
use super::warpgroups::{Schedule, WARPGROUP_WARPS, consumer_warpgroups};
use super::{BLOCK, ROW_BYTES};
use crate::conv::gpu::igemm::Tiling;

/// The room for the pipeline's barriers.
pub const BARRIER_BYTES: usize = 384;
/// What the system takes of an SM's shared memory for each block.
pub const RESERVED_BYTES: usize = 1024;

/// The size of `EpilogueStorage` in `sm90_store.cuh`.
pub fn epilogue_bytes(tiling: &Tiling, schedule: Schedule) -> usize {
    /// A strip of accumulators, whose rows are padded against bank conflicts.
    const STAGED_STRIP_BYTES: usize = STRIP_M * (BLOCK + 4) * size_of::<f32>();
    const ROUNDED_STRIP_BYTES: usize = STRIP_M * ROW_BYTES;
    /// A column's multiplier and offset.
    const COEFFICIENT_BYTES: usize = 2 * size_of::<f32>();

    if tiling.split.is_some() {
        return STAGED_STRIP_BYTES;
    }
    let warps = WARPGROUP_WARPS * consumer_warpgroups(tiling.tile);
    let (coefficients, _) = tiling.problem.epilogue.split_coefficients();
    // An array cannot be empty, so without coefficients each of up to two tiles keeps one pair of columns.
    let in_tile = if tiling.problem.is_gated { 2 * tiling.tile.n } else { tiling.tile.n };
    let columns = if coefficients.is_empty() { 4 } else { schedule.tiles_in_flight() * in_tile };
    let double_buffered = 2 * warps * ROUNDED_STRIP_BYTES + columns * COEFFICIENT_BYTES;
    (warps * STAGED_STRIP_BYTES).max(double_buffered)
}
