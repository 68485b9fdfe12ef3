//! The counts that all implicit GEMMs share: launches, waves, memory traffic and the split-K reduction.

use oxidnn_core::cost::{Cost, DRAM_BYTE};
use oxidnn_core::prices;
use oxidnn_ops::engines::activation::Mode;

use super::tiling::{PHASES_IN_LAUNCH, SplitK, Tile, Tiling};
use crate::conv::correlation::Kind;
use crate::post_ops::PostOp;

prices! {
    /// One launch of a main kernel, until its pipeline is full.
    LAUNCH = "igemm.launch";
    /// The SMs' work and the memory's never overlap perfectly, which also breaks ties between memory-bound tilings.
    EXPOSED = "igemm.exposed";
    /// A byte of a problem that stays in L2.
    CACHED_BYTE = "igemm.cached_byte";
    /// A byte that stream-K loads. Blocks that start anywhere in a tile read the same data at different times, and so
    /// often miss L2. That is more likely in a weight gradient.
    STAGGERED_BYTE = "igemm.staggered_byte";
    STAGGERED_GRADIENT_BYTE = "igemm.staggered_gradient_byte";
    /// The kernel that adds split-K's partial sums, and each byte of those.
    REDUCE_LAUNCH = "igemm.combine.launch";
    REDUCE_BYTE = "igemm.combine.byte";
}

/// About what a post-op takes for one element, unless it is a residual or a ReLU, which the prices of stores include.
pub fn instructions_of(op: PostOp) -> usize {
    match (op, op.mode()) {
        (PostOp::Residual | PostOp::Activation(Mode::Identity | Mode::Relu), _) => 0,
        (PostOp::Save | PostOp::ActivationGradient(Mode::Relu), _) => 4,
        (_, None | Some(Mode::Abs | Mode::ClippedRelu | Mode::LeakyRelu | Mode::Clamp | Mode::HardSwish)) => 3,
        (PostOp::Activation(Mode::Sigmoid | Mode::Silu | Mode::GeluTanh), _) => 10,
        _ => 20,
    }
}

impl Tiling {
    /// The cost of the whole GEMM. `work_tile` gives what a resident block spends on a number of steps of one tile.
    pub fn cost(&self, work_tile: impl FnOnce(f64) -> Cost) -> Cost {
        let phases = self.problem.phase_count();
        let busy = match self.split {
            Some(split) => {
                let SplitK { steps_per_tile, steps_per_block } = split;
                let tiles_touched = if split.is_stream_k() { 1 + steps_per_block.div_ceil(steps_per_tile) } else { 1 };
                let waves = self.blocks(1).div_ceil(self.resident);
                work_tile(steps_per_block as f64 / tiles_touched as f64) * (waves * tiles_touched)
            }
            None => {
                let waves = self.tiles().div_ceil(self.resident);
                // In a single wave, the tiles that skip nothing decide.
                let skipped =
                    if self.skips_padding { self.share_in_padding() * (1.0 - 1.0 / waves as f64) } else { 0.0 };
                work_tile(self.steps().div_ceil(self.cluster_k) as f64 / phases as f64 * (1.0 - skipped)) * waves
            }
        };
        LAUNCH.times(phases.div_ceil(PHASES_IN_LAUNCH))
            + Cost::overlapped([busy, self.traffic()], &EXPOSED)
            + REDUCE_LAUNCH.times(self.split.is_some())
            + REDUCE_BYTE.times(self.workspace())
    }

    /// About what an output takes beyond a scale, a bias, a residual and a ReLU.
    pub fn post_op_instructions(&self) -> usize {
        let (_, others) = self.problem.epilogue.split_coefficients();
        if self.split.is_some() { 0 } else { others.iter().map(|&(op, _)| instructions_of(op)).sum() }
    }

    /// Whether the tensors stay in L2.
    pub fn is_cached(&self) -> bool {
        self.problem.bytes() < self.l2_bytes as f64 / 2.0
    }

    /// The traffic to and from device memory.
    fn traffic(&self) -> Cost {
        let problem = &self.problem;
        let bytes = problem.bytes();
        if self.is_cached() {
            return CACHED_BYTE.times(bytes);
        }
        if !self.split.is_some_and(SplitK::is_stream_k) {
            return DRAM_BYTE.times(bytes);
        }
        let Tile { m, n, k } = self.tile;
        let loaded_by_tile = self.steps() * (m + n) * k * problem.a.dtype.size();
        let price = if problem.kind == Kind::Weights { &STAGGERED_GRADIENT_BYTE } else { &STAGGERED_BYTE };
        Cost::longest([DRAM_BYTE.times(bytes), price.times(self.tiles() as f64 * loaded_by_tile as f64)])
    }
}
