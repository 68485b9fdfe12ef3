//! The weight gradient of a 3x3 filter, all nine taps at once; see `nine_taps.cu`.

use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, GpuInfo, Kernel, SourceFile, TensorAccess, TensorMap, TensorMapSpec};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::{Result, source_file};

use super::warpgroups::WARPGROUP_THREADS;
use super::{BLOCK, ROW_BYTES, Sm90, inputs, maps};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind};
use crate::conv::gpu::igemm::{self, GemmParams, Igemm, LONGEST_TENSOR_CORE_SUM, Scratch, SplitK, Tile, Tiling};
use crate::conv::gpu::rewrites::{MainLoop, Precision, Repacked};

static SOURCE: SourceFile = source_file!("nine_taps.cu", igemm::FRAGMENTS, super::UNITS);

prices! {
    /// One instruction of each of the three warpgroups.
    SLICE_PRODUCT = "nine_taps.slice";
    /// A byte that TMA brings from L2.
    LOADED_BYTE = "nine_taps.loaded_byte";
    /// Storing a block's partial sums.
    TILE = "nine_taps.tile";
}

const TAPS: usize = 9;
/// The pixels times the images that one instruction sums over.
const SLICE: usize = 16;
/// Three consumer warpgroups and one producer warp.
const THREADS: usize = 3 * WARPGROUP_THREADS + 32;
/// Each stage starts on a period of the swizzle.
const SWIZZLE_BYTES: usize = 8 * ROW_BYTES;
const BARRIER_BYTES: usize = 128;
/// The largest box of the gradient that is tried.
const LARGEST_BOX: [usize; 2] = [8, 16];

/// The end of `Params` in `nine_taps.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Boxes {
    tiles: Divisor,
    filter_blocks: Divisor,
    group_filters: Divisor,
    lower: [i32; 3],
    grid: [i32; 2],
    gradient: [i32; 2],
    image: [i32; 2],
}

#[repr(C)]
struct Params {
    maps: [TensorMap; 2],
    shared: GemmParams,
    boxes: Boxes,
}

pub struct NineTaps {
    inputs: Repacked,
    igemm: Igemm,
    /// The maps of the image and of the gradient.
    maps: [TensorMapSpec; 2],
    boxes: Boxes,
    cost: Cost,
}

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let problem = Correlation::new(conv);
    Sm90::check_halves(&problem, gpu)?;
    boxed(solutions(&problem, gpu)?)
}

pub(super) fn solutions(problem: &Correlation, gpu: &GpuInfo) -> Result<Vec<NineTaps>, Decline> {
    Decline::require(problem.kind == Kind::Weights, "a weight gradient", problem.kind)?;
    let [_, height, width] = problem.axes;
    Decline::require(height.taps == 3 && width.taps == 3, "a 3x3 filter", problem.filter_settings())?;
    super::check_groups(problem)?;
    let mut solutions = Vec::new();
    if let Some(inputs) = inputs::channels_last(problem, Precision::AsStored) {
        for stages in [4, 3] {
            solutions.extend(NineTaps::new(&inputs, stages, gpu));
        }
    }
    solutions.dedup_by_key(|solution| solution.boxes.gradient);
    Decline::require(!solutions.is_empty(), "a smaller stride or dilation", problem.filter_settings())?;
    Ok(solutions)
}

