//! The two implicit GEMMs that take any strides: on `mma.sync`, and on plain arithmetic.

use oxidnn_core::gpu::{GpuInfo, Kernel, SM80, SourceFile};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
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

/// What multiplies the gathered tiles.
struct Math {
    file: SourceFile,
    entry: &'static str,
    /// Rows and columns.
    tiles: &'static [(usize, usize)],
    step: usize,
    /// What one SM sustains in a cycle.
    products_per_cycle: f64,
}

static MMA: Math = Math {
    file: source_file!("igemm_sm80.cu", GATHER, igemm::FRAGMENTS, SM80),
    entry: "igemm_sm80",
    tiles: &[(128, 128), (128, 64), (64, 64), (128, 16)],
    step: 32,
    products_per_cycle: 530.0,
};

static FMA: Math = Math {
    file: source_file!("igemm_portable.cu", GATHER),
    entry: "igemm_portable",
    tiles: &[(128, 128), (128, 64), (64, 64), (256, 16)],
    step: 16,
    products_per_cycle: 83.0,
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
    estimate_us: f64,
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
    fastest(on_mma_sync(of, gpu)?.into_iter().filter(|solution| solution.workspace() == 0))
}

/// The best solution that uses no tensor cores, likewise.
pub fn on_fma_units(of: &Correlation, gpu: &GpuInfo) -> Result<Gathering, Decline> {
    fastest(configurations(&FMA, of, gpu).into_iter())
}

fn fastest(solutions: impl Iterator<Item = Gathering>) -> Result<Gathering, Decline> {
    solutions.min_by(|a, b| a.estimate_us.total_cmp(&b.estimate_us)).ok_or(Decline::Needs("a shorter sum"))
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
        Tiling::new(of, Tile { rows, columns, step: math.step }, of.channels, gpu.sms * BLOCKS_PER_SM)
            .schedules(LONGEST_SUM)
    });
    let solution = |tiling: Tiling| {
        let Tile { rows, columns, step } = tiling.tile;
        // Cycles of one SM: a load costs it about one for every few threads, and a stored element a fifth of one.
        let loading =
            (step * rows) as f64 / source.vector as f64 / 3.5 + (step * columns) as f64 / factor.vector as f64 / 6.0;
        let busy = (rows * columns * step) as f64 / math.products_per_cycle
            * (1.0 + 16.0 / rows as f64 + 16.0 / columns as f64)
            / 1.25
            + loading;
        let sharing = if tiling.split.is_none() && tiling.tiles() <= gpu.sms { 1.0 } else { BLOCKS_PER_SM as f64 };
        let (step_cycles, job_cycles) = ((busy * sharing).max(700.0), 1500.0 + (rows * columns) as f64 * 0.2);
        let estimate_us = tiling.estimate_us(gpu, step_cycles / gpu.clock_mhz, job_cycles / gpu.clock_mhz);

        let kernel = Kernel::new::<Params>(&math.file, math.entry, THREADS)
            .number("BLOCKS_PER_SM", BLOCKS_PER_SM)
            .flag("SOURCE_ALONG_DEPTH", source.along_depth)
            .number("SOURCE_VECTOR", source.vector)
            .flag("FACTOR_ALONG_DEPTH", factor.along_depth)
            .number("FACTOR_VECTOR", factor.vector);
        Gathering { igemm: Igemm::new(tiling, kernel), estimate_us }
    };
    tilings.map(solution).collect()
}

impl Solution for Gathering {
    fn config(&self) -> String {
        self.igemm.tiling.label()
    }

    fn estimate_us(&self) -> f64 {
        self.estimate_us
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

        let ([n, _, z, y, x], [group, column, c]) = (of.factor.strides, of.factor_strides());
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
