//! The depthwise solver for Hopper, whose blocks get whole regions by TMA.

use oxidnn_core::cost::{Cost, DRAM_BYTE};
use oxidnn_core::gpu::{Feature, GpuInfo, Kernel, SourceFile, TensorAccess, TensorMap, TensorMapSpec};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::prices;
use oxidnn_core::{Result, source_file};

use super::{Grid, Launches, Layer, Params, REDUCE_LAUNCH, THREADS, TILE, Tile};
use crate::conv::ConvProblem;
use crate::conv::correlation::View;
use crate::conv::gpu::sm90::maps;

static SOURCE: SourceFile = source_file!("depthwise_sm90.cu", TILE);

prices! {
    LAUNCH = "depthwise.staged.launch";
    /// An instruction of a block of four warps, and what it waits at barriers if no other block is on the SM.
    INSTRUCTION = "depthwise.staged.instruction";
    STALL = "depthwise.staged.stall";
    /// What an instruction costs more if a warp spans several pixels.
    PARTIAL_WARP = "depthwise.staged.partial_warp";
    /// Loading or storing one of the values that a thread keeps in registers.
    REGISTER = "depthwise.staged.register";
    /// A byte that TMA brings from L2, in runs of at least 64 bytes and in shorter ones.
    L2_BYTE = "depthwise.staged.l2_byte";
    NARROW_L2_BYTE = "depthwise.staged.narrow_l2_byte";
    EXPOSED = "depthwise.staged.exposed";
}

/// What a thread issues for each region besides its tiles.
const REGION_INSTRUCTIONS: f64 = 100.0;
/// The barriers' room, and the alignment of what TMA writes.
const UNIT: usize = 128;
/// What the system takes of each block's shared memory.
const RESERVED_BYTES: usize = 1024;

#[repr(C)]
struct StagedParams {
    maps: [TensorMap; 2],
    shared: Params,
    /// The images and the tiles down in a region, and the batch.
    counts: [i32; 3],
    /// The source's rows in a region; and in bytes, where dy starts, a stage, and what lands in it.
    layout: [i32; 4],
}

/// What a block has in one stage.
#[derive(Clone, Copy)]
struct Region {
    tile: Tile,
    lanes: usize,
    /// In tiles: images, down and across.
    extent: [usize; 3],
}

struct Staged {
    launches: Launches,
    region: Region,
    maps: [Option<TensorMapSpec>; 2],
    cost: Cost,
}

pub fn solve(conv: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    Decline::unless_features(gpu, &[Feature::Tma])?;
    let layer = Layer::new(conv)?;
    let problem = &layer.problem;
    let vector = 4 / layer.problem.a.dtype.size();
    Decline::unless(
        !layer.by_rows && !maps::is_volume(problem) && problem.taps() == layer.held_taps(),
        "a filter of at most 7x7, and no depth",
    )?;
    Decline::unless(
        problem.a.has_vectors(1, problem.groups) && layer.takes(vector),
        "channels that are contiguous, in whole 16 bytes",
    )?;
    Decline::unless((1..1 << 30).contains(&(problem.pixels() * problem.phase_count())), "1 to 2^30 pixels")?;

    let lanes = (1..9)
        .rev()
        .map(|fours| 4 * fours)
        .filter(|&lanes| (problem.groups / vector).is_multiple_of(lanes))
        .take(2)
        .chain([32]);
    let best_region = |tile| {
        let extents = [1, 2, 4, 8].into_iter().flat_map(|images| {
            [1, 2, 4, 7, 8].into_iter().flat_map(move |down| [1, 2, 4].map(|across| [images, down, across]))
        });
        let regions = extents.flat_map(|extent| lanes.clone().map(move |lanes| Region { tile, lanes, extent }));
        regions
            .filter_map(|region| Some((region.schedule(&layer, gpu)?, region)))
            .min_by_key(|((.., cost), _)| gpu.estimate_us(cost).to_bits())
    };
    boxed(
        layer
            .tiles(vector)
            .into_iter()
            .filter_map(best_region)
            .filter_map(|(schedule, region)| Staged::new(&layer, region, schedule, gpu)),
    )
}

impl Region {
    /// The boxes of the source and of dy, as channels, width, height and images.
    fn boxes(&self, layer: &Layer) -> [[usize; 4]; 2] {
        let [images, down, across] = self.extent;
        let channels = self.lanes * self.tile.vector;
        let height = down * self.tile.down;
        let width = across * self.tile.across;
        [
            [channels, layer.inputs(2, width), layer.inputs(1, height), images],
            [channels, width, height, if layer.is_weights() { images } else { 0 }],
        ]
    }

    fn bytes(&self, layer: &Layer) -> [usize; 2] {
        self.boxes(layer).map(|lengths| lengths.iter().product::<usize>() * layer.problem.a.dtype.size())
    }

    fn stage_bytes(&self, layer: &Layer) -> usize {
        self.bytes(layer).iter().map(|bytes| bytes.next_multiple_of(UNIT)).sum()
    }

