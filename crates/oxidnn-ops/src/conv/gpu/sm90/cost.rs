//! The time of one configuration of the implicit GEMM, from its tiles, its waves and its traffic. The coefficients are
//! fitted to an H100's timings of many layers in many configurations.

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
    // the same rows of the factor at about the same time, which makes those cheaper, unless they lie past its end.
    let depth = step * of.source.dtype.size() / 2 * (parts * (parts + 1) / 2);
    let mut multiplying = (rows * depth) as f64 * (width as f64 / 2048.0).max((BLOCK + width) as f64 / 3700.0);
    let sharing_tiles = if tiling.tiles() > 2 * gpu.sms { of.columns.div_ceil(columns) } else { 1 };
    let overhang =
        if in_blocks { 0 } else { parts * (of.columns.next_multiple_of(width) - of.columns) / sharing_tiles };
    let mut loading =
        2.85 * source_rows as f64 / steps_per_source as f64 + 1.9 * factor_rows as f64 + 4.6 * overhang as f64;
    // Threads that load also take cycles from those that multiply.
    if mode.is_fetched() {
        loading = loading.max(4400.0 / (mode.run() * crews(tiling.tile) * steps_per_source) as f64);
        multiplying += (source_rows * step) as f64 / (5 * mode.run() * steps_per_source) as f64;
    }
    if mode.is_copied() {
        let copied_rows = source_rows + if mode.by_tma(of)[1] { 0 } else { factor_rows };
        loading += 9.4 * (copied_rows / mode.run()) as f64;
        multiplying += 6.9 * (copied_rows / mode.run()) as f64;
    }
    let latency = (550.0 / (stages.count - 1) as f64).max(250.0);
    // The two overlap, but share a power budget: the more of both there is, the lower the clock.
    let step_cycles = multiplying.max(loading).max(latency) + 0.24 * multiplying.min(loading) + 20.0;
    let storing = 130.0 + (rows * width) as f64 * out.cycles(tiling);
    let steps = tiling.steps() as f64 / of.phase_count() as f64;
    let exposed = match teams == 2 && tiling.tiles() > gpu.sms {
        true => (storing - step_cycles * steps / 2.0).max(650.0),
        false => storing * teams as f64,
    };
    tiling.estimate_us(gpu, step_cycles / gpu.clock_mhz, exposed / gpu.clock_mhz)
}
