//! Layers with up to four input channels, such as stems, straight from patches of the image. `patch.cuh` has the terms.

use oxidnn_core::cost::Cost;
use oxidnn_core::gpu::{Divisor, GpuInfo, Kernel, SourceFile, TensorAccess, TensorMap, TensorMapSpec};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::{Result, source_file};

use super::cost;
use super::shared_memory::{RESERVED_BYTES, epilogue_bytes};
use super::store::{self, StoreMode};
use super::warpgroups::Schedule;
use super::{BLOCK, maps};
use crate::conv::ConvProblem;
use crate::conv::correlation::{Correlation, Kind, View};
use crate::conv::gpu::epilogue::Operand;
use crate::conv::gpu::igemm::{self, GemmParams, Igemm, LONGEST_TENSOR_CORE_SUM, Scratch, Tile, Tiling};

static PATCH: SourceFile = source_file!("patch.cuh", igemm::SOURCE);
static FORWARD: SourceFile = source_file!("patch_forward.cu", PATCH, store::SOURCE);
static WEIGHTS: SourceFile = source_file!("patch_weights.cu", PATCH);

prices! {
    /// A cycle in which a block uses shared memory, beside other blocks and alone.
    SHARED_CYCLE = "patches.shared_cycle";
    LONE_SHARED_CYCLE = "patches.lone_shared_cycle";
    /// Waiting for a band's patch.
    BAND_LATENCY = "patches.band_latency";
    /// Loading the filter.
    START = "patches.start";
    /// Storing a block's partial sums.
    TILE = "patches.tile";
}

const CELL_CHANNELS: usize = 4;
const CELL_BYTES: usize = 8;
const BANDS: [usize; 2] = [256, 512];
/// Patches have one of a few sizes, so that most images share a kernel.
const CAPACITIES: [usize; 3] = [4608, 7168, 12288];

#[derive(Clone, Copy)]
#[repr(C)]
struct Sheets {
    image: Operand,
    bands: Divisor,
    width: Divisor,
    pitch: Divisor,
    pixels: i32,
    lower: [i32; 3],
}

#[repr(C)]
struct ForwardParams {
    out: TensorMap,
    shared: GemmParams,
    sheets: Sheets,
    filter: Operand,
    jobs: usize,
}

#[repr(C)]
struct WeightsParams {
    gradient: TensorMap,
    shared: GemmParams,
    sheets: Sheets,
}

/// A correlation whose feature map is cut into bands.
struct Banded {
    /// With each sheet as a row of the grid.
    problem: Correlation,
    band: usize,
    sheets: Sheets,
    bands: usize,
    /// The most in one patch.
    cells: usize,
    capacity: usize,
}

struct Patches {
    igemm: Igemm,
    band: usize,
    sheets: Sheets,
    jobs: usize,
    /// Of the feature map.
    map: Option<TensorMapSpec>,
    cost: Cost,
}

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let problem = Correlation::new(conv);
    super::check_halves(&problem, gpu)?;
    Decline::unless(problem.kind != Kind::Data && problem.groups == 1, "one group, and a pass that reads the image")?;
    Decline::unless_at_most("the image's channels", problem.channels, CELL_CHANNELS)?;
    let banded = BANDS
        .into_iter()
        .filter_map(|band| Banded::new(&problem, band, true).or_else(|| Banded::new(&problem, band, false)));
    let solutions: Vec<_> = match problem.kind {
        Kind::Weights => banded.filter_map(|it| it.weights(gpu)).collect(),
        _ => banded.filter_map(|it| it.forward(gpu)).collect(),
    };
    Decline::unless(!solutions.is_empty(), "a patch that fits in shared memory, and a gradient that TMA can read")?;
    boxed(solutions)
}

/// The same elements with H and W taken as W, if they follow each other evenly.
fn as_sheets(view: &View, [n, c, d, h, w]: [usize; 5]) -> Option<View> {
    let stride = View { shape: [1, 1, 1, h, w], ..*view }.pixel_stride()?;
    let [n_stride, c_stride, d_stride, ..] = view.strides;
    Some(View { shape: [n, c, d, 1, h * w], strides: [n_stride, c_stride, d_stride, 0, stride], ..*view })
}

