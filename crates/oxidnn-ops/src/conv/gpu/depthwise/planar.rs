//! The depthwise solver for contiguous rows, as in NCHW. A block takes one channel, and its threads run along the rows.

use oxidnn_core::gpu::GpuInfo;
use oxidnn_core::plan::{Decline, Solutions, boxed};

use super::direct::{self, Direct};
use super::{Grid, Launches, Layer, THREADS, Tile};
use crate::conv::ConvProblem;
use crate::conv::correlation::Kind;

/// Narrow tiles suit rows that are not whole vectors, and make up for it by being tall.
const TILES: &[(usize, usize)] = &[(7, 1), (4, 2), (7, 2), (14, 2), (4, 4), (4, 8)];
const FLAT_TILES: &[(usize, usize)] = &[(1, 2), (1, 4), (1, 8), (1, 16)];
/// The tiles that a thread takes. More spread the cost of its filter, which is higher for a weight gradient.
const ROUNDS: [[usize; 3]; 2] = [[1, 3, 8], [3, 8, 24]];

pub fn solve(problem: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let layer = Layer::new(problem)?;
    Decline::unless(layer.of.source.strides[4] == 1, "an input with contiguous rows")?;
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
    source: usize,
    target: usize,
    /// How far into an aligned run a tile's source starts.
    lead: usize,
}

impl<'a> Runs<'a> {
    fn new(layer: &'a Layer, tile: Tile) -> Self {
        let (of, (taps, axis)) = (&layer.of, layer.held(2));
        // The source's pixels from one tile to the next, and where the first tile's begin.
        let (step, first) = match of.kind {
            Kind::Data => {
                let [after, before] =
                    [axis.pad_before, (taps - 1) * axis.dilation].map(|it| (it / axis.stride) as isize);
                (tile.across / axis.stride, after - before)
            }
            _ => (tile.across * axis.stride, -(axis.pad_before as isize)),
        };
        let targets = if layer.is_weights() { [Some(of.factor), None] } else { [Some(of.out), of.extras[2]] };
        let target = targets.iter().flatten().fold(tile.across, |unit, view| view.longest_run(4, unit));
        let source = of.source.longest_run(4, step);
        let lead = first.rem_euclid(source as isize) as usize;
        Self { layer, tile: Tile { run: Some(target), ..tile }, source, target, lead }
    }

    fn solutions(&self, gpu: &GpuInfo) -> Vec<Direct> {
        let (Self { layer, tile, .. }, counts) = (*self, self.layer.counts(self.tile));
        let tiles = counts.iter().product::<usize>().max(1);
        let mut shares =
            ROUNDS[usize::from(layer.is_weights())].map(|rounds| tiles.div_ceil(THREADS * rounds)).to_vec();
        shares.dedup();
        let solution = |parts: usize| {
            let kernel = direct::kernel(layer, (512 / (layer.values(tile) + 40)).clamp(2, 10));
            let kernel = kernel.number("SOURCE_RUN", self.source).number("LEAD", self.lead);
            let launches = Launches::new(layer, tile, Grid { lanes: 1, counts, parts }, kernel);
            let config = format!("{}x{}-rounds{}", tile.down, tile.across, tiles.div_ceil(THREADS * parts));
            Direct { launches, config, estimate_us: self.estimate_us(tiles, parts, gpu) }
        };
        shares.into_iter().map(solution).collect()
    }

    /// The coefficients are fitted to an H100's timings of many layers in many configurations.
    fn estimate_us(&self, tiles: usize, parts: usize, gpu: &GpuInfo) -> f64 {
        let (Self { layer, tile, .. }, of) = (*self, &self.layer.of);
        let (weights, passes, taps) = (layer.is_weights(), layer.passes() as f64, layer.held_taps() as f64);
        let (down, across) = (layer.sources(1, tile.down), layer.sources(2, tile.across));
        let (reads, moves) = (down * (self.lead + across).div_ceil(self.source), tile.down * tile.across / self.target);
        let (loads, stores) =
            if weights { ((reads + moves) as f64, 0.0) } else { (reads as f64, moves as f64 / passes) };

        // For one tile in one pass: a thread's instructions, and the cycles that L1 spends on a warp's accesses.
        let conversions = if of.source.dtype.size() == 2 { down * across } else { 0 };
        let filter_loads = if passes > 1.0 && !weights { taps } else { 0.0 };
        let instructions =
            (layer.products(tile) + conversions + 50) as f64 + 5.6 * (loads + filter_loads) + 8.5 * stores;
        let rows = (gpu.warp as f64 / layer.counts(tile)[3] as f64).max(1.0);
        let accessing = 0.2 * loads * rows + stores * (0.94 * rows + 2.7 * (tile.across * of.out.dtype.size()) as f64);

        let warps = (of.groups * tiles.div_ceil(gpu.warp)) as f64 * passes;
        let starting = if weights { passes * (100.0 + 10.5 * taps) } else { 100.0 + 2.8 * taps };
        let issuing = 1.32 * (warps * instructions / 4.0 + (of.groups * parts) as f64 * starting);
        let [issue_us, cache_us] = [issuing, warps * accessing].map(|cycles| cycles / gpu.sms as f64 / gpu.clock_mhz);
        let busy_us =
            [issue_us, cache_us, 0.93 * gpu.memory_us(of.bytes())].map(|us| us.powi(3)).iter().sum::<f64>().cbrt();
        let in_turn = tiles.div_ceil(THREADS * parts) as f64 * if weights { 1.0 } else { passes };
        let last_block_us = 2.6 * in_turn * instructions / gpu.clock_mhz;
        busy_us + last_block_us + if weights { 4.7 + parts as f64 / 400.0 } else { 1.6 }
    }
}
