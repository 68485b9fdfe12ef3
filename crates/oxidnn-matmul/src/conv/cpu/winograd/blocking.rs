//! Cache blocking for Winograd's method: how the work is cut into tasks, and what each way is estimated to take.

use oxidnn_cpu::product::Word;
use oxidnn_cpu::{CpuInfo, gemm};

use super::TAPS;
use super::tiles::{self, Tiles, point_pitch};
use super::transforms::{POINTS, TILE};
use crate::conv::correlation::Correlation;
use crate::conv::cpu::epilogue::Epilogue;
use crate::conv::cpu::panels::{Filter, Panels};
use crate::conv::cpu::split::{Load, Partition, Regions, best_of_each};
use crate::conv::cpu::{LINE_FLOATS, fits_workspace};

/// The most that a task keeps of its transformed input.
const INPUT_BYTES: usize = 4 << 20;
/// The largest transformed filter that is stored: one that an L3 cache keeps.
const STORED_BYTES: usize = 10 << 20;

/// With fewer pixels, a run that stored the filter would hardly read it twice.
const STORING_PIXELS: usize = 1024;
const MOST_TILES: usize = 128;
/// The channels in a chunk of a stored filter.
const STORED_CHUNK: usize = 256;
const WIDEST_STRIP: usize = 256;
// These are the fixed costs, in cycles, of a task and of each of its tiles.
const TASK_CYCLES: f64 = 6000.0;
const TILE_CYCLES: f64 = 400.0;

/// How the work is cut.
#[derive(Clone, Copy)]
pub struct Blocking {
    pub chunks: Partition,
    pub regions: Regions,
    pub columns: Partition,
    /// The columns whose accumulators are kept at once.
    pub strip: usize,
    pub filter: Filter,
    /// Whether the filter is kept in its transformed form.
    pub stored: bool,
}

impl Blocking {
    pub fn best(problem: &Correlation, cpu: &CpuInfo) -> Vec<(f64, Self)> {
        let l2 = cpu.caches.l2 / size_of::<f32>();
        let width = gemm::panel_width(cpu.isa);
        let most_tiles = (INPUT_BYTES / size_of::<f32>() / POINTS / problem.channels).min(MOST_TILES);
        let bytes =
            problem.groups * problem.gemm_n.next_multiple_of(width) * problem.channels * POINTS * size_of::<f32>();
        let worth_storing = problem.packed_weights
            || (fits_workspace(problem, bytes + bytes / 8) && problem.pixels() >= STORING_PIXELS);
        let stored = bytes <= STORED_BYTES && worth_storing;
        // A chunk that is transformed on the fly must stay in L2 beside the accumulators.
        let chunk = if stored { STORED_CHUNK } else { (l2 * 3 / 10 / POINTS / width).clamp(48, 128) };
        let chunks = Partition::at_most(problem.channels, LINE_FLOATS, chunk);
        let filter = if problem.packed_weights {
            Filter::Packed
        } else if stored {
            Filter::Workspace
        } else {
            Filter::PerTask
        };
        let mut choices = Vec::new();
        for regions in Regions::choices(most_tiles, |most| tiles::regions(problem, most)) {
            for columns in Partition::choices(problem.gemm_n, width, usize::MAX) {
                let fitting = l2 / 3 / POINTS / regions.largest().max(1) / width * width;
                let strip = fitting.clamp(width, WIDEST_STRIP).min(columns.longest().next_multiple_of(width));
                let blocking = Self { chunks, regions, columns, strip, filter, stored };
                let size_class = regions.largest().clamp(8, 64).ilog2();
                choices.push((size_class, blocking.elapsed_cycles(problem, cpu), blocking));
            }
        }
        best_of_each(choices)
    }

    /// The floats from one point's part of a transformed chunk of a panel to the next.
    pub fn filter_pitch(&self, width: usize) -> usize {
        point_pitch(self.chunks.longest(), width)
    }

    pub fn stored_panel(&self, width: usize) -> usize {
        self.chunks.parts * POINTS * self.filter_pitch(width)
    }

    pub fn stored_bytes(&self, problem: &Correlation, width: usize) -> usize {
        problem.groups * problem.gemm_n.div_ceil(width) * self.stored_panel(width) * size_of::<f32>()
    }

    pub fn tasks(&self, problem: &Correlation) -> usize {
        problem.groups * self.regions.count() * self.columns.parts
    }

    /// The tiles times the columns of each task.
    #[cfg(test)]
    pub fn task_sizes(&self, problem: &Correlation) -> Vec<usize> {
        crate::conv::cpu::tests::task_sizes(&self.regions, problem.groups, self.columns)
    }

    fn elapsed_cycles(&self, problem: &Correlation, cpu: &CpuInfo) -> f64 {
        let isa = cpu.isa;
        let tiles = self.regions.largest();
        let columns = self.columns.longest();
        let lanes = isa.lanes() as f64;
        let channels = problem.channels as f64;
        let multiply =
            POINTS as f64 * gemm::cycles(isa, tiles.max(4), columns, problem.channels + 6 * self.chunks.parts);
        let window = Tiles::new(problem, isa, self.regions.region(0)).input_window();
        // Transforms wait for the cache when what they write overflows it.
        let spills = POINTS * tiles * (problem.channels + self.strip) * size_of::<f32>() > cpu.caches.l2 * 5 / 8;
        let input = window.cycles(problem.channels)
            + tiles as f64 * channels * (100.0 / lanes + if spills { 8.0 } else { 0.0 });
        let accumulators = (tiles * columns) as f64
            * (70.0 / lanes + (TILE * TILE) as f64 * (0.2 + Epilogue::cycles_unless_direct(problem, self.strip)));

        let packing = TAPS as f64 * Panels { problem, isa, chunks: self.chunks, word: Word::F32 }.cycles();
        let filter = match self.filter {
            _ if self.stored => 2.5,
            Filter::PerTask => 60.0 / lanes + packing,
            _ => 60.0 / lanes,
        };
        let cycles = multiply
            + input
            + accumulators
            + channels * columns as f64 * filter
            + TASK_CYCLES
            + TILE_CYCLES * tiles as f64;
        let load =
            Load { tasks: self.tasks(problem), cycles, evenness: self.regions.evenness() * self.columns.evenness() };
        let storing = if self.filter == Filter::Workspace {
            (problem.groups * problem.gemm_n) as f64 * channels * (20.0 + packing)
        } else {
            0.0
        };
        load.elapsed_cycles(cpu) + storing / cpu.threads as f64
    }
}
