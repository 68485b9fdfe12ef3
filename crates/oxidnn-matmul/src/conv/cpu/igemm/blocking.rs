//! Cache blocking for the indirect GEMM: how the work is cut into tasks, and what each way is estimated to take.

use oxidnn_core::tensor::DType;
use oxidnn_cpu::gemm::{self, TILE_ROWS};
use oxidnn_cpu::product::Word;
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, IS_OPTIMISED};

use super::bands::Band;
use super::sums_int8_in_f32;
use crate::conv::correlation::{Correlation, Phase};
use crate::conv::cpu::epilogue::Epilogue;
use crate::conv::cpu::panels::{self, Filter, Panels};
use crate::conv::cpu::split::{Load, Partition, Regions, best_of_each, within};
use crate::conv::cpu::stage::Window;
use crate::conv::cpu::{FEWEST_STAGED_CHANNELS, LINE_FLOATS, fits_workspace};

/// A panel's K is at least that of 32 channels of a 3x3 filter, even if that overflows L1.
const SHORTEST_PANEL_K: usize = 288;
/// The terms of 64 channels of a 3x3 filter.
const LONGEST_SUM: usize = 576;
const LARGEST_TASK_N: usize = 1024;

// These are the fixed costs, in cycles, of a task, of each of its groups, of each chunk, and of each row of its output.
const TASK_CYCLES: f64 = 300.0;
const GROUP_CYCLES: f64 = 300.0;
const CHUNK_CYCLES: f64 = 400.0;
const ROW_CYCLES: f64 = 4.0;
/// The fixed cost of each band of a block.
const BAND_CYCLES: f64 = 300.0;
/// A tile of fewer rows leaves the FMA pipes idle.
const FEWEST_ROWS: usize = 4;

/// How the work is cut.
#[derive(Clone, Copy)]
pub struct Blocking {
    pub word: Word,
    /// The channels, in the chunks that a task takes one after the other.
    pub chunks: Partition,
    pub groups: Partition,
    /// The regions cut M, and the columns cut N.
    pub regions: Regions,
    pub columns: Partition,
    pub filter: Filter,
    /// Whether a task's panels stay in L2, so that the input and the output are each passed over once.
    pub resident: bool,
    /// The fewest rows that are worth a band. With 1, no band meets any padding, so the input can be read in place.
    fewest_band_rows: usize,
    /// The most words that the microkernel adds in one chain.
    longest_k: usize,
}

/// The costs that depend on the instruction set. Those of weights are cycles for each, if the filter does not fit in L2.
struct Costs {
    /// Waiting for a weight that a task packs, if its panels are resident. It may have been
    /// [prefetched](Blocking::prefetches_weights).
    resident_packing: f64,
    /// Waiting for a packed weight, if a task's panels are resident.
    resident_reading: f64,
    /// Taking a weight through the workspace.
    workspace: f64,
    /// What the products' time is multiplied by, if the panels are streamed, and so each reads the input again.
    rereading: f64,
}

impl Costs {
    fn of(problem: &Correlation, cpu: &CpuInfo) -> Self {
        let wide = Self { resident_packing: 0.5, resident_reading: 0.15, workspace: 0.7, rereading: 1.0 };
        let narrow = Self { resident_reading: 0.35, workspace: 1.8, ..wide };
        match (has_narrow_tiles(cpu), is_plain_gemm(problem)) {
            (false, _) => wide,
            (true, false) => narrow,
            (true, true) => Self { resident_packing: 0.0, rereading: 1.04, ..narrow },
        }
    }
}

/// Whether the tiles are those of AVX2, which pass over A and C four times as often as those of AVX-512.
fn has_narrow_tiles(cpu: &CpuInfo) -> bool {
    cpu.isa.lanes() == 8
}

/// Whether this is a pointwise layer whose input the microkernel reads in place.
fn is_plain_gemm(problem: &Correlation) -> bool {
    problem.taps() == 1 && problem.a.dtype == DType::F32 && problem.a.strides[1] == 1
}

/// The most words that the microkernel adds in one chain. A sum of this many int8 products is exact in f32.
fn longest_k(cpu: &CpuInfo, word: Word) -> usize {
    match word {
        Word::Bf16Pair => LONGEST_SUM / word.elements(),
        _ if has_narrow_tiles(cpu) => LONGEST_SUM,
        _ => 2 * LONGEST_CHAIN,
    }
}

/// The K of a panel that fills most of L1. The wide panels of AVX-512 stream from L2 instead. Narrow tiles gain more from
/// fewer passes over C, and from longer runs of A, than they lose by overflowing L1.
fn panel_k(cpu: &CpuInfo) -> usize {
    if has_narrow_tiles(cpu) {
        return LONGEST_SUM;
    }
    let floats = cpu.caches.l1 * 5 / 8 / size_of::<f32>();
    (floats / gemm::panel_width(cpu.isa)).max(SHORTEST_PANEL_K)
}

