//! The depthwise solvers whose blocks stage whole regions in shared memory: by TMA, or else by `cp.async`.

use std::sync::Arc;

use oxidnn_core::cost::{Cost, DRAM_BYTE};
use oxidnn_core::gpu::{Feature, GpuInfo, Kernel, SourceFile, TensorAccess, TensorMap, TensorMapSpec};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::tensor::VECTOR_BYTES;
use oxidnn_core::{Result, source_file};
use oxidnn_cpu::sums::LONGEST_CHAIN;

use super::launch::{Grid, Launches};
use super::layer::{Layer, Tile, X};
use super::region::{self, ALIGNMENT, Region, Regions, STAGES};
use super::{REDUCE_LAUNCH, THREADS, TILE, blocks_in_registers};
use crate::conv::ConvProblem;
use crate::conv::correlation::View;
use crate::conv::gpu::sm90::shared_memory::RESERVED_BYTES;
use crate::conv::gpu::sm90::{MOST_PIXELS, maps};
use crate::conv::gpu::totals::{TOTALS_BYTES, Totals, WithTotals};

static STAGED: SourceFile = source_file!("depthwise_staged.cuh", region::SOURCE, TILE);
static WITH_TMA: SourceFile = source_file!("depthwise_sm90.cu", STAGED);
static WITH_COPIES: SourceFile = source_file!("depthwise_sm80.cu", region::COPY, STAGED);

prices! {
    LAUNCH = "depthwise.staged.launch";
    /// An instruction of a block of four warps, and what it waits at barriers if no other block is on the SM.
    INSTRUCTION = "depthwise.staged.instruction";
    STALL = "depthwise.staged.stall";
    /// What an instruction costs more if a warp spans several pixels.
    PARTIAL_WARP = "depthwise.staged.partial_warp";
    /// Loading or storing one of the values that a thread keeps in registers.
    REGISTER = "depthwise.staged.register";
    /// A byte that TMA brings from L2, in runs of at least 64 bytes and in shorter ones.
    L2_BYTE = "depthwise.staged.l2_byte";
    NARROW_L2_BYTE = "depthwise.staged.narrow_l2_byte";
    EXPOSED = "depthwise.staged.exposed";
}

/// What a thread issues for each region besides its tiles.
const REGION_INSTRUCTIONS: f64 = 100.0;
/// Without TMA, what it issues to start on each image's box, and for each copy.
const BOX_INSTRUCTIONS: usize = 40;
const COPY_INSTRUCTIONS: usize = 9;
/// The registers of a thread besides its filter and its tile.
const OTHER_REGISTERS: usize = 42;
/// With totals, its registers for each channel, and the instructions that merge one thread's.
const TOTALS_REGISTERS: usize = 7;
const MERGE_INSTRUCTIONS: usize = 15;
const MOST_BLOCKS_PER_SM: usize = 5;
/// A thread's channels fill one word, so that a warp reads shared memory without bank conflicts.
const LANE_BYTES: usize = 4;
const MOST_LANES: usize = 32;

/// Mirrors `depthwise_sm90.cu`.
#[repr(C)]
struct TmaParams {
    maps: [TensorMap; 2],
    regions: Regions,
}

/// A region, and how the GPU would work through a problem with it.
struct Schedule {
    region: Region,
    grid: Grid,
    blocks_per_sm: usize,
    /// Whether each region has partial totals of its own, rather than each block.
    totals_by_region: bool,
    cost: Cost,
}

struct Staged {
    launches: Launches,
    region: Region,
    /// The maps of A and of B, if TMA loads them. Only a weight gradient stages its B.
    maps: [Option<TensorMapSpec>; 2],
    /// With totals, how many partial ones each channel has.
    partial_totals: usize,
    cost: Cost,
}

pub fn solve_with_tma(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    Decline::unless_features(gpu, &[Feature::Tma])?;
    boxed(solutions(&Layer::new(conv)?, 1, gpu)?)
}

pub fn solve_with_copies(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    Decline::unless_features(gpu, &[Feature::AsyncCopy])?;
    Decline::require(!gpu.has(Feature::Tma), "a GPU without TMA", &gpu.architecture.name)?;
    boxed(solutions(&Layer::new(conv)?, 1, gpu)?)
}

/// Either kernel, taking the reductions as it stores its output, as squeeze-and-excitation's mean needs.
pub fn solve_with_totals(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    Decline::unless_features(gpu, &[Feature::AsyncCopy])?;
    let totals = Arc::new(Totals::of(conv)?.ok_or(Decline::Needs("a sum, a mean or a variance"))?);
    Decline::unless(conv.prologue.is_empty(), "no prologue")?;
    let mut layer = Layer::new(&conv.without_reductions())?;
    layer.problem.extras.totals = totals.kind();
    boxed(solutions(&layer, totals.segments, gpu)?.into_iter().map(|staged| {
        let parts = staged.partial_totals / totals.segments;
        WithTotals::new(Box::new(staged), &totals, parts)
    }))
}

