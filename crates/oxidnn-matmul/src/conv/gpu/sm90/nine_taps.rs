//! The weight gradient of a 3x3 filter, all nine taps at once; see `nine_taps.cu`.

use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, GpuInfo, Kernel, SourceFile, TensorAccess, TensorMap, TensorMapSpec};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::{Result, source_file};

use super::repack::{Precision, Repacked};
use super::{BLOCK, maps};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind};
use crate::conv::gpu::igemm::{self, GemmParams, Igemm, LONGEST_TENSOR_CORE_SUM, Scratch, SplitK, Tile, Tiling};

static SOURCE: SourceFile = source_file!("nine_taps.cu", igemm::SOURCE);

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
    /// Of the image and of the gradient.
    maps: [TensorMapSpec; 2],
    boxes: Boxes,
    cost: Cost,
}

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let problem = Correlation::new(conv);
    super::check_halves(&problem, gpu)?;
    boxed(solutions(&problem, gpu)?)
}

pub(super) fn solutions(problem: &Correlation, gpu: &GpuInfo) -> Result<Vec<NineTaps>, Decline> {
    let is_three_by_three = problem.axes[1..].iter().all(|axis| axis.taps == 3);
    Decline::unless(problem.kind == Kind::Weights && is_three_by_three, "the weight gradient of a 3x3 filter")?;
    super::check_groups(problem)?;
    let inputs = Repacked::channels_last(problem, Precision::AsStored);
    let mut solutions: Vec<_> =
        [4, 3].into_iter().filter_map(|stages| NineTaps::new(inputs.as_ref()?, stages, gpu)).collect();
    solutions.dedup_by_key(|solution| solution.boxes.gradient);
    Decline::unless(!solutions.is_empty(), "a smaller stride or dilation")?;
    Ok(solutions)
}

impl NineTaps {
    fn new(inputs: &Repacked, stages: usize, gpu: &GpuInfo) -> Option<Self> {
        let problem = &inputs.problem;
        let [depth, height, width] = inputs.problem.axes;
        let filters = problem.groups * problem.gemm_n;
        let stage_bytes = (gpu.shared_bytes - 1024) / stages / 1024 * 1024;
        // An instruction takes two neighbouring pixels, unless a row would leave one over.
        let across = 2 - width.output % 2;
        let images = SLICE / across;
        let bytes = |[h, w]: [usize; 2]| (height.span(h) * width.span(w) + h * w) * images * 128;
        let count = |[h, w]: [usize; 2]| [height.output.div_ceil(h), width.output.div_ceil(w)];
        let [h, w] = (1..=8)
            .flat_map(|h| (across..=16).step_by(across).map(move |w| [h, w]))
            .filter(|&[h, w]| {
                height.span(h).max(width.span(w)) <= maps::LONGEST_BOX_SIDE && bytes([h, w]) <= stage_bytes
            })
            .min_by_key(|&it| bytes(it) * count(it)[0] * count(it)[1])?;
        let map = |view, h, w| maps::map(view, &[1, 0, 4, 3, 2], TensorAccess::Tile([BLOCK, images, w, h, 1]));
        let maps = [map(&problem.a, height.span(h), width.span(w))?, map(&problem.b, h, w)?];

        // The product as the kernel counts it: a box is a pixel, and its images are one.
        let mut boxed = Correlation { groups: 1, channels: filters, gemm_n: problem.channels, ..problem.clone() };
        boxed.out = problem.out.with_first_axes_swapped();
        [boxed.axes[1].output, boxed.axes[2].output] = count([h, w]);
        boxed.a.shape[0] = problem.batch().div_ceil(images);
        boxed.a.shape[1] *= images.min(problem.batch());
        let tile = Tile { m: BLOCK, n: BLOCK, k: 1 };
        let mut tiling = Tiling::new(&boxed, tile, filters.next_multiple_of(BLOCK), TAPS * gpu.sms, gpu);
        let tiles = tiling.tiles() / TAPS;
        let steps = tiling.steps();
        // Whole waves of blocks, as many as keep each block's sums short enough.
        let parts_in_wave = (gpu.sms / tiles).max(1);
        let waves = steps.div_ceil(parts_in_wave * (LONGEST_TENSOR_CORE_SUM / (h * w * images)));
        tiling.split = Some(SplitK::in_parts(steps, parts_in_wave * waves));
        tiling.tiles_in_block = TAPS;

        let slices = (height.output * width.output / across) as f64 / count([h, w]).iter().product::<usize>() as f64;
        let step = Cost::longest([SLICE_PRODUCT.times(slices), LOADED_BYTE.times(bytes([h, w]))]);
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
        let kernel = Kernel::new::<Params>(&SOURCE, "nine_taps", 3 * 128 + 32)
            .number("BLOCKS_PER_SM", 1)
            .number("IMAGES", images)
            .number("STAGES", stages)
            .number("STAGE_BYTES", stage_bytes)
            .shared_memory(stages * stage_bytes + 128);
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
