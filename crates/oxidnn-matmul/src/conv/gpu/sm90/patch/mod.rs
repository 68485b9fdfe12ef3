//! Layers with up to four input channels, such as stems, straight from patches of the image. `patch.cuh` has the terms.

pub mod bands;

use oxidnn_core::cost::Cost;
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile, TensorAccess, TensorMap, TensorMapSpec};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::{Result, source_file};

use self::bands::{Banded, CELL_CHANNELS, Sheets};
use super::cost;
use super::shared_memory::epilogue_bytes;
use super::store::{self, StoreMode};
use super::warpgroups::{Schedule, WARPGROUP_THREADS};
use super::{BLOCK, ROW_BYTES, Sm90, maps};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind};
use crate::conv::gpu::epilogue::{Operand, WINDOW_AXES};
use crate::conv::gpu::igemm::{self, GemmParams, Igemm, LONGEST_TENSOR_CORE_SUM, Scratch, Tile, Tiling};
use crate::conv::gpu::rewrites::MainLoop;

pub static PATCH: SourceFile = source_file!("patch.cuh", igemm::SOURCE);
pub static GRADIENT: SourceFile = source_file!("patch_gradient.cuh", PATCH);
static FORWARD: SourceFile = source_file!("patch_forward.cu", PATCH, store::SOURCE);
static WEIGHTS: SourceFile = source_file!("patch_weights.cu", GRADIENT, super::UNITS);

prices! {
    /// A cycle in which a block uses shared memory, beside other blocks and alone.
    SHARED_CYCLE = "patches.shared_cycle";
    LONE_SHARED_CYCLE = "patches.lone_shared_cycle";
    /// Waiting for a band's patch.
    BAND_LATENCY = "patches.band_latency";
    /// Loading the filter.
    pub START = "patches.start";
    /// Storing a block's partial sums.
    TILE = "patches.tile";
}

/// The pixels in a band.
const BANDS: [usize; 2] = [256, 512];
/// One instruction takes this many taps, and a row of shared memory holds this many instructions' worth.
pub const TAPS_IN_SLICE: usize = 4;
const SLICES_IN_ROW: usize = 4;

#[repr(C)]
struct ForwardParams {
    out: TensorMap,
    shared: GemmParams,
    sheets: Sheets,
    filter: Operand,
    tiles: usize,
}

#[repr(C)]
struct WeightsParams {
    gradient: TensorMap,
    shared: GemmParams,
    sheets: Sheets,
}

struct Patches {
    igemm: Igemm,
    band: usize,
    sheets: Sheets,
    tiles: usize,
    /// The map of the feature map, if TMA moves that.
    map: Option<TensorMapSpec>,
    cost: Cost,
}

/// Declines a layer that is not a stem.
pub fn check(problem: &Correlation) -> Result<(), Decline> {
    Decline::require(problem.kind != Kind::Data, "a pass that reads the image", problem.kind)?;
    Decline::require(problem.groups == 1, "one group", problem.groups)?;
    Decline::unless_at_most("the image's channels", problem.channels, CELL_CHANNELS)
}

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let problem = Correlation::new(conv);
    Sm90::check_halves(&problem, gpu)?;
    check(&problem)?;
    let mut solutions = Vec::new();
    for band in BANDS {
        let Some(banded) = Banded::new(&problem, band) else { continue };
        solutions.extend(if problem.kind == Kind::Weights { weights(&banded, gpu) } else { forward(&banded, gpu) });
    }
    let feature = if problem.kind == Kind::Weights { problem.b } else { problem.out };
    Decline::require(
        !solutions.is_empty(),
        "a patch that fits in shared memory, and a gradient that TMA can read",
        format_args!("{}, and {feature}", problem.filter_settings()),
    )?;
    boxed(solutions)
}

/// One band, if each 64 of its pixels keep shared memory busy for `block_cycles` and cost `storing` to store.
pub fn band_cost(banded: &Banded, block_cycles: usize, storing: Cost, blocks_per_sm: usize) -> Cost {
    /// Filling the patch stores about this many cells a cycle.
    const CELLS_IN_CYCLE: usize = 3;
    let blocks = banded.band / BLOCK;
    let cycles = blocks * block_cycles + banded.cells / CELLS_IN_CYCLE;
    let storing = storing * blocks;
    let sharing = (SHARED_CYCLE.times(cycles) + storing.clone()) * blocks_per_sm;
    Cost::longest([sharing, LONE_SHARED_CYCLE.times(cycles) + storing + BAND_LATENCY.once()])
}

