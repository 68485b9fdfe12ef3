//! Two solvers over one tiling: plain loads for any GPU, and a ring in shared memory for sm_80 and later.

mod tiling;

use oxidnn_core::cost::{Cost, DRAM_BYTE};
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, Feature, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Problem, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::tensor::{DType, Dims, TensorDesc, VECTOR_BYTES, Walk};
use oxidnn_core::{Result, source_file};
use oxidnn_cpu::sums::LONGEST_CHAIN;

use self::tiling::Tiling;
use super::BatchNorm;
use crate::engines::activation::{self, Mode};

prices! {
    START = "batch_norm.launch";
    /// A byte of a run that is shorter than a cache line, which wastes some of each access.
    SHORT_RUN_BYTE = "batch_norm.short_run_byte";
    /// A byte of partial sums that one block adds up.
    PARTIAL_BYTE = "batch_norm.partial_byte";
    /// What a byte costs more without asynchronous copies.
    STREAMED_BYTE = "batch_norm.streamed.byte";
    /// The latency of starting a sweep, and of each of its steps.
    STREAMED_SWEEP = "batch_norm.streamed.sweep";
    STREAMED_STEP = "batch_norm.streamed.step";
    /// Another launch, to pass partial sums between blocks.
    STREAMED_REDUCTION = "batch_norm.streamed.reduction";
    /// A byte that one SM moves, at the most that it can.
    SM_BYTE = "batch_norm.resident.sm_byte";
    /// Adding up a round's sums over the grid, or within a block.
    GRID_REDUCTION = "batch_norm.resident.grid_reduction";
    BLOCK_REDUCTION = "batch_norm.resident.block_reduction";
}

static SWEEPS: SourceFile = source_file!("sweeps.cuh", activation::SOURCE);
static STREAMED: SourceFile = source_file!("streamed.cu", SWEEPS);
static PROGRESS: SourceFile = source_file!("progress.cuh", SWEEPS);
static RESIDENT: SourceFile = source_file!("resident.cu", PROGRESS);
static CLEAR: SourceFile = source_file!("clear.cu");

const STREAMED_THREADS: usize = 256;
const STEPS_IN_FLIGHT: usize = 4;
const MOST_WAVES: usize = 4;
const RESIDENT_THREADS: usize = 512;
const CLEAR_THREADS: usize = 256;
/// Two f32 sums.
const SUMS_BYTES: usize = 8;

#[derive(Clone, Copy)]
#[repr(C)]
struct Parameter {
    data: Address,
    is_f32: usize,
}

#[repr(C)]
struct Params {
    tensors: [Address; 5],
    affine: [Parameter; 4],
    statistics: [[Parameter; 2]; 4],
    partials: Address,
    flags: Address,
    wide_per_value: f64,
    span: Divisor,
    lanes: Divisor,
    inner_rows: Divisor,
    feature_stride: usize,
    features: usize,
    rows: usize,
    tiles: usize,
    outer_stride: u32,
    inner_stride: u32,
    width: u32,
    width_log2: u32,
    rows_per_step: u32,
    parts: u32,
    first_sweep: u32,
    measures: u32,
    inverse: u32,
    frozen: u32,
    epsilon: f32,
    momentum: f32,
    per_value: f32,
    unbias: f32,
    activation: [f32; 3],
    walks: [[Walk; 2]; 5],
}

#[repr(C)]
struct ClearParams {
    flags: Address,
    count: usize,
}

/// How tiles are dealt to blocks.
#[derive(Clone, Copy)]
struct Grid {
    tiling: Tiling,
    tiles: usize,
    /// The rows of one step.
    rows_per_step: usize,
    /// The blocks of one tile.
    parts: usize,
    /// The tiles in one round.
    together: usize,
}

impl Grid {
    /// A block for each tile.
    fn new(problem: &BatchNorm, tiling: Tiling, threads: usize) -> Self {
        let tiles = problem.features().div_ceil(tiling.width);
        Self { tiling, tiles, rows_per_step: threads / tiling.lanes(), parts: 1, together: tiles }
    }

    /// Spreads `together` tiles over at most `blocks`, if each block then has a few steps to make.
    fn spread(self, together: usize, blocks: usize) -> Option<Self> {
        let parts = (blocks / together.max(1)).min(self.tiling.rows / (2 * self.rows_per_step));
        (parts > 1 && together > 0).then_some(Self { parts, together, ..self })
    }

