//! The tilings of `attention_sm90.cu`, and which of them fit a problem's heads into registers and shared memory.

use std::ops::RangeInclusive;

use oxidnn_core::gpu::GpuInfo;

use self::Overlap::{PingPong, Serial, Steps};
use crate::attention::gpu::launch::Stage::{self, Forward, KeyGradients, QueryGradient};
use crate::attention::gpu::scores;
use crate::attention::{Attention, MAX_HEAD_SIZE, Sizes};

pub const WARPGROUP_THREADS: usize = 128;
/// The own tokens of a warpgroup.
pub const WARPGROUP_TOKENS: usize = 64;
/// The elements of a head in one row of shared memory.
pub const ROW_ELEMENTS: usize = 64;
const ROW_BYTES: usize = 2 * ROW_ELEMENTS;
const SWIZZLE_BYTES: usize = 8 * ROW_BYTES;
/// The values of N that `wgmma.cuh` has.
const WIDTHS: [usize; 11] = [16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 256];
/// What the system takes of an SM's shared memory for each block.
const RESERVED_BYTES: usize = 1024;
const BARRIER_BYTES: usize = 256;
const STAGING_BYTES: usize = 16 * WARPGROUP_THREADS;
/// The stages of own tokens and of the others, the best first.
const STAGES: [[usize; 2]; 6] = [[2, 4], [2, 3], [2, 2], [1, 4], [1, 3], [1, 2]];

/// What keeps the tensor cores busy while a warpgroup computes its weights.
#[derive(Clone, Copy, PartialEq)]
pub enum Overlap {
    /// Only other warpgroups, as they happen to be ready.
    Serial,
    /// Its own step before, too.
    Steps,
    /// Likewise, and the warpgroups take turns.
    PingPong,
}

pub struct Tiling {
    pub stage: Stage,
    /// The sizes of the summed heads for which it was found to be among the fastest.
    heads: RangeInclusive<usize>,
    /// The consumer warpgroups of a block.
    pub consumers: usize,
    pub blocks_per_sm: usize,
    /// The other tokens of a step.
    pub others: usize,
    pub overlap: Overlap,
    /// The warpgroups that share their own tokens.
    pub slices: usize,
}

/// A block with one warpgroup hides the start and the end of its jobs behind other blocks, which suits short sequences. One
/// with more loads each tile for more tokens.
static TILINGS: [Tiling; 13] = [
    Tiling::new(Forward, 1..=64, [1, 4], 64, Serial),
    Tiling::new(Forward, 1..=64, [2, 1], 128, Steps),
    Tiling::new(Forward, 1..=64, [3, 1], 128, PingPong),
    // This takes a text encoder's 77 tokens in one step.
    Tiling::new(Forward, 1..=64, [3, 1], 80, Steps),
    Tiling::new(Forward, 65..=128, [2, 1], 128, PingPong),
    Tiling::new(Forward, 65..=192, [1, 1], 64, Steps),
    Tiling::new(Forward, 65..=256, [2, 1], 64, PingPong),
    Tiling::new(QueryGradient, 1..=64, [1, 3], 64, Serial),
    Tiling::new(QueryGradient, 1..=64, [3, 1], 64, PingPong),
    Tiling::new(QueryGradient, 65..=128, [2, 1], 128, Serial),
    Tiling::new(KeyGradients, 1..=64, [1, 2], 64, Serial),
    Tiling::new(KeyGradients, 1..=64, [2, 1], 128, Serial),
    Tiling::new(KeyGradients, 65..=128, [2, 1], 64, Serial),
];

/// A problem that fits none of those takes the first of these that it fits.
static LAST_RESORTS: [Tiling; 4] = [
    Tiling::new(Forward, 1..=MAX_HEAD_SIZE, [2, 1], 32, Steps).sliced(),
    Tiling::new(QueryGradient, 1..=192, [2, 1], 64, Serial),
    Tiling::new(QueryGradient, 1..=256, [2, 1], 32, Serial).sliced(),
    Tiling::new(KeyGradients, 1..=256, [2, 1], 32, Serial).sliced(),
];

impl Tiling {
    const fn new(
        stage: Stage,
        heads: RangeInclusive<usize>,
        [consumers, blocks_per_sm]: [usize; 2],
        others: usize,
        overlap: Overlap,
    ) -> Self {
        Self { stage, heads, consumers, blocks_per_sm, others, overlap, slices: 1 }
    }

    const fn sliced(self) -> Self {
        Self { slices: 2, ..self }
    }

    /// The tokens that a job owns, and those that it takes in a step.
    pub fn tile(&self) -> [usize; 2] {
        [self.consumers / self.slices * WARPGROUP_TOKENS, self.others]
    }

