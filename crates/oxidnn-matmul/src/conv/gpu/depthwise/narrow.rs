//! The solver for narrow groups on `mma.sync`. `narrow_groups.cuh` explains its words.

use oxidnn_core::cost::{Cost, DRAM_BYTE};
use oxidnn_core::gpu::{Feature, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::tensor::{DType, VECTOR_BYTES};
use oxidnn_core::{Result, prices, source_file};

use super::REDUCE_LAUNCH;
use super::launch::{Grid, Launches};
use super::layer::{Layer, Tile, X, Y};
use super::region::{self, Region, Regions, STAGES};
use crate::conv::ConvProblem;
use crate::conv::correlation::Correlation;
use crate::conv::gpu::epilogue;
use crate::conv::gpu::mma_sync::{HALF_PRODUCT, LONGEST_SUM};
use crate::conv::gpu::sm90::shared_memory::RESERVED_BYTES;
use crate::conv::gpu::sm90::{MOST_PIXELS, maps};

static SHARED: SourceFile = source_file!("narrow_groups.cuh", region::COPY);
static FORWARD: SourceFile = source_file!("narrow_groups.cu", SHARED);
static WEIGHTS: SourceFile = source_file!("narrow_weights.cu", SHARED);

prices! {
    LAUNCH = "narrow.launch";
    /// A warp's loading one register of the filter, or storing one of its gradient.
    REGISTER = "narrow.register";
    /// A byte that is copied to a stage, one that a warp reads from there, and an output on its way out.
    COPIED_BYTE = "narrow.copied_byte";
    READ_BYTE = "narrow.read_byte";
    OUTPUT = "narrow.output";
    /// The wait for a region, which the blocks on an SM divide between them.
    REGION_LATENCY = "narrow.region_latency";
    /// What a byte costs more if a block takes half of each cache line.
    HALF_LINE_BYTE = "narrow.half_line_byte";
    /// A byte of a weight gradient's partial sums.
    PARTIAL_BYTE = "narrow.partial_byte";
    /// The share of an SM's other work that its products fail to hide, and the same for memory and the SMs.
    EXPOSED = "narrow.exposed";
    EXPOSED_MEMORY = "narrow.exposed_memory";
}

/// The channels in 16 bytes, and the pixels in a row of a tile: the sides of one of `ldmatrix`'s matrices.
const SIDE: usize = 8;
const WIDEST_GROUP: usize = 32;
/// With fewer taps, the FMA units keep up with memory in a depthwise layer.
const FEWEST_DEPTHWISE_TAPS: usize = 10;
const TILE_HEIGHTS: [usize; 3] = [14, 7, 4];
const BLOCK_CHANNELS: [usize; 2] = [32, 64];
/// The registers of a thread that may hold the filter or its gradient, and those that hold neither that nor a row's sums.
const MOST_FILTER_REGISTERS: usize = 144;
const OTHER_REGISTERS: usize = 64;
const REGISTERS_IN_SM: usize = 64 << 10;
const MOST_BLOCKS_PER_SM: usize = 4;

/// A warp's share of the work. Mirrors the constants of `narrow_groups.cuh`.
#[derive(Clone, Copy)]
struct Slab {
    channels: usize,
    units: usize,
    taps_y: usize,
    is_weights: bool,
}

impl Slab {
    fn new(layer: &Layer) -> Self {
        let group = layer.problem.channels;
        let channels = group.clamp(SIDE, 2 * SIDE);
        let units = layer.held(X).taps * group.max(channels) / SIDE;
        Self { channels, units, taps_y: layer.held(Y).taps, is_weights: layer.is_weights() }
    }

    /// The 8 x 8 blocks of the filter that are multiplied. A weight gradient takes its units in pairs.
    fn blocks(self) -> usize {
        self.taps_y * self.units.next_multiple_of(if self.is_weights { 2 } else { 1 }) * self.channels / SIDE
    }

    fn filter_registers(self) -> usize {
        self.blocks() * if self.is_weights { 2 } else { 1 }
    }

    /// Besides the filter, a thread has a fragment for each row that the taps reach: of sums, or of dy at half the size.
    fn registers(self, layer: &Layer) -> usize {
        let rows = layer.held(Y).reach() / layer.held(Y).stride + 2;
        let in_row = self.channels / if self.is_weights { 4 } else { 2 };
        (self.filter_registers() + rows * in_row + OTHER_REGISTERS).next_multiple_of(8)
    }
}

struct Narrow {
    launches: Launches,
    region: Region,
    cost: Cost,
}

fn check(layer: &Layer) -> Result<(), Decline> {
    let problem = &layer.problem;
    if !matches!(problem.a.dtype, DType::F16 | DType::BF16) {
        return Err(Decline::DType { need: "fp16 or bf16", have: problem.a.dtype });
    }
    let Correlation { channels, gemm_n, groups, .. } = *problem;
    Decline::require(
        groups > 1 && channels == gemm_n && channels.is_power_of_two() && channels <= WIDEST_GROUP,
        "several groups, each with as many output as input channels, which are a power of two up to 32",
        format_args!("{groups} with {channels} and {gemm_n}"),
    )?;
    let fits = !layer.by_rows && Slab::new(layer).filter_registers() <= MOST_FILTER_REGISTERS;
    let pays = channels > 1 || problem.taps() >= FEWEST_DEPTHWISE_TAPS;
    Decline::require(fits && pays, "a filter that suits the registers", problem.filter_settings())?;
    Decline::require(!maps::is_volume(problem), "one or two spatial axes", "three")?;
    Decline::require(!problem.is_phased(), "a data gradient without a stride", problem.filter_settings())?;
    let other_has_vectors = match layer.is_weights() {
        true => problem.b.has_vectors(1, layer.channels()),
        false => epilogue::takes_vectors(problem, layer.channels(), SIDE),
    };
    Decline::require(
        problem.a.has_vectors(1, layer.channels()) && other_has_vectors,
        "channels that are contiguous, in whole 16 bytes",
        format_args!("{}, and {}", problem.a, if layer.is_weights() { problem.b } else { problem.out }),
    )?;
    Decline::require((1..MOST_PIXELS).contains(&problem.pixels()), "1 to 2^30 pixels", problem.pixels())
}

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    Decline::unless_features(gpu, &[Feature::AsyncCopy, Feature::LoadMatrix])?;
    let layer = Layer::with_any_groups(conv)?;
    check(&layer)?;
    let [_, height, width] = layer.problem.axes.map(|axis| axis.output);
    let tiles_x = if width > SIDE { 2 } else { 1 };
    let mut heights = TILE_HEIGHTS.map(|rows| rows.min(height.next_power_of_two())).to_vec();
    heights.dedup();

    let mut solutions = Vec::new();
    for height in heights {
        for channels in BLOCK_CHANNELS {
            let tile = Tile { vector: SIDE, height, width: SIDE, run: None };
            let region = Region { tile, lanes: channels / SIDE, images: 2 / tiles_x, tiles_y: 1, tiles_x };
            solutions.extend(Narrow::new(&layer, region, gpu));
        }
    }
    Decline::require(!solutions.is_empty(), "regions that fit in shared memory", layer.problem.filter_settings())?;
    boxed(solutions)
}

