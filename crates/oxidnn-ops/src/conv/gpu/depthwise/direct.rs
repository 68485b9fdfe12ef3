//! The depthwise solver for any strides, whose threads read global memory themselves.

use oxidnn_core::gpu::{GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::{Result, source_file};

use super::{Grid, Launches, Layer, Params, THREADS, TILE, Tile};
use crate::conv::ConvProblem;

static SOURCE: SourceFile = source_file!("depthwise.cu", TILE);

pub(super) struct Direct {
    pub launches: Launches,
    pub config: String,
    pub estimate_us: f64,
}

pub(super) fn kernel(layer: &Layer, blocks_per_sm: usize) -> Kernel {
    let kernel = Kernel::new::<Params>(&SOURCE, "depthwise", THREADS).number("BLOCKS_PER_SM", blocks_per_sm);
    kernel.flag("PASSES", layer.passes() > 1).flag("BY_ROWS", layer.by_rows).flag("LONG_FILTER", layer.is_long())
}

pub fn solve(problem: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let layer = Layer::new(problem)?;
    // Larger filters need the registers more than they need wide loads.
    let widest = if layer.held_taps() <= 9 { 4 } else { 2 };
    let vector = [4, 2].into_iter().find(|&vector| vector <= widest && layer.takes(vector)).unwrap_or(1);
    boxed(layer.tiles(vector).into_iter().map(|tile| Direct::new(&layer, tile, gpu)))
}

impl Direct {
    fn new(layer: &Layer, tile: Tile, gpu: &GpuInfo) -> Self {
        let of = &layer.of;
        // As many lanes as keep most threads at work, and at least a sector's worth.
        let vectors = of.groups / tile.vector;
        let busy = |lanes: usize| (THREADS / lanes * lanes * vectors / vectors.next_multiple_of(lanes), lanes);
        let lanes = (vectors.min(8)..=vectors.min(32))
            .max_by_key(|&lanes| busy(lanes))
            .filter(|_| of.source.is_fastest(1))
            .unwrap_or(1);

        let counts = layer.counts(tile);
        let (tiles, slots, passes) = (counts.iter().product::<usize>(), THREADS / lanes, layer.passes());
        let (blocks_in_part, passes_in_block) =
            if layer.is_weights() { (vectors.div_ceil(lanes) * passes, 1) } else { (vectors.div_ceil(lanes), passes) };
        let blocks_per_sm = (512 / (layer.values(tile) + 70)).clamp(2, 5);
        let rounds = tiles.div_ceil(slots).div_ceil((gpu.sms * blocks_per_sm / blocks_in_part).max(1)).max(1);
        let parts = layer.accurate_parts(tiles.div_ceil(slots * rounds).max(1), tile, rounds);
        let rounds = tiles.div_ceil(slots * parts).max(1);

        // An SM issues one instruction a cycle for a block of four warps, less what few blocks lose waiting for loads.
        let cycles =
            (rounds * passes_in_block) as f64 * layer.instructions(tile, 5) * (1.0 + 3.0 / blocks_per_sm as f64);
        let issue_us = (blocks_in_part * parts).div_ceil(gpu.sms) as f64 * (cycles + 10.0 * layer.values(tile) as f64)
            / gpu.clock_mhz;
        let mut memory_us = gpu.memory_us(of.bytes()) * if lanes == 1 { 1.0 + tile.across as f64 / 4.0 } else { 1.3 };
        if lanes == 1 {
            // Neighbouring threads read a tile apart, and L1 serves one line a cycle.
            let loads = (tiles * passes * vectors) as f64
                * (layer.sources(1, tile.down) * layer.sources(2, tile.across)) as f64;
            let lines = loads * (tile.across * of.source.dtype.size()) as f64 / 128.0;
            memory_us = memory_us.max(lines / gpu.sms as f64 / gpu.clock_mhz);
        }
        let estimate_us =
            if layer.is_weights() { 5.5 } else { 2.5 } + issue_us.max(memory_us) + 0.3 * issue_us.min(memory_us);

        let launches = Launches::new(layer, tile, Grid { lanes, counts, parts }, kernel(layer, blocks_per_sm));
        Self { config: launches.label(), launches, estimate_us }
    }
}

impl Solution for Direct {
    fn config(&self) -> String {
        self.config.clone()
    }

    fn estimate_us(&self) -> f64 {
        self.estimate_us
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
