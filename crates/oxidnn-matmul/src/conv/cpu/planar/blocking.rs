//! How the planar solver's work is cut into tasks, and what each way is estimated to take.

use std::iter::successors;

use oxidnn_core::tensor::DType;
use oxidnn_cpu::gemm::TILE_ROWS;
use oxidnn_cpu::{CpuInfo, planar};

use super::planes::Planes;
use crate::conv::correlation::{AxisPhase, Correlation};
use crate::conv::cpu::LINE_FLOATS;
use crate::conv::cpu::epilogue::Epilogue;
use crate::conv::cpu::split::{Load, Partition, Regions, best_of_each};

/// The K of a chunk, unless a channel has more taps.
const CHUNK_K: usize = 288;
const LARGEST_REGION: usize = 1 << 13;
const LARGEST_TASK_M: usize = 1 << 11;

// These are the fixed costs, in cycles, of a task, of each of its groups, and of each chunk.
const TASK_CYCLES: f64 = 1000.0;
const GROUP_CYCLES: f64 = 60.0;
const CHUNK_CYCLES: f64 = 80.0;

#[derive(Clone, Copy)]
pub struct Blocking {
    /// The channels, in the chunks that a task takes one after the other.
    pub chunks: Partition,
    pub regions: Regions,
    pub groups: Partition,
    pub filters: Partition,
    /// Whether the taps along x share what is staged, which leaves gaps between the rows of outputs.
    pub has_gaps: bool,
}

/// Regions of about `most` positions that are one deep. They have whole rows, unless those are long.
fn regions(problem: &Correlation, cpu: &CpuInfo, most: usize) -> Regions {
    let [depth, height, width] = problem.axes.map(|axis| axis.grid());
    let widest = if problem.axes[1].taps > 1 && height > 1 { (most / 4).max(256) } else { most };
    let columns = Partition::at_most(width, cpu.isa.lanes(), widest.min(most));
    let Regions([images, _, rows, _]) =
        Regions::new([problem.batch(), 1, height, 1], (most / columns.longest()).max(1), 1);
    Regions([images, Partition::in_parts(depth, 1, depth), rows, columns])
}

impl Blocking {
    pub fn chunks(problem: &Correlation) -> Partition {
        let most = CHUNK_K / problem.most_taps_in_phase();
        Partition::at_most(problem.channels, if most >= LINE_FLOATS { LINE_FLOATS } else { 1 }, most)
    }

    /// The best blocking of each kind, with its elapsed cycles.
    pub fn best(problem: &Correlation, cpu: &CpuInfo) -> Vec<(f64, Self)> {
        let chunks = Self::chunks(problem);
        let mut all_regions = Vec::from_iter(
            successors(Some(LARGEST_REGION), |&most| Some(most * 7 / 8).filter(|&most| most >= 8))
                .map(|most| regions(problem, cpu, most)),
        );
        all_regions.dedup();
        let all_filters = Partition::at_most(problem.gemm_n, TILE_ROWS, LARGEST_TASK_M);
        let single_groups = Partition::in_parts(problem.groups, 1, problem.groups);
        let by_groups = Partition::choices(problem.groups, 1, problem.groups).map(|groups| (groups, all_filters));
        let by_filters = Partition::choices(problem.gemm_n, TILE_ROWS, LARGEST_TASK_M).map(|it| (single_groups, it));
        let cuts = Vec::from_iter(by_groups.chain(by_filters.skip(1)));

        let mut choices = Vec::new();
        for has_gaps in [false, true].into_iter().take(if problem.axes[2].taps > 1 { 2 } else { 1 }) {
            for &regions in &all_regions {
                let phase = problem
                    .axes
                    .map(|axis| AxisPhase { taps: axis.taps.div_ceil(axis.tap_step), ..Default::default() });
                let region = regions.region(0);
                let planes = Planes::new(problem, &phase, &region, has_gaps);
                let estimate = |&(groups, filters): &(Partition, Partition)| {
                    let blocking = Self { chunks, regions, groups, filters, has_gaps };
                    Some((has_gaps, blocking.elapsed_cycles(problem, cpu, &planes)?, blocking))
                };
                choices.extend(cuts.iter().filter_map(estimate).min_by(|a, b| a.1.total_cmp(&b.1)));
            }
        }
        best_of_each(choices)
    }

