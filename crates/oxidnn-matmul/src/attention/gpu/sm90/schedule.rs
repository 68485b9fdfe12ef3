//! How a stage is cut into jobs, and how persistent blocks share those. `Job` in `sm90_block.cuh` follows it.

use oxidnn_core::gpu::{Divisor, GpuInfo};
use oxidnn_core::plan::Decline;

use super::tiling::{Tiling, WARPGROUP_TOKENS};
use crate::attention::gpu::launch::Stage;
use crate::attention::gpu::scores::Mask;
use crate::attention::{Attention, Sizes};

/// Twice as many still fit an int32.
const MOST_JOBS: usize = 1 << 30;

/// The end of `Sm90Params` in sm90_block.cuh.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Schedule {
    group: Divisor,
    units_in_sample: Divisor,
    jobs_in_unit: Divisor,
    jobs: u32,
    pairs_jobs: u32,
}

pub struct Jobs {
    pub schedule: Schedule,
    pub blocks: usize,
    /// The heads of q whose queries a job's rows take in turn. It is a power of 2.
    pub packed_heads: usize,
    /// The mean number of a job's steps, if every sample has its full length.
    pub steps: f64,
}

impl Jobs {
    pub fn new(problem: &Attention, tiling: &Tiling, gpu: &GpuInfo) -> Result<Self, Decline> {
        let sizes @ Sizes { batch, heads, key_heads, queries, keys, .. } = problem.sizes;
        let [own, others] = tiling.tile();
        // With few queries, heads that share a head of k fill a job's rows together.
        let packs = tiling.stage == Stage::Forward && queries < own;
        let packed_heads = if packs { WARPGROUP_TOKENS.min(1 << sizes.group().max(1).trailing_zeros()) } else { 1 };
        let (units_in_sample, own_tokens, other_tokens, sweeps) = match tiling.stage {
            Stage::KeyGradients => (key_heads, keys, queries, sizes.group()),
            _ => (heads / packed_heads, queries * packed_heads, keys, 1),
        };
        let jobs_in_unit = own_tokens.div_ceil(own);
        let jobs = batch * units_in_sample * jobs_in_unit;
        Decline::unless_at_most("the number of tiles", jobs, MOST_JOBS)?;

        let all_positions: f64 = sizes.scores().iter().map(|&length| length as f64).product();
        let visible_share = problem.positions() / all_positions.max(1.0);
        let has_window = problem.settings.left.is_some() || problem.settings.right.is_some();
        let has_padded_jobs = tiling.stage == Stage::KeyGradients && Mask::of(problem) == Mask::OfKeys;
        let most_blocks = gpu.sms * tiling.blocks_per_sm;
        let jobs_differ = has_window || has_padded_jobs || problem.has_lengths();
        let pairs_jobs = jobs_differ && jobs_in_unit > 1 && jobs > most_blocks;

        // A job takes what any of its tokens sees, in whole tiles.
        let overhang = (own + if own.is_multiple_of(others) { 0 } else { others }) / 2;
        let seen = visible_share * other_tokens as f64 + overhang as f64;
        let all_tiles = other_tokens.div_ceil(others) as f64;
        let tiles = if has_window { all_tiles.min(seen / others as f64) } else { all_tiles };
        let schedule = Schedule {
            group: sizes.group().into(),
            units_in_sample: units_in_sample.into(),
            jobs_in_unit: jobs_in_unit.into(),
            jobs: jobs as u32,
            pairs_jobs: pairs_jobs.into(),
        };
        let blocks = jobs.div_ceil(1 << schedule.pairs_jobs).min(most_blocks);
        Ok(Self { schedule, blocks, packed_heads, steps: tiles * sweeps as f64 })
    }

    /// The jobs of the busiest of these blocks or multiprocessors.
    pub fn most_of_one(&self, workers: usize) -> usize {
        let run = 1 << self.schedule.pairs_jobs;
        run * (self.schedule.jobs as usize).div_ceil(run * workers.max(1))
    }
}