fn forward(banded: &Banded, gpu: &GpuInfo) -> Option<Patches> {
    let Banded { ref problem, band, sheets, .. } = *banded;
    let mma_n = [16, 32, 64, 96].into_iter().find(|&n| n >= problem.gemm_n).unwrap_or(2 * BLOCK);
    let tile = Tile { m: band, n: mma_n.next_multiple_of(BLOCK), k: problem.taps() * CELL_CHANNELS };
    let mut tiling = Tiling::new(problem, tile, CELL_CHANNELS, gpu.sms, gpu);
    let out = StoreMode::choose(&tiling, false);
    let slices = problem.taps().div_ceil(TAPS_IN_SLICE);
    let kernel =
        Kernel::new::<ForwardParams>(&FORWARD, "patch_forward", 2 * WARPGROUP_THREADS).number("SLICES", slices);
    let kernel = out.configure(kernel, &tiling.problem, mma_n, Schedule::Cooperative);
    // Each panel of the filter comes with its taps' offsets.
    let panel_bytes = mma_n * ROW_BYTES + SLICES_IN_ROW * TAPS_IN_SLICE * size_of::<i32>();
    let bytes = slices.div_ceil(SLICES_IN_ROW) * panel_bytes + epilogue_bytes(&tiling, Schedule::Cooperative);
    let (kernel, blocks_per_sm) = banded.configure(kernel, bytes, gpu)?;
    tiling.resident *= blocks_per_sm;

    // One warpgroup stores while the other multiplies.
    let storing = cost::store(out, &tiling) * (BLOCK * mma_n / 2);
    // A slice takes 16 cycles to pick A out of the patch, and one for each four columns of B.
    let each_band = band_cost(banded, slices * (16 + mma_n / 4), storing, blocks_per_sm);
    let tiles = banded.bands * tiling.n_tiles();
    let bands_in_tile = tiles as f64 / tiling.tiles() as f64;
    let cost = START.once() + tiling.cost(|steps| each_band * (steps * bands_in_tile));
    Some(Patches { igemm: Igemm::new(tiling, kernel), band, sheets, tiles, map: out.map(), cost })
}

fn weights(banded: &Banded, gpu: &GpuInfo) -> Option<Patches> {
    let Banded { ref problem, band, sheets, .. } = *banded;
    let is_planar = !problem.b.is_fastest(1);
    let order = if is_planar { [4, 1, 3, 2, 0] } else { [1, 4, 3, 2, 0] };
    let map = maps::map(&problem.b, &order, TensorAccess::Tile([BLOCK, BLOCK, 1, 1, 1]))?;
    // The block has a thread for each row of its tile.
    let m = (problem.taps() * CELL_CHANNELS).next_multiple_of(WARPGROUP_THREADS).min(2 * WARPGROUP_THREADS);
    let mma_n = if problem.gemm_n <= BLOCK / 2 { BLOCK / 2 } else { BLOCK };
    let kernel =
        Kernel::new::<WeightsParams>(&WEIGHTS, "patch_weights", m).number("MMA_N", mma_n).flag("PLANES", is_planar);
    // Each stage has a barrier.
    let stage_bytes = BLOCK * ROW_BYTES + size_of::<u64>();
    let (kernel, blocks_per_sm) = banded.configure(kernel, band / BLOCK * stage_bytes, gpu)?;

    let tiling = Tiling::new(problem, Tile { m, n: BLOCK, k: band }, CELL_CHANNELS, gpu.sms * blocks_per_sm, gpu);
    let each_band = band_cost(banded, 64 + m * (64 + mma_n) / 56, Cost::ZERO, blocks_per_sm);
    let (cost, tiling) = best_split(tiling, LONGEST_TENSOR_CORE_SUM, &each_band, gpu)?;
    Some(Patches { igemm: Igemm::new(tiling, kernel), band, sheets, tiles: banded.bands, map: Some(map), cost })
}

/// The cheapest way to deal a weight gradient's bands to blocks, and its cost.
pub fn best_split(tiling: Tiling, longest_sum: usize, each_band: &Cost, gpu: &GpuInfo) -> Option<(Cost, Tiling)> {
    let splits = tiling.schedules(longest_sum).into_iter().filter(|tiling| tiling.split.is_some());
    let costs = splits.map(|tiling| (tiling.cost(|steps| each_band.clone() * steps + TILE.once()), tiling));
    costs.min_by(|a, b| gpu.estimate_us(&a.0).total_cmp(&gpu.estimate_us(&b.0)))
}

impl Solution for Patches {
    fn config(&self) -> String {
        format!("band{}", self.band)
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
        let problem = &self.igemm.tiling.problem;
        let scratch = Scratch::at(call.workspace);
        let feature = call.tensor(if problem.kind == Kind::Weights { problem.b.name } else { problem.out.name });
        let map = self.map.map_or(Ok(TensorMap::default()), |map| map.encode(call.stream, feature))?;
        let mut sheets = self.sheets;
        sheets.image = Operand::of_pixels(call, &problem.a);
        if problem.kind == Kind::Weights {
            // SAFETY: the caller's promise; the map and the strides are those of the tensors.
            return unsafe {
                self.igemm.launch(call, scratch, |shared| WeightsParams { gradient: map, shared, sheets })
            };
        }
        let filter = Operand::new(call, &problem.b, WINDOW_AXES, 0);
        let tiles = self.tiles;
        // SAFETY: the caller's promise; the map and the strides are those of the tensors.
        unsafe { self.igemm.launch(call, scratch, |shared| ForwardParams { out: map, shared, sheets, filter, tiles }) }
    }
}