impl Banded {
    fn new(problem: &Correlation, band: usize, whole_planes: bool) -> Option<Self> {
        let mut sheeted = problem.clone();
        let [depth, height, width] = problem.axes;
        let mut pixels = width.output;
        let mut rows = 1;
        let mut across = band.min(width.output);
        if whole_planes {
            if height.output == 1 || width.output >= 2 * band {
                return None;
            }
            let feature = if problem.kind == Kind::Weights { &mut sheeted.b } else { &mut sheeted.out };
            let shape = feature.shape;
            for view in sheeted.epilogue.iter_mut().flatten().chain([feature]) {
                *view = as_sheets(view, shape)?;
            }
            pixels = height.output * width.output;
            across = width.output;
            rows = height.output.min((band - 1).div_ceil(width.output) + 1);
            sheeted.axes[1].output = 1;
        }
        // A step of the weight gradient is a whole band.
        sheeted.axes[2].output = pixels.next_multiple_of(if problem.kind == Kind::Weights { band } else { BLOCK });

        // At this pitch, the taps that a warp reads together fall in different banks even if they span two rows.
        let needed = width.span(across);
        let pitch = needed + (width.taps + 3 * width.stride).wrapping_sub(needed) % 16;
        let cells = height.span(rows).checked_mul(depth.taps)?.checked_mul(pitch)?;
        let capacity = CAPACITIES.into_iter().find(|&capacity| cells <= capacity)?;
        let in_sheet = pixels.div_ceil(band);
        let sheets = Sheets {
            image: Operand::default(),
            bands: in_sheet.into(),
            width: width.output.into(),
            pitch: pitch.into(),
            pixels: pixels as i32,
            lower: problem.axes.map(|axis| axis.reach().0 as i32),
        };
        let bands = sheeted.pixels() / sheeted.axes[2].output * in_sheet;
        (sheeted.pixels() < 1 << 30).then_some(Self { problem: sheeted, band, sheets, bands, cells, capacity })
    }

    /// Adds the settings of `patch.cuh`, and room for the patch after `bytes`. Returns how many blocks then share an SM.
    fn configure(&self, kernel: Kernel, bytes: usize, gpu: &GpuInfo) -> Option<(Kernel, usize)> {
        const THREADS_IN_SM: usize = 512;
        let bytes = bytes + self.band * size_of::<i32>() + (self.capacity + 2) * CELL_BYTES;
        let together =
            ((gpu.shared_bytes + RESERVED_BYTES) / (bytes + RESERVED_BYTES)).min(THREADS_IN_SM / kernel.threads());
        let kernel = kernel
            .number("BLOCKS_PER_SM", together)
            .number("BAND", self.band)
            .number("CELLS", self.capacity)
            .number("CHANNELS", self.problem.channels)
            .number("TAPS_Z", self.problem.axes[0].taps)
            .shared_memory(bytes);
        (together > 0).then_some((kernel, together))
    }

    /// One band, if shared memory is busy for `strip_cycles` with each strip, and `together` blocks share an SM.
    fn band_cost(&self, strip_cycles: usize, storing: Cost, together: usize) -> Cost {
        let strips = self.band / BLOCK;
        let cycles = strips * strip_cycles + self.cells / 3;
        let storing = storing * strips;
        let sharing = (SHARED_CYCLE.times(cycles) + storing.clone()) * together;
        Cost::longest([sharing, LONE_SHARED_CYCLE.times(cycles) + storing + BAND_LATENCY.once()])
    }