    fn steps(&self) -> usize {
        self.tiling.rows.div_ceil(self.parts * self.rows_per_step)
    }

    fn partials_bytes(&self, reductions: usize) -> usize {
        if self.parts > 1 { reductions * self.tiles * self.parts * self.tiling.width * SUMS_BYTES } else { 0 }
    }

    /// The words that `progress.cuh` needs.
    fn flags(&self, reductions: usize) -> usize {
        self.together * self.parts + reductions * self.tiles * (self.parts + 1)
    }

    /// Moving the tensors, if a later sweep finds `kept` bytes on the chip.
    fn traffic(&self, problem: &BatchNorm, kept: f64) -> Cost {
        let bytes = problem.tensors().map(|tensor| tensor.map_or(0.0, |(_, desc)| desc.bytes() as f64));
        let [x, _, dy, ..] = bytes;
        let inputs = bytes[..3].iter().sum::<f64>();
        let after_measuring = if problem.measures() { x } else { 0.0 };
        let after_summing = if masks_once(problem) { x + dy } else { f64::from(problem.is_backward()) * inputs };
        let again = (after_measuring + after_summing) * (1.0 - kept / inputs).max(0.0);
        let run = if self.tiling.span == 1 { self.tiling.width * problem.layer.x.dtype().size() } else { usize::MAX };
        let price = if run < 128 { &SHORT_RUN_BYTE } else { &DRAM_BYTE };
        price.times(bytes.iter().sum::<f64>() + again)
    }

    /// A block adding up its tile's partial sums.
    fn gathering(&self) -> Cost {
        PARTIAL_BYTE.times(self.parts * self.tiling.width * SUMS_BYTES)
    }
}

struct Sweeps {
    problem: BatchNorm,
    grid: Grid,
    kernel: Kernel,
    /// It runs first, if blocks wait for each other.
    clear: Option<Kernel>,
    /// Whether each sweep is a launch of its own.
    staged: bool,
    cost: Cost,
}

/// Whether the last sweep reads `dresidual` back. That is exact if the activation only passes or stops each value of dy.
fn masks_once(problem: &BatchNorm) -> bool {
    let layer = &problem.layer;
    problem.is_backward() && layer.residual.is_some() && matches!(layer.activation, Mode::Relu | Mode::ClippedRelu)
}

fn kernel(problem: &BatchNorm, grid: &Grid, file: &'static SourceFile, entry: &'static str, threads: usize) -> Kernel {
    let [_, residual, .., dresidual] = problem.tensors();
    Kernel::new::<Params>(file, entry, threads)
        .dtype("X", problem.layer.x.dtype())
        .dtype("Y", problem.layer.y.dtype())
        .dtype("Residual", residual.map(|(_, desc)| desc.dtype()))
        .flag("BACKWARD", problem.is_backward())
        .flag("HAS_DRESIDUAL", dresidual.is_some())
        .flag("MASKS_ONCE", masks_once(problem))
        .flag("LONG", problem.reductions() > 0 && grid.steps() > LONGEST_CHAIN)
        .text("ACTIVATION", problem.layer.activation.name())
        .flag("STRIDED", grid.tiling.is_strided)
        .number("VECTOR", grid.tiling.vector)
}

/// The blocks on an SM, and the steps that a thread loads at a time. Short vectors need more of both to keep the memory busy,
/// and leave the registers for that. Strided offsets into several tensors leave fewer.
fn streaming(problem: &BatchNorm, tiling: &Tiling) -> (usize, usize) {
    let inputs = problem.tensors()[..3].iter().flatten().count();
    match tiling.vector {
        _ if tiling.is_strided => (2, if inputs > 1 { 2 } else { STEPS_IN_FLIGHT }),
        1 | 2 if inputs < 3 => (4, 2 * STEPS_IN_FLIGHT),
        _ => (2, STEPS_IN_FLIGHT),
    }
}