impl NineTaps {
    fn new(inputs: &Repacked, stages: usize, gpu: &GpuInfo) -> Option<Self> {
        let problem = &inputs.problem;
        let [depth, height, width] = problem.axes;
        let filters = problem.groups * problem.gemm_n;
        let stage_bytes = (gpu.shared_bytes - SWIZZLE_BYTES) / stages / SWIZZLE_BYTES * SWIZZLE_BYTES;
        // An instruction takes two neighbouring pixels, unless a row would leave one over.
        let pixels_in_slice = if width.output.is_multiple_of(2) { 2 } else { 1 };
        let images = SLICE / pixels_in_slice;

        // Of the boxes that fit in a stage, this is the one that loads the least in all.
        let box_bytes = |h, w| (height.span(h) * width.span(w) + h * w) * images * ROW_BYTES;
        let box_counts = |h, w| [height.output.div_ceil(h), width.output.div_ceil(w)];
        let mut fitting = Vec::new();
        for h in 1..=LARGEST_BOX[0] {
            for w in (pixels_in_slice..=LARGEST_BOX[1]).step_by(pixels_in_slice) {
                if height.span(h).max(width.span(w)) <= maps::LONGEST_BOX_SIDE && box_bytes(h, w) <= stage_bytes {
                    fitting.push((h, w));
                }
            }
        }
        let (h, w) =
            fitting.into_iter().min_by_key(|&(h, w)| box_bytes(h, w) * box_counts(h, w).iter().product::<usize>())?;
        let [boxes_y, boxes_x] = box_counts(h, w);
        let map = |view, h, w| maps::map(view, &[1, 0, 4, 3, 2], TensorAccess::Tile([BLOCK, images, w, h, 1]));
        let maps = [map(&problem.a, height.span(h), width.span(w))?, map(&problem.b, h, w)?];

        // The kernel's GEMM has the filters along M, and counts a box with all its images as one pixel.
        let mut gemm = Correlation { groups: 1, channels: filters, gemm_n: problem.channels, ..problem.clone() };
        gemm.out = problem.out.with_first_axes_swapped();
        gemm.axes[1].output = boxes_y;
        gemm.axes[2].output = boxes_x;
        gemm.a.shape[0] = problem.batch().div_ceil(images);
        gemm.a.shape[1] *= images.min(problem.batch());
        let tile = Tile { m: BLOCK, n: BLOCK, k: 1 };
        let mut tiling = Tiling::new(&gemm, tile, filters.next_multiple_of(BLOCK), TAPS * gpu.sms, gpu);
        let tiles = tiling.tiles() / TAPS;
        let steps = tiling.steps();
        // K is split into whole waves of blocks, as many as keep each block's sums short enough.
        let parts_in_wave = (gpu.sms / tiles).max(1);
        let most_steps = LONGEST_TENSOR_CORE_SUM / (h * w * images);
        let waves = steps.div_ceil(parts_in_wave * most_steps);
        tiling.split = Some(SplitK::in_parts(steps, parts_in_wave * waves));
        tiling.tiles_in_block = TAPS;

        let slices = (height.output * width.output / pixels_in_slice) as f64 / (boxes_y * boxes_x) as f64;
        let step = Cost::longest([SLICE_PRODUCT.times(slices), LOADED_BYTE.times(box_bytes(h, w))]);
        let cost = tiling.cost(|steps| step * steps + TILE.once()) + inputs.cost();
        let boxes = Boxes {
            tiles: tiles.into(),
            filter_blocks: filters.div_ceil(BLOCK).into(),
            group_filters: problem.gemm_n.into(),
            lower: [depth, height, width].map(|axis| axis.reach().0 as i32),
            grid: [height.output as i32, width.output as i32],
            gradient: [h as i32, w as i32],
            image: [height.span(h) as i32, width.span(w) as i32],
        };
        let kernel = Kernel::new::<Params>(&SOURCE, "nine_taps", THREADS)
            .number("BLOCKS_PER_SM", 1)
            .number("IMAGES", images)
            .number("STAGES", stages)
            .number("STAGE_BYTES", stage_bytes)
            .shared_memory(stages * stage_bytes + BARRIER_BYTES);
        Some(Self { inputs: inputs.clone(), igemm: Igemm::new(tiling, kernel), maps, boxes, cost })
    }
}

impl Solution for NineTaps {
    fn config(&self) -> String {
        format!("box{}x{}", self.boxes.gradient[0], self.boxes.gradient[1])
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn workspace(&self) -> usize {
        self.inputs.workspace() + self.igemm.tiling.workspace()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.inputs.kernel().into_iter().chain(self.igemm.kernels()).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise; the copies come first in the workspace.
        let [(image, _), (gradient, _)] = unsafe { self.inputs.prepare(call, Address::NULL)? };
        let maps = [self.maps[0].encode(call.stream, image)?, self.maps[1].encode(call.stream, gradient)?];
        let scratch = Scratch::at(call.workspace.plus(self.inputs.workspace()));
        // SAFETY: the caller's promise; the maps describe the inputs or their copies, and the partial sums follow those.
        unsafe { self.igemm.launch(call, scratch, |shared| Params { maps, shared, boxes: self.boxes }) }
    }
}
