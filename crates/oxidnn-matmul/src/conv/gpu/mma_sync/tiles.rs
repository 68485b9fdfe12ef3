//! The tiles of a block, and what each takes of a multiprocessor.

use oxidnn_core::gpu::{Feature, GpuInfo, Kernel};

use super::halo::Halo;
use super::tma::Maps;
use crate::conv::correlation::Kind;
use crate::conv::gpu::igemm::Tile;
use crate::conv::gpu::rewrites::{Precision, bf16x3};
use crate::conv::gpu::sm90::shared_memory::RESERVED_BYTES;
use crate::conv::gpu::wave::{Access, Loader};
use crate::wave_mma::Instruction;

/// Each tile's M and N, and the ways in which warps may divide those. The first that fits and fills the SM is taken.
const TILES: &[(usize, usize, &[[usize; 2]])] = &[
    (512, 64, &[[8, 1]]),
    (256, 128, &[[4, 2]]),
    (128, 256, &[[2, 4]]),
    (128, 128, &[[2, 2], [2, 4]]),
    (256, 64, &[[4, 1], [4, 2]]),
    (64, 256, &[[1, 4], [2, 4]]),
    (128, 64, &[[2, 2], [4, 2]]),
    (64, 128, &[[2, 2], [2, 4]]),
    (64, 64, &[[2, 2]]),
    (256, 32, &[[4, 1]]),
    (128, 32, &[[4, 1]]),
];
/// A taller tile loads too much of A, unless that has a halo.
const TALLEST_WITHOUT_HALO: usize = 256;
/// The bytes of a step along K.
const STEP_BYTES: [usize; 2] = [64, 128];
/// A tile that is narrower than this is only for problems that are too.
const NARROW_N: usize = 64;
/// A row of a tile in shared memory is no longer than this.
const ROW_BYTES: usize = 128;
/// `cp.async` moves no less than this.
const FEWEST_ASYNC_BYTES: usize = 4;

const REGISTERS_IN_SM: usize = 64 << 10;
const MOST_REGISTERS: usize = 256;
/// What the compiler takes for addresses and temporaries. The test `kernels_compile` looks for spills.
const OTHER_REGISTERS: usize = 32;
/// What a persistent block takes more, for the tile that it has still to store.
const PERSISTENT_REGISTERS: usize = 8;
/// Each of an SM's four schedulers needs two warps, so that one multiplies while the other waits.
const FEWEST_WARPS_IN_SM: usize = 8;
/// More blocks or stages than this hide no more latency.
const MOST_BLOCKS_PER_SM: usize = 4;
const MOST_STAGES: usize = 4;

/// Tensor cores keep only 13 bits of a sum of fp8 products, so an accumulator takes this many before it joins a total.
const FP8_CHAIN: usize = 128;

/// How one thread loads its share of an operand's tile. Mirrors `Loader` in `mma_copy.cuh`.
#[derive(Clone, Copy)]
pub struct Loads {
    pub access: Access,
    /// Its loads form a grid with these sides.
    pub along_mn: usize,
    pub along_k: usize,
    /// It has such a grid for each of bf16x3's parts, or for each tap of B beside a halo.
    pub planes: usize,
    pub is_async: bool,
}

impl Loads {
    fn new(access: Access, [side, k]: [usize; 2], planes: usize, threads: usize, size: usize, gpu: &GpuInfo) -> Self {
        let vector = access.vector.min(side * k / threads);
        let count = (side * k).div_ceil(threads * vector);
        let along_k = if access.k_major { 1 } else { (k * side.min(ROW_BYTES / size) / vector / threads).max(1) };
        let is_async = gpu.has(Feature::AsyncCopy) && vector * size >= FEWEST_ASYNC_BYTES;
        Self { access: Access { vector, ..access }, along_mn: count / along_k, along_k, planes, is_async }
    }

    pub fn count(&self) -> usize {
        self.planes * self.along_mn * self.along_k
    }
}

/// How a block's stages are filled.
#[derive(Clone, Copy)]
struct Producer {
    maps: Option<Maps>,
    halo: Halo,
}