impl Narrow {
    /// Returns `None` if the region does not fit.
    fn new(layer: &Layer, region: Region, gpu: &GpuInfo) -> Option<Self> {
        let slab = Slab::new(layer);
        let warps = region.channels() / slab.channels;
        let threads = warps * gpu.warp;
        // Mirrors `FinishedRows` in `narrow_groups.cu`, of which there are two.
        let plane_bytes = (4 * SIDE * region.lanes + 12) * VECTOR_BYTES;
        let shared_bytes = STAGES * region.stage_bytes(layer) + if slab.is_weights { 0 } else { 4 * plane_bytes };
        let by_memory = (gpu.shared_bytes + RESERVED_BYTES) / (shared_bytes + RESERVED_BYTES);
        let by_registers = REGISTERS_IN_SM / threads / slab.registers(layer);
        let blocks_per_sm = by_memory.min(by_registers).min(MOST_BLOCKS_PER_SM);
        if blocks_per_sm == 0 || slab.registers(layer) > 256 || warps < 4 {
            return None;
        }

        let counts = region.counts(layer);
        let regions = counts.iter().product::<usize>();
        let pixels = region.images * region.height() * region.width();
        let channel_blocks = layer.channels().div_ceil(region.channels());
        let resident = (gpu.sms * blocks_per_sm / channel_blocks).max(1);
        let waves = if slab.is_weights { regions.div_ceil(resident * (LONGEST_SUM / pixels)) } else { 1 };
        let rounds = regions.div_ceil(resident * waves);
        let parts = regions.div_ceil(rounds);

        let read_bytes = layer.inputs(Y, region.height()) * slab.units.div_ceil(2) * gpu.warp * VECTOR_BYTES;
        let in_region = [
            HALF_PRODUCT.times(warps * slab.blocks() * SIDE * SIDE * pixels),
            COPIED_BYTE.times(region.stage_bytes(layer))
                + READ_BYTE.times(warps * read_bytes)
                + OUTPUT.times(if slab.is_weights { 0 } else { pixels * region.channels() }),
        ];
        let in_region = Cost::overlapped(in_region, &EXPOSED) + REGION_LATENCY.times(1.0 / blocks_per_sm as f64);
        let block = in_region * rounds + REGISTER.times(warps * slab.filter_registers());
        let bytes = layer.problem.bytes();
        let has_half_lines = region.channels() < BLOCK_CHANNELS[1];
        let traffic = DRAM_BYTE.times(bytes) + HALF_LINE_BYTE.times(bytes) * has_half_lines;
        let busy = Cost::overlapped([block * (channel_blocks * parts).div_ceil(gpu.sms), traffic], &EXPOSED_MEMORY);
        let reduction = REDUCE_LAUNCH.once() + PARTIAL_BYTE.times(parts * layer.filter_elements() * size_of::<f32>());

        let kernel = match slab.is_weights {
            true => Kernel::new::<Regions>(&WEIGHTS, "narrow_weights", threads),
            false => Kernel::new::<Regions>(&FORWARD, "narrow_groups", threads),
        };
        let kernel = region.configure(kernel).number("GROUP", layer.problem.channels);
        let kernel = kernel.number("BLOCKS_PER_SM", blocks_per_sm).shared_memory(shared_bytes);
        let launches = Launches::new(layer, region.tile, Grid { lanes: region.lanes, counts, parts }, kernel);
        Some(Self { launches, region, cost: LAUNCH.once() + busy + reduction * slab.is_weights })
    }
}

impl Solution for Narrow {
    fn config(&self) -> String {
        let region = &self.region;
        format!("{}x{}x{}", region.height(), region.width(), region.channels())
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
        // SAFETY: the caller's promise.
        unsafe { self.launches.launch(call, |shared| self.region.params(&self.launches.layer, shared)) }
    }
}
