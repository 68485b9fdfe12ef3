//! The implicit GEMM on the FMA units, which takes any GPU, any type and any strides.

use oxidnn_core::cost::Cost;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::tensor::VECTOR_BYTES;
use oxidnn_core::{Result, source_file};

use super::epilogue::{Operand, Strides};
use super::fallback::Predicated;
use super::igemm::{self, FallbackFlag, GemmParams, Igemm, Scratch, Tile, Tiling};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind};

static GATHER: SourceFile = source_file!("gather.cuh", igemm::SOURCE);
static SOURCE: SourceFile = source_file!("igemm_portable.cu", GATHER);

/// Each tile's M and N.
const TILES: &[(usize, usize)] = &[(128, 128), (128, 64), (64, 64), (256, 16)];
const TILE_K: usize = 16;
const THREADS: usize = 256;
const BLOCKS_PER_SM: usize = 2;
/// A tile that is narrower than this is only for problems that are too.
const NARROW_N: usize = 64;
/// Accuracy sets no limit, but a block counts its steps in 32 bits.
const LONGEST_SUM: usize = 1 << 34;

prices! {
    /// One multiply-add of an SM, with its share of the loads from shared memory.
    FMA_PRODUCT = "gather.fma_product";
    /// One thread's load of A, which first works its address out, and of B.
    A_LOAD = "gather.a_load";
    B_LOAD = "gather.b_load";
    /// The shortest step, which waits for its loads.
    STEP_LATENCY = "gather.step_latency";
    /// Starting a tile, and storing one of its outputs.
    TILE = "gather.tile";
    OUTPUT = "gather.output";
}

#[repr(C)]
struct Params {
    shared: GemmParams,
    a: Operand,
    b: Operand,
}

/// How threads load one operand's tile.
#[derive(Clone, Copy)]
struct Loads {
    k_major: bool,
    vector: usize,
}

pub struct Gathering {
    igemm: Igemm,
    cost: Cost,
}

pub fn solve_portable(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    boxed(portable(&Correlation::new(conv), gpu))
}

/// The best solution that needs no workspace, for another solver to fall back on.
pub fn without_workspace(problem: &Correlation, gpu: &GpuInfo) -> Result<Gathering, Decline> {
    fastest(portable(problem, gpu).into_iter().filter(|solution| solution.workspace() == 0), problem, gpu)
}

/// The best solution that uses no tensor cores, for another solver to fall back on.
pub fn on_fma_units(problem: &Correlation, gpu: &GpuInfo) -> Result<Gathering, Decline> {
    fastest(portable(problem, gpu).into_iter(), problem, gpu)
}

fn fastest(
    solutions: impl Iterator<Item = Gathering>,
    problem: &Correlation,
    gpu: &GpuInfo,
) -> Result<Gathering, Decline> {
    solutions.min_by(|a, b| gpu.estimate_us(&a.cost).total_cmp(&gpu.estimate_us(&b.cost))).ok_or(Decline::TooLarge {
        what: "the terms of a sum",
        most: LONGEST_SUM,
        got: problem.terms(),
    })
}

fn loads(problem: &Correlation) -> [Loads; 2] {
    let vector = |possible| if possible { VECTOR_BYTES / problem.a.dtype.size() } else { 1 };
    let along_window = problem.a.is_fastest(1) && problem.channels > 1;
    let a = Loads {
        k_major: along_window == (problem.kind != Kind::Weights),
        vector: vector(along_window && problem.a.has_vectors(1, problem.channels)),
    };
    // The second axis of `b` runs along K going forward, and along N otherwise.
    let b = match problem.kind {
        Kind::Forward => Loads { k_major: true, vector: vector(problem.b.has_vectors(1, problem.channels)) },
        Kind::Weights if !problem.b.is_fastest(1) => Loads { k_major: true, vector: 1 },
        _ => Loads { k_major: false, vector: vector(problem.b.has_vectors(1, problem.gemm_n)) },
    };
    [a, b]
}

pub fn portable(problem: &Correlation, gpu: &GpuInfo) -> Vec<Gathering> {
    let narrowest_that_covers = TILES.iter().map(|&(_, n)| n).filter(|&n| n >= problem.gemm_n).min();
    let mut solutions = Vec::new();
    for &(m, n) in TILES {
        let is_too_wide = narrowest_that_covers.is_some_and(|narrowest| n > narrowest);
        let is_too_narrow = n < NARROW_N && problem.gemm_n >= NARROW_N;
        if is_too_wide || is_too_narrow {
            continue;
        }
        let tiling = Tiling::new(problem, Tile { m, n, k: TILE_K }, problem.channels, gpu.sms * BLOCKS_PER_SM, gpu);
        for tiling in tiling.schedules(LONGEST_SUM) {
            solutions.push(Gathering::new(tiling, gpu));
        }
    }
    solutions
}

impl Gathering {
    fn new(tiling: Tiling, gpu: &GpuInfo) -> Self {
        let [a, b] = loads(&tiling.problem);
        let Tile { m, n, k } = tiling.tile;
        // Narrow tiles load more fragments for each product.
        let products = (m * n + 16 * (m + n)) * k;
        let busy = FMA_PRODUCT.times(products) + A_LOAD.times(k * m / a.vector) + B_LOAD.times(k * n / b.vector);
        let blocks_on_sm = if tiling.split.is_none() && tiling.tiles() <= gpu.sms { 1 } else { BLOCKS_PER_SM };
        let step = Cost::longest([busy * blocks_on_sm, STEP_LATENCY.once()]);
        let cost = tiling.cost(|steps| step * steps + TILE.once() + OUTPUT.times(m * n));

        // CDNA's LDS does not hold two blocks of the tallest tile, so the compiler is promised only one.
        let promised_blocks = if gpu.warp == 64 { 1 } else { BLOCKS_PER_SM };
        let kernel = Kernel::new::<Params>(&SOURCE, "igemm_portable", THREADS)
            .number("BLOCKS_PER_SM", promised_blocks)
            .flag("A_K_MAJOR", a.k_major)
            .number("A_VECTOR", a.vector)
            .flag("B_K_MAJOR", b.k_major)
            .number("B_VECTOR", b.vector);
        Self { igemm: Igemm::new(tiling, kernel), cost }
    }
}

impl Solution for Gathering {
    fn config(&self) -> String {
        self.igemm.tiling.label()
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn workspace(&self) -> usize {
        self.igemm.tiling.workspace()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.igemm.kernels()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(call, FallbackFlag::NONE) }
    }
}

impl Predicated for Gathering {
    unsafe fn run_with(&self, call: &Call, flag: FallbackFlag) -> Result<()> {
        let problem = &self.igemm.tiling.problem;
        let [n, c, z, y, x] = problem.a.strides;
        let strides = Strides { digit: [n, z, y, x], column: c, group: problem.channels * c };
        let a = Operand { data: call.tensor(problem.a.name), strides };

        let [n, _, z, y, x] = problem.b.strides;
        let [group, column, c] = problem.b_strides();
        let digit = if problem.kind == Kind::Weights { [n, z, y, x] } else { [z, y, x, c] };
        let b = Operand { data: call.tensor(problem.b.name), strides: Strides { digit, column, group } };
        let scratch = Scratch { partials: call.workspace, flag };
        // SAFETY: the caller's promise; the strides are those of the tensors.
        unsafe { self.igemm.launch(call, scratch, |shared| Params { shared, a, b }) }
    }
}