/// `segments` is as in `Totals`, or 1.
fn solutions(layer: &Layer, segments: usize, gpu: &GpuInfo) -> Result<Vec<Staged>, Decline> {
    let problem = &layer.problem;
    let vector = LANE_BYTES / problem.a.dtype.size();
    Decline::require(!layer.by_rows && layer.passes() == 1, "a filter of at most 7x7", problem.filter_settings())?;
    Decline::require(!maps::is_volume(problem), "one or two spatial axes", "three")?;
    Decline::require(
        problem.a.has_vectors(1, problem.groups) && layer.takes(vector),
        "channels that are contiguous, in whole 16 bytes",
        format_args!("{}, and {}", problem.a, if layer.is_weights() { problem.b } else { problem.out }),
    )?;
    let pixels = problem.pixels() * problem.phase_count();
    Decline::require((1..MOST_PIXELS).contains(&pixels), "1 to 2^30 pixels", pixels)?;

    let mut solutions = Vec::new();
    for tile in layer.tiles(vector) {
        let regions = regions(layer, tile).into_iter().filter(|region| segments == 1 || region.images == 1);
        let schedules = regions.filter_map(|region| region.schedule(layer, segments, gpu));
        if let Some(best) = schedules.min_by_key(|schedule| gpu.estimate_us(&schedule.cost).to_bits()) {
            solutions.extend(Staged::new(layer, best, gpu));
        }
    }
    Ok(solutions)
}

/// The static shared memory of `store_totals` in `depthwise_staged.cuh`.
fn totals_bytes(layer: &Layer, tile: Tile) -> usize {
    if layer.problem.extras.has_totals() { THREADS * tile.vector * TOTALS_BYTES } else { 0 }
}

/// The regions that are worth estimating for a tile.
fn regions(layer: &Layer, tile: Tile) -> Vec<Region> {
    // TMA moves whole 16 bytes, which are four lanes. The two widest that divide the channels are tried, and a whole warp.
    let vectors = layer.problem.groups / tile.vector;
    let dividing = (4..=MOST_LANES).rev().step_by(4).filter(|&lanes| vectors.is_multiple_of(lanes));
    let mut lane_choices: Vec<_> = dividing.take(2).collect();
    lane_choices.push(MOST_LANES);

    let mut regions = Vec::new();
    for images in [1, 2, 4, 8] {
        for tiles_y in [1, 2, 4, 7, 8] {
            for tiles_x in [1, 2, 4] {
                for &lanes in &lane_choices {
                    regions.push(Region { tile, lanes, images, tiles_y, tiles_x });
                }
            }
        }
    }
    regions
}

impl Region {
    fn shared_bytes(&self, layer: &Layer) -> usize {
        // A weight gradient's reduction takes the place of the stages.
        let reduction = layer.held(X).taps * (THREADS * self.tile.vector + 1) * size_of::<f32>();
        // The barriers come first.
        let stages = (STAGES * self.stage_bytes(layer)).max(if layer.is_weights() { reduction } else { 0 });
        ALIGNMENT + stages + totals_bytes(layer, self.tile)
    }

