//! An implicit GEMM cut into tiles, and the schedules that deal those to blocks: data-parallel, split-K and stream-K.

use oxidnn_core::gpu::GpuInfo;

use crate::conv::correlation::{Correlation, Kind};
use crate::conv::gpu::epilogue::{self, PIXEL_AXES, WINDOW_AXES};

/// Hopper's tensor cores truncate as they accumulate, so a sum of terms of one sign falls short by up to a quarter of a
/// roundoff for each term. A sum of this many stays within 5e-4, and a longer one is split.
pub const LONGEST_TENSOR_CORE_SUM: usize = 1 << 15;
/// A problem with more phases takes several launches.
pub(super) const PHASES_IN_LAUNCH: usize = 8;
/// K is worth splitting only if whole tiles would fill less of the GPU than this.
const WELL_FILLED: f64 = 0.8;
/// A block of a split GEMM takes at least this many steps.
const FEWEST_SPLIT_STEPS: usize = 2;

/// A block computes `m` x `n` outputs at a time, and advances by `k` along K in each step of its main loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// How an index along M maps to the output: it splits into four digits, each of which runs along one axis.
#[derive(Clone, Copy)]
pub struct RowDigits {
    /// The place values of the first three digits.
    pub places: [usize; 3],
    pub axes: [usize; 4],
}

/// The steps of all tiles are numbered in one sequence, and each block takes an equal range of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SplitK {
    /// The distance from one tile's first step to the next tile's. It may include padding.
    pub steps_per_tile: usize,
    pub steps_per_block: usize,
}

impl SplitK {
    /// Plain split-K, in which a tile's `steps` are padded so that no block crosses into the next tile.
    pub fn in_parts(steps: usize, parts: usize) -> Self {
        let steps_per_block = steps.div_ceil(parts);
        Self { steps_per_tile: steps.next_multiple_of(steps_per_block), steps_per_block }
    }

    /// Whether a block's range may cross from one tile into the next.
    pub fn is_stream_k(self) -> bool {
        !self.steps_per_tile.is_multiple_of(self.steps_per_block)
    }

    /// How many whole ranges fit in a tile.
    pub fn parts(self) -> usize {
        self.steps_per_tile / self.steps_per_block
    }
}

/// A problem cut into tiles.
#[derive(Clone)]
pub struct Tiling {
    pub problem: Correlation,
    pub tile: Tile,
    /// The distance from one tap to the next in the window. The elements past the last channel are zeros.
    pub channel_pitch: usize,
    /// The K of a weight gradient. A main loop that pads the pixels raises it.
    pub summed_pixels: usize,
    pub row_digits: RowDigits,
    /// How many tiles the GPU can work on at once.
    pub resident: usize,
    /// Whether the grid has only that many blocks, rather than one for each tile.
    pub is_persistent: bool,
    pub(super) l2_bytes: usize,
    /// A block may take the same steps of several tiles together.
    pub tiles_in_block: usize,
    /// The blocks of a cluster, which take neighbouring tiles along M. `resident` is a multiple of it.
    pub cluster_m: usize,
    /// The blocks of a cluster, which share the steps of one tile. All tiles are then resident at once.
    pub cluster_k: usize,
    pub split: Option<SplitK>,
    /// Whether a tile leaves out the rows of the filter that meet only padding there.
    pub skips_padding: bool,
}

/// The place values of the first three of four digits, given the lengths of the last three.
pub fn places([second, third, fourth]: [usize; 3]) -> [usize; 3] {
    [second * third * fourth, third * fourth, fourth]
}

impl Tiling {
    pub fn new(problem: &Correlation, tile: Tile, channel_pitch: usize, resident: usize, gpu: &GpuInfo) -> Self {
        let mut problem = problem.clone();
        if problem.is_batched {
            problem.axes[2].output = problem.axes[2].output.next_multiple_of(tile.m);
        }
        let [d, h, w] = problem.axes;
        let row_digits = match problem.kind {
            Kind::Weights => RowDigits { places: places([h.taps, w.taps, channel_pitch]), axes: WINDOW_AXES },
            _ => RowDigits { places: places([d.grid(), h.grid(), w.grid()]), axes: PIXEL_AXES },
        };
        Self {
            summed_pixels: problem.pixels(),
            problem,
            tile,
            channel_pitch,
            row_digits,
            resident,
            is_persistent: true,
            l2_bytes: gpu.l2_bytes,
            tiles_in_block: 1,
            cluster_m: 1,
            cluster_k: 1,
            split: None,
            skips_padding: false,
        }
    }

    /// This tiling with whole tiles, and with the splits that could fill the GPU better. No block sums more than
    /// `longest_sum` terms of an output.
    pub fn schedules(self, longest_sum: usize) -> Vec<Self> {
        let most_steps = longest_sum / self.tile.k;
        let mut schedules = Vec::new();
        if self.longest_phase_steps() <= most_steps {
            schedules.push(Self { split: None, ..self.clone() });
        }
        for split in self.splits(most_steps) {
            if split.steps_per_block <= most_steps {
                schedules.push(Self { split: Some(split), ..self.clone() });
            }
        }
        schedules
    }

