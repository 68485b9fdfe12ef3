//! Convolution on TMA and `wgmma`. This is the general implicit GEMM: when it applies, and its configurations.
//!
//! TMA wants one axis contiguous and strides of whole 16 bytes. An input with any other layout is loaded by producer
//! warps, or is first repacked into the workspace.

mod cost;
pub mod fused;
mod inputs;
mod load;
pub mod maps;
pub mod nine_taps;
pub mod patch;
mod product;
pub mod shared_memory;
mod stages;
mod store;
mod warpgroups;

use std::sync::Arc;

use oxidnn_core::gpu::{Feature, GpuInfo, SourceFile};
use oxidnn_core::plan::{Decline, Solution, Solutions, boxed};
use oxidnn_core::source_file;
use oxidnn_core::tensor::DType;

use self::load::LoadMode;
pub use self::product::Sm90;
use self::warpgroups::Schedule::{self, Cooperative, PingPong};
use super::igemm::{LONGEST_TENSOR_CORE_SUM, Tile, Tiling};
use super::rewrites::{MainLoop, Precision, Repacked, interleave};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind};

pub static UNITS: SourceFile = source_file!("sm90_units.cuh");

/// The M of one `wgmma` instruction, and the unit of every tile along M. Along N, a tile may end with half of one.
const BLOCK: usize = 64;
/// A row of shared memory, in the 128-byte swizzle.
const ROW_BYTES: usize = 128;
/// TMA's coordinates have 32 bits, and this leaves room for a grid that is widened.
pub const MOST_PIXELS: usize = 1 << 30;
/// bf16x3 keeps two sets of accumulators and three parts of each stage, so its tiles in flight have at most this many outputs.
const MOST_BF16X3_OUTPUTS: usize = 128 * 128;
const MOST_FP8_OUTPUTS: usize = 128 * 256;
/// Launching clusters takes too long for a GEMM with fewer multiply-adds.
const FEWEST_MULTICAST_PRODUCTS: usize = 1 << 30;
/// Skipping padding is another kernel, which must save this share of the steps.
const LEAST_SKIPPED_SHARE: f64 = 0.05;
/// The blocks that share each load of B.
const MULTICAST_BLOCKS: usize = 2;

/// The blocks that may share the steps of a tile. Clusters of eight lose to those of four, or to a second launch.
const SUMMING_BLOCKS: [usize; 2] = [4, 2];

/// Each tile's M and N, and its schedule.
const TILES: &[(usize, usize, Schedule)] = &[
    (128, 256, Cooperative),
    (192, 256, Cooperative),
    (192, 192, Cooperative),
    (192, 128, Cooperative),
    (256, 128, Cooperative),
    (128, 192, Cooperative),
    (256, 160, Cooperative),
    (192, 160, Cooperative),
    (128, 160, Cooperative),
    (128, 128, Cooperative),
    (128, 96, Cooperative),
    (256, 64, Cooperative),
    (128, 64, Cooperative),
    (64, 256, PingPong),
    (64, 192, PingPong),
    (128, 160, PingPong),
    (64, 160, PingPong),
    (128, 128, PingPong),
    (256, 64, PingPong),
    (64, 128, PingPong),
    (128, 64, PingPong),
    (64, 64, PingPong),
];

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let problem = Correlation::new(conv);
    Sm90::check(&problem, Precision::AsStored, gpu)?;
    let may_round = problem.a.dtype != DType::F32 || conv.layer.allow_tf32;
    Decline::require(may_round, "permission to round fp32 to TF32", "fp32 without allow_tf32")?;
    interleave::with_and_without::<Sm90>(&problem, gpu)
}

impl MainLoop for Sm90 {
    const GROUP_UNIT: usize = BLOCK;

    fn check(problem: &Correlation, _: Precision, gpu: &GpuInfo) -> Result<(), Decline> {
        Decline::unless_features(gpu, &[Feature::Wgmma, Feature::Tma, Feature::StoreMatrix])?;
        Decline::require(problem.batch() > 0, "a batch that is not empty", "0 images")?;
        Decline::unless_at_most("the number of pixels", problem.pixels(), MOST_PIXELS)
    }

