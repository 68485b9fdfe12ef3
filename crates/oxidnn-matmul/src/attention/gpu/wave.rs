//! The solver for matrix cores: mma.sync, WMMA and MFMA.

use oxidnn_core::gpu::{Feature, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Decline, Solutions, boxed};
use oxidnn_core::{prices, source_file};

use super::launch::{Params, Stage, Step, Steps};
use super::scores::{self, Mask, VECTOR};
use super::{FMA_TILES, portable};
use crate::attention::{Attention, Sizes};
use crate::wave_mma::{Instruction, SIDE};

prices! {
    /// A multiplication and an addition on the matrix cores of one multiprocessor.
    PRODUCT = "attention.wave_product";
    /// The same for the loads of operands, which a wave's own tiles share.
    OPERAND = "attention.wave_operand";
    /// Starting a block and storing its results.
    BLOCK_ENDS = "attention.wave_block";
    /// A multiplication in a last block, whose waits no other block on its multiprocessor hides.
    LONE_PRODUCT = "attention.wave_lone_product";
    /// A byte of a split's partial sums.
    PARTIAL_BYTE = "attention.wave_partial_byte";
}

static BLOCK: SourceFile = source_file!("wave_block.cuh", FMA_TILES, scores::SOURCE);
static PRODUCTS: SourceFile = source_file!("wave_products.cuh", BLOCK);
static SOURCE: SourceFile = source_file!("attention_wave.cu", PRODUCTS);

/// The waves that own different tokens.
const WAVES: usize = 4;
/// A thread's part of a tile of the fallback, which must take few registers.
const FALLBACK_TILE: [usize; 2] = [1, 2];
/// A block that has fewer keys than this spends more on its partial sums than on them.
const FEWEST_KEYS_OF_SPLIT: usize = 128;
const MOST_SPLITS: usize = 64;
/// The static shared memory that HIP's `__syncthreads_or` takes.
const VOTE_BYTES: usize = 256;

/// Two waves on each scheduler hide some of each other's waits.
const FEWEST_WAVES_IN_SM: usize = 8;
/// A tiling whose sums and scores take no more registers than this leaves room for a third block on a multiprocessor.
const FEW_REGISTERS: usize = 96;

/// A wave's tile, in units of 16 tokens, and the waves that share it.
#[derive(Clone, Copy)]
struct Tiling {
    own: usize,
    others: usize,
    slices: usize,
}

/// The best first.
const TILINGS: [Tiling; 7] = {
    const fn tiling(own: usize, others: usize, slices: usize) -> Tiling {
        Tiling { own, others, slices }
    }
    [
        tiling(2, 4, 1),
        tiling(2, 2, 1),
        tiling(1, 4, 1),
        tiling(1, 2, 1),
        tiling(1, 4, 2),
        tiling(1, 2, 2),
        tiling(1, 1, 2),
    ]
};

impl Tiling {
    fn tile(self) -> [usize; 2] {
        [WAVES * SIDE * self.own, SIDE * self.others]
    }

    /// The tiles across a head of q, and across one of v.
    fn head_tiles(self, sizes: &Sizes) -> [usize; 2] {
        [sizes.head_size, sizes.value_size].map(|size| size.div_ceil(SIDE).next_multiple_of(self.slices))
    }

    /// The registers that a lane's sums and scores take.
    fn registers(self, sizes: &Sizes, stage: Stage, gpu: &GpuInfo) -> usize {
        let [head, value] = self.head_tiles(sizes).map(|tiles| tiles / self.slices);
        let tiles = match stage {
            Stage::Forward => value + self.others,
            Stage::KeyGradients => head + value + 2 * self.others,
            _ => head + 2 * self.others,
        };
        self.own * tiles * SIDE * SIDE / gpu.warp
    }