impl Blocking {
    /// The best blocking of each kind, with its elapsed cycles.
    pub fn best(problem: &Correlation, cpu: &CpuInfo, word: Word) -> Vec<(f64, Self)> {
        let l2 = cpu.caches.l2 / size_of::<f32>();
        let taps = problem.most_taps_in_phase();
        let longest_k = longest_k(cpu, word);
        let most_words = panel_k(cpu).min(longest_k) / taps;
        let chunk_unit = if most_words >= LINE_FLOATS { LINE_FLOATS } else { LINE_FLOATS / 2 };
        let most_in_chunk = most_words * word.elements();
        let chunks = Partition::at_most(problem.channels, chunk_unit * word.elements(), most_in_chunk);
        let chunk_words = word.count(chunks.longest());

        // Groups share the padding of their accumulators, so each must be summed in one go. Each must also start a word.
        let in_one_go = problem.channels <= most_in_chunk
            && chunks.parts == 1
            && !sums_int8_in_f32(problem, word)
            && problem.channels.is_multiple_of(word.elements());
        let most_groups = if in_one_go { FEWEST_STAGED_CHANNELS / problem.channels.max(problem.gemm_n) } else { 1 };
        let groups = Partition::at_most(problem.groups, 1, most_groups);
        let task_groups = groups.longest();
        // A task with several groups has all of their columns.
        let column_choices = if task_groups > 1 { 1 } else { usize::MAX };

        let filters: &[Filter] = if problem.packed_weights {
            &[Filter::Packed]
        } else if fits_workspace(problem, Panels { problem, isa: cpu.isa, chunks, word }.bytes()) {
            &[Filter::PerTask, Filter::Workspace]
        } else {
            &[Filter::PerTask]
        };
        // Wide tiles ask twice the bandwidth of L2, and get it only from a small part of it.
        let most_resident = if cpu.isa.lanes() > 8 { l2 / 16 } else { l2 / 2 };

        let mut choices = Vec::new();
        for regions in Regions::choices(l2 / 64, |most| Regions::of(problem, most)) {
            let window = Window::largest(&problem.a, &problem.axes, regions.longest());
            let partitions = Partition::choices(problem.gemm_n, gemm::panel_width(cpu.isa), LARGEST_TASK_N);
            for columns in partitions.take(column_choices) {
                let m = regions.largest();
                let n = columns.longest();
                let may_be_resident = n * taps * chunk_words <= most_resident && m > 4 * TILE_ROWS;
                let residencies: &[bool] = if may_be_resident { &[false, true] } else { &[false] };
                for &resident in residencies {
                    // Rows that are read in place and only once need no room in L2, but the panels that they pass do.
                    let operand = match resident && has_narrow_tiles(cpu) && is_plain_gemm(problem) {
                        true => task_groups * n * chunk_words,
                        false => window.floats(task_groups * chunk_words, 1),
                    };
                    if operand + m * task_groups * n > l2 * 3 / 4 && m > 1 {
                        continue;
                    }
                    for &filter in filters {
                        let blocking = Self {
                            word,
                            chunks,
                            groups,
                            regions,
                            columns,
                            filter,
                            resident,
                            fewest_band_rows: usize::MAX,
                            longest_k,
                        };
                        choices.push(((filter, resident), blocking.elapsed_cycles(problem, cpu, &window), blocking));
                    }
                }
            }
        }
        let mut best = best_of_each(choices);
        best.iter_mut().for_each(|(_, blocking)| blocking.choose_bands(problem, cpu));
        best
    }

    /// Whether a task prefetches the weights of its next resident panels while it multiplies.
    pub fn prefetches_weights(&self, problem: &Correlation, cpu: &CpuInfo) -> bool {
        let packs_from_memory = self.filter == Filter::PerTask && problem.b.bytes() > cpu.caches.l2;
        packs_from_memory && self.resident && has_narrow_tiles(cpu) && is_plain_gemm(problem)
    }

    /// A phase's taps, in the runs that each make one block with a chunk.
    pub fn tap_runs(&self, phase: &Phase) -> Partition {
        Partition::at_most(panels::taps(phase), 1, self.longest_k / self.word.count(self.chunks.longest()))
    }

    /// The fewest rows of a band, if this phase is cut into bands. Each band must be in every block.
    pub fn fewest_band_rows(&self, phase: &Phase) -> Option<usize> {
        let can_be_cut = phase[0].taps == 1 && panels::taps(phase) > 1 && self.tap_runs(phase).parts == 1;
        (can_be_cut && IS_OPTIMISED).then_some(self.fewest_band_rows)
    }