    fn forward(&self, gpu: &GpuInfo) -> Option<Patches> {
        let problem = &self.problem;
        let width = [16, 32, 64, 96].into_iter().find(|&width| width >= problem.gemm_n).unwrap_or(2 * BLOCK);
        let tile = Tile { m: self.band, n: width.next_multiple_of(BLOCK), k: problem.taps() * CELL_CHANNELS };
        let mut tiling = Tiling::new(problem, tile, CELL_CHANNELS, gpu.sms, gpu);
        let out = StoreMode::choose(&tiling, false);
        let slices = problem.taps().div_ceil(4);
        let kernel = Kernel::new::<ForwardParams>(&FORWARD, "patch_forward", 256).number("SLICES", slices);
        let bytes = slices.div_ceil(4) * (width * 128 + 64) + epilogue_bytes(&tiling, Schedule::Cooperative);
        let (kernel, together) = self.configure(out.configure(kernel, width, Schedule::Cooperative), bytes, gpu)?;
        tiling.resident *= together;

        // One warpgroup stores while the other multiplies.
        let storing = cost::store(out, &tiling) * (BLOCK * width / 2);
        let band = self.band_cost(slices * (16 + width / 4), storing, together);
        let jobs = self.bands * problem.gemm_n.div_ceil(tile.n);
        let bands_in_tile = jobs as f64 / tiling.tiles() as f64;
        let cost = START.once() + tiling.cost(|steps| band * (steps * bands_in_tile));
        let igemm = Igemm::new(tiling, kernel);
        Some(Patches { igemm, band: self.band, sheets: self.sheets, jobs, map: out.map(), cost })
    }

    fn weights(&self, gpu: &GpuInfo) -> Option<Patches> {
        let problem = &self.problem;
        let planes = !problem.b.is_fastest(1);
        let order = if planes { [4, 1, 3, 2, 0] } else { [1, 4, 3, 2, 0] };
        let map = maps::map(&problem.b, &order, TensorAccess::Tile([BLOCK, BLOCK, 1, 1, 1]))?;
        // A thread for each row.
        let rows = if problem.taps() * CELL_CHANNELS <= 128 { 128 } else { 256 };
        let width = if problem.gemm_n <= 32 { 32 } else { BLOCK };
        let kernel = Kernel::new::<WeightsParams>(&WEIGHTS, "patch_weights", rows);
        let kernel = kernel.number("MMA_N", width).flag("PLANES", planes);
        let (kernel, together) = self.configure(kernel, self.band / BLOCK * (BLOCK * 128 + 8), gpu)?;

        let tile = Tile { m: rows, n: BLOCK, k: self.band };
        let schedules =
            Tiling::new(problem, tile, CELL_CHANNELS, gpu.sms * together, gpu).schedules(LONGEST_TENSOR_CORE_SUM);
        let band = self.band_cost(64 + rows * (64 + width) / 56, Cost::ZERO, together);
        let with_cost = |tiling: Tiling| (tiling.cost(|steps| band.clone() * steps + TILE.once()), tiling);
        let splits = schedules.into_iter().filter(|tiling| tiling.split.is_some()).map(with_cost);
        let (cost, tiling) = splits.min_by(|a, b| gpu.estimate_us(&a.0).total_cmp(&gpu.estimate_us(&b.0)))?;
        let igemm = Igemm::new(tiling, kernel);
        Some(Patches { igemm, band: self.band, sheets: self.sheets, jobs: self.bands, map: Some(map), cost })
    }
}

impl Solution for Patches {
    fn config(&self) -> String {
        format!("band{}", self.band)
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
        let problem = &self.igemm.tiling.problem;
        let scratch = Scratch::at(call.workspace);
        let feature = call.tensor(if problem.kind == Kind::Weights { problem.b.name } else { problem.out.name });
        let map = self.map.map_or(Ok(TensorMap::default()), |map| map.encode(call.stream, feature))?;
        let sheets = Sheets { image: Operand::of_pixels(call, &problem.a), ..self.sheets };
        if problem.kind == Kind::Weights {
            // SAFETY: the caller's promise; the map and the strides are those of the tensors.
            return unsafe {
                self.igemm.launch(call, scratch, |shared| WeightsParams { gradient: map, shared, sheets })
            };
        }
        let filter = Operand::new(call, &problem.b, [2, 3, 4, 1], 0);
        let jobs = self.jobs;
        // SAFETY: likewise.
        unsafe { self.igemm.launch(call, scratch, |shared| ForwardParams { out: map, shared, sheets, filter, jobs }) }
    }
}