/// One way to lay a block's work out.
#[derive(Clone, Copy)]
pub struct Block {
    pub tile: Tile,
    pub warps: [usize; 2],
    pub threads: usize,
    /// With `maps`, only their layouts count.
    pub loads: [Loads; 2],
    pub maps: Option<Maps>,
    pub halo: Halo,
    /// Whether it takes many tiles, and loads the next while it stores the last.
    pub is_persistent: bool,
    pub parts: usize,
    /// The most terms that an accumulator takes in a row, if there is a limit.
    pub chain: Option<usize>,
    pub stages: usize,
    /// The bytes of both operands in one step.
    pub stage_bytes: usize,
    pub blocks_per_sm: usize,
}

impl Block {
    /// Every block that suits the problem and fits the GPU.
    pub fn all(loader: &Loader, halo: Halo, instruction: &Instruction, gpu: &GpuInfo) -> Vec<Self> {
        let problem = loader.problem();
        let gemm_m =
            if problem.kind == Kind::Weights { problem.taps() * loader.channel_pitch } else { problem.pixels() };
        // Beside `wgmma`, which takes all large problems with aligned inputs, a few small blocks keep planning quick.
        let has_wgmma = gpu.has(Feature::Wgmma);
        let may_use_tma = gpu.has(Feature::Tma) && !has_wgmma && !halo.is_some();
        let tallest = if halo.is_some() { usize::MAX } else { TALLEST_WITHOUT_HALO };
        // A step with a halo has several taps, and so is long enough in the fewest bytes.
        let step_lengths = if has_wgmma || halo.is_some() { &STEP_BYTES[..1] } else { &STEP_BYTES };
        let mut blocks = Vec::new();
        for &(m, n, divisions) in TILES {
            let is_too_wide = n > NARROW_N && n >= 2 * problem.gemm_n;
            let is_too_tall = m > tallest || (m * n > NARROW_N * NARROW_N && m > NARROW_N && m >= 2 * gemm_m);
            let is_too_narrow = n < NARROW_N && problem.gemm_n.is_multiple_of(NARROW_N);
            if is_too_wide || is_too_tall || is_too_narrow || (has_wgmma && m.max(n) > 128) {
                continue;
            }
            for step_bytes in step_lengths {
                let tile = Tile { m, n, k: step_bytes / instruction.loaded.size() };
                let best = |maps| {
                    let producer = Producer { maps, halo };
                    let fitting = divisions
                        .iter()
                        .filter_map(|&warps| Self::new(tile, warps, producer, loader, instruction, gpu));
                    fitting.min_by_key(|block| FEWEST_WARPS_IN_SM.saturating_sub(block.warps_in_sm()))
                };
                let block = best(None);
                blocks.extend(block);
                blocks.extend(block.and_then(|block| block.persistent(loader, instruction, gpu)));
                if may_use_tma && let Some(maps) = Maps::new(loader, tile) {
                    blocks.extend(best(Some(maps)));
                }
            }
        }
        blocks
    }

    fn new(
        tile: Tile,
        warps: [usize; 2],
        Producer { maps, halo }: Producer,
        loader: &Loader,
        instruction: &Instruction,
        gpu: &GpuInfo,
    ) -> Option<Self> {
        let threads = warps[0] * warps[1] * gpu.warp;
        let size = instruction.loaded.size();
        let parts = loader.inputs.precision.parts();
        let chain = match loader.inputs.precision {
            Precision::Bf16x3 => Some(bf16x3::CHAIN),
            Precision::AsStored => instruction.loaded.is_fp8().then_some(FP8_CHAIN),
        };
        let [a, b] = loader.accesses();
        let operands = [(a, tile.m + halo.rows, parts), (b, tile.n, parts * halo.taps)];
        let loads =
            operands.map(|(access, side, planes)| Loads::new(access, [side, tile.k], planes, threads, size, gpu));
        let stage_bytes = operands.iter().map(|(_, side, planes)| side * planes * tile.k * size).sum();
        let block = Self {
            tile,
            warps,
            threads,
            loads,
            maps,
            halo,
            is_persistent: false,
            parts,
            chain,
            stages: 0,
            stage_bytes,
            blocks_per_sm: 0,
        };

        let registers = block.registers(loader, instruction).next_multiple_of(8);
        let by_registers = if registers <= MOST_REGISTERS { REGISTERS_IN_SM / (registers * threads) } else { 0 };
        (1..=by_registers.min(MOST_BLOCKS_PER_SM))
            .rev()
            .find_map(|blocks_per_sm| Self { blocks_per_sm, ..block }.with_stages(gpu))
    }

