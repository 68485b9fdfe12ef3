//! The depthwise solver for contiguous rows, as in NCHW. A block takes one channel, and its threads run along the rows.

use oxidnn_core::cost::Cost;
use oxidnn_core::gpu::GpuInfo;
use oxidnn_core::plan::{Decline, Solutions, boxed};
use oxidnn_core::prices;

use super::direct::{self, Direct};
use super::launch::{Grid, Launches};
use super::layer::{Layer, TILE_INSTRUCTIONS, Tile, X, Y};
use super::{REDUCE_LAUNCH, THREADS, blocks_in_registers};
use crate::conv::ConvProblem;
use crate::conv::correlation::Kind;

prices! {
    LAUNCH = "depthwise.planes.launch";
    /// What each block's partial sums add to a weight gradient's second launch.
    REDUCE_PART = "depthwise.planes.combine_part";
    /// A warp's arithmetic instruction, and a load and a store with their addresses and bounds.
    INSTRUCTION = "depthwise.planes.instruction";
    LOAD = "depthwise.planes.load";
    STORE = "depthwise.planes.store";
    /// Starting a block, and loading a tap of its filter or adding up a tap of its gradient.
    BLOCK = "depthwise.planes.block";
    TAP_LOAD = "depthwise.planes.tap_load";
    TAP_SUM = "depthwise.planes.tap_sum";
    /// L1 serving one of the rows that a warp's access touches, and one of the bytes between its threads' stores.
    L1_LOAD_ROW = "depthwise.planes.l1_load_row";
    L1_STORE_ROW = "depthwise.planes.l1_store_row";
    L1_STORE_BYTE = "depthwise.planes.l1_store_byte";
    BYTE = "depthwise.planes.byte";
    EXPOSED = "depthwise.planes.exposed";
}

/// The warps that an SM issues from at once.
const SCHEDULERS: usize = 4;
/// Narrow tiles suit rows that are not whole vectors, and make up for it by being tall.
const TILES: &[(usize, usize)] = &[(7, 1), (4, 2), (7, 2), (14, 2), (4, 4), (4, 8)];
const FLAT_TILES: &[(usize, usize)] = &[(1, 2), (1, 4), (1, 8), (1, 16)];
/// A filter that is held by rows is so wide that most of a shorter tile's loads would be its halo.
const TILES_BY_ROWS: &[(usize, usize)] = &[(1, 2), (1, 4), (1, 8), (1, 16), (1, 32)];
/// The tiles that a thread takes. More spread the cost of its filter, which is higher for a weight gradient.
const ROUNDS: [usize; 3] = [1, 3, 8];
const WEIGHTS_ROUNDS: [usize; 3] = [3, 8, 24];
/// The registers of a thread besides its filter and its tile.
const OTHER_REGISTERS: usize = 40;

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let layer = Layer::new(conv)?;
    let problem = &layer.problem;
    Decline::require(problem.a.strides[4] == 1, "an input with contiguous rows", problem.a)?;
    let shapes = match layer.is_flat() {
        true if layer.by_rows => TILES_BY_ROWS,
        true => FLAT_TILES,
        false => TILES,
    };
    let tiles = layer.tiles_of(1, shapes);
    Decline::require(!tiles.is_empty(), "a filter whose tiles fit in the registers", problem.filter_settings())?;
    boxed(tiles.into_iter().flat_map(|tile| Runs::new(&layer, tile).solutions(gpu)))
}

/// How the rows of a tile move.
#[derive(Clone, Copy)]
struct Runs<'a> {
    layer: &'a Layer,
    tile: Tile,
    /// The most pixels of the input in one access.
    input_run: usize,
    /// The pixels of the tile itself in one access.
    output_run: usize,
    /// How far into an aligned run a tile's input starts.
    lead: usize,
}

impl<'a> Runs<'a> {
    fn new(layer: &'a Layer, tile: Tile) -> Self {
        let problem = &layer.problem;
        let x = layer.held(X);
        // These are the input's pixels from one tile to the next, and where the first tile's input begins.
        let (step, first) = match problem.kind {
            Kind::Data => (tile.width / x.stride, (x.pad / x.stride) as isize - (x.reach() / x.stride) as isize),
            _ => (tile.width * x.stride, -(x.pad as isize)),
        };
        let input_run = problem.a.longest_run(4, step);
        let lead = first.rem_euclid(input_run as isize) as usize;

        let tile_tensor = if layer.is_weights() { problem.b } else { problem.out };
        let tensors = std::iter::once(tile_tensor).chain(problem.epilogue.streamed());
        let output_run = tensors.fold(tile.width, |run, view| view.longest_run(4, run));
        Self { layer, tile: Tile { run: Some(output_run), ..tile }, input_run, output_run, lead }
    }