    fn configurations(problem: &Correlation, precision: Precision, gpu: &GpuInfo) -> Result<Vec<Self>, Decline> {
        solutions(problem, precision, gpu)
    }

    fn special_weight_gradients(problem: &Correlation, gpu: &GpuInfo) -> Vec<Box<dyn Solution>> {
        nine_taps::solutions(problem, gpu).and_then(boxed).unwrap_or_default()
    }
}

/// A partial block would reach into the next group, and zero times its infinities is not zero.
fn check_groups(problem: &Correlation) -> Result<(), Decline> {
    let multiple = if problem.groups > 1 { BLOCK } else { 1 };
    Decline::unless_multiple("a group's input channels", problem.channels, multiple)?;
    Decline::unless_multiple("a group's output channels", problem.gemm_n, multiple)
}

fn solutions(problem: &Correlation, precision: Precision, gpu: &GpuInfo) -> Result<Vec<Sm90>, Decline> {
    check_groups(problem)?;
    let mut loaders = Vec::new();
    if precision == Precision::AsStored {
        loaders.extend(channels_first(problem));
    }
    let mut decline = None;
    for inputs in [inputs::channels_last(problem, precision), inputs::folded(problem, precision)].into_iter().flatten()
    {
        if let Err(reason) = maps::check_geometry(&inputs.problem) {
            decline = Some(reason);
            continue;
        }
        let mode = LoadMode::channels_last(&inputs.problem);
        loaders.extend(with_halo(&inputs, mode));
        loaders.push((inputs, mode));
    }

    let mut solutions = Vec::new();
    for (inputs, mode) in loaders {
        solutions.extend(configurations(&Arc::new(inputs), mode, gpu));
    }
    match decline {
        Some(reason) if solutions.is_empty() => Err(reason),
        _ => Ok(solutions),
    }
}

/// The way to load a channels-first input without repacking it, if there is one.
fn channels_first(problem: &Correlation) -> Option<(Repacked, LoadMode)> {
    if problem.is_batched {
        return inputs::batched_planes(problem);
    }
    if let Some(planes) = inputs::planes(problem) {
        return Some(planes);
    }
    let (inputs, mode) = inputs::transposed(problem)?;
    // Without a halo, each tap along x would load and transpose the input again.
    if problem.axes[2].taps > 1 { with_halo(&inputs, mode) } else { Some((inputs, mode)) }
}

fn with_halo(inputs: &Repacked, mode: LoadMode) -> Option<(Repacked, LoadMode)> {
    let (widened, mode) = mode.with_halo(&inputs.problem)?;
    Some((inputs.with_grid_of(widened), mode))
}

/// The tile's K, and the distance from one tap to the next in the window.
fn step_and_pitch(problem: &Correlation) -> (usize, usize) {
    let row = maps::row_elements(&problem.a);
    if problem.kind == Kind::Weights {
        return (row, problem.channels.next_multiple_of(BLOCK));
    }
    // A tap's channels are dealt evenly to its steps, so that 96 of 16 bits take two steps of 48. One instruction takes
    // a quarter of a row.
    let steps_in_tap = problem.channels.div_ceil(row);
    let step = problem.channels.div_ceil(steps_in_tap).next_multiple_of(row / 4);
    (step, steps_in_tap * step)
}

