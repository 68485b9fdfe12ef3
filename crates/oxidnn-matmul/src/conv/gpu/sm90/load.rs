//! The load modes of the `wgmma` kernel: how A reaches shared memory, and what that asks of B.

use oxidnn_core::gpu::{TensorAccess, TensorMapSpec};

use super::maps::{self, matrix_map, planes_map, row_elements};
use super::{BLOCK, MOST_PIXELS};
use crate::conv::correlation::{Axis, Correlation, Kind, View};
use crate::conv::gpu::igemm::Tiling;

/// With fewer channels, a transposed load would fill too little of a step.
const FEWEST_TRANSPOSED_CHANNELS: usize = 16;
/// A halo is a whole number of swizzle groups, which have this many rows.
const SHORTEST_HALO: usize = 8;

/// How A is loaded. Mirrors `LoadMode` in `sm90_stages.cuh`.
///
/// A `halo` is a number of extra rows after the tile, with which one load serves all taps along x. A `run` is the number
/// of neighbouring pixels that a producer thread moves at once.
#[derive(Clone, Copy, PartialEq)]
pub enum LoadMode {
    /// TMA loads a channels-last input in its im2col mode.
    Im2col { halo: usize },
    /// TMA loads a pointwise layer's channels-last input as a plain matrix.
    Matrix,
    /// TMA loads a pointwise layer's channels-first input.
    Planes,
    /// Producer warps copy such planes with `cp.async`, because they are not aligned for TMA.
    Copied { run: usize },
    /// Producer warps transpose a channels-first input while they load it.
    Transposed { halo: usize, run: usize },
}

/// Whether `wgmma` can transpose the operands as it reads them, which it does for 16-bit types only.
pub fn wgmma_can_transpose(problem: &Correlation) -> bool {
    problem.a.dtype.size() == 2
}

impl LoadMode {
    /// The plainest mode for a channels-last input.
    pub fn channels_last(problem: &Correlation) -> Self {
        if problem.is_batched || (problem.is_pointwise() && matrix_map(&problem.a, BLOCK).is_some()) {
            Self::Matrix
        } else {
            Self::Im2col { halo: 0 }
        }
    }

    /// The mode for a channels-first input, before it gets a halo.
    pub fn transposed(problem: &Correlation) -> Option<Self> {
        let a = &problem.a;
        let is_channels_first = !a.is_fastest(1);
        let has_enough_channels = problem.channels >= FEWEST_TRANSPOSED_CHANNELS;
        if a.dtype.size() != 2 || !is_channels_first || problem.is_phased() || !has_enough_channels {
            return None;
        }
        let width = problem.axes[2];
        let has_pairs = width.stride == 1 && a.has_vectors_of(4, width.input, 2);
        // A wider filter gets a halo, and with it a grid whose rows are even.
        let pairs_stay_aligned = width.taps > 1 || (width.output.is_multiple_of(2) && width.reach().0 % 2 == 0);
        Some(Self::Transposed { halo: 0, run: if has_pairs && pairs_stay_aligned { 2 } else { 1 } })
    }

    /// The input's coordinates at the first filter position, rounded down to a whole run.
    pub fn lower(self, problem: &Correlation) -> [isize; 3] {
        let [d, h, w] = problem.axes.map(|axis| axis.reach().0);
        [d, h, w - w.rem_euclid(self.run() as isize)]
    }

    /// This mode with a halo, and the problem with each row of its grid widened so that no tap reaches the next row.
    pub fn with_halo(self, problem: &Correlation) -> Option<(Correlation, Self)> {
        let width = problem.axes[2];
        let lower = self.lower(problem)[2];
        let end = width.output as isize + width.reach().1;
        let extent = (width.reach().1 - lower) as usize;
        // The padding after one row can be the padding before the next.
        let with_shared_padding = end.max(width.input as isize - lower);
        let needed = ((end - lower).min(with_shared_padding) as usize).max(width.output);
        let is_plain = problem.kind != Kind::Weights && !problem.is_phased() && width.stride == 1;
        let wastes_too_much = needed - width.output > width.output / 4;
        if !is_plain || width.taps == 1 || extent > BLOCK || wastes_too_much {
            return None;
        }
        // Rows of a channels-first output keep their alignment, so that they can be stored in vectors.
        let unit = [8, 4, 2, 1].into_iter().find(|&run| problem.out.has_vectors_of(4, width.output, run))?;
        let mut widened = problem.clone();
        widened.axes[2].output = needed.next_multiple_of(unit.max(self.run()));
        let halo = extent.next_power_of_two().max(SHORTEST_HALO);
        if let Self::Transposed { run, .. } = self {
            return Some((widened, Self::Transposed { halo, run }));
        }
        maps::check_geometry(&widened).ok()?;
        Some((widened, Self::Im2col { halo }))
    }

