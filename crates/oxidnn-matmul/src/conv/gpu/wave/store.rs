//! The host side of `wave_store.cuh`: which way the output is stored, and in what vectors.

use oxidnn_core::gpu::Kernel;
use oxidnn_core::tensor::VECTOR_BYTES;

use super::loader::{longest_pixel_vector, longest_vector};
use crate::conv::correlation::{Correlation, Kind, View};
use crate::conv::gpu::epilogue;
use crate::conv::gpu::igemm::Tiling;

#[derive(Clone, Copy)]
pub struct Store {
    /// Whether the lines of a strip run along M. Those of partial sums never do.
    pub is_along_m: bool,
    /// The outputs, or the partial sums, that one store moves.
    vector: usize,
    has_flat_rows: bool,
}

impl Store {
    pub fn new(tiling: &Tiling, is_folded: bool) -> Self {
        let problem = &tiling.problem;
        let is_along_m = tiling.split.is_none() && tiling.is_out_m_major();
        let takes_columns = |&count: &usize| {
            count * problem.out.dtype.size() <= VECTOR_BYTES && epilogue::takes_vectors(problem, problem.gemm_n, count)
        };
        let vector = match tiling.split {
            Some(_) => VECTOR_BYTES / size_of::<f32>(),
            None if is_along_m => rows_in_store(problem, is_folded),
            None => [16, 8, 4, 2].into_iter().find(takes_columns).unwrap_or(1),
        };
        Self { is_along_m, vector, has_flat_rows: tiling.split.is_none() && has_flat_rows(problem) }
    }

    /// The stores of one tile. In a channels-first output, each element of a strided gradient is alone between those of
    /// the other phases, and counts as several.
    pub fn accesses(self, tiling: &Tiling) -> usize {
        let is_scattered = tiling.is_out_m_major() && !tiling.problem.phases_apart;
        tiling.tile.m * tiling.tile.n / self.vector
            * if is_scattered { tiling.problem.axes[2].phases.min(8) } else { 1 }
    }

    pub fn configure(self, kernel: Kernel) -> Kernel {
        kernel.number("STORE_VECTOR", self.vector).flag("FLAT_ROWS", self.has_flat_rows)
    }
}

/// How many neighbouring rows of an M-major output, and of the streamed tensors, always make one aligned access.
fn rows_in_store(problem: &Correlation, is_folded: bool) -> usize {
    if !problem.epilogue.broadcasts_by_channel() {
        return 1;
    }
    let longest = |view: View| match problem.kind {
        Kind::Weights if is_folded => 1,
        Kind::Weights => longest_vector(&view, 1, problem.channels),
        // The phases follow each other along the depth, so a plane is what one of them has of that.
        _ if problem.phases_apart => {
            let plane = problem.axes.iter().map(|axis| axis.grid()).product();
            view.flattened().map_or(1, |view| longest_vector(&view, 4, plane))
        }
        _ if problem.axes[2].phases > 1 => 1,
        _ => longest_pixel_vector(&View { shape: problem.out.shape, ..view }, counts_pixels(problem)),
    };
    problem.epilogue.streamed().map(longest).fold(longest(problem.out), usize::min)
}

/// Whether M counts the output's pixels, and nothing between them.
fn counts_pixels(problem: &Correlation) -> bool {
    let grid = problem.axes.map(|axis| axis.grid());
    problem.kind != Kind::Weights && !problem.is_phased() && !problem.is_batched && grid == problem.out.shape[2..]
}

/// Whether M counts the output's pixels, and each tensor has all of those as far apart as the neighbours in a row.
fn has_flat_rows(problem: &Correlation) -> bool {
    let is_flat = |view: View| View { shape: problem.out.shape, ..view }.pixel_stride() == Some(view.strides[4]);
    counts_pixels(problem) && is_flat(problem.out) && problem.epilogue.views().all(is_flat)
}
