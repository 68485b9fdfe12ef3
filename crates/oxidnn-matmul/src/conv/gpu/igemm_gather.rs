//! The two implicit GEMMs that take any strides: on `mma.sync`, and on plain arithmetic.

use oxidnn_core::cost::{Cost, Price};
use oxidnn_core::gpu::{GpuInfo, Kernel, SM80, SourceFile};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::tensor::VECTOR_BYTES;
use oxidnn_core::{Result, source_file};

use super::epilogue::{Operand, Strides};
use super::fallback::Predicated;
use super::igemm::{self, Alarm, Igemm, Scratch, Shared, Tile, Tiling};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind};

static GATHER: SourceFile = source_file!("gather.cuh", igemm::SOURCE);

const THREADS: usize = 256;
const BLOCKS_PER_SM: usize = 2;
/// Accuracy sets no limit, but a block counts its steps in 32 bits.
const LONGEST_SUM: usize = 1 << 34;

prices! {
    /// One multiply-add of an SM, with its share of the loads from shared memory.
    MMA_PRODUCT = "gather.mma_product";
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

/// What multiplies the gathered tiles.
struct Math {
    file: SourceFile,
    entry: &'static str,
    /// Rows and columns.
    tiles: &'static [(usize, usize)],
    step: usize,
    product: &'static Price,
}

static MMA: Math = Math {
    file: source_file!("igemm_sm80.cu", GATHER, igemm::FRAGMENTS, SM80),
    entry: "igemm_sm80",
    tiles: &[(128, 128), (128, 64), (64, 64), (128, 16)],
    step: 32,
    product: &MMA_PRODUCT,
};

static FMA: Math = Math {
    file: source_file!("igemm_portable.cu", GATHER),
    entry: "igemm_portable",
    tiles: &[(128, 128), (128, 64), (64, 64), (256, 16)],
    step: 16,
    product: &FMA_PRODUCT,
};

#[repr(C)]
struct Params {
    shared: Shared,
    source: Operand,
    factor: Operand,
}

/// How threads load one operand's tile.
#[derive(Clone, Copy)]
struct Loads {
    along_depth: bool,
    vector: usize,
}

pub struct Gathering {
    igemm: Igemm,
    cost: Cost,
}

pub fn solve_sm80(problem: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    boxed(on_mma_sync(&Correlation::new(problem), gpu)?)
}

pub fn on_mma_sync(of: &Correlation, gpu: &GpuInfo) -> Result<Vec<Gathering>, Decline> {
    if gpu.arch < 80 {
        return Err(Decline::Arch { need: "sm_80 or later", have: gpu.arch });
    }
    if of.source.dtype.size() != 2 {
        return Err(Decline::DType { need: "fp16 or bf16", have: of.source.dtype });
    }
    Ok(configurations(&MMA, of, gpu))
}

pub fn solve_portable(problem: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    boxed(configurations(&FMA, &Correlation::new(problem), gpu))
}

/// The best solution that needs no workspace, for another solver to fall back on.
pub fn without_workspace(of: &Correlation, gpu: &GpuInfo) -> Result<Gathering, Decline> {
    fastest(on_mma_sync(of, gpu)?.into_iter().filter(|solution| solution.workspace() == 0), gpu)
}

/// The best solution that uses no tensor cores, likewise.
pub fn on_fma_units(of: &Correlation, gpu: &GpuInfo) -> Result<Gathering, Decline> {
    fastest(configurations(&FMA, of, gpu).into_iter(), gpu)
}

fn fastest(solutions: impl Iterator<Item = Gathering>, gpu: &GpuInfo) -> Result<Gathering, Decline> {
    solutions
        .min_by(|a, b| gpu.estimate_us(&a.cost).total_cmp(&gpu.estimate_us(&b.cost)))
        .ok_or(Decline::Needs("a shorter sum"))
}

fn loads(of: &Correlation) -> [Loads; 2] {
    let vector = |possible| if possible { VECTOR_BYTES / of.source.dtype.size() } else { 1 };
    let along_window = of.source.is_fastest(1) && of.channels > 1;
    let source = Loads {
        along_depth: along_window == (of.kind != Kind::Weights),
        vector: vector(along_window && of.source.has_vectors(1, of.channels)),
    };
    // The factor's second axis is the depth going forward, and the columns otherwise.
    let factor = match of.kind {
        Kind::Forward => Loads { along_depth: true, vector: vector(of.factor.has_vectors(1, of.channels)) },
        Kind::Weights if !of.factor.is_fastest(1) => Loads { along_depth: true, vector: 1 },
        _ => Loads { along_depth: false, vector: vector(of.factor.has_vectors(1, of.columns)) },
    };
    [source, factor]
}

fn configurations(math: &'static Math, of: &Correlation, gpu: &GpuInfo) -> Vec<Gathering> {
    let [source, factor] = loads(of);
    let narrowest = math.tiles.iter().map(|&(_, columns)| columns).filter(|&columns| columns >= of.columns).min();
    let useful = math
        .tiles
        .iter()
        .filter(|&&(_, columns)| columns <= narrowest.unwrap_or(usize::MAX) && (columns >= 64 || of.columns < 64));
    let tilings = useful.flat_map(|&(rows, columns)| {
        Tiling::new(of, Tile { rows, columns, step: math.step }, of.channels, gpu.sms * BLOCKS_PER_SM, gpu)
            .schedules(LONGEST_SUM)
    });
    let solution = |tiling: Tiling| {
        let Tile { rows, columns, step } = tiling.tile;
        // Narrow tiles load more fragments for each product.
        let products = (rows * columns + 16 * (rows + columns)) * step;
        let busy = math.product.times(products)
            + A_LOAD.times(step * rows / source.vector)
            + B_LOAD.times(step * columns / factor.vector);
        let blocks_on_sm = if tiling.split.is_none() && tiling.tiles() <= gpu.sms { 1 } else { BLOCKS_PER_SM };
        let step = Cost::longest([busy * blocks_on_sm, STEP_LATENCY.once()]);
        let cost = tiling.cost(|steps| step * steps + TILE.once() + OUTPUT.times(rows * columns));

        let kernel = Kernel::new::<Params>(&math.file, math.entry, THREADS)
            .number("BLOCKS_PER_SM", BLOCKS_PER_SM)
            .flag("SOURCE_ALONG_DEPTH", source.along_depth)
            .number("SOURCE_VECTOR", source.vector)
            .flag("FACTOR_ALONG_DEPTH", factor.along_depth)
            .number("FACTOR_VECTOR", factor.vector);
        Gathering { igemm: Igemm::new(tiling, kernel), cost }
    };
    tilings.map(solution).collect()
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
        unsafe { self.run_with(call, Alarm::NONE) }
    }
}

impl Predicated for Gathering {
    unsafe fn run_with(&self, call: &Call, alarm: Alarm) -> Result<()> {
        let of = &self.igemm.tiling.of;
        let [n, c, z, y, x] = of.source.strides;
        let strides = Strides { digit: [n, z, y, x], column: c, group: of.channels * c };
        let source = Operand { data: call.tensor(of.source.name), strides };

        let [n, _, z, y, x] = of.factor.strides;
        let [group, column, c] = of.factor_strides();
        let digit = if of.kind == Kind::Weights { [n, z, y, x] } else { [z, y, x, c] };
        let factor = Operand { data: call.tensor(of.factor.name), strides: Strides { digit, column, group } };
        // SAFETY: the caller's promise; the strides are those of the tensors.
        unsafe {
            self.igemm.launch(call, Scratch { partials: call.workspace, alarm }, |shared| Params {
                shared,
                source,
                factor,
            })
        }
    }
}
