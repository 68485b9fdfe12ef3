//! The implicit GEMM on matrix instructions that one wave executes on its registers: WMMA and MFMA.
//!
//! It has four independent parts. The loader (`loader`) reads any strides, the main loop takes its instruction from the
//! target's table (`wave_mma`), and the scheduler and the epilogue are those of every implicit GEMM. `mma_sync`
//! shares the loader's host side, and the way in which a wave stores its tile.

mod cost;
mod flushing;
mod loader;
mod store;
mod tiles;

use std::sync::{Arc, OnceLock};

use oxidnn_core::cost::Cost;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, source_file};

pub use self::loader::{Access, Loader, Params, longest_vector};
pub use self::store::Store;
use self::tiles::Block;
use super::fallback::Predicated;
use super::igemm::{self, FallbackFlag, Igemm, LONGEST_TENSOR_CORE_SUM, Scratch, Tiling};
use super::rewrites::{MainLoop, Precision, Repacked, Staging, interleave};
use crate::conv::ConvProblem;
use crate::conv::correlation::Correlation;
use crate::wave_mma::{FRAGMENT, Instruction};

pub static SITES: SourceFile = source_file!("wave_sites.cuh", igemm::SOURCE);
pub static TILE: SourceFile = source_file!("wave_tile.cuh", FRAGMENT, igemm::SOURCE);
pub static STORE: SourceFile = source_file!("wave_store.cuh", TILE);
static STAGE: SourceFile = source_file!("wave_stage.cuh", igemm::SOURCE);
static LOADER: SourceFile = source_file!("wave_loader.cuh", SITES, STAGE);
static MAIN_LOOP: SourceFile = source_file!("wave_main_loop.cuh", STAGE, TILE);
static SOURCE: SourceFile = source_file!("igemm_wave.cu", LOADER, MAIN_LOOP, STORE);

/// A grid has fewer than 2^32 threads.
const MOST_THREADS: usize = u32::MAX as usize;
/// An input whose loads are shorter than this may gain from a copy.
const WIDE_LOAD_BYTES: usize = 8;

/// One configuration of `igemm_wave.cu`.
#[derive(Clone)]
pub struct WaveGemm {
    loader: Arc<Loader>,
    instruction: Instruction,
    block: Block,
    tiling: Tiling,
    sms: usize,
    /// The kernels are described on first use, since most configurations are only ever estimated.
    igemm: OnceLock<Arc<Igemm>>,
}

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let problem = Correlation::new(conv);
    WaveGemm::check(&problem, Precision::AsStored, gpu)?;
    let mut solutions = interleave::with_and_without::<WaveGemm>(&problem, gpu)?;
    solutions.extend(boxed(flushing::solutions(&problem, gpu).unwrap_or_default())?);
    Ok(solutions)
}

impl MainLoop for WaveGemm {
    const GROUP_UNIT: usize = 32;

    fn check(problem: &Correlation, precision: Precision, gpu: &GpuInfo) -> Result<(), Decline> {
        let instruction = Instruction::exact(precision.loaded(problem.a.dtype), gpu)?;
        let gains = precision == Precision::AsStored || !instruction.widens();
        Decline::unless(gains, "a bf16 matrix instruction that keeps subnormal inputs")?;
        Loader::check(problem)
    }

    fn configurations(problem: &Correlation, precision: Precision, gpu: &GpuInfo) -> Result<Vec<Self>, Decline> {
        let instruction = Instruction::exact(precision.loaded(problem.a.dtype), gpu)?;
        Ok(Self::all(problem, precision, instruction, gpu))
    }
}

/// The ways to read the inputs: in place, and with a copy of either or both if that makes their loads wide.
fn loaders(problem: &Correlation, precision: Precision) -> Vec<Loader> {
    let b_copy = |is_wanted: bool| is_wanted.then(|| Staging::plain(&problem.b, precision));
    let mut inputs = Vec::new();
    let mut may_copy = [true; 2];
    if precision == Precision::AsStored {
        let in_place = Repacked::new(problem, precision, [None, None]);
        let accesses = Loader::new(in_place.clone()).accesses();
        may_copy = accesses.map(|access| access.vector * problem.a.dtype.size() < WIDE_LOAD_BYTES);
        inputs.push(in_place);
        if may_copy[1] {
            inputs.push(Repacked::new(problem, precision, [None, b_copy(true)]));
        }
    }
    if may_copy[0] {
        inputs.push(Repacked::channels_last(problem, precision, b_copy(may_copy[1])));
    }
    inputs.extend(Repacked::folded(problem, precision, b_copy(may_copy[1])));
    inputs.into_iter().map(Loader::new).collect()
}

impl WaveGemm {
    /// Every way to read the inputs, with every tile and every schedule.
    fn all(problem: &Correlation, precision: Precision, instruction: Instruction, gpu: &GpuInfo) -> Vec<Self> {
        let mut solutions = Vec::new();
        for loader in loaders(problem, precision).into_iter().map(Arc::new) {
            for block in Block::all(&loader, &instruction, gpu) {
                let tiling = loader.tiling(block.tile, loader.channel_pitch, gpu.sms * block.blocks_per_sm, gpu);
                if tiling.tiles() > MOST_THREADS / block.threads {
                    continue;
                }
                solutions.extend(tiling.schedules(LONGEST_TENSOR_CORE_SUM).into_iter().map(|tiling| Self {
                    loader: loader.clone(),
                    instruction,
                    block,
                    tiling,
                    sms: gpu.sms,
                    igemm: OnceLock::new(),
                }));
            }
        }
        solutions
    }

    fn store(&self) -> Store {
        Store::new(&self.tiling, self.loader.inputs.is_folded())
    }

    fn igemm(&self) -> &Igemm {
        let Self { loader, instruction, block, tiling, .. } = self;
        self.igemm.get_or_init(|| {
            let kernel = Kernel::new::<Params>(&SOURCE, "igemm_wave", block.threads);
            let kernel = loader.configure(kernel, block.tile.k, block.accesses);
            let kernel = block.configure(instruction.configure(kernel), self.store().is_along_m);
            Arc::new(Igemm::new(tiling.clone(), self.store().configure(kernel)))
        })
    }
}

impl Predicated for WaveGemm {
    unsafe fn run_with(&self, call: &Call, flag: FallbackFlag) -> Result<()> {
        let repacked = &self.loader.inputs;
        let scratch = Scratch { partials: call.workspace.plus(repacked.workspace()), flag };
        // SAFETY: the caller's promise. The workspace holds the copies and then the partial sums, and the loader has the
        // strides of the inputs or of their copies.
        unsafe {
            let addresses = repacked.prepare(call, flag.0)?;
            self.igemm().launch(call, scratch, |shared| self.loader.params(shared, addresses))
        }
    }
}

impl Solution for WaveGemm {
    fn config(&self) -> String {
        // Tuning databases store these names, so they must not change.
        let widened = if self.instruction.widens() { "-widened" } else { "" };
        format!("{}-k{}{}{widened}", self.tiling.label(), self.block.tile.k, self.loader.label())
    }

    fn cost(&self) -> Cost {
        let Self { loader, instruction, block, tiling, sms, .. } = self;
        cost::product(tiling, block, loader, instruction, self.store(), *sms) + loader.inputs.cost()
    }

    fn workspace(&self) -> usize {
        self.loader.inputs.workspace() + self.tiling.workspace()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.loader.inputs.kernel().into_iter().chain(self.igemm().kernels()).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(call, FallbackFlag::NONE) }
    }
}