    /// This block with as many stages as fit in its share of shared memory, if those are enough.
    fn with_stages(self, gpu: &GpuInfo) -> Option<Self> {
        // Loads that wait in registers land within their step, so two stages are all that they can use. A step of bf16x3,
        // or of several taps, is long enough for that too.
        let is_async = self.maps.is_some() || self.loads.iter().any(|loads| loads.is_async);
        let fewest = if is_async && self.parts * self.halo.taps == 1 { 3 } else { 2 };
        let most = if is_async { MOST_STAGES } else { 2 };
        // Before cp.async, the system took no shared memory.
        let reserved = if gpu.has(Feature::AsyncCopy) { RESERVED_BYTES } else { 0 };
        let share = (gpu.shared_bytes + reserved) / self.blocks_per_sm - reserved;
        let fits = |block: &Self| block.shared_bytes(true).max(block.shared_bytes(false)) <= share;
        (fewest..=most).rev().map(|stages| Self { stages, ..self }).find(fits)
    }

    /// The persistent form of this block, if its loads can be under way while it stores.
    fn persistent(self, loader: &Loader, instruction: &Instruction, gpu: &GpuInfo) -> Option<Self> {
        let is_async = self.loads.iter().all(|loads| loads.is_async);
        let registers = self.registers(loader, instruction) + PERSISTENT_REGISTERS;
        let has_registers = registers <= MOST_REGISTERS.min(REGISTERS_IN_SM / (self.blocks_per_sm * self.threads));
        Self { is_persistent: true, ..self }.with_stages(gpu).filter(|_| is_async && has_registers)
    }

    fn warps_in_sm(&self) -> usize {
        self.warps[0] * self.warps[1] * self.blocks_per_sm
    }

    /// The registers that one slice of A and of B takes in a thread.
    pub fn slice_registers(&self, instruction: &Instruction) -> [usize; 2] {
        let sides = [self.tile.m / self.warps[0], self.tile.n / self.warps[1]];
        let bytes = self.parts * instruction.k() * instruction.loaded.size();
        sides.map(|side| side * bytes / size_of::<[u32; 32]>())
    }

    /// An estimate of a thread's registers.
    fn registers(&self, loader: &Loader, instruction: &Instruction) -> usize {
        let accumulators = self.tile.m * self.tile.n / self.threads * if self.chain.is_some() { 2 } else { 1 };
        let slices = 2 * self.slice_registers(instruction).iter().sum::<usize>();
        let offset = if loader.is_far() { 2 } else { 1 };
        let of_loads = |(loads, padded_axes): (Loads, usize)| {
            let in_load = (loads.access.vector * instruction.loaded.size()).div_ceil(size_of::<u32>());
            let staged = if loads.is_async { 0 } else { loads.count() * in_load };
            loads.along_mn * (offset + padded_axes) + (loads.along_k - 1) * offset + staged
        };
        let of_loader = self.loads.into_iter().zip([loader.padded_axes(), 0]).map(of_loads).sum();
        accumulators + slices + if self.maps.is_some() { 0 } else { of_loader } + OTHER_REGISTERS
    }

    /// Mirrors `Buffers` in `mma_kernel.cuh`, which TMA's barriers follow.
    fn shared_bytes(&self, stores_along_m: bool) -> usize {
        let [warps_m, warps_n] = self.warps;
        let line = if stores_along_m { self.tile.m / warps_m } else { self.tile.n / warps_n };
        let strips = warps_m * warps_n * 16 * line * size_of::<f32>();
        let barriers = if self.maps.is_some() { self.stages * size_of::<u64>() } else { 0 };
        let strips_start = if self.is_persistent { (self.stages - 1) * self.stage_bytes } else { 0 };
        (self.stages * self.stage_bytes).max(strips_start + strips) + barriers
    }

    /// Adds the settings that describe the block.
    pub fn configure(&self, kernel: Kernel, stores_along_m: bool) -> Kernel {
        self.halo
            .configure(kernel)
            .number("BLOCKS_PER_SM", self.blocks_per_sm)
            .number("WAVES_M", self.warps[0])
            .number("WAVES_N", self.warps[1])
            .number("PARTS", self.parts)
            .number("CHAIN_K", self.chain.unwrap_or(0))
            .flag("PERSISTENT", self.is_persistent)
            .number("STAGES", self.stages)
            .shared_memory(self.shared_bytes(stores_along_m))
    }
}