    /// Mirrors `Inputs` and `Outputs` in wave_block.cuh.
    fn shared_bytes(self, sizes: &Sizes, stage: Stage, stages: usize, gpu: &GpuInfo) -> usize {
        let pitch =
            |tiles: usize| if gpu.has(Feature::LoadMatrix) { (tiles | 1) * SIDE } else { tiles * SIDE + VECTOR };
        let [head, value] = self.head_tiles(sizes).map(|tiles| 2 * pitch(tiles));
        let [own, others] = self.tile();
        let second = if stage == Stage::Forward { 1 } else { own };
        let inputs = own * head + second * value + stages * others * (head + value + 8);
        inputs.max(own * value + second * head)
    }
}

struct Planner<'a> {
    problem: &'a Attention,
    gpu: &'a GpuInfo,
    instruction: Instruction,
}

pub fn solve(problem: &Attention, gpu: &GpuInfo) -> Solutions {
    let planner = Planner { problem, gpu, instruction: scores::instruction(problem, gpu)? };
    let mut solutions: Vec<Steps> = Vec::new();
    for (largest, splits) in [([2, 4], 1), ([2, 2], 1), ([1, 4], 1), ([1, 4], planner.splits())] {
        let solution = planner.solution(largest, splits)?;
        if solutions.iter().all(|known| known.config != solution.config) {
            solutions.push(solution);
        }
    }
    boxed(solutions)
}