fn configurations(inputs: &Arc<Repacked>, mode: LoadMode, gpu: &GpuInfo) -> Vec<Sm90> {
    let problem = &inputs.problem;
    let (k, pitch) = step_and_pitch(problem);
    let mut solutions = Vec::new();
    for &(m, n, schedule) in TILES {
        let outputs = m * n * schedule.tiles_in_flight();
        let has_registers = match inputs.precision {
            Precision::Bf16x3 => outputs <= MOST_BF16X3_OUTPUTS,
            // fp8 has accumulators for a step too, for which three consumer warpgroups have too few.
            Precision::AsStored => !problem.a.dtype.is_fp8() || (m != 3 * BLOCK && outputs <= MOST_FP8_OUTPUTS),
        };
        // A gated tile has two accumulators for each output.
        let n = if problem.is_gated { n / 2 } else { n };
        // A single tile along N is better a whole one, of which `wgmma` computes only a part.
        let has_width = n.is_multiple_of(BLOCK) || (!problem.is_gated && n < problem.gemm_n);
        if !has_registers || !has_width {
            continue;
        }
        let resident = problem.extras.most_blocks(problem.gemm_n.div_ceil(n), gpu);
        let mut tiling = Tiling::new(problem, Tile { m, n, k }, pitch, resident, gpu);
        if let Some(digits) = inputs.row_digits(pitch) {
            tiling.row_digits = digits;
        }
        let is_too_wide = n >= problem.gemm_n + BLOCK;
        let is_too_tall = m > 2 * BLOCK && m >= tiling.gemm_m() + 2 * BLOCK;
        if is_too_wide || is_too_tall {
            continue;
        }
        let may_split = schedule == Cooperative && mode.halo() == 0;
        if may_split {
            for clustered in with_shared_steps(&tiling, gpu) {
                solutions.extend(Sm90::new(inputs, mode, clustered, schedule, gpu));
            }
        }
        for mut tiling in tiling.schedules(LONGEST_TENSOR_CORE_SUM) {
            if tiling.split.is_some() && !may_split {
                continue;
            }
            if let Some(clustered) = with_multicast(&tiling, inputs.precision, mode, gpu) {
                solutions.extend(Sm90::new(inputs, mode, clustered, schedule, gpu));
            }
            let may_skip = tiling.split.is_none() && matches!(mode, LoadMode::Im2col { .. });
            tiling.skips_padding = may_skip && tiling.share_in_padding() >= LEAST_SKIPPED_SHARE;
            solutions.extend(Sm90::new(inputs, mode, tiling, schedule, gpu));
        }
    }
    solutions
}

/// The same tiling in clusters whose blocks each load a share of B for all, if the GEMM is large and TMA loads its A.
fn with_multicast(tiling: &Tiling, precision: Precision, mode: LoadMode, gpu: &GpuInfo) -> Option<Tiling> {
    let problem = &tiling.problem;
    let is_one_gemm = problem.groups == 1 && !problem.is_batched && !problem.is_phased();
    let suits_loader = precision == Precision::AsStored && matches!(mode, LoadMode::Matrix | LoadMode::Im2col { .. });
    let products = problem.pixels().saturating_mul(problem.gemm_n * problem.channels * problem.taps());
    let m_tiles = tiling.gemm_m().div_ceil(tiling.tile.m);
    let fills_tiles = tiling.tile.n >= 2 * BLOCK && problem.gemm_n >= tiling.tile.n && m_tiles > 1;
    // The blocks of a cluster must take the same steps, and only a tile of pixels may be left empty.
    let pairs_up = match tiling.split {
        None if problem.kind != Kind::Weights => true,
        Some(split) if split.is_stream_k() || problem.kind != Kind::Weights => false,
        _ => m_tiles.is_multiple_of(MULTICAST_BLOCKS) && load::wgmma_can_transpose(problem),
    };
    let clusters = gpu.resident_clusters(MULTICAST_BLOCKS);
    let is_large = products >= FEWEST_MULTICAST_PRODUCTS;
    (is_one_gemm && suits_loader && is_large && fills_tiles && pairs_up && clusters > 0).then(|| {
        let mut clustered = tiling.clone();
        clustered.cluster_m = MULTICAST_BLOCKS;
        clustered.resident = clusters * MULTICAST_BLOCKS;
        clustered
    })
}

/// The same tiling in each size of cluster of which every tile can have its own, if K is long enough to share.
fn with_shared_steps(tiling: &Tiling, gpu: &GpuInfo) -> impl Iterator<Item = Tiling> {
    let fits = move |&blocks: &usize| {
        let steps = tiling.steps();
        let suits_k = steps >= 2 * blocks && steps.div_ceil(blocks) * tiling.tile.k <= LONGEST_TENSOR_CORE_SUM;
        suits_k && !tiling.problem.is_phased() && tiling.tiles() <= gpu.resident_clusters(blocks)
    };
    SUMMING_BLOCKS.into_iter().filter(fits).map(|cluster_k| {
        let mut clustered = tiling.clone();
        clustered.cluster_k = cluster_k;
        clustered
    })
}