pub fn solve_portable(problem: &BatchNorm, gpu: &GpuInfo) -> Solutions {
    let reductions = problem.reductions();
    let grids = Tiling::all(problem, STREAMED_THREADS).into_iter().flat_map(|tiling| {
        let whole = Grid::new(problem, tiling, STREAMED_THREADS);
        let blocks = streaming(problem, &tiling).0 * gpu.sms;
        // Tiles that do not divide one wave evenly are better spread over several.
        let waves = if whole.tiles > blocks / MOST_WAVES { 1..=MOST_WAVES } else { 1..=1 };
        let mut grids = Vec::from_iter(waves.filter_map(|waves| whole.spread(whole.tiles, waves * blocks)));
        grids.dedup_by_key(|grid| grid.parts);
        std::iter::once(whole).chain(grids)
    });
    boxed(grids.map(|grid| {
        let staged = grid.parts > 1 && reductions > 0;
        let (blocks_per_sm, in_flight) = streaming(problem, &grid.tiling);
        let kernel = kernel(problem, &grid, &STREAMED, "batch_norm_streamed", STREAMED_THREADS);
        let kernel = kernel.number("BLOCKS_PER_SM", blocks_per_sm).number("STEPS_IN_FLIGHT", in_flight).starts_early();
        let waves = (grid.tiles * grid.parts).div_ceil(blocks_per_sm * gpu.sms);
        let steps = (grid.steps() * STEPS_IN_FLIGHT).div_ceil(in_flight.max(STEPS_IN_FLIGHT));
        let latency = (STREAMED_SWEEP.once() + STREAMED_STEP.times(steps)) * (waves * (reductions + 1));
        let traffic = grid.traffic(problem, 0.3 * gpu.l2_bytes as f64) + STREAMED_BYTE.times(problem.work().bytes);
        let reducing = (STREAMED_REDUCTION.once() + grid.gathering()) * if staged { reductions } else { 0 };
        let cost = Cost::longest([START.once() + traffic, latency]) + reducing;
        Sweeps { problem: problem.clone(), grid, kernel, clear: None, staged, cost }
    }))
}

pub fn solve_resident(problem: &BatchNorm, gpu: &GpuInfo) -> Solutions {
    Decline::unless_features(gpu, &[Feature::AsyncCopy, Feature::CachePolicy])?;
    let layer = &problem.layer;
    let reductions = problem.reductions();
    Decline::require(
        reductions > 0,
        "a pass that reads its inputs more than once",
        "a forward pass with given statistics",
    )?;
    Decline::require(
        !problem.is_backward() || layer.y.dtype() == layer.x.dtype(),
        "dy of the type of x",
        format_args!("dy of {} and x of {}", layer.y.dtype(), layer.x.dtype()),
    )?;
    let tilings = Tiling::all(problem, RESIDENT_THREADS);
    Decline::require(
        tilings[0].vector * layer.x.dtype().size() == VECTOR_BYTES,
        "tensors that all have one layout, in aligned runs of 16 bytes",
        format_args!(
            "x of shape {} with strides {}, and y with strides {}",
            Dims(layer.x.shape()),
            Dims(layer.x.strides()),
            Dims(layer.y.strides())
        ),
    )?;

    let slot_bytes = problem.tensors()[..3].iter().flatten().count() * RESIDENT_THREADS * VECTOR_BYTES;
    let scratch_bytes = (RESIDENT_THREADS + 2) * tilings[0].vector * SUMS_BYTES;
    let slots = (gpu.shared_bytes.saturating_sub(scratch_bytes) / slot_bytes).min(32);
    Decline::require(
        slots >= 2,
        "shared memory for two steps of its inputs",
        format_args!("{} bytes", gpu.shared_bytes),
    )?;

    // A block has a thread to watch each part of its tile.
    let sms = gpu.sms.min(RESIDENT_THREADS);
    let grids = tilings.into_iter().flat_map(|tiling| {
        let whole = Grid::new(problem, tiling, RESIDENT_THREADS);
        // More rounds are only of use until a round fits in the rings.
        let mut sizes: Vec<_> = (1..=whole.tiles.min(32)).map(|rounds| whole.tiles.div_ceil(rounds)).collect();
        sizes.dedup();
        let mut spread: Vec<_> = sizes.into_iter().filter_map(|together| whole.spread(together, sms)).collect();
        spread.dedup_by_key(|grid| grid.parts);
        spread.truncate(1 + spread.iter().position(|grid| grid.steps() <= slots).unwrap_or(spread.len()));
        std::iter::once(whole).chain(spread)
    });
    boxed(grids.map(|grid| {
        let kernel = kernel(problem, &grid, &RESIDENT, "batch_norm_resident", RESIDENT_THREADS);
        let kernel =
            kernel.number("BLOCKS_PER_SM", 1).number("SLOTS", slots).shared_memory(slots * slot_bytes + scratch_bytes);
        let clear = (grid.parts > 1)
            .then(|| Kernel::new::<ClearParams>(&CLEAR, "batch_norm_clear", CLEAR_THREADS).starts_early());
        let blocks = (grid.together * grid.parts).min(gpu.sms);
        let rounds = (grid.tiles * grid.parts).div_ceil(blocks.max(1)) as f64;
        let traffic =
            grid.traffic(problem, rounds * ((blocks * slots * slot_bytes) as f64 + 0.4 * gpu.l2_bytes as f64));
        let issuing = SM_BYTE.times((reductions + 1) * grid.steps() * slot_bytes) * rounds;
        let reducing = if grid.parts > 1 { GRID_REDUCTION.once() + grid.gathering() } else { BLOCK_REDUCTION.once() };
        let cost = START.once() + Cost::longest([traffic, issuing]) + reducing * (rounds * reductions as f64);
        Sweeps { problem: problem.clone(), grid, kernel: kernel.starts_early(), clear, staged: false, cost }
    }))
}

