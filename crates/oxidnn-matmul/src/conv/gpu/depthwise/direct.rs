//! The depthwise solver for any strides, whose threads read global memory themselves.

use oxidnn_core::cost::{Cost, DRAM_BYTE};
use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::{Result, source_file};

use super::launch::{Grid, Launches, Params};
use super::layer::{Layer, Tile};
use super::{REDUCE_LAUNCH, THREADS, TILE, blocks_in_registers};
use crate::conv::ConvProblem;

static SOURCE: SourceFile = source_file!("depthwise.cu", TILE);

prices! {
    LAUNCH = "depthwise.direct.launch";
    /// An instruction of a block of four warps, and what it waits for loads if no other block is on the SM.
    INSTRUCTION = "depthwise.direct.instruction";
    STALL = "depthwise.direct.stall";
    /// Loading or storing one of the values that a thread keeps in registers.
    REGISTER = "depthwise.direct.register";
    /// A byte of a channels-last tensor.
    BYTE = "depthwise.direct.byte";
    /// What a byte costs more for each element between those of neighbouring threads.
    STRIDED_BYTE = "depthwise.direct.strided_byte";
    /// A cache line that L1 serves.
    CACHE_LINE = "depthwise.direct.cache_line";
    EXPOSED = "depthwise.direct.exposed";
}

/// The registers of a thread besides its filter and its tile.
const OTHER_REGISTERS: usize = 70;
/// The instructions that find, check and load one pixel.
const LOAD_INSTRUCTIONS: usize = 5;
const CACHE_LINE_BYTES: usize = 128;

pub(super) struct Direct {
    pub launches: Launches,
    pub config: String,
    pub cost: Cost,
}

pub(super) fn kernel(layer: &Layer, blocks_per_sm: usize) -> Kernel {
    Kernel::new::<Params>(&SOURCE, "depthwise", THREADS)
        .number("BLOCKS_PER_SM", blocks_per_sm)
        .flag("PASSES", layer.passes() > 1)
        .flag("BY_ROWS", layer.by_rows)
        .flag("LONG_FILTER", layer.is_long())
}

/// The threads of a block that run along the channels: as many as keep most threads at work, and at least a sector's worth.
fn lanes(layer: &Layer, vectors: usize) -> usize {
    if !layer.problem.a.is_fastest(1) {
        return 1;
    }
    let busy_threads = |lanes: usize| THREADS / lanes * lanes * vectors / vectors.next_multiple_of(lanes);
    (vectors.min(8)..=vectors.min(32)).max_by_key(|&lanes| (busy_threads(lanes), lanes)).unwrap_or(1)
}

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let layer = Layer::new(conv)?;
    // Larger filters need the registers more than they need wide loads.
    let widest = if layer.held_taps() <= 9 { 4 } else { 2 };
    let vector = [4, 2].into_iter().find(|&vector| vector <= widest && layer.takes(vector)).unwrap_or(1);
    boxed(layer.tiles(vector).into_iter().map(|tile| Direct::new(&layer, tile, gpu)))
}

impl Direct {
    fn new(layer: &Layer, tile: Tile, gpu: &GpuInfo) -> Self {
        let problem = &layer.problem;
        let vectors = problem.groups / tile.vector;
        let lanes = lanes(layer, vectors);
        let counts = layer.counts(tile);
        let tiles = counts.iter().product::<usize>();
        let slots = THREADS / lanes;
        let passes = layer.passes();
        let channel_blocks = vectors.div_ceil(lanes);
        // A weight gradient has blocks for each pass. In the other kernels a thread loops over them.
        let blocks_in_part = if layer.is_weights() { channel_blocks * passes } else { channel_blocks };
        let passes_in_block = if layer.is_weights() { 1 } else { passes };
        let blocks_per_sm = blocks_in_registers(layer.values(tile) + OTHER_REGISTERS).clamp(2, 5);

        // A thread takes as many tiles as leave one wave of blocks.
        let resident_parts = (gpu.sms * blocks_per_sm / blocks_in_part).max(1);
        let rounds = tiles.div_ceil(slots).div_ceil(resident_parts).max(1);
        let parts = layer.accurate_parts(tiles.div_ceil(slots * rounds).max(1), tile, rounds);
        let rounds = tiles.div_ceil(slots * parts).max(1);

        let instructions = (rounds * passes_in_block) as f64 * layer.instructions(tile, LOAD_INSTRUCTIONS);
        let block = INSTRUCTION.times(instructions)
            + STALL.times(instructions / blocks_per_sm as f64)
            + REGISTER.times(layer.values(tile));
        let issuing = block * (blocks_in_part * parts).div_ceil(gpu.sms);
        let memory = if lanes == 1 {
            // Neighbouring threads read a tile apart.
            let loads = (tiles * passes * vectors) as f64 * layer.input_pixels(tile) as f64;
            let cache_lines = loads * (tile.width * problem.a.dtype.size()) as f64 / CACHE_LINE_BYTES as f64;
            let streaming = DRAM_BYTE.times(problem.bytes()) + STRIDED_BYTE.times(problem.bytes()) * tile.width;
            Cost::longest([streaming, CACHE_LINE.times(cache_lines / gpu.sms as f64)])
        } else {
            BYTE.times(problem.bytes())
        };
        let cost =
            LAUNCH.once() + Cost::overlapped([issuing, memory], &EXPOSED) + REDUCE_LAUNCH.times(layer.is_weights());

        let launches = Launches::new(layer, tile, Grid { lanes, counts, parts }, kernel(layer, blocks_per_sm));
        Self { config: launches.label(), launches, cost }
    }
}

impl Solution for Direct {
    fn config(&self) -> String {
        self.config.clone()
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
        unsafe { self.launches.launch(call, |params| params) }
    }
}