    /// The blocks among which the compiler divides an SM's registers. A consumer must start with fewer than it ends with.
    pub fn blocks_for_registers(&self) -> usize {
        if self.consumers == 1 { self.blocks_per_sm.max(2) } else { self.blocks_per_sm }
    }

    /// The registers of a producer's thread and of a consumer's. A block's add up to no more than it starts with.
    pub fn registers(&self) -> [usize; 2] {
        match (self.consumers, self.blocks_for_registers()) {
            (1, 2) => [40, 216],
            (1, 3) => [24, 136],
            (1, _) => [24, 104],
            (2, _) => [40, 232],
            _ => [32, 160],
        }
    }
}

/// A tiling as it fits a problem.
#[derive(Clone, Copy)]
pub struct Layout {
    pub tiling: &'static Tiling,
    /// The N of the instructions that sum a slice of a head of q, and of one of v.
    pub widths: [usize; 2],
    pub own_stages: usize,
    pub stages: usize,
}

impl Layout {
    pub fn all(problem: &Attention, stage: Stage, gpu: &GpuInfo) -> Vec<Self> {
        let fitting = |tilings: &'static [Tiling]| {
            tilings.iter().filter(move |it| it.stage == stage).filter_map(|it| Self::new(problem, it, gpu))
        };
        let usual = Vec::from_iter(fitting(&TILINGS));
        if usual.is_empty() { fitting(&LAST_RESORTS).take(1).collect() } else { usual }
    }

    fn new(problem: &Attention, tiling: &'static Tiling, gpu: &GpuInfo) -> Option<Self> {
        let Sizes { head_size, value_size, .. } = problem.sizes;
        let summed_size = match tiling.stage {
            Forward => value_size,
            QueryGradient => head_size,
            _ => head_size.max(value_size),
        };
        let width = |size: usize| match tiling.slices {
            1 => WIDTHS.into_iter().find(|&width| width >= size),
            slices => Some(size.div_ceil(slices).next_multiple_of(ROW_ELEMENTS)),
        };
        let widths = [width(head_size)?, width(value_size)?];
        let room = (gpu.shared_bytes + RESERVED_BYTES) / tiling.blocks_per_sm - RESERVED_BYTES;
        let layouts = STAGES.map(|[own_stages, stages]| Self { tiling, widths, own_stages, stages });
        let layout = layouts.into_iter().find(|layout| layout.shared_bytes() <= room)?;
        // Addresses and counters take some registers, and what is read or drawn for each score takes more.
        let for_terms = if scores::is_plain(problem) { 0 } else { tiling.others / 2 };
        let other_registers = 24 + for_terms + if problem.settings.dropout { 8 } else { 0 };
        let fits = layout.tile_registers() + other_registers <= tiling.registers()[1];
        (fits && tiling.heads.contains(&summed_size)).then_some(layout)
    }

    /// The registers of a thread that its sums, its scores and its operands take.
    fn tile_registers(&self) -> usize {
        let [head, value] = self.widths;
        let (sums, scores, operands) = match self.tiling.stage {
            Forward => (value, 1, 1),
            QueryGradient => (head, 2, 1),
            _ => (head + value, 2, 2),
        };
        // Unless steps overlap, the operands take the place of the scores.
        let operands = if self.tiling.overlap == Serial { 0 } else { operands * self.tiling.others / 4 };
        (sums + scores * self.tiling.others) / 2 + operands
    }

    /// A warpgroup's multiplications for each of its scores.
    pub fn depth(&self) -> usize {
        let [head, value] = self.widths;
        let slices = self.tiling.slices;
        match self.tiling.stage {
            Forward => slices * head + value,
            QueryGradient => slices * (head + value) + head,
            _ => (slices + 1) * (head + value),
        }
    }

    /// What a head of q takes of shared memory, and what one of v does.
    fn head_bytes(&self) -> [usize; 2] {
        self.widths.map(|width| (width * self.tiling.slices).div_ceil(ROW_ELEMENTS) * ROW_BYTES)
    }

    /// The size of a step's other tokens.
    pub fn stage_bytes(&self) -> usize {
        self.tiling.others * self.head_bytes().iter().sum::<usize>()
    }

    /// Mirrors `Shared` in sm90_block.cuh.
    pub fn shared_bytes(&self) -> usize {
        let Tiling { stage, consumers, .. } = *self.tiling;
        let [head, value] = self.head_bytes();
        let [own, others] = self.tiling.tile();
        let own_bytes = own * if stage == Forward { head } else { head + value };
        let statistics = if stage == KeyGradients { self.stages } else { 1 } * others * 2 * size_of::<f32>();
        let rest = statistics + consumers * STAGING_BYTES + BARRIER_BYTES;
        self.own_stages * own_bytes + self.stages * self.stage_bytes() + rest.next_multiple_of(SWIZZLE_BYTES)
    }
}