    /// Returns `None` if this region does not fit.
    fn schedule(self, layer: &Layer, segments: usize, gpu: &GpuInfo) -> Option<Schedule> {
        let problem = &layer.problem;
        let Self { tile, lanes, images, tiles_y, tiles_x } = self;
        let has_totals = problem.extras.has_totals();
        let totals_registers = if has_totals { TOTALS_REGISTERS * tile.vector } else { 0 };
        let by_memory = (gpu.shared_bytes + RESERVED_BYTES) / (self.shared_bytes(layer) + RESERVED_BYTES);
        let by_registers = blocks_in_registers(layer.values(tile) + OTHER_REGISTERS + totals_registers);
        let blocks_per_sm = by_memory.min(by_registers).min(MOST_BLOCKS_PER_SM);
        if blocks_per_sm == 0 || self.a_box(layer).iter().any(|&length| length > maps::LONGEST_BOX_SIDE) {
            return None;
        }
        let counts = self.counts(layer);
        let regions = counts.iter().product::<usize>();
        let channel_blocks = (problem.groups / tile.vector).div_ceil(lanes);
        let tiles_in_thread = (images * tiles_y * tiles_x).div_ceil(THREADS / lanes);
        let parts = (gpu.sms * blocks_per_sm / channel_blocks).clamp(1, regions);
        let parts = layer.accurate_parts(parts, tile, regions.div_ceil(parts) * tiles_in_thread).min(regions);

        let totals_by_region =
            has_totals && (segments > 1 || regions.div_ceil(parts) * tiles_in_thread > LONGEST_CHAIN);
        let merging = if totals_by_region { MERGE_INSTRUCTIONS * THREADS / lanes } else { 0 };
        let box_instructions =
            |bytes: usize| images * BOX_INSTRUCTIONS + bytes / VECTOR_BYTES / THREADS * COPY_INSTRUCTIONS;
        let copied = self.bytes(layer).into_iter().filter(|&bytes| bytes > 0 && !gpu.has(Feature::Tma));
        let copying: usize = copied.map(box_instructions).sum();
        let in_region =
            tiles_in_thread as f64 * layer.instructions(tile, 1) + REGION_INSTRUCTIONS + (copying + merging) as f64;
        let instructions = regions.div_ceil(parts) as f64 * in_region;
        let block = INSTRUCTION.times(instructions)
            + STALL.times(instructions / blocks_per_sm as f64)
            + PARTIAL_WARP.times(if lanes == MOST_LANES { 0.0 } else { instructions })
            + REGISTER.times(layer.values(tile));
        let issuing = block * (channel_blocks * parts).div_ceil(gpu.sms);
        let l2_byte = if lanes * LANE_BYTES < 64 { &NARROW_L2_BYTE } else { &L2_BYTE };
        let loading = l2_byte.times(regions * channel_blocks * self.stage_bytes(layer));
        let busy = Cost::overlapped([issuing, DRAM_BYTE.times(problem.bytes()), loading], &EXPOSED);
        let cost = LAUNCH.once() + busy + REDUCE_LAUNCH.times(layer.is_weights());
        Some(Schedule { region: self, grid: Grid { lanes, counts, parts }, blocks_per_sm, totals_by_region, cost })
    }
}

impl Staged {
    fn new(layer: &Layer, schedule: Schedule, gpu: &GpuInfo) -> Option<Self> {
        let Schedule { region, grid, blocks_per_sm, totals_by_region, cost } = schedule;
        let map = |view: &View, [c, w, h, n]: [usize; 4]| {
            maps::map(view, &[1, 4, 3, 0], TensorAccess::Tile([c, w, h, n, 1])).map(TensorMapSpec::unswizzled)
        };
        let a_map = map(&layer.problem.a, region.a_box(layer))?;
        let b_map = if layer.is_weights() { Some(map(&layer.problem.b, region.b_box())?) } else { None };
        // The threads' copies need the same of a tensor as its map does.
        let (kernel, maps) = match gpu.has(Feature::Tma) {
            true => (Kernel::new::<TmaParams>(&WITH_TMA, "depthwise_sm90", THREADS), [Some(a_map), b_map]),
            false => (Kernel::new::<Regions>(&WITH_COPIES, "depthwise_sm80", THREADS), [None; 2]),
        };
        // A block takes its whole share of the SM's shared memory, so that regions of many sizes are one kernel.
        let share =
            (gpu.shared_bytes + RESERVED_BYTES) / blocks_per_sm - RESERVED_BYTES - totals_bytes(layer, region.tile);
        let kernel =
            region.configure(kernel).number("BLOCKS_PER_SM", blocks_per_sm).flag("TOTALS_BY_REGION", totals_by_region);
        let kernel = kernel.shared_memory(share / ALIGNMENT * ALIGNMENT);
        let partial_totals = if totals_by_region { grid.counts.iter().product() } else { grid.parts };
        Some(Self { launches: Launches::new(layer, region.tile, grid, kernel), region, maps, partial_totals, cost })
    }
}

impl Solution for Staged {
    fn config(&self) -> String {
        let Region { lanes, images, tiles_y, tiles_x, .. } = self.region;
        format!("{}-in-{images}x{tiles_y}x{tiles_x}x{lanes}", self.launches.label())
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn workspace(&self) -> usize {
        self.launches.workspace()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.launches.kernels()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let layer = &self.launches.layer;
        let regions = |shared| self.region.params(layer, shared);
        let [Some(a), b] = self.maps else {
            // SAFETY: the caller's promise.
            return unsafe { self.launches.launch(call, regions) };
        };
        let encode = |map: TensorMapSpec, view: &View| map.encode(call.stream, call.tensor(view.name));
        let maps = [encode(a, &layer.problem.a)?, b.map_or(Ok(TensorMap::default()), |b| encode(b, &layer.problem.b))?];
        // SAFETY: the caller's promise; the maps describe the inputs.
        unsafe { self.launches.launch(call, |shared| TmaParams { maps, regions: regions(shared) }) }
    }
}
