//! Depthwise convolution in registers: when it applies, its tiles, and its launch.

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, GpuInfo, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, source_file};

use super::epilogue::{self, Epilogue, Operand};
use crate::conv::correlation::{Correlation, Kind};
use crate::conv::{AxisGeometry, ConvProblem};

static SHARED: SourceFile = source_file!("depthwise.cuh", epilogue::SOURCE);
static SOURCE: SourceFile = source_file!("depthwise.cu", SHARED);
static COMBINE: SourceFile = source_file!("depthwise_combine.cu", SHARED);

const THREADS: usize = 128;
/// The registers that the filter and the tile may take together.
const MOST_VALUES: usize = 160;
/// Beyond these, the unrolled loops get too long to compile quickly.
const MOST_TAPS_ACROSS: usize = 32;
const LONGEST_EXTENT: usize = 64;
const LARGEST_STRIDE: usize = 4;

#[repr(C)]
struct Params {
    source: Operand,
    factor: Operand,
    epilogue: Epilogue,
    tiles: [Divisor; 3],
    lanes: Divisor,
    channel_blocks: Divisor,
    passes: Divisor,
    tile_count: usize,
    partials: Address,
    /// The source's lengths, the target's, the taps, the strides, the dilations and the padding.
    geometry: [[i32; 3]; 6],
    channels: i32,
    parts: i32,
}

/// What one thread holds.
#[derive(Clone, Copy, PartialEq)]
struct Tile {
    vector: usize,
    down: usize,
    across: usize,
    /// Whether it holds one row of the filter at a time.
    by_rows: bool,
}

struct Depthwise {
    of: Correlation,
    axes: [AxisGeometry; 3],
    tile: Tile,
    lanes: usize,
    /// The blocks that share one channel block's tiles.
    parts: usize,
    main: Kernel,
    combine: Option<Kernel>,
    estimate_us: f64,
}

pub fn solve(problem: &ConvProblem, gpu: &GpuInfo) -> Solutions {
    let (of, axes) = (Correlation::new(problem), problem.layer.axes);
    Decline::unless(of.channels == 1 && of.columns == 1, "one input and one output channel in each group")?;
    if !of.source.dtype.is_float() {
        return Err(Decline::DType { need: "a float", have: of.source.dtype });
    }
    let extent = |axis: usize| (of.axes[axis].taps - 1) * axes[axis].dilation + 1;
    Decline::unless_at_most("the filter's width", of.axes[2].taps, MOST_TAPS_ACROSS)?;
    Decline::unless_at_most("the filter's dilated width", extent(2), LONGEST_EXTENT)?;
    Decline::unless_at_most("the stride along the width", axes[2].stride, LARGEST_STRIDE)?;
    Decline::unless_at_most("the filter's elements", of.taps().saturating_mul(of.groups), 1 << 30)?;

    let [_, height, width] = of.axes;
    let by_rows = height.taps * width.taps > 49 || extent(1) * extent(2) > 400 || axes[1].stride > LARGEST_STRIDE;
    let taps = if by_rows { width.taps } else { height.taps * width.taps };
    let takes = |&vector: &usize| {
        let other = if of.kind == Kind::Weights {
            of.factor.has_vectors_of(1, of.groups, vector)
        } else {
            epilogue::takes_vectors(&of, of.groups, vector)
        };
        other && of.source.has_vectors_of(1, of.groups, vector) && vector * taps <= 100 && vector * width.taps <= 64
    };
    let vectors = [4, 2, 1].into_iter().filter(takes).take(2);

    // A data gradient's tile covers whole strides, so that every tile meets the same taps.
    let whole =
        |length: usize, axis: usize| length.next_multiple_of(if of.kind == Kind::Data { axes[axis].stride } else { 1 });
    let flat = by_rows || height.target == 1;
    let shapes: &[_] = if flat { &[(1, 4), (1, 8), (1, 16)] } else { &[(1, 4), (2, 4), (2, 7), (4, 4), (4, 7)] };
    let mut tiles = Vec::new();
    for (vector, &(down, across)) in vectors.flat_map(|vector| shapes.iter().map(move |shape| (vector, shape))) {
        let tile = Tile { vector, down: if by_rows { 1 } else { whole(down, 1) }, across: whole(across, 2), by_rows };
        if (taps + tile.down * tile.across) * vector <= MOST_VALUES && !tiles.contains(&tile) {
            tiles.push(tile);
        }
    }
    boxed(tiles.into_iter().map(|tile| Depthwise::new(&of, axes, tile, gpu)))
}