    /// The mode for a pointwise layer with a channels-first input, and the problem with each image as one row.
    pub fn as_planes(problem: &Correlation) -> Option<(Correlation, Self)> {
        let is_weights = problem.kind == Kind::Weights;
        let mut planar = problem.clone();
        planar.a = problem.a.flattened()?;
        if !problem.is_pointwise() || !planar.a.is_fastest(4) {
            return None;
        }
        let other = if is_weights { &mut planar.b } else { &mut planar.out };
        *other = other.flattened()?;
        for view in planar.epilogue.views_mut() {
            *view = View { shape: problem.out.shape, ..*view }.flattened()?;
        }

        let operands: &[View] = if is_weights { &[planar.a, planar.b] } else { &[planar.a] };
        let plane = planar.a.shape[4];
        let suits_tma = problem.a.dtype.size() > 1 && operands.iter().all(|view| planes_map(view, BLOCK).is_some());
        let (mode, row) = if suits_tma {
            // A box of TMA's stays inside one image, so each image is padded to whole boxes.
            (Self::Planes, plane.next_multiple_of(row_elements(&problem.a)))
        } else if wgmma_can_transpose(problem) {
            let has_runs = |&run: &usize| operands.iter().all(|view| view.has_vectors_of(4, plane, run));
            (Self::Copied { run: [4, 2].into_iter().find(has_runs)? }, plane)
        } else {
            return None;
        };
        planar.axes = [1, 1, row].map(Axis::pointwise);
        (planar.pixels() < MOST_PIXELS).then_some((planar, mode))
    }

    /// The value of the kernel's `LOAD_MODE`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Im2col { .. } => "IM2COL",
            Self::Matrix => "MATRIX",
            Self::Planes => "PLANES",
            Self::Copied { .. } => "COPIED",
            Self::Transposed { .. } => "TRANSPOSED",
        }
    }

    pub fn halo(self) -> usize {
        match self {
            Self::Im2col { halo } | Self::Transposed { halo, .. } => halo,
            _ => 0,
        }
    }

    pub fn run(self) -> usize {
        match self {
            Self::Copied { run } | Self::Transposed { run, .. } => run,
            _ => 1,
        }
    }

    pub fn is_transposed(self) -> bool {
        matches!(self, Self::Transposed { .. })
    }

    pub fn is_copied(self) -> bool {
        matches!(self, Self::Copied { .. })
    }

    pub fn tma_loads_a(self) -> bool {
        !self.is_transposed() && !self.is_copied()
    }

    /// A weight gradient's B has A's layout, so where A is copied, B is too.
    pub fn tma_loads_b(self, problem: &Correlation) -> bool {
        !self.is_copied() || problem.kind != Kind::Weights
    }

    /// The rows of the last tile along M, if it is partial and can be loaded with a shorter box.
    pub fn tail_rows(self, tiling: &Tiling, parts: usize) -> Option<usize> {
        let problem = &tiling.problem;
        let has_tail =
            problem.kind != Kind::Weights && matches!(self, Self::Matrix | Self::Im2col { .. }) && parts == 1;
        let rows = if problem.is_batched { problem.axes[2].input } else { tiling.gemm_m() };
        Some(rows % tiling.tile.m).filter(|&rows| has_tail && rows > 0)
    }

    pub fn a_map(self, problem: &Correlation, tile_m: usize) -> Option<TensorMapSpec> {
        let row = row_elements(&problem.a);
        // A weight gradient's pixels run along K, and its channels along M.
        let (pixels, channels) = if problem.kind == Kind::Weights { (row, BLOCK) } else { (tile_m, row) };
        let batched = |order: &[usize], rows| maps::map(&problem.a, order, TensorAccess::Tile([row, rows, 1, 1, 1]));
        match self {
            Self::Matrix if problem.is_batched => batched(&[1, 4, 3, 2, 0], pixels),
            Self::Planes if problem.is_batched => batched(&[4, 1, 3, 2, 0], channels),
            Self::Im2col { halo } => maps::im2col_map(problem, pixels + halo),
            Self::Matrix => matrix_map(&problem.a, pixels),
            Self::Planes => planes_map(&problem.a, channels),
            Self::Copied { .. } | Self::Transposed { .. } => None,
        }
    }

    /// A K-major B is loaded in boxes of `rows`.
    pub fn b_map(self, problem: &Correlation, rows: usize) -> Option<TensorMapSpec> {
        let b = &problem.b;
        let filter = |filters| maps::map(b, &[1, 4, 3, 2, 0], TensorAccess::Tile([row_elements(b), 1, 1, 1, filters]));
        match problem.kind {
            Kind::Data if wgmma_can_transpose(problem) => filter(BLOCK),
            Kind::Forward | Kind::Data => filter(rows),
            Kind::Weights if self == Self::Planes || !wgmma_can_transpose(problem) => planes_map(b, BLOCK),
            Kind::Weights => matrix_map(b, BLOCK),
        }
    }
}
