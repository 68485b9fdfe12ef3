//! Layers with up to four input channels, such as stems, straight from patches of the image. It cuts them into the same
//! bands as `sm90::patch` does.

use oxidnn_core::cost::Cost;
use oxidnn_core::gpu::{Feature, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::tensor::VECTOR_BYTES;
use oxidnn_core::{Result, source_file};

use super::cost::{self, HALF_PRODUCT};
use super::{LONGEST_SUM, MmaSync, check_no_wgmma};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind};
use crate::conv::gpu::epilogue::{Operand, WINDOW_AXES};
use crate::conv::gpu::igemm::{GemmParams, Igemm, Scratch, Tile, Tiling};
use crate::conv::gpu::rewrites::MainLoop;
use crate::conv::gpu::sm90::patch::bands::{Banded, CELL_BYTES, CELL_CHANNELS, Sheets};
use crate::conv::gpu::sm90::patch::{self, START, TAPS_IN_SLICE, band_cost, best_split};
use crate::conv::gpu::wave::{self, Store};
use crate::wave_mma::Instruction;

static FORWARD: SourceFile = source_file!("patch_forward_sm80.cu", patch::PATCH, wave::STORE);
static WEIGHTS: SourceFile = source_file!("patch_weights_sm80.cu", patch::GRADIENT);

const BAND: usize = 256;
const WARPS: usize = 8;
/// The pixels for which `band_cost` takes its counts.
const COUNTED_PIXELS: usize = 64;

#[repr(C)]
struct ForwardParams {
    shared: GemmParams,
    sheets: Sheets,
    filter: Operand,
    tiles: usize,
}

#[repr(C)]
struct WeightsParams {
    shared: GemmParams,
    sheets: Sheets,
    gradient: Operand,
}

struct Patches {
    igemm: Igemm,
    sheets: Sheets,
    bands: usize,
    cost: Cost,
}

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let problem = Correlation::new(conv);
    check_no_wgmma(gpu)?;
    MmaSync::check_halves(&problem, gpu)?;
    patch::check(&problem)?;
    let instruction = Instruction::mma_sync(problem.a.dtype, gpu)?;
    let is_weights = problem.kind == Kind::Weights;
    if is_weights {
        Decline::unless_features(gpu, &[Feature::AsyncCopy])?;
    }
    let tile_n = if problem.gemm_n <= 32 { 32 } else { 64 };
    let solution = Banded::new(&problem, BAND).and_then(|banded| match is_weights {
        true => weights(&banded, tile_n, gpu),
        false => forward(&banded, tile_n, &instruction, gpu),
    });
    Decline::require(
        solution.is_some(),
        "a patch that fits in shared memory, and a gradient in whole 16 bytes",
        format_args!("{}, and {}", problem.filter_settings(), if is_weights { problem.b } else { problem.out }),
    )?;
    boxed(solution)
}

fn forward(banded: &Banded, n: usize, instruction: &Instruction, gpu: &GpuInfo) -> Option<Patches> {
    let Banded { ref problem, sheets, bands, .. } = *banded;
    let slices = problem.taps().div_ceil(TAPS_IN_SLICE);
    let taps = slices * TAPS_IN_SLICE;
    let tile = Tile { m: BAND, n, k: taps * CELL_CHANNELS };
    let mut tiling = Tiling::new(problem, tile, CELL_CHANNELS, gpu.sms, gpu);
    let store = Store::new(&tiling, false);
    let kernel = Kernel::new::<ForwardParams>(&FORWARD, "patch_forward_sm80", WARPS * gpu.warp)
        .number("SLICES", slices)
        .number("WAVES_M", WARPS)
        .number("WAVES_N", 1)
        .number("CHAIN_K", 0);
    let kernel = store.configure(instruction.configure(kernel));
    let (kernel, blocks_per_sm) = banded.configure(kernel, taps * (n * CELL_BYTES + size_of::<i32>()), gpu)?;
    tiling.resident *= blocks_per_sm;

    // A slice takes 16 cycles to pick A out of the patch, and each of two warps reads all of B.
    let storing = cost::epilogue(&tiling, store) * (COUNTED_PIXELS as f64 / BAND as f64);
    let reading = band_cost(banded, slices * (16 + n / 2), storing, blocks_per_sm);
    let each_band = Cost::longest([reading, HALF_PRODUCT.times(BAND * n * tile.k * blocks_per_sm)]);
    let bands_in_tile = (bands * tiling.n_tiles()) as f64 / tiling.tiles() as f64;
    let cost = START.once() + tiling.cost(|_| each_band * bands_in_tile);
    Some(Patches { igemm: Igemm::new(tiling, kernel), sheets, bands, cost })
}

fn weights(banded: &Banded, n: usize, gpu: &GpuInfo) -> Option<Patches> {
    let Banded { ref problem, sheets, bands, .. } = *banded;
    let is_planar = !problem.b.is_fastest(1);
    let contiguous_axis = if is_planar { 4 } else { 1 };
    if !problem.b.has_vectors(contiguous_axis, problem.b.shape[contiguous_axis]) {
        return None;
    }
    // The block has a thread for each row of its tile.
    let rows = problem.taps() * CELL_CHANNELS;
    let m = if rows <= WARPS * gpu.warp / 2 { WARPS / 2 } else { WARPS } * gpu.warp;
    let kernel =
        Kernel::new::<WeightsParams>(&WEIGHTS, "patch_weights_sm80", m).number("MMA_N", n).flag("PLANES", is_planar);
    let gradient_bytes = BAND * n * problem.b.dtype.size() + VECTOR_BYTES * if is_planar { n } else { BAND };
    let (kernel, blocks_per_sm) = banded.configure(kernel, gradient_bytes, gpu)?;

    let tiling = Tiling::new(problem, Tile { m, n, k: BAND }, CELL_CHANNELS, gpu.sms * blocks_per_sm, gpu);
    // The gradient is written once. Each warp that has taps reads all of it, and takes 48 cycles to pick A.
    let warps = rows.min(m).div_ceil(gpu.warp);
    let reading = band_cost(banded, n + warps * (48 + n), Cost::ZERO, blocks_per_sm);
    let each_band = Cost::longest([reading, HALF_PRODUCT.times(warps * gpu.warp * n * BAND * blocks_per_sm)]);
    let (cost, tiling) = best_split(tiling, LONGEST_SUM, &each_band, gpu)?;
    Some(Patches { igemm: Igemm::new(tiling, kernel), sheets, bands, cost })
}

impl Solution for Patches {
    fn config(&self) -> String {
        format!("band{BAND}")
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn workspace(&self) -> usize {
        self.igemm.tiling.workspace()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.igemm.kernels()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let tiling = &self.igemm.tiling;
        let problem = &tiling.problem;
        let scratch = Scratch::at(call.workspace);
        let mut sheets = self.sheets;
        sheets.image = Operand::of_pixels(call, &problem.a);
        if problem.kind == Kind::Weights {
            let gradient = Operand::of_pixels(call, &problem.b);
            // SAFETY: the caller's promise; the strides are those of the tensors.
            return unsafe { self.igemm.launch(call, scratch, |shared| WeightsParams { shared, sheets, gradient }) };
        }
        let filter = Operand::new(call, &problem.b, WINDOW_AXES, 0);
        let tiles = self.bands * tiling.n_tiles();
        // SAFETY: the caller's promise; the strides are those of the tensors.
        unsafe { self.igemm.launch(call, scratch, |shared| ForwardParams { shared, sheets, filter, tiles }) }
    }
}
