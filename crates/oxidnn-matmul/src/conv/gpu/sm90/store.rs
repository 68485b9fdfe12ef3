//! The store modes of the `wgmma` kernels: how a tile of accumulators reaches the output. See `sm90_store.cuh`.

use oxidnn_core::gpu::{Kernel, SourceFile, TensorMapSpec};
use oxidnn_core::source_file;
use oxidnn_core::tensor::VECTOR_BYTES;

use super::BLOCK;
use super::maps::matrix_map;
use super::warpgroups::Schedule;
use crate::conv::correlation::{Correlation, Kind};
use crate::conv::epilogue::PostTensor;
use crate::conv::gpu::igemm::{self, Tiling};
use crate::conv::gpu::totals;
use crate::post_ops::{Entry, PostOp};

static STRIP: SourceFile = source_file!("sm90_strip.cuh", igemm::FRAGMENTS, super::UNITS);
static TOTALS: SourceFile = source_file!("sm90_totals.cuh", STRIP, totals::SOURCE);
pub static SOURCE: SourceFile = source_file!("sm90_store.cuh", TOTALS);

/// The rows of a tile that one warp stores at a time.
pub const STRIP_M: usize = 16;
/// The 16-bit elements in the widest store.
pub const LONGEST_RUN: usize = 8;

/// Mirrors `StoreMode` in `sm90_store.cuh`.
#[derive(Clone, Copy)]
pub enum StoreMode {
    /// The accumulators are staged in shared memory for the general epilogue, or stored as split-K's partial sums.
    General,
    /// 32-bit outputs are stored straight from registers.
    Direct,
    /// TMA stores a channels-last output whose pixels are evenly spaced.
    Tma(TensorMapSpec),
    /// Threads store each row of any other channels-last output, in runs of this many elements.
    Rows(usize),
    /// Threads store an M-major output, in runs of this many elements.
    Columns(usize),
}

/// Whether a row of the output holds several phases, so that one phase's elements have no neighbours.
pub fn is_scattered(problem: &Correlation) -> bool {
    problem.axes[2].phases > 1 && !problem.phases_apart
}

/// Whether the epilogue can be applied in registers, where a lane holds pairs of neighbouring columns.
fn fits_registers(problem: &Correlation) -> bool {
    let (coefficients, others) = problem.epilogue.split_coefficients();
    let fits = |(op, tensor): &Entry<PostTensor>| match *tensor {
        None => true,
        Some(_) if problem.out.dtype.size() > 2 => false,
        Some(PostTensor { view, .. }) if *op == PostOp::Save => {
            view.dtype.size() == 2 && view.has_vectors(1, problem.gemm_n)
        }
        Some(PostTensor { view, is_streamed }) => {
            !is_streamed || (view.dtype.size() <= 2 && view.has_vectors(1, problem.gemm_n))
        }
    };
    coefficients.iter().filter_map(|(_, tensor)| *tensor).all(|it| it.view.is_by_channel()) && others.iter().all(fits)
}

impl StoreMode {
    /// The fastest mode that suits the output. `folded` says that the filter's window was folded into the channels.
    pub fn choose(tiling: &Tiling, folded: bool) -> Self {
        match Self::for_whole_tiles(tiling, folded) {
            // A warpgroup pools its strips for this, but a larger cluster deals them to different blocks.
            Self::Columns(_) if tiling.cluster_k > 2 => Self::General,
            mode => mode,
        }
    }

    fn for_whole_tiles(tiling: &Tiling, folded: bool) -> Self {
        let problem = &tiling.problem;
        let out = &problem.out;
        if tiling.split.is_some() || !fits_registers(problem) {
            return Self::General;
        }
        match out.dtype.size() {
            1 if out.has_vectors(1, problem.gemm_n) => return Self::Rows(VECTOR_BYTES),
            1 => return Self::General,
            2 => {}
            _ => return Self::Direct,
        }
        if problem.kind == Kind::Weights {
            return Self::Columns(out.longest_run(1, if folded { 1 } else { LONGEST_RUN }));
        }
        let has_dense_phases = problem.phases_apart && problem.is_phased();
        if let Some(planes) = out.flattened().filter(|_| has_dense_phases) {
            return Self::Columns(planes.longest_run(4, problem.pixels() / problem.batch()));
        }

        // M is dense if it counts the output's pixels, in order and with none between them.
        let is_dense = !problem.is_phased() && problem.axes[2].output == out.shape[4];
        // TMA writes whole 16 bytes, which must not reach into a gap after the last channel.
        if out.has_vectors(1, problem.gemm_n) {
            return match matrix_map(out, STRIP_M) {
                Some(map) if is_dense && tiling.tile.n.is_multiple_of(BLOCK) => Self::Tma(map),
                _ => Self::Rows(LONGEST_RUN),
            };
        }
        if !tiling.is_out_m_major() {
            return Self::Rows(out.longest_run(1, problem.gemm_n));
        }
        if is_scattered(problem) {
            return Self::Columns(1);
        }
        match out.flattened() {
            Some(planes) if is_dense => Self::Columns(planes.longest_run(4, LONGEST_RUN)),
            _ => Self::Columns(out.longest_run(4, problem.axes[2].output)),
        }
    }

    /// Adds the header's settings, for a kernel that computes `mma_n` of a tile's columns.
    pub fn configure(self, kernel: Kernel, problem: &Correlation, mma_n: usize, schedule: Schedule) -> Kernel {
        let (name, run) = match self {
            Self::General => ("GENERAL", 1),
            Self::Direct => ("DIRECT", 1),
            Self::Tma(_) => ("BY_TMA", 1),
            Self::Rows(run) => ("BY_ROWS", run),
            Self::Columns(run) => ("BY_COLUMNS", run),
        };
        let kernel = problem.extras.totals.configure(kernel);
        kernel
            .number("MMA_N", mma_n)
            .flag("PING_PONG", schedule == Schedule::PingPong)
            .text("STORE_MODE", name)
            .number("STORE_RUN", run)
            .flag("GATED", problem.is_gated)
    }

    /// Whether it can multiply values by their gates.
    pub fn can_gate(self) -> bool {
        matches!(self, Self::Tma(_) | Self::Rows(_))
    }

    pub fn map(self) -> Option<TensorMapSpec> {
        if let Self::Tma(map) = self { Some(map) } else { None }
    }
}