impl Planner<'_> {
    /// How many blocks should share a unit's keys, so that every multiprocessor gets two.
    fn splits(&self) -> usize {
        let blocks = Stage::Forward.blocks(self.problem, [WAVES * SIDE, SIDE]).max(1);
        let wanted = (2 * self.gpu.sms / blocks).min(self.problem.sizes.keys / FEWEST_KEYS_OF_SPLIT);
        if self.problem.is_backward() { 1 } else { wanted.clamp(1, MOST_SPLITS) }
    }

    fn is_plain(&self) -> bool {
        scores::is_plain(self.problem) && self.problem.tensor("mask").is_none()
    }

    /// The blocks that a multiprocessor holds at once.
    fn resident(&self, stage: Stage, (tiling, stages): (Tiling, usize)) -> usize {
        let Self { problem, gpu, .. } = *self;
        let is_small = tiling.registers(&problem.sizes, stage, gpu) <= FEW_REGISTERS && tiling.slices == 1;
        let by_registers = if is_small && self.is_plain() && gpu.has(Feature::LoadMatrix) { 3 } else { 2 };
        let by_memory = gpu.shared_bytes / (tiling.shared_bytes(&problem.sizes, stage, stages, gpu) + VOTE_BYTES);
        by_memory.min(by_registers / tiling.slices)
    }

    /// The best tiling that neither spills nor overflows shared memory, and its stages.
    fn tiling(&self, stage: Stage, [most_own, most_others]: [usize; 2]) -> Result<(Tiling, usize), Decline> {
        let Self { problem, gpu, .. } = *self;
        // Operands, addresses and masks take the rest of a lane's 256 registers. Without ldmatrix, loads take more. A second
        // own tile is worth the last of them, and more other tiles are not.
        let most_registers = |tiling: Tiling| match (gpu.has(Feature::LoadMatrix), self.is_plain()) {
            (true, true) if (tiling.own, tiling.others) == (2, 2) => 192,
            (true, true) => 160,
            (true, false) => 136,
            (false, _) => 128,
        };
        // The addresses of both a bias and a mask for each score leave room for few scores.
        let reads_twice = problem.tensor("bias").is_some() && Mask::of(problem) == Mask::OfPositions;
        let fits = |&(tiling, stages): &(Tiling, usize)| {
            tiling.own <= if self.is_plain() { most_own } else { 1 }
                && tiling.others <= if reads_twice { 2 } else { most_others }
                && tiling.registers(&problem.sizes, stage, gpu) <= most_registers(tiling)
                && self.resident(stage, (tiling, stages)) > 0
        };
        // One stage hides its loads only in the forward pass.
        let most_stages = if gpu.has(Feature::AsyncCopy) { 2 } else { 1 };
        let rank = |&(tiling, stages): &(Tiling, usize)| {
            let waves = WAVES * tiling.slices * self.resident(stage, (tiling, stages));
            let is_exposed = stages < most_stages && stage != Stage::Forward;
            (is_exposed, tiling.slices, most_stages > 1 && waves < FEWEST_WAVES_IN_SM)
        };
        let all = TILINGS.into_iter().flat_map(|tiling| (1..=most_stages).rev().map(move |stages| (tiling, stages)));
        let largest = problem.sizes.head_size.max(problem.sizes.value_size);
        let best = all.filter(fits).min_by_key(rank);
        best.ok_or_else(|| Decline::needs("heads that fit the registers and shared memory", largest))
    }

    fn solution(&self, largest: [usize; 2], splits: usize) -> Result<Steps, Decline> {
        let Self { problem, gpu, .. } = *self;
        let sizes = &problem.sizes;
        // Mirrors `Statistics` in wave_block.cuh, and `Partial` in attention_wave.cu.
        let rows = sizes.queries * sizes.group();
        let floats = match (problem.is_backward(), splits) {
            (true, _) => 2 * rows.next_multiple_of(2),
            (false, 1) => 0,
            (false, _) => rows * splits * (2 + sizes.value_size),
        };
        let workspace = sizes.batch * sizes.key_heads * floats * size_of::<f32>();

        let mut steps = Vec::new();
        let mut names = Vec::new();
        for &stage in Stage::all(problem) {
            if stage == Stage::BiasGradient {
                steps.push(portable::step(problem, gpu, stage));
                continue;
            }
            let (tiling, stages) = self.tiling(stage, largest)?;
            let tile = tiling.tile();
            let products = stage.products(problem, tile, splits, gpu.sms) * tiling.slices as f64;
            let blocks = (stage.blocks(problem, tile) * splits).div_ceil(gpu.sms).max(1);
            let ends_alone = (blocks - 1).is_multiple_of(self.resident(stage, (tiling, stages)));
            let arithmetic = PRODUCT.times(products)
                + OPERAND.times(products / tiling.own as f64)
                + LONE_PRODUCT.times(products / blocks as f64) * ends_alone
                + BLOCK_ENDS.times(blocks);
            let kernel = |combines| self.kernel(stage, (tiling, stages), splits > 1, combines);
            steps.push(Step { stage, kernel: kernel(false), tile, splits, arithmetic });
            names.push(format!("{}x{}", tile[0], tile[1]));
            if splits > 1 {
                let kernel = kernel(true);
                let (_, tile) = portable::fma_tiles(kernel.threads(), FALLBACK_TILE);
                steps.push(Step { stage, kernel, tile, splits: 1, arithmetic: PARTIAL_BYTE.times(workspace) });
                names.push(format!("split{splits}"));
            }
        }

        Ok(Steps { problem: problem.clone(), config: names.join("-"), steps, workspace })
    }

    fn kernel(&self, stage: Stage, (tiling, stages): (Tiling, usize), splits: bool, combines: bool) -> Kernel {
        let Self { problem, gpu, instruction } = *self;
        let entry = match stage {
            _ if combines => "attention_wave_combine",
            Stage::Forward => "attention_wave_forward",
            Stage::KeyGradients => "attention_wave_key_gradients",
            _ => "attention_wave_query_gradient",
        };
        let threads = WAVES * tiling.slices * gpu.warp;
        let (fallback_bytes, _) = portable::fma_tiles(threads, FALLBACK_TILE);
        let own_bytes = if combines { 0 } else { tiling.shared_bytes(&problem.sizes, stage, stages, gpu) };
        // Left to choose, the compiler may spill a few registers to fit one more block.
        let resident = self.resident(stage, (tiling, stages));
        let kernel = Kernel::new::<Params>(&SOURCE, entry, threads)
            .text("ENTRY", entry)
            .shared_memory(own_bytes.max(fallback_bytes))
            .number("BLOCKS_PER_SM", if resident > 2 { resident } else { 1 })
            .number("SLICES", tiling.slices)
            .number("STAGES", stages)
            .flag("SPLITS", splits)
            .flag("COMBINES", combines);
        let kernel = portable::with_fma_tiles(kernel, problem, stage, threads, FALLBACK_TILE);
        scores::configure(kernel, problem, instruction, [tiling.own, tiling.others])
    }
}
