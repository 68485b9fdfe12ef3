//! A halo: extra rows after a tile of A, with which one load serves all of a filter's taps along x. See `mma_halo.cuh`.

use oxidnn_core::gpu::Kernel;
use oxidnn_core::tensor::VECTOR_BYTES;

use crate::conv::correlation::{Axis, Kind};
use crate::conv::gpu::rewrites::Precision;
use crate::conv::gpu::wave::{Loader, longest_vector};

/// A step is unrolled over its taps.
const MOST_TAPS: usize = 16;
/// The rows that end a halo and hold zeros. They cover all banks, so that they can stand in for any row.
const ZERO_ROWS: usize = 2;
/// This many rows keep the tiles after A aligned.
const ROW_UNIT: usize = 16;

#[derive(Clone, Copy)]
pub struct Halo {
    pub taps: usize,
    pub rows: usize,
    dilation: usize,
    /// How far from its pixel the leftmost tap reads.
    first_shift: isize,
}

impl Halo {
    pub const NONE: Self = Self { taps: 1, rows: 0, dilation: 1, first_shift: 0 };

    /// The halo of a loader's problem, if it can have one, and the loader for which the taps along x are then one.
    pub fn of(loader: &Loader) -> Option<(Loader, Self)> {
        let problem = loader.problem();
        let width = problem.axes[2];
        let [a, _] = loader.accesses();
        let is_plain = problem.kind != Kind::Weights && !problem.is_phased() && width.stride == 1;
        let has_chains = loader.inputs.precision == Precision::Bf16x3 || problem.a.dtype.is_fp8();
        let has_vectors = a.k_major && a.vector * problem.a.dtype.size() == VECTOR_BYTES;
        if !is_plain || has_chains || !has_vectors || !(2..=MOST_TAPS).contains(&width.taps) {
            return None;
        }

        // M must count the input's pixels too. The rows of a channels-first output keep their alignment in a wider grid.
        let unit = longest_vector(&problem.out, 4, width.output);
        let mut merged = problem.clone();
        merged.axes[2] = Axis::pointwise(width.output.max(width.input).next_multiple_of(unit));
        merged.axes[2].input = width.input;
        let (low, high) = width.reach();
        let rows = (high.abs_diff(low) + ZERO_ROWS).next_multiple_of(ROW_UNIT);
        let halo = Self { taps: width.taps, rows, dilation: width.input_step.unsigned_abs(), first_shift: low };
        Some((Loader::unpadded(loader.inputs.with_grid_of(merged)), halo))
    }

    pub fn is_some(self) -> bool {
        self.rows > 0
    }

    pub fn configure(self, kernel: Kernel) -> Kernel {
        kernel
            .number("TAPS", self.taps)
            .number("HALO", self.rows)
            .number("DILATION", self.dilation)
            .text("FIRST_SHIFT", self.first_shift.to_string())
    }
}