    pub fn tasks(&self, problem: &Correlation) -> usize {
        self.regions.count() * self.groups.parts * problem.phase_count() * self.filters.parts
    }

    /// The estimate, unless a task would not fit in L2.
    fn elapsed_cycles(&self, problem: &Correlation, cpu: &CpuInfo, planes: &Planes) -> Option<f64> {
        let [l1, l2] = [cpu.caches.l1, cpu.caches.l2].map(|bytes| bytes / size_of::<f32>());
        let m = self.filters.longest();
        let n = planes.outputs();
        let channels = self.chunks.longest();
        let staged = channels * planes.pitch();
        if staged + m * n > l2 * 5 / 8 {
            return None;
        }
        let k = (problem.taps() * problem.channels).div_ceil(problem.phase_count());
        let chunk_k = k.div_ceil(self.chunks.parts);
        let [_, a_row, channel_stride] = problem.b_strides();
        let from_l2 = if staged + m.min(TILE_ROWS) * n > l1 { 1.03 + 0.5 / m as f64 } else { 1.0 };
        let multiply = from_l2 * self.chunks.parts as f64 * planar::cycles(cpu.isa, m, n, chunk_k, planes.is_aligned());
        let each_weight = match problem.b.bytes() {
            _ if problem.b.dtype != DType::F32 => 1.5 + 8.0 / m as f64,
            bytes if bytes <= cpu.caches.l1 / 2 => 0.0,
            // Each step of a tile then reads another cache line.
            _ if channel_stride > problem.taps() => 1.0 + 0.003 * n as f64,
            // The rows of a tile and of the next then fall into one cache set.
            _ if a_row.is_multiple_of(1024) => 0.6,
            bytes if bytes <= cpu.caches.l2 / 2 => 0.01,
            _ => 0.25,
        };
        let input =
            problem.channels as f64 * planes.cycles(cpu.isa, channels) + self.chunks.parts as f64 * CHUNK_CYCLES;
        let each_group =
            multiply + (m * k) as f64 * each_weight + input + self.output_cycles(problem, cpu, n) + GROUP_CYCLES;
        let tables = 4 * (chunk_k + planes.most_rows()) + 60 * problem.most_taps_in_phase();
        let cycles = self.groups.longest() as f64 * each_group + 0.06 * staged as f64 + tables as f64 + TASK_CYCLES;
        let evenness = self.regions.evenness() * self.filters.evenness() * self.groups.evenness();
        Some(Load { tasks: self.tasks(problem), cycles, evenness }.elapsed_cycles(cpu))
    }

    /// What storing one group's outputs costs, if they make a flat run of `n`.
    fn output_cycles(&self, problem: &Correlation, cpu: &CpuInfo, n: usize) -> f64 {
        let m = self.filters.longest();
        let [images, _, height, width] = self.regions.longest();
        let is_flat = n == height * width && images == 1 && (height == 1 || self.regions.0[3].parts == 1);
        let each_row = match problem.out.strides[4] * problem.axes[2].phases {
            0 | 1 if Epilogue::can_be_direct(problem) && is_flat => 0.1 * width as f64,
            0 | 1 if Epilogue::can_be_direct(problem) => {
                3.0 + 1.5 * width.div_ceil(cpu.isa.lanes()) as f64 + 0.1 * width as f64
            }
            0 | 1 => Epilogue::passes(problem) * (15.0 + 0.2 * width as f64) + 100.0 / m.max(height) as f64,
            _ => {
                let is_transposed = problem.out.strides[1] == 1 && m.min(width) >= 8;
                let each = if is_transposed { 0.3 } else { 1.2 } + 0.3 * Epilogue::passes(problem);
                each * width as f64 + 100.0 / m.max(height) as f64
            }
        };
        (m * images * height) as f64 * each_row
    }
}
