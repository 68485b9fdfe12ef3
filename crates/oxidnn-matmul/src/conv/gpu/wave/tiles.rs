//! The tiles of a block, and what each takes of a multiprocessor.

use oxidnn_core::gpu::{GpuInfo, Kernel};
use oxidnn_core::tensor::{DType, VECTOR_BYTES};

use super::loader::{Access, Loader};
use crate::conv::gpu::epilogue;
use crate::conv::gpu::igemm::Tile;
use crate::conv::gpu::rewrites::{Precision, bf16x3};
use crate::wave_mma::Instruction;

/// Each tile's M and N, and the ways in which waves may divide those. The first that fits is taken.
const TILES: &[(usize, usize, &[[usize; 2]])] = &[
    (256, 128, &[[2, 2], [4, 2]]),
    (128, 128, &[[2, 2], [2, 4]]),
    (256, 64, &[[4, 1], [4, 2]]),
    (128, 64, &[[2, 2], [4, 2]]),
    (64, 64, &[[2, 2]]),
    (128, 32, &[[4, 1], [2, 1]]),
];
/// The bytes of a step along K.
const STEP_BYTES: [usize; 2] = [128, 64];
/// A tile that is narrower than this is only for problems that are too.
const NARROW_N: usize = 64;

/// The registers of a multiprocessor: 512 KiB on CDNA, and at least that on RDNA.
const REGISTERS_IN_SM: usize = 128 << 10;
/// What a thread can address. The compiler is never asked to do with fewer, since it would sooner spill than fail.
const VECTOR_REGISTERS: usize = 256;
/// CDNA has 256 more for accumulators, and the compiler needs some of those to move values through.
const ACCUMULATOR_REGISTERS: usize = 192;
/// What the compiler takes for addresses and temporaries. The test `kernels_compile` looks for spills.
const OTHER_REGISTERS: usize = 32;
/// More blocks than this hide no more latency, and would only leave each fewer registers.
const MOST_BLOCKS_PER_SM: usize = 3;

/// The terms that an accumulator of fp32 products takes before it is added to a total.
const FP32_CHAIN: usize = 256;

/// One way to lay a block's work out.
#[derive(Clone, Copy)]
pub struct Block {
    pub tile: Tile,
    pub waves: [usize; 2],
    pub threads: usize,
    pub accesses: [Access; 2],
    pub parts: usize,
    /// The most terms that an accumulator takes in a row, if there is a limit.
    chain: Option<usize>,
    /// The bytes of both operands in one step.
    pub stage_bytes: usize,
    pub blocks_per_sm: usize,
}

impl Block {
    /// Every block that suits the problem and fits the GPU.
    pub fn all(loader: &Loader, instruction: &Instruction, gpu: &GpuInfo) -> Vec<Self> {
        let gemm_n = loader.problem().gemm_n;
        let narrowest_that_covers = TILES.iter().map(|&(_, n, _)| n).filter(|&n| n >= gemm_n).min();
        let mut blocks = Vec::new();
        for &(m, n, divisions) in TILES {
            let is_too_wide = narrowest_that_covers.is_some_and(|narrowest| n > narrowest);
            let is_too_narrow = n < NARROW_N && gemm_n >= NARROW_N;
            if is_too_wide || is_too_narrow {
                continue;
            }
            for step_bytes in STEP_BYTES.into_iter().filter(|&bytes| bytes >= instruction.slice_bytes()) {
                let tile = Tile { m, n, k: step_bytes / instruction.loaded.size() };
                blocks.extend(divisions.iter().find_map(|&waves| Self::new(tile, waves, loader, instruction, gpu)));
            }
        }
        blocks
    }

    fn new(tile: Tile, waves: [usize; 2], loader: &Loader, instruction: &Instruction, gpu: &GpuInfo) -> Option<Self> {
        let threads = waves[0] * waves[1] * gpu.warp;
        let size = instruction.loaded.size();
        let chain = match loader.inputs.precision {
            Precision::Bf16x3 => Some(bf16x3::CHAIN),
            Precision::AsStored => (instruction.loaded == DType::F32).then_some(FP32_CHAIN),
        };
        let parts = loader.inputs.precision.parts();

        let mut accesses = loader.accesses();
        let mut loader_registers = 0;
        for (access, (side, padded_axes)) in accesses.iter_mut().zip([(tile.m, loader.padded_axes()), (tile.n, 0)]) {
            // A thread takes one chunk of each of its rows.
            let rows = side * tile.k * size / VECTOR_BYTES / threads;
            if rows == 0 {
                return None;
            }
            if !access.k_major {
                access.vector = access.vector.min(rows);
            }
            let sites = if access.k_major { rows } else { rows / access.vector };
            let bytes_in_register = (access.vector * size).min(size_of::<u32>());
            loader_registers += parts * rows * VECTOR_BYTES / bytes_in_register + sites * (1 + padded_axes);
        }
        let accumulators = tile.m * tile.n / threads * if chain.is_some() { 2 } else { 1 };
        let rows_of_wave = tile.m / waves[0] + tile.n / waves[1];
        let slice =
            parts * rows_of_wave * instruction.slice_bytes() * instruction.copies() / gpu.warp / size_of::<u32>();
        let registers = accumulators + 2 * slice + loader_registers + OTHER_REGISTERS;

        let stage_bytes = parts * (tile.m + tile.n) * tile.k * size;
        let mut block = Self { tile, waves, threads, accesses, parts, chain, stage_bytes, blocks_per_sm: 0 };
        // Partial sums are always stored along N.
        let shared_bytes = block.shared_bytes(epilogue::is_m_major(loader.problem())).max(block.shared_bytes(false));
        // A multiprocessor of RDNA is two compute units, each with a block's worth of shared memory.
        let shared_in_sm = gpu.shared_bytes * 64 / gpu.warp;
        let by_registers = REGISTERS_IN_SM / (registers * threads);
        block.blocks_per_sm = by_registers.min(shared_in_sm / shared_bytes).min(MOST_BLOCKS_PER_SM);
        let most_registers = VECTOR_REGISTERS + if gpu.warp == 64 { ACCUMULATOR_REGISTERS } else { 0 };
        let fits = registers <= most_registers && shared_bytes <= gpu.shared_bytes;
        (fits && block.blocks_per_sm > 0).then_some(block)
    }

    /// Mirrors `Shared` in `igemm_wave.cu`.
    fn shared_bytes(&self, stores_along_m: bool) -> usize {
        let [waves_m, waves_n] = self.waves;
        let line = if stores_along_m { self.tile.m / waves_m } else { self.tile.n / waves_n };
        let strips = waves_m * waves_n * 16 * (line + 4) * size_of::<f32>();
        self.stage_bytes.max(strips)
    }

    /// Adds the settings that describe the block.
    pub fn configure(&self, kernel: Kernel, stores_along_m: bool) -> Kernel {
        kernel
            .number("BLOCKS_PER_SM", self.blocks_per_sm.min(REGISTERS_IN_SM / (VECTOR_REGISTERS * self.threads)))
            .number("WAVES_M", self.waves[0])
            .number("WAVES_N", self.waves[1])
            .number("PARTS", self.parts)
            .number("CHAIN_K", self.chain.unwrap_or(0))
            .shared_memory(self.shared_bytes(stores_along_m))
    }
}