impl Tile {
    /// The tiles along depth, height and width.
    fn counts(&self, of: &Correlation) -> [usize; 3] {
        [of.axes[0].target, of.axes[1].target.div_ceil(self.down), of.axes[2].target.div_ceil(self.across)]
    }

    fn total(&self, of: &Correlation) -> usize {
        of.batch() * self.counts(of).iter().product::<usize>()
    }

    fn taps_down(&self, of: &Correlation) -> usize {
        if self.by_rows { 1 } else { of.axes[1].taps }
    }

    fn passes(&self, of: &Correlation) -> usize {
        of.taps() / (self.taps_down(of) * of.axes[2].taps)
    }

    /// The instructions of one thread for one tile in one pass.
    fn instructions(&self, of: &Correlation) -> f64 {
        let (taps, outputs) = ([self.taps_down(of), of.axes[2].taps], [self.down, self.across]);
        let sources =
            |i: usize| ((outputs[i] - 1) * of.axes[i + 1].stride + taps[i]).div_ceil(of.axes[i + 1].phases) as f64;
        let products =
            (taps[0] * taps[1] * outputs[0] * outputs[1]) as f64 / (of.axes[1].phases * of.axes[2].phases) as f64;
        let (vector, passes) = (self.vector as f64, self.passes(of) as f64);
        let reload =
            if passes > 1.0 && of.kind != Kind::Weights { 4.0 * (taps[0] * taps[1]) as f64 * vector } else { 0.0 };
        let ends = (outputs[0] * outputs[1]) as f64 * (8.0 + 2.0 * vector)
            / if of.kind == Kind::Weights { 1.0 } else { passes };
        products * vector + sources(0) * sources(1) * (6.0 + vector) + reload + ends + 50.0
    }
}

impl Depthwise {
    fn new(of: &Correlation, axes: [AxisGeometry; 3], tile: Tile, gpu: &GpuInfo) -> Self {
        // As many lanes as keep most threads at work, and at least a sector's worth.
        let vectors = of.groups / tile.vector;
        let busy = |lanes: usize| (THREADS / lanes * lanes * vectors / vectors.next_multiple_of(lanes), lanes);
        let lanes = if of.source.is_fastest(1) {
            (vectors.min(8)..=vectors.min(32)).max_by_key(|&lanes| busy(lanes)).unwrap_or(1)
        } else {
            1
        };

        let values = (tile.taps_down(of) * of.axes[2].taps + tile.down * tile.across) * tile.vector;
        let blocks_per_sm = (512 / (values + 70)).clamp(2, 5);
        let (slots, passes) = (THREADS / lanes, tile.passes(of));
        let blocks_per_part = vectors.div_ceil(lanes) * if of.kind == Kind::Weights { passes } else { 1 };
        let most_parts = (gpu.sms * blocks_per_sm / blocks_per_part).max(1);
        let rounds = tile.total(of).div_ceil(slots).div_ceil(most_parts).max(1);
        let parts = tile.total(of).div_ceil(slots * rounds).max(1);

        let on = |axis: usize| {
            if axis == 1 && tile.by_rows { AxisGeometry { stride: 1, dilation: 1, ..axes[1] } } else { axes[axis] }
        };
        let shift = |axis: usize| if of.kind == Kind::Data { on(axis).pad_before % on(axis).stride } else { 0 };
        let dilation = |axis: usize| if of.axes[axis].taps == 1 { 1 } else { on(axis).dilation };
        let main = Kernel::new::<Params>(&SOURCE, "depthwise", THREADS)
            .number("BLOCKS_PER_SM", blocks_per_sm)
            .number("VECTOR", tile.vector)
            .flag("PASSES", passes > 1)
            .flag("BY_ROWS", tile.by_rows);
        let names = [
            ["TILE_Y", "TAPS_Y", "STRIDE_Y", "DILATION_Y", "SHIFT_Y"],
            ["TILE_X", "TAPS_X", "STRIDE_X", "DILATION_X", "SHIFT_X"],
        ];
        let numbers = [(1, tile.down, tile.taps_down(of)), (2, tile.across, of.axes[2].taps)]
            .map(|(i, length, taps)| [length, taps, on(i).stride, dilation(i), shift(i)]);
        let main = names
            .concat()
            .into_iter()
            .zip(numbers.concat())
            .fold(main, |kernel, (name, number)| kernel.number(name, number));
        let configure = |kernel, finishes| epilogue::configure(kernel, of, tile.total(of) + parts * slots, finishes);
        let combine = (of.kind == Kind::Weights)
            .then(|| configure(Kernel::new::<Params>(&COMBINE, "depthwise_combine", 256), true));

        // Each SM issues four warps' instructions a cycle, and manages about two thirds of that.
        let own_passes = if of.kind == Kind::Weights { 1 } else { passes };
        let block_cycles = (rounds * own_passes) as f64 * tile.instructions(of) * 1.5 + 10.0 * values as f64;
        let issue_us = (blocks_per_part * parts).div_ceil(gpu.sms) as f64 * block_cycles / gpu.clock_mhz;
        let memory_us = gpu.memory_us(of.bytes()) * if lanes == 1 { 2.0 } else { 1.0 };
        let estimate_us =
            2.5 + issue_us.max(memory_us) + 0.3 * issue_us.min(memory_us) + if combine.is_some() { 3.0 } else { 0.0 };
        Self {
            of: of.clone(),
            axes,
            tile,
            lanes,
            parts,
            main: configure(main, combine.is_none()),
            combine,
            estimate_us,
        }
    }
}

