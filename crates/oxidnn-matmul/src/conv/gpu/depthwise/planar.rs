//! The depthwise solver for contiguous rows, as in NCHW. A block takes one channel, and its threads run along the rows.

use oxidnn_core::cost::Cost;
use oxidnn_core::gpu::GpuInfo;
use oxidnn_core::plan::{Decline, Solutions, boxed};
use oxidnn_core::prices;

use super::direct::{self, Direct};
use super::{Grid, Launches, Layer, REDUCE_LAUNCH, THREADS, Tile};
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
/// The tiles that a thread takes. More spread the cost of its filter, which is higher for a weight gradient.
const ROUNDS: [[usize; 3]; 2] = [[1, 3, 8], [3, 8, 24]];

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let layer = Layer::new(conv)?;
    Decline::unless(layer.problem.a.strides[4] == 1, "an input with contiguous rows")?;
    let tiles = layer.tiles_of(1, if layer.is_flat() { FLAT_TILES } else { TILES });
    Decline::unless(!tiles.is_empty(), "a filter whose tiles fit in the registers")?;
    boxed(tiles.into_iter().flat_map(|tile| Runs::new(&layer, tile).solutions(gpu)))
}

/// How the rows of a tile move.
#[derive(Clone, Copy)]
struct Runs<'a> {
    layer: &'a Layer,
    tile: Tile,
    /// The most pixels in one access.
    a: usize,
    target: usize,
    /// How far into an aligned run a tile's source starts.
    lead: usize,
}

impl<'a> Runs<'a> {
    fn new(layer: &'a Layer, tile: Tile) -> Self {
        let problem = &layer.problem;
        let (taps, axis) = layer.held(2);
        // The source's pixels from one tile to the next, and where the first tile's begin.
        let (step, first) = match problem.kind {
            Kind::Data => {
                let [after, before] =
                    [axis.pad_before, (taps - 1) * axis.dilation].map(|it| (it / axis.stride) as isize);
                (tile.across / axis.stride, after - before)
            }
            _ => (tile.across * axis.stride, -(axis.pad_before as isize)),
        };
        let targets =
            if layer.is_weights() { [Some(problem.b), None] } else { [Some(problem.out), problem.epilogue[2]] };
        let target = targets.iter().flatten().fold(tile.across, |unit, view| view.longest_run(4, unit));
        let a = problem.a.longest_run(4, step);
        let lead = first.rem_euclid(a as isize) as usize;
        Self { layer, tile: Tile { run: Some(target), ..tile }, a, target, lead }
    }

    fn solutions(&self, gpu: &GpuInfo) -> Vec<Direct> {
        let Self { layer, tile, .. } = *self;
        let counts = self.layer.counts(self.tile);
        let tiles = counts.iter().product::<usize>().max(1);
        let mut shares =
            ROUNDS[usize::from(layer.is_weights())].map(|rounds| tiles.div_ceil(THREADS * rounds)).to_vec();
        shares.dedup();
        let solution = |parts: usize| {
            let kernel = direct::kernel(layer, (512 / (layer.values(tile) + 40)).clamp(2, 10));
            let kernel = kernel.number("INPUT_RUN", self.a).number("LEAD", self.lead);
            let launches = Launches::new(layer, tile, Grid { lanes: 1, counts, parts }, kernel);
            let config = format!("{}x{}-rounds{}", tile.down, tile.across, tiles.div_ceil(THREADS * parts));
            Direct { launches, config, cost: self.cost(tiles, parts, gpu) }
        };
        shares.into_iter().map(solution).collect()
    }

    fn cost(&self, tiles: usize, parts: usize, gpu: &GpuInfo) -> Cost {
        let Self { layer, tile, .. } = *self;
        let problem = &self.layer.problem;
        let weights = layer.is_weights();
        let passes = layer.passes() as f64;
        let taps = layer.held_taps() as f64;
        let down = layer.inputs(1, tile.down);
        let across = layer.inputs(2, tile.across);
        let reads = down * (self.lead + across).div_ceil(self.a);
        let moves = tile.down * tile.across / self.target;
        let (loads, stores) =
            if weights { ((reads + moves) as f64, 0.0) } else { (reads as f64, moves as f64 / passes) };

        // For one tile in one pass: a warp's instructions, and what L1 spends on its accesses.
        let conversions = if problem.a.dtype.size() == 2 { down * across } else { 0 };
        let filter_loads = if passes > 1.0 && !weights { taps } else { 0.0 };
        let instructions = INSTRUCTION.times(layer.products(tile) + conversions + 50)
            + LOAD.times(loads + filter_loads)
            + STORE.times(stores);
        let rows = (gpu.warp as f64 / layer.counts(tile)[3] as f64).max(1.0);
        let accessing = L1_LOAD_ROW.times(loads * rows)
            + L1_STORE_ROW.times(stores * rows)
            + L1_STORE_BYTE.times(stores) * (tile.across * problem.out.dtype.size());

        let warps_on_sm = (problem.groups * tiles.div_ceil(gpu.warp)) as f64 * passes / gpu.sms as f64;
        let blocks_on_sm = (problem.groups * parts) as f64 / gpu.sms as f64;
        let starting =
            if weights { (BLOCK.once() + TAP_SUM.times(taps)) * passes } else { BLOCK.once() + TAP_LOAD.times(taps) };
        let issuing = instructions.clone() * (warps_on_sm / SCHEDULERS as f64) + starting * blocks_on_sm;
        let busy = Cost::overlapped([issuing, accessing * warps_on_sm, BYTE.times(problem.bytes())], &EXPOSED);
        // The last block runs alone, and issues on every other cycle.
        let in_turn = tiles.div_ceil(THREADS * parts) as f64 * if weights { 1.0 } else { passes };
        let last_block = instructions * (2.0 * in_turn);
        LAUNCH.once() + busy + last_block + (REDUCE_LAUNCH.once() + REDUCE_PART.times(parts)) * weights
    }
}