    fn shared_bytes(&self, layer: &Layer) -> usize {
        let row_sums = layer.held(2).0 * (THREADS * self.tile.vector + 1) * size_of::<f32>();
        UNIT + (2 * self.stage_bytes(layer)).max(if layer.is_weights() { row_sums } else { 0 })
    }

    /// The grid, the blocks on an SM and the cost, if this region fits.
    fn schedule(&self, layer: &Layer, gpu: &GpuInfo) -> Option<(Grid, usize, Cost)> {
        let problem = &layer.problem;
        let Self { tile, lanes, extent: [images, down, across] } = *self;
        let by_memory = (gpu.shared_bytes + RESERVED_BYTES) / (self.shared_bytes(layer) + RESERVED_BYTES);
        let resident = by_memory.min(512 / (layer.values(tile) + 42)).min(5);
        if resident == 0 || self.boxes(layer)[0].iter().any(|&length| length > maps::LONGEST_BOX_SIDE) {
            return None;
        }
        let counts = [
            problem.batch().div_ceil(images),
            1,
            problem.axes[1].output.div_ceil(down * tile.down),
            problem.axes[2].output.div_ceil(across * tile.across),
        ];
        let regions = counts.iter().product::<usize>();
        let channel_blocks = (problem.groups / tile.vector).div_ceil(lanes);
        let turns = (images * down * across).div_ceil(THREADS / lanes);
        let parts = (gpu.sms * resident / channel_blocks).clamp(1, regions);
        let parts = layer.accurate_parts(parts, tile, regions.div_ceil(parts) * turns).min(regions);

        let in_region = turns as f64 * layer.instructions(tile, 1) + REGION_INSTRUCTIONS;
        let instructions = regions.div_ceil(parts) as f64 * in_region;
        let block = INSTRUCTION.times(instructions)
            + STALL.times(instructions / resident as f64)
            + PARTIAL_WARP.times(if lanes == 32 { 0.0 } else { instructions })
            + REGISTER.times(layer.values(tile));
        let issuing = block * (channel_blocks * parts).div_ceil(gpu.sms);
        let l2_byte = if lanes < 16 { &NARROW_L2_BYTE } else { &L2_BYTE };
        let loading = l2_byte.times(regions * channel_blocks * self.stage_bytes(layer));
        let busy = Cost::overlapped([issuing, DRAM_BYTE.times(problem.bytes()), loading], &EXPOSED);
        let cost = LAUNCH.once() + busy + REDUCE_LAUNCH.times(layer.is_weights());
        Some((Grid { lanes, counts, parts }, resident, cost))
    }
}

impl Staged {
    fn new(layer: &Layer, region: Region, (grid, resident, cost): (Grid, usize, Cost), gpu: &GpuInfo) -> Option<Self> {
        let map = |view: &View, [c, w, h, n]: [usize; 4]| {
            maps::map(view, &[1, 4, 3, 0], TensorAccess::Tile([c, w, h, n, 1])).map(TensorMapSpec::unswizzled)
        };
        let [a, b] = region.boxes(layer);
        let maps =
            [Some(map(&layer.problem.a, a)?), if layer.is_weights() { Some(map(&layer.problem.b, b)?) } else { None }];
        let kernel = Kernel::new::<StagedParams>(&SOURCE, "depthwise_sm90", THREADS)
            .number("BLOCKS_PER_SM", resident)
            .number("CHANNELS", a[0])
            .number("REGION_TILES_X", region.extent[2])
            // Rounded up to a block's whole share, so that regions of many sizes are one kernel.
            .shared_memory(((gpu.shared_bytes + RESERVED_BYTES) / resident - RESERVED_BYTES) / UNIT * UNIT);
        Some(Self { launches: Launches::new(layer, region.tile, grid, kernel), region, maps, cost })
    }
}

impl Solution for Staged {
    fn config(&self) -> String {
        let Region { lanes, extent: [images, down, across], .. } = self.region;
        format!("{}-in-{images}x{down}x{across}x{lanes}", self.launches.label())
    }

    fn cost(&self) -> Cost {
        self.cost.clone()
    }

    fn workspace(&self) -> usize {
        self.launches.workspace()
    }

    fn kernels(&self) -> Vec<&Kernel> {
        self.launches.kernels()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let layer = &self.launches.layer;
        let region = &self.region;
        let encode = |index: usize, view: &View| {
            self.maps[index].map_or(Ok(TensorMap::default()), |map| map.encode(call.stream, call.tensor(view.name)))
        };
        let maps = [encode(0, &layer.problem.a)?, encode(1, &layer.problem.b)?];
        let [a, b] = region.bytes(layer);
        let layout =
            [region.boxes(layer)[0][2], a.next_multiple_of(UNIT), region.stage_bytes(layer), a + b].map(|it| it as i32);
        let counts = [region.extent[0], region.extent[1], layer.problem.batch()].map(|count| count as i32);
        // SAFETY: the caller's promise; the maps describe the inputs.
        unsafe { self.launches.launch(call, |shared| StagedParams { maps, shared, counts, layout }) }
    }
}