    fn solutions(&self, gpu: &GpuInfo) -> Vec<Direct> {
        let Self { layer, tile, .. } = *self;
        let counts = layer.counts(tile);
        let tiles = counts.iter().product::<usize>().max(1);
        let blocks_per_sm = blocks_in_registers(layer.values(tile) + OTHER_REGISTERS).clamp(2, 10);
        let rounds = if layer.is_weights() { WEIGHTS_ROUNDS } else { ROUNDS };
        let mut choices = rounds.map(|rounds| tiles.div_ceil(THREADS * rounds)).to_vec();
        choices.dedup();

        let mut solutions = Vec::new();
        for parts in choices {
            let kernel =
                direct::kernel(layer, blocks_per_sm).number("INPUT_RUN", self.input_run).number("LEAD", self.lead);
            let launches = Launches::new(layer, tile, Grid { lanes: 1, counts, parts }, kernel);
            let config = format!("{}x{}-rounds{}", tile.height, tile.width, tiles.div_ceil(THREADS * parts));
            solutions.push(Direct { launches, config, cost: self.cost(tiles, parts, gpu) });
        }
        solutions
    }

    fn cost(&self, tiles: usize, parts: usize, gpu: &GpuInfo) -> Cost {
        let Self { layer, tile, .. } = *self;
        let problem = &layer.problem;
        let is_weights = layer.is_weights();
        let passes = layer.passes() as f64;
        let taps = layer.held_taps() as f64;
        let input_loads =
            layer.inputs(Y, tile.height) * (self.lead + layer.inputs(X, tile.width)).div_ceil(self.input_run);
        // A weight gradient loads its tile, and the other passes store theirs.
        let tile_accesses = tile.pixels() / self.output_run;
        let loads = if is_weights { input_loads + tile_accesses } else { input_loads } as f64;
        let stores = if is_weights { 0.0 } else { tile_accesses as f64 / passes };

        // For one tile in one pass, these are a warp's instructions and what L1 spends on its accesses.
        let conversions = if problem.a.dtype.size() == 2 { layer.input_pixels(tile) } else { 0 };
        let filter_loads = if passes > 1.0 && !is_weights { taps } else { 0.0 };
        let instructions = INSTRUCTION.times(layer.products(tile) + conversions + TILE_INSTRUCTIONS)
            + LOAD.times(loads + filter_loads)
            + STORE.times(stores);
        let rows_in_warp = (gpu.warp as f64 / layer.counts(tile)[3] as f64).max(1.0);
        let accessing = L1_LOAD_ROW.times(loads * rows_in_warp)
            + L1_STORE_ROW.times(stores * rows_in_warp)
            + L1_STORE_BYTE.times(stores) * (tile.width * problem.out.dtype.size());

        let warps_on_sm = (problem.groups * tiles.div_ceil(gpu.warp)) as f64 * passes / gpu.sms as f64;
        let blocks_on_sm = (problem.groups * parts) as f64 / gpu.sms as f64;
        let starting = if is_weights {
            (BLOCK.once() + TAP_SUM.times(taps)) * passes
        } else {
            BLOCK.once() + TAP_LOAD.times(taps)
        };
        let issuing = instructions.clone() * (warps_on_sm / SCHEDULERS as f64) + starting * blocks_on_sm;
        let busy = Cost::overlapped([issuing, accessing * warps_on_sm, BYTE.times(problem.bytes())], &EXPOSED);

        // The last block runs alone, and issues on every other cycle.
        let passes_in_block = if is_weights { 1.0 } else { passes };
        let last_block = instructions * (2.0 * (tiles.div_ceil(THREADS * parts) as f64 * passes_in_block));
        let reduction = REDUCE_LAUNCH.once() + REDUCE_PART.times(parts);
        LAUNCH.once() + busy + last_block + reduction * is_weights
    }
}
