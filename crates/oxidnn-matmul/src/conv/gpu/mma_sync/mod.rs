//! The implicit GEMM on `mma.sync`, for NVIDIA's GPUs from sm_75 on.
//!
//! It shares the order of K, the fragments and the epilogue with `wave`. Its own are the ring of swizzled stages, and the
//! producers that fill it: threads that copy from any strides, or TMA.

mod cost;
mod halo;
pub mod patches;
mod tiles;
mod tma;

use std::sync::{Arc, OnceLock};

use oxidnn_core::cost::Cost;
use oxidnn_core::gpu::{Feature, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::tensor::{DType, VECTOR_BYTES};
use oxidnn_core::{Result, source_file};

pub use self::cost::HALF_PRODUCT;
use self::halo::Halo;
use self::tiles::Block;
use super::fallback::Predicated;
use super::igemm::{self, FallbackFlag, Igemm, LONGEST_TENSOR_CORE_SUM, Scratch, Tiling};
use super::rewrites::{MainLoop, Precision, Repacked, Staging, bf16x3, interleave, merge};
use super::sm90::maps;
use super::wave::{self, Loader, Store};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind};
use crate::wave_mma::Instruction;

static STAGE: SourceFile = source_file!("mma_stage.cuh", igemm::SOURCE);
static COPY: SourceFile = source_file!("mma_copy.cuh", STAGE, wave::SITES);
static HALO: SourceFile = source_file!("mma_halo.cuh", STAGE);
static MAIN_LOOP: SourceFile = source_file!("mma_main_loop.cuh", HALO, wave::TILE);
static KERNEL: SourceFile = source_file!("mma_kernel.cuh", MAIN_LOOP, wave::STORE);
static WITH_COPIES: SourceFile = source_file!("igemm_sm80.cu", COPY, KERNEL);
static WITH_TMA: SourceFile = source_file!("igemm_sm80_tma.cu", KERNEL);

/// Tensor cores before Hopper's keep one bit fewer of each term as they add, so their sums are split at half the length.
pub const LONGEST_SUM: usize = LONGEST_TENSOR_CORE_SUM / 2;
const MOST_BLOCKS: usize = i32::MAX as usize;

/// One configuration of `igemm_sm80.cu`, or of its form with TMA.
#[derive(Clone)]
pub struct MmaSync {
    loader: Arc<Loader>,
    instruction: Instruction,
    block: Block,
    tiling: Tiling,
    sms: usize,
    /// Whether its estimate is raised in favour of `wgmma`.
    has_margin: bool,
    /// The kernels are described on first use, since most configurations are only ever estimated.
    igemm: OnceLock<Arc<Igemm>>,
}

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let problem = Correlation::new(conv);
    MmaSync::check(&problem, Precision::AsStored, gpu)?;
    let may_round = problem.a.dtype != DType::F32 || conv.layer.allow_tf32;
    Decline::require(may_round, "permission to round fp32 to TF32", "fp32 without allow_tf32")?;
    if check_no_wgmma(gpu).is_err() {
        return boxed(MmaSync::configurations(&problem, Precision::AsStored, gpu)?);
    }
    interleave::with_and_without::<MmaSync>(&problem, gpu)
}

pub fn solve_merged_groups(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    check_no_wgmma(gpu)?;
    merge::solve::<MmaSync>(conv, gpu)
}

pub fn solve_bf16x3(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    check_no_wgmma(gpu)?;
    bf16x3::solve::<MmaSync>(conv, gpu)
}

/// The best configuration for another solver to fall back on, if there is one. It needs no workspace, and has a single
/// wave of blocks, since those are launched even where they return at once.
pub fn fallback(problem: &Correlation, gpu: &GpuInfo) -> Option<MmaSync> {
    MmaSync::check(problem, Precision::AsStored, gpu).ok()?;
    let solutions = MmaSync::configurations(problem, Precision::AsStored, gpu).ok()?;
    let suits = |it: &MmaSync| it.workspace() == 0 && it.tiling.blocks(1) <= it.tiling.resident;
    solutions.into_iter().filter(suits).min_by_key(|it| gpu.estimate_us(&it.cost()).to_bits())
}