    /// Decides, for the first task, between bands that are worth their cost and the small ones that spare the staging.
    fn choose_bands(&mut self, problem: &Correlation, cpu: &CpuInfo) {
        let phase = &problem.phase(0);
        let region = within(self.regions.region(0), phase);
        let Some(region) = region.filter(|_| self.fewest_band_rows(phase).is_some()) else { return };
        let words = self.word.count(self.chunks.longest());
        let n = if self.filter == Filter::PerTask && !self.resident { gemm::panel_width(cpu.isa) } else { usize::MAX };
        let n = n.min(self.columns.longest());
        let blocks = (self.groups.longest() * self.columns.longest().div_ceil(n)) as f64;
        let each_tap = gemm::cycles(cpu.isa, 1, n, words);
        // A band at an edge skips at least one side of the filter.
        let saved_by_row = each_tap * panels::taps(phase).isqrt() as f64;
        let worthwhile = ((BAND_CYCLES / saved_by_row) as usize).max(FEWEST_ROWS);
        let cycles = |fewest_rows| {
            let each = |band: &Band| each_tap * (band.rows.len().max(FEWEST_ROWS) * band.each_tap().count()) as f64;
            blocks
                * Band::cut(problem, phase, &region, fewest_rows).iter().map(|it| each(it) + BAND_CYCLES).sum::<f64>()
        };
        let has_words = problem.a.strides[1] == 1
            && problem.channels.is_multiple_of(self.word.elements())
            && problem.a.dtype.size() * self.word.elements() == DType::F32.size();
        let staging = Window::new(&problem.a, &problem.axes, phase, &region).cycles(self.groups.longest() * words);
        let is_in_place = has_words && cycles(1) < cycles(worthwhile) + staging;
        self.fewest_band_rows = if is_in_place { 1 } else { worthwhile };
    }

    pub fn tasks(&self, problem: &Correlation) -> usize {
        self.regions.count() * self.groups.parts * problem.phase_count() * self.columns.parts
    }

    /// The outputs of each task.
    #[cfg(test)]
    pub fn task_sizes(&self, problem: &Correlation) -> Vec<usize> {
        crate::conv::cpu::tests::task_sizes(&self.regions, self.groups.parts * problem.phase_count(), self.columns)
    }

    fn elapsed_cycles(&self, problem: &Correlation, cpu: &CpuInfo, window: &Window) -> f64 {
        let m = self.regions.largest();
        let n = self.columns.longest();
        let word = self.word;
        let words = word.count(problem.channels);
        let k = (problem.taps() * words).div_ceil(problem.phase_count());
        let groups = self.groups.longest();
        let panels = Panels { problem, isa: cpu.isa, chunks: self.chunks, word };
        let packing = panels.cycles() * word.elements() as f64;

        // Each chunk ends with a pass over the accumulators, and a tile of one vector leaves the FMA pipes idle. Raised
        // bytes take rows of their own for the corrections, unless those are packed.
        let rows = m.max(FEWEST_ROWS) + if word.is_raised() && self.filter != Filter::Packed { 2 } else { 0 };
        let narrowness = if n <= cpu.isa.lanes() { 1.5 } else { 1.0 };
        // The accumulators share L2 with the panels, the input and what is prefetched.
        let crowding = 1.0 + 0.03 * (m * groups * n * size_of::<f32>()) as f64 / cpu.caches.l2 as f64;
        let costs = Costs::of(problem, cpu);
        let rereading = if self.resident { 1.0 } else { costs.rereading };
        let multiply = narrowness * crowding * rereading * gemm::cycles(cpu.isa, rows, n, k + 4 * self.chunks.parts);
        let each_weight = match self.filter {
            Filter::PerTask if problem.b.bytes() > cpu.caches.l2 => {
                packing + if self.resident { costs.resident_packing } else { 0.15 }
            }
            Filter::PerTask => packing,
            _ if panels.bytes() <= cpu.caches.l2 / 2 => 0.01,
            _ if self.resident => costs.resident_reading,
            _ => 0.08,
        };
        // Strided walks over the input and the output defeat the hardware's prefetchers.
        let strided = if self.resident { 0.0 } else { 0.05 * (m * (n + words)) as f64 };
        let each_group = multiply + (n * k) as f64 * each_weight + strided + GROUP_CYCLES;

        let chunk_channels = groups * self.chunks.longest();
        let input = match word {
            Word::F32 => window.cycles_unless_in_place(problem, chunk_channels),
            _ if problem.a.strides[1] != 1 => 0.4 * window.cycles(chunk_channels),
            _ if problem.taps() == 1 => 0.1 * (m * word.count(chunk_channels)) as f64,
            _ => 0.7 * window.cycles(word.count(chunk_channels)),
        };
        let each_output = Epilogue::cycles_unless_direct(problem, groups * n);
        let cycles = groups as f64 * each_group
            + self.chunks.parts as f64 * (input + CHUNK_CYCLES)
            + (m * groups * n) as f64 * each_output
            + ROW_CYCLES * m as f64
            + TASK_CYCLES;

        let evenness = self.regions.evenness() * self.columns.evenness() * self.groups.evenness();
        let load = Load { tasks: self.tasks(problem), cycles, evenness };
        let packed_floats = if self.filter == Filter::Workspace { panels.bytes() / size_of::<f32>() } else { 0 };
        load.elapsed_cycles(cpu)
            + packed_floats as f64
                * (packing + if packed_floats * size_of::<f32>() > cpu.caches.l2 { costs.workspace } else { 0.2 })
                / cpu.threads as f64
    }
}
