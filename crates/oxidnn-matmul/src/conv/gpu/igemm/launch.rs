//! The kernels of one tiling, and their launch: the main kernel, and after a split one the reduction.

use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::Call;
use oxidnn_core::tensor::VECTOR_BYTES;
use oxidnn_core::{Result, source_file};

use super::params::{Gemm, GemmParams, Scratch};
use super::tiling::{PHASES_IN_LAUNCH, SplitK, Tiling};
use crate::conv::gpu::epilogue::{self, Epilogue};

static REDUCE: SourceFile = source_file!("split_k_reduce.cu", super::SOURCE);

/// A block of the reduction has this many groups of threads, each of which works on one fragment.
const GROUPS_IN_BLOCK: usize = 8;
const FRAGMENT_THREADS: usize = 32;
const FRAGMENT_ELEMENTS: usize = 16 * 8;

/// A tiling and the kernels that run it.
pub struct Igemm {
    pub tiling: Tiling,
    main: Kernel,
    reduction: Option<Reduction>,
}

struct Reduction {
    kernel: Kernel,
    blocks: usize,
}

impl Reduction {
    fn new(tiling: &Tiling, split: SplitK) -> Self {
        // Many parts mean few tiles, so a whole block then shares each fragment.
        let reducers = if split.parts() >= 2 * GROUPS_IN_BLOCK { GROUPS_IN_BLOCK } else { 1 };
        let fragments = tiling.tiles() * tiling.tile.m * tiling.tile.n / FRAGMENT_ELEMENTS;
        let threads = FRAGMENT_THREADS * GROUPS_IN_BLOCK;
        let kernel = Kernel::new::<GemmParams>(&REDUCE, "split_k_reduce", threads).number("REDUCERS", reducers);
        Self { kernel: configure(kernel, tiling, true), blocks: fragments * reducers / GROUPS_IN_BLOCK }
    }
}

/// Adds the settings of `igemm.cuh`. A kernel that only leaves partial sums does not run the epilogue.
fn configure(kernel: Kernel, tiling: &Tiling, runs_epilogue: bool) -> Kernel {
    let problem = &tiling.problem;
    let all_steps = tiling.tiles() * tiling.split.map_or(1, |split| split.steps_per_tile);
    let largest_index = tiling.summed_pixels.max(problem.pixels()).max(tiling.window()).max(all_steps);
    let vector = VECTOR_BYTES / problem.out.dtype.size();
    let stores_vectors =
        runs_epilogue && !tiling.is_out_m_major() && epilogue::takes_vectors(problem, problem.gemm_n, vector);
    epilogue::configure(kernel, problem, largest_index, runs_epilogue)
        .flag("PHASED", problem.is_phased())
        .flag("BATCHED", problem.is_batched)
        .flag("PANELS", tiling.panel().is_some())
        .number("CLUSTER_M", tiling.cluster_m)
        .number("CLUSTER_K", tiling.cluster_k)
        .flag("SKIPS_PADDING", tiling.skips_padding)
        .flag("SPLIT_K", tiling.split.is_some())
        .number("TILE_M", tiling.tile.m)
        .number("TILE_N", tiling.tile.n)
        .number("TILE_K", tiling.tile.k)
        .flag("OUT_M_MAJOR", runs_epilogue && tiling.is_out_m_major())
        .number("OUT_VECTOR", if stores_vectors { vector } else { 1 })
}

impl Igemm {
    /// `main` has its own settings, and gets the shared ones here.
    pub fn new(tiling: Tiling, main: Kernel) -> Self {
        let reduction = tiling.split.map(|split| Reduction::new(&tiling, split));
        let main = configure(main, &tiling, reduction.is_none());
        Self { tiling, main, reduction }
    }

    pub fn kernels(&self) -> Vec<&Kernel> {
        let mut kernels = vec![&self.main];
        if let Some(reduction) = &self.reduction {
            kernels.push(&reduction.kernel);
        }
        kernels
    }

    /// Queues the GEMM. `params` completes the main kernel's parameters.
    ///
    /// # Safety
    /// As for `Solution::run`, with `Tiling::workspace` bytes for the partial sums, and valid addresses from `params`.
    pub unsafe fn launch<Params>(
        &self,
        call: &Call,
        scratch: Scratch,
        params: impl Fn(GemmParams) -> Params,
    ) -> Result<()> {
        let tiling = &self.tiling;
        let phases = tiling.problem.phase_count();
        let epilogue = Epilogue::new(&tiling.problem, call, tiling.row_digits.axes);
        for first in (0..phases).step_by(PHASES_IN_LAUNCH) {
            let count = PHASES_IN_LAUNCH.min(phases - first);
            let shared = GemmParams { gemm: Gemm::new(tiling, first, count, scratch), epilogue };
            let blocks = tiling.blocks(count) / tiling.tiles_in_block;
            // SAFETY: the caller vouches for the tensors, the partial sums and the other parameters.
            unsafe { self.main.launch(call.stream, blocks, &params(shared))? };
            if let Some(reduction) = &self.reduction {
                // SAFETY: it reads the partial sums that the main kernel wrote, and writes the caller's output.
                unsafe { reduction.kernel.launch(call.stream, reduction.blocks, &shared)? };
            }
        }
        Ok(())
    }
}