/// `wgmma` runs stems and rewritten problems faster, so beside it this instruction only takes inputs as they are.
fn check_no_wgmma(gpu: &GpuInfo) -> Result<(), Decline> {
    Decline::require(!gpu.has(Feature::Wgmma), "a GPU without wgmma", &gpu.architecture.name)
}

impl MainLoop for MmaSync {
    const GROUP_UNIT: usize = 32;

    fn check(problem: &Correlation, precision: Precision, gpu: &GpuInfo) -> Result<(), Decline> {
        Decline::unless_features(gpu, &[Feature::LoadMatrix])?;
        Instruction::mma_sync(precision.loaded(problem.a.dtype), gpu)?;
        // Hopper converts fp8 for this instruction, and `wgmma` leaves it only the 16-bit layouts that TMA cannot read.
        if gpu.has(Feature::Wgmma) && problem.a.dtype.size() != 2 {
            return Err(Decline::DType { need: "fp16 or bf16 on a GPU with wgmma", have: problem.a.dtype });
        }
        Loader::check(problem)
    }

    fn configurations(problem: &Correlation, precision: Precision, gpu: &GpuInfo) -> Result<Vec<Self>, Decline> {
        let instruction = Instruction::mma_sync(precision.loaded(problem.a.dtype), gpu)?;
        let mut solutions = Vec::new();
        let with_halos = |loader| {
            let with_halo = check_no_wgmma(gpu).ok().and_then(|()| Halo::of(&loader));
            [(loader, Halo::NONE)].into_iter().chain(with_halo)
        };
        for (loader, halo) in loaders(problem, precision, gpu).into_iter().flat_map(with_halos) {
            let loader = Arc::new(loader);
            for block in Block::all(&loader, halo, &instruction, gpu) {
                let channel_pitch = block.maps.map_or(loader.channel_pitch, |maps| maps.channel_pitch);
                let mut tiling = loader.tiling(block.tile, channel_pitch, gpu.sms * block.blocks_per_sm, gpu);
                tiling.is_persistent = block.is_persistent;
                let tiles = if block.is_persistent { tiling.resident + 1..=usize::MAX } else { 0..=MOST_BLOCKS };
                if !tiles.contains(&tiling.tiles()) {
                    continue;
                }
                let mut schedules = tiling.schedules(LONGEST_SUM / halo.taps);
                schedules.retain(|tiling| !block.is_persistent || tiling.split.is_none());
                solutions.extend(schedules.into_iter().map(|tiling| Self {
                    loader: loader.clone(),
                    instruction,
                    block,
                    tiling,
                    sms: gpu.sms,
                    has_margin: gpu.has(Feature::Wgmma),
                    igemm: OnceLock::new(),
                }));
            }
        }
        Ok(solutions)
    }
}

/// The ways to read the inputs: each in place, and as a copy if its loads are narrow or `ldmatrix` cannot read it.
fn loaders(problem: &Correlation, precision: Precision, gpu: &GpuInfo) -> Vec<Loader> {
    let size = problem.a.dtype.size();
    let b_copy = |is_wanted: bool| is_wanted.then(|| Staging::plain(&problem.b, precision));
    let mut loaders = Vec::new();
    // Whether to read each operand in place, and whether to copy it, where the other is copied.
    let mut choices = [[false, true]; 2];
    if precision == Precision::AsStored {
        let in_place = Loader::unpadded(Repacked::new(problem, precision, [None, None]));
        let [a, b] = in_place.accesses();
        loaders.push(in_place);
        if check_no_wgmma(gpu).is_err() {
            return loaders;
        }
        let is_gathered = size == 1 && !a.k_major;
        choices = [a, b].map(|access| [access.vector > 1, access.vector * size < VECTOR_BYTES]);
        choices[0][1] |= is_gathered;
    }

    let [[keeps_a, copies_a], [keeps_b, copies_b]] = choices;
    let mut inputs = Vec::new();
    if (keeps_a || precision == Precision::AsStored) && copies_b {
        inputs.push(Repacked::new(problem, precision, [None, b_copy(true)]));
    }
    for (is_wanted, is_copy) in [(keeps_b, false), (copies_b, true)] {
        if is_wanted && copies_a {
            inputs.push(Repacked::channels_last(problem, precision, b_copy(is_copy)));
        }
    }
    inputs.extend(Repacked::folded(problem, precision, b_copy(copies_b)));
    loaders.extend(inputs.into_iter().map(Loader::unpadded));
    loaders
}