impl Solution for Depthwise {
    fn config(&self) -> String {
        format!("{}x{}x{}", self.tile.down, self.tile.across, self.tile.vector)
    }

    fn estimate_us(&self) -> f64 {
        self.estimate_us
    }

    fn workspace(&self) -> usize {
        self.combine.as_ref().map_or(0, |_| self.parts * self.of.taps() * self.of.groups * size_of::<f32>())
    }

    fn kernels(&self) -> Vec<&Kernel> {
        std::iter::once(&self.main).chain(&self.combine).collect()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        const PIXELS: [usize; 4] = [0, 2, 3, 4];
        let (of, [d, h, w]) = (&self.of, self.tile.counts(&self.of));
        let weights = of.kind == Kind::Weights;
        let (channel_blocks, passes) =
            ((of.groups / self.tile.vector).div_ceil(self.lanes), if weights { self.tile.passes(of) } else { 1 });
        let lengths = [of.axes.map(|axis| axis.source), of.axes.map(|axis| axis.target), of.axes.map(|axis| axis.taps)];
        let settings = [
            self.axes.map(|axis| axis.stride),
            self.axes.map(|axis| axis.dilation),
            self.axes.map(|axis| axis.pad_before),
        ];
        let params = Params {
            source: Operand::new(call, &of.source, PIXELS, 1),
            factor: Operand::new(call, &of.factor, PIXELS, weights.into()),
            epilogue: Epilogue::new(of, call, if weights { [2, 3, 4, 1] } else { PIXELS }),
            tiles: [d * h * w, h * w, w].map(Divisor::from),
            lanes: self.lanes.into(),
            channel_blocks: channel_blocks.into(),
            passes: passes.into(),
            tile_count: self.tile.total(of),
            partials: call.workspace,
            geometry: std::array::from_fn(|i| {
                if i < 3 { lengths[i] } else { settings[i - 3] }.map(|value| value as i32)
            }),
            channels: of.groups as i32,
            parts: self.parts as i32,
        };
        // SAFETY: the caller's promise; the workspace holds each part's sums.
        unsafe {
            self.main.launch(call.stream, channel_blocks * passes * self.parts, &params)?;
            self.combine
                .iter()
                .try_for_each(|combine| combine.launch(call.stream, (of.taps() * of.groups).div_ceil(8), &params))
        }
    }
}
