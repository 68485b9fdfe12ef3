//! A fused launch for each stage of each step. It takes every problem.

use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Feature, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Solutions};
use oxidnn_core::prices;
use oxidnn_core::tensor::{DType, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};
use oxidnn_cpu::sums::LONGEST_CHAIN;

use super::{CELL, Sweeper, for_stage, solutions};
use crate::conv::LONGEST_TENSOR_CORE_SUM;
use crate::rnn::sweep::{Stage, Sweep};
use crate::rnn::{RnnPass, RnnProblem};
use crate::wave_mma::{self, FRAGMENT, Instruction};

prices! {
    STEP_LAUNCH = "rnn.steps.launch";
    /// One slice of the product along K, for a wave of blocks.
    SLICE = "rnn.steps.slice";
}

static SOURCE: SourceFile = source_file!("steps.cu", CELL, FRAGMENT);

const THREADS: usize = 128;
const TILE_M: usize = 32;

#[repr(C)]
struct Params {
    sweep: Sweep,
    message: Address,
    next_message: Address,
    states: Address,
    index: i32,
    depth: u32,
    message_pitch: u32,
}

struct Launch {
    kernel: Kernel,
    blocks: usize,
    depth: usize,
}

/// The scratch holds two messages, and then each stage's states.
struct Steps {
    launches: Vec<Launch>,
    config: &'static str,
    message_pitch: usize,
    message_bytes: usize,
    state_bytes: usize,
    sweep_cost: Cost,
}

pub fn solve(problem: &RnnProblem, gpu: &GpuInfo) -> Solutions {
    let options = &problem.options;
    let size = problem.dtype.size();
    let uses_mma = size == 2 && gpu.has(Feature::LoadMatrix) && Instruction::mma_sync(problem.dtype, gpu).is_ok();
    let wave_mma = Instruction::exact(problem.dtype, gpu).ok();
    let multiplies_halves = uses_mma || wave_mma.is_some_and(|instruction| instruction.input != DType::F32);
    // Wide loads need rows, and so matrices, that start on whole vectors.
    let wide = VECTOR_BYTES / size;
    let is_aligned = options.hidden.is_multiple_of(wide) && options.state_width().is_multiple_of(wide);
    let vector = if is_aligned { wide } else { 1 };
    let tile_n = if uses_mma || wave_mma.is_some() { 32 } else { 16 };
    let tile_k = if multiplies_halves && vector > 1 { 256 } else { 64 };
    let chain = if multiplies_halves { LONGEST_TENSOR_CORE_SUM } else { LONGEST_CHAIN };
    let (config, threads) = match wave_mma {
        Some(_) => ("wave", TILE_M * tile_n / wave_mma::SIDE.pow(2) * gpu.warp),
        None => (if uses_mma { "mma" } else { "portable" }, THREADS),
    };

    let batch = problem.sequences.batch();
    let mut step = Cost::ZERO;
    let launch = |stage: Stage| {
        let kernel = Kernel::new::<Params>(&SOURCE, "rnn_step", threads);
        let kernel = wave_mma.iter().fold(kernel, |kernel, instruction| instruction.configure(kernel));
        let kernel = for_stage(kernel, problem, &stage)
            .flag("TENSOR_CORES", uses_mma)
            .flag("WAVE_MMA", wave_mma.is_some())
            .number("TILE_M", TILE_M)
            .number("TILE_N", tile_n)
            .number("TILE_K", tile_k)
            .number("CHAIN_K", if stage.depth > chain { chain } else { 0 })
            .number("VECTOR", vector);
        let units = if stage.sums == 1 { TILE_M } else { TILE_M / 4 };
        let blocks = options.directions * stage.units.div_ceil(units) * batch.div_ceil(tile_n);
        let waves = (blocks as f64 / (2 * gpu.sms) as f64).max(1.0);
        step += STEP_LAUNCH.once() + SLICE.times(stage.depth.div_ceil(tile_k)) * waves;
        Launch { kernel: kernel.starts_early(), blocks, depth: stage.depth }
    };
    let stages = if problem.pass == RnnPass::BackwardWeights { Vec::new() } else { Stage::all(problem) };
    let launches = stages.into_iter().map(launch).collect();
    let message_pitch = options.gate_width();
    let bytes = |each: usize| (options.directions * batch * each).next_multiple_of(VECTOR_BYTES);
    let message_bytes = bytes(message_pitch * size);
    let state_bytes = bytes(options.hidden * size_of::<[f32; 2]>());
    let sweep_cost = step * (problem.sequences.steps() + 2);
    solutions(problem, gpu, [Steps { launches, config, message_pitch, message_bytes, state_bytes, sweep_cost }])
}

impl Sweeper for Steps {
    fn config(&self) -> String {
        self.config.into()
    }

    fn sweep_cost(&self) -> Cost {
        self.sweep_cost.clone()
    }

    fn scratch(&self) -> usize {
        2 * self.message_bytes + self.launches.len() * self.state_bytes
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.launches.iter().map(|launch| &launch.kernel).collect()
    }

    unsafe fn sweep(&self, call: &Call, sweep: &Sweep, scratch: Address) -> Result<()> {
        let mut message = scratch;
        let mut next_message = scratch.plus(self.message_bytes);
        for index in -1..=sweep.rows.steps as i32 {
            for (stage, Launch { kernel, blocks, depth }) in self.launches.iter().enumerate() {
                let states = scratch.plus(2 * self.message_bytes + stage * self.state_bytes);
                let depth = *depth as u32;
                let message_pitch = self.message_pitch as u32;
                let params = Params { sweep: *sweep, message, next_message, states, index, depth, message_pitch };
                // SAFETY: the caller's promise; the scratch has room for both messages and every stage's states.
                unsafe { kernel.launch(call.stream, *blocks, &params)? };
                (message, next_message) = (next_message, message);
            }
        }
        Ok(())
    }
}