    fn splits(&self, most_steps: usize) -> Vec<SplitK> {
        let tiles = self.tiles();
        let steps = self.steps();
        let filled = tiles as f64 / tiles.next_multiple_of(self.resident).max(1) as f64;
        let can_split = !self.problem.is_phased() && tiles > 0 && steps >= 2 * FEWEST_SPLIT_STEPS;
        let should_split = filled < WELL_FILLED || steps > most_steps;
        let mut splits = Vec::new();
        if !can_split || !should_split {
            return splits;
        }

        // With split-K, the blocks that read the same data do so at the same time.
        let blocks_per_tile = (self.resident / tiles).max(1);
        let waves = steps.div_ceil(most_steps * blocks_per_tile);
        let most_parts = blocks_per_tile.min(steps / FEWEST_SPLIT_STEPS) * waves;
        for parts in [most_parts, most_parts / 2] {
            if parts > 1 {
                splits.push(SplitK::in_parts(steps, parts));
            }
        }
        // Stream-K gives that up, so it must shorten each block's work by a tenth.
        let steps_per_block = (tiles * steps).div_ceil(self.resident).max(FEWEST_SPLIT_STEPS);
        if splits.iter().all(|split| split.steps_per_block * 10 > steps_per_block * 11) {
            splits.push(SplitK { steps_per_tile: steps, steps_per_block });
        }
        splits.dedup();
        splits
    }

    /// The elements of the window, padding included.
    pub(super) fn window(&self) -> usize {
        self.problem.taps() * self.channel_pitch
    }

    pub fn gemm_m(&self) -> usize {
        if self.problem.kind == Kind::Weights { self.window() } else { self.problem.pixels() }
    }

    /// K, added up over the phases.
    fn gemm_k(&self) -> usize {
        if self.problem.kind == Kind::Weights { self.summed_pixels } else { self.window() }
    }

    pub(super) fn m_tiles(&self) -> usize {
        self.gemm_m().div_ceil(self.tile.m).next_multiple_of(self.cluster_m)
    }

    pub fn n_tiles(&self) -> usize {
        self.problem.gemm_n.div_ceil(self.tile.n)
    }

    /// The tiles along N in a panel, if B is too large for L2 to keep from one wave to the next. A wave then covers a
    /// square of the output, which reads the fewest bytes.
    pub fn panel(&self) -> Option<usize> {
        let problem = &self.problem;
        let is_one_gemm =
            problem.groups == 1 && !problem.is_phased() && !problem.is_batched && self.tiles_in_block == 1;
        let is_large = problem.b.bytes() > self.l2_bytes / 4 && self.tiles() > 2 * self.resident;
        let width = (self.resident * self.tile.m / self.tile.n).isqrt().max(1);
        (is_one_gemm && is_large && self.n_tiles() > width).then_some(width)
    }

    pub(super) fn tiles_in_phase(&self) -> usize {
        self.problem.groups * self.m_tiles() * self.n_tiles()
    }

    pub fn tiles(&self) -> usize {
        self.tiles_in_phase() * self.problem.phase_count()
    }

    /// The steps of one tile, added up over the phases.
    pub fn steps(&self) -> usize {
        self.gemm_k().div_ceil(self.tile.k)
    }

    /// About what share of their steps the tiles could leave out, if they skipped padding.
    pub fn share_in_padding(&self) -> f64 {
        let [depth, height, width] = self.problem.axes;
        if self.problem.kind == Kind::Weights || self.problem.is_phased() || depth.taps > 1 {
            return 0.0;
        }
        let rows_in_tile = self.tile.m.div_ceil(width.output) + 1;
        let first_input = height.phase(0).first_input;
        let rows_in_padding = |tap: usize| {
            let first = first_input + tap as isize * height.input_step;
            let last = first + ((height.output - 1) * height.stride) as isize;
            let outside = (-first).max(0) + (last + 1 - height.input as isize).max(0);
            (outside as usize / height.stride).min(height.output).saturating_sub(rows_in_tile)
        };
        (0..height.taps).map(rows_in_padding).sum::<usize>() as f64 / (height.taps * height.output) as f64
    }

    /// The steps of one tile in the phase that has the most taps.
    fn longest_phase_steps(&self) -> usize {
        if !self.problem.is_phased() {
            return self.steps();
        }
        (self.problem.most_taps_in_phase() * self.channel_pitch).div_ceil(self.tile.k)
    }

    /// The grid of a launch that covers this many phases.
    pub fn blocks(&self, phases: usize) -> usize {
        if let Some(split) = self.split {
            return (self.tiles() * split.steps_per_tile).div_ceil(split.steps_per_block);
        }
        // The scheduler needs a grid that is a multiple of the number of phases.
        let blocks_in_phase = if self.is_persistent { (self.resident / phases).max(1) } else { usize::MAX };
        self.tiles_in_phase().min(blocks_in_phase) * phases * self.cluster_k
    }

    /// The bytes of a split GEMM's partial sums.
    pub fn workspace(&self) -> usize {
        if self.split.is_none() {
            return 0;
        }
        let slots = self.blocks(1) + self.tiles();
        slots * self.tile.m * self.tile.n * size_of::<f32>()
    }

    /// The start of a configuration's name: `MxN`, and then how K is split.
    pub fn label(&self) -> String {
        let Tile { m, n, .. } = self.tile;
        match self.split {
            None if self.cluster_k > 1 => format!("{m}x{n}-cluster{}", self.cluster_k),
            None => format!("{m}x{n}"),
            Some(split) if split.is_stream_k() => format!("{m}x{n}-stream"),
            Some(split) => format!("{m}x{n}-split{}", split.parts()),
        }
    }

    /// Whether the output's neighbours along M are closer in memory than those along N.
    pub fn is_out_m_major(&self) -> bool {
        epilogue::is_m_major(&self.problem)
    }
}
