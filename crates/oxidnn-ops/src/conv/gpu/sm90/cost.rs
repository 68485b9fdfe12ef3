//! The time of one configuration of the implicit GEMM, from its tiles, its waves and its traffic.

use oxidnn_core::gpu::GpuInfo;

use super::BLOCK;
use super::maps::Source;
use super::output::WayOut;
use super::stages::{Stages, crews};
use crate::conv::gpu::igemm::{Tile, Tiling};

pub fn estimate_us(tiling: &Tiling, mode: Source, stages: &Stages, out: WayOut, gpu: &GpuInfo) -> f64 {
    let (of, Tile { rows, columns, step }) = (&tiling.of, tiling.tile);
    let Stages { teams, parts, width, source_rows, factor_rows, steps_per_source, in_blocks, .. } = *stages;
    // Cycles of a step: the tensor cores, their reads of shared memory, and the loads from L2. Every block reads
    // the same rows of the factor at about the same time, which makes those cheap, unless they lie past its end.
    let depth = step * of.source.dtype.size() / 2 * (parts * (parts + 1) / 2);
    let mut multiplying = (rows * depth) as f64 * (width as f64 / 2048.0).max((BLOCK + width) as f64 / 3900.0);
    let sharing_tiles = if tiling.tiles() > 2 * gpu.sms { of.columns.div_ceil(columns) } else { 1 };
    let overhang =
        if in_blocks { 0 } else { parts * (of.columns.next_multiple_of(width) - of.columns) / sharing_tiles };
    let mut loading =
        4.0 * source_rows as f64 / steps_per_source as f64 + 1.3 * factor_rows as f64 + 5.0 * overhang as f64;
    if mode.is_fetched() {
        loading = loading.max(3000.0 / (mode.run() * crews(tiling.tile) * steps_per_source) as f64);
        multiplying += (source_rows * step) as f64 / (32 * mode.run() * steps_per_source) as f64;
    }
    if mode.is_copied() {
        let copied_rows = source_rows + if mode.by_tma(of)[1] { 0 } else { factor_rows };
        loading += (10 * copied_rows / mode.run()) as f64;
        multiplying += (4 * copied_rows / mode.run()) as f64;
    }
    let step_cycles = multiplying.max(loading).max(150.0) + 20.0;
    let storing = 400.0 + (rows * width) as f64 * out.cycles(tiling);
    let steps = tiling.steps() as f64 / of.phase_count() as f64;
    let exposed = match teams == 2 && tiling.tiles() > gpu.sms {
        true => (storing - step_cycles * steps / 2.0).max(100.0),
        false => storing * teams as f64,
    };
    // Under a tensor-core load the clock drops to about this share of its peak.
    let clock = 0.85 * gpu.clock_mhz;
    tiling.estimate_us(gpu, step_cycles / clock, exposed / clock)
}