impl Sweeps {
    fn params(&self, call: &Call) -> Params {
        let Self { problem, grid: Grid { tiling, tiles, rows_per_step, parts, .. }, .. } = self;
        let layer = &problem.layer;
        let tensors = problem.tensors();
        let values = problem.values() as f32;
        let parameter =
            |name, dtype| Parameter { data: call.tensor_or_null(name), is_f32: (dtype == DType::F32).into() };
        let pair = |pair: Option<([_; 2], &TensorDesc)>| {
            let (names, dtype) = pair.map_or(([""; 2], DType::F32), |(names, desc)| (names, desc.dtype()));
            names.map(|name| parameter(name, dtype))
        };
        Params {
            tensors: tensors.map(|tensor| tensor.map_or(Address::NULL, |(name, _)| call.tensor(name))),
            affine: ["scale", "bias", "dscale", "dbias"].map(|name| parameter(name, layer.scale_type)),
            statistics: problem.statistics_pairs().map(pair),
            partials: call.workspace,
            flags: call.workspace.plus(self.grid.partials_bytes(problem.reductions())),
            wide_per_value: 1.0 / problem.values().max(1) as f64,
            span: tiling.span.into(),
            lanes: tiling.lanes().into(),
            inner_rows: tiling.inner.0.into(),
            feature_stride: tiling.feature_stride,
            features: problem.features(),
            rows: tiling.rows,
            tiles: *tiles,
            outer_stride: tiling.outer_stride as u32,
            inner_stride: tiling.inner.1 as u32,
            width: tiling.width as u32,
            width_log2: tiling.width.ilog2(),
            rows_per_step: *rows_per_step as u32,
            parts: *parts as u32,
            first_sweep: 0,
            measures: problem.measures().into(),
            inverse: problem.statistics().is_inverse().into(),
            frozen: problem.statistics().is_frozen().into(),
            epsilon: call.scalars.float_or("epsilon", 0.0) as f32,
            momentum: if values == 0.0 { 0.0 } else { call.scalars.float_or("momentum", 0.0) as f32 },
            per_value: if values == 0.0 { 0.0 } else { 1.0 / values },
            unbias: values / (values - 1.0).max(1.0),
            activation: layer.activation.with(call.scalars).parameters,
            walks: tensors.map(|tensor| problem.walks(&tensor.map_or(layer.x, |(_, desc)| desc))),
        }
    }
}

impl Solution for Sweeps {
    fn config(&self) -> String {
        format!("{}x{}_parts{}", self.grid.tiling.width, self.grid.tiling.span, self.grid.parts)
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn workspace(&self) -> usize {
        let reductions = self.problem.reductions();
        let flags = if self.clear.is_some() { self.grid.flags(reductions) } else { 0 };
        self.grid.partials_bytes(reductions) + flags * size_of::<u32>()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.clear.iter().chain([&self.kernel]).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let mut params = self.params(call);
        if let Some(clear) = &self.clear {
            let count = self.grid.flags(self.problem.reductions());
            // SAFETY: the workspace ends with these words.
            unsafe { clear.launch_over(call.stream, count, &ClearParams { flags: params.flags, count })? };
        }
        let launches = if self.staged { self.problem.reductions() + 1 } else { 1 };
        for sweep in 0..launches {
            params.first_sweep = sweep as u32;
            // SAFETY: the caller's promise; the workspace holds every part's sums for each reduction.
            unsafe { self.kernel.launch(call.stream, self.grid.together * self.grid.parts, &params)? };
        }
        Ok(())
    }
}