impl MmaSync {
    fn store(&self) -> Store {
        Store::new(&self.tiling, self.loader.inputs.is_folded())
    }

    fn igemm(&self) -> &Igemm {
        let Self { loader, instruction, block, tiling, .. } = self;
        self.igemm.get_or_init(|| {
            let accesses @ [a, b] = block.loads.map(|loads| loads.access);
            let kernel = match block.maps {
                Some(_) => Kernel::new::<tma::Params>(&WITH_TMA, "igemm_sm80_tma", block.threads)
                    .flag("A_K_MAJOR", a.k_major)
                    .flag("B_K_MAJOR", b.k_major)
                    .flag("VOLUME", maps::is_volume(loader.problem())),
                None => {
                    let kernel = Kernel::new::<wave::Params>(&WITH_COPIES, "igemm_sm80", block.threads);
                    loader.configure(kernel, block.tile.k, accesses)
                }
            };
            let kernel = kernel.flag("ROUNDS_TO_TF32", instruction.input == DType::F32 && block.maps.is_none());
            let kernel = block.configure(instruction.configure(kernel), self.store().is_along_m);
            Arc::new(Igemm::new(tiling.clone(), self.store().configure(kernel)))
        })
    }
}

impl Predicated for MmaSync {
    unsafe fn run_with(&self, call: &Call, flag: FallbackFlag) -> Result<()> {
        let loader = &self.loader;
        let scratch = Scratch { partials: call.workspace.plus(loader.inputs.workspace()), flag };
        // SAFETY: the caller's promise. The workspace holds the copies and then the partial sums, and the loader and the
        // maps have the strides of the inputs or of their copies.
        unsafe {
            let mut places = loader.inputs.prepare(call, flag.0)?;
            if self.block.halo.is_some() {
                // The taps along x take the place of B's parts.
                let b = &loader.problem().b;
                places[1].1 = b.strides[4] * b.dtype.size();
            }
            match &self.block.maps {
                Some(maps) => {
                    let params = maps.params(loader.problem(), call.stream, places.map(|(address, _)| address))?;
                    self.igemm().launch(call, scratch, params)
                }
                None => self.igemm().launch(call, scratch, |shared| loader.params(shared, places)),
            }
        }
    }
}

impl Solution for MmaSync {
    fn config(&self) -> String {
        // Tuning databases store these names, so they must not change.
        let tma = if self.block.maps.is_some() { "-tma" } else { "" };
        let halo = if self.block.halo.is_some() { "-halo" } else { "" };
        let persistent = if self.block.is_persistent { "-persistent" } else { "" };
        format!("{}-k{}{}{tma}{halo}{persistent}", self.tiling.label(), self.block.tile.k, self.loader.label())
    }

    fn cost(&self) -> Cost {
        let Self { loader, instruction, block, tiling, sms, .. } = self;
        let cost = cost::product(tiling, block, loader, instruction, self.store(), *sms) + loader.inputs.cost();
        let margin = match loader.problem() {
            Correlation { groups: 2.., .. } => &cost::MARGIN_FOR_GROUPS,
            Correlation { kind: Kind::Weights, a, b, .. } if [a, b].iter().all(|it| it.has_vectors(1, it.shape[1])) => {
                &cost::MARGIN_FOR_GRADIENTS
            }
            _ => &cost::MARGIN,
        };
        if self.has_margin { cost::raised(cost, margin) } else { cost }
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
