//! Depthwise convolution, with each thread's tile in registers. The solvers differ in how the source reaches it.

pub mod direct;
pub mod planar;
pub mod staged;

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, Kernel, SourceFile};
use oxidnn_core::plan::{Call, Decline};
use oxidnn_core::prices;
use oxidnn_core::{Result, source_file};
use oxidnn_cpu::sums::LONGEST_CHAIN;

use super::epilogue::{self, Epilogue, Operand};
use crate::conv::correlation::{Correlation, Kind};
use crate::conv::{AxisGeometry, ConvProblem};

static PARAMS: SourceFile = source_file!("depthwise.cuh", epilogue::SOURCE);
static TILE: SourceFile = source_file!("depthwise_tile.cuh", PARAMS);
static REDUCE: SourceFile = source_file!("depthwise_reduce.cu", PARAMS);

prices! {
    /// The second launch of a weight gradient.
    REDUCE_LAUNCH = "depthwise.combine";
}

const THREADS: usize = 128;
/// The registers that the filter and the tile may take together.
const MOST_VALUES: usize = 160;
/// Beyond these, the unrolled loops get too long to compile quickly.
const MOST_INPUTS: usize = 200;
const MOST_TAPS_ACROSS: usize = 32;
const LONGEST_EXTENT: usize = 64;
const LARGEST_STRIDE: usize = 4;
/// The terms that one thread adds to a tap of the weight gradient. They err by 4e-5 of their sum at most.
const MOST_TERMS_IN_THREAD: usize = 2048;

#[derive(Clone, Copy)]
#[repr(C)]
struct Params {
    a: Operand,
    b: Operand,
    epilogue: Epilogue,
    tiles: [Divisor; 3],
    lanes: Divisor,
    channel_blocks: Divisor,
    passes: Divisor,
    tile_count: usize,
    partials: Address,
    /// The source's lengths, the target's, and the taps.
    lengths: [[i32; 3]; 3],
    /// The strides, the dilations and the padding.
    settings: [[i32; 3]; 3],
    channels: i32,
    parts: i32,
}

/// A depthwise problem.
#[derive(Clone)]
struct Layer {
    problem: Correlation,
    axes: [AxisGeometry; 3],
    /// Whether the registers hold only one row of the filter at a time.
    by_rows: bool,
}

/// The outputs that one thread holds.
#[derive(Clone, Copy, PartialEq)]
struct Tile {
    vector: usize,
    down: usize,
    across: usize,
    /// If rows are contiguous, the pixels that move at once.
    run: Option<usize>,
}

impl Layer {
    fn new(conv: &ConvProblem) -> Result<Self, Decline> {
        let problem = Correlation::new(conv);
        let axes = conv.layer.axes;
        Decline::unless(
            problem.channels == 1 && problem.gemm_n == 1,
            "one input and one output channel in each group",
        )?;
        if !problem.a.dtype.is_float() {
            return Err(Decline::DType { need: "a float", have: problem.a.dtype });
        }
        let extent = |axis: usize| (problem.axes[axis].taps - 1) * axes[axis].dilation + 1;
        Decline::unless_at_most("the filter's width", problem.axes[2].taps, MOST_TAPS_ACROSS)?;
        Decline::unless_at_most("the filter's dilated width", extent(2), LONGEST_EXTENT)?;
        Decline::unless_at_most("the stride along the width", axes[2].stride, LARGEST_STRIDE)?;
        Decline::unless_at_most("the filter's elements", problem.taps() * problem.groups, 1 << 30)?;
        let by_rows = problem.axes[1].taps * problem.axes[2].taps > 49
            || extent(1) * extent(2) > 140
            || axes[1].stride > LARGEST_STRIDE;
        Ok(Self { problem, axes, by_rows })
    }

    fn is_weights(&self) -> bool {
        self.problem.kind == Kind::Weights
    }

    /// The taps that the registers hold along the height (1) or the width (2), and their settings.
    fn held(&self, axis: usize) -> (usize, AxisGeometry) {
        match self.problem.axes[axis].taps {
            _ if axis == 1 && self.by_rows => (1, AxisGeometry { stride: 1, dilation: 1, ..self.axes[axis] }),
            1 => (1, AxisGeometry { dilation: 1, ..self.axes[axis] }),
            taps => (taps, self.axes[axis]),
        }
    }

    fn held_taps(&self) -> usize {
        self.held(1).0 * self.held(2).0
    }

    fn passes(&self) -> usize {
        self.problem.taps() / self.held_taps()
    }

    /// Whether an output has too many terms for one chain of additions.
    fn is_long(&self) -> bool {
        !self.is_weights() && self.problem.taps() > LONGEST_CHAIN
    }

    /// The multiple of `parts` that keeps a weight gradient's sums short, if with `parts` a thread takes `rounds` tiles.
    fn accurate_parts(&self, parts: usize, tile: Tile, rounds: usize) -> usize {
        let terms = if self.is_weights() { rounds * tile.down * tile.across } else { 0 };
        parts * terms.div_ceil(MOST_TERMS_IN_THREAD).max(1)
    }

    /// Where a data gradient's padding falls within the stride.
    fn shift(&self, axis: usize) -> usize {
        let (_, AxisGeometry { pad_before, stride, .. }) = self.held(axis);
        if self.problem.kind == Kind::Data { pad_before % stride } else { 0 }
    }

    /// The source's elements under `outputs` neighbours along an axis, as `Axis` in the kernels counts them.
    fn inputs(&self, axis: usize, outputs: usize) -> usize {
        let (taps, AxisGeometry { stride, dilation, .. }) = self.held(axis);
        let reach = (taps - 1) * dilation;
        1 + if self.problem.kind == Kind::Data {
            (outputs - 1 + self.shift(axis)) / stride + reach / stride
        } else {
            (outputs - 1) * stride + reach
        }
    }

    /// Whether a thread can move `vector` channels at once, and hold their taps.
    fn takes(&self, vector: usize) -> bool {
        let problem = &self.problem;
        let other = if self.is_weights() {
            problem.b.has_vectors_of(1, problem.groups, vector)
        } else {
            epilogue::takes_vectors(problem, problem.groups, vector)
        };
        other
            && problem.a.has_vectors_of(1, problem.groups, vector)
            && vector * self.held_taps() <= 100
            && vector * self.held(2).0 <= 64
    }

    /// Whether a tile has a single row.
    fn is_flat(&self) -> bool {
        self.by_rows || self.problem.axes[1].output == 1
    }

    /// The tiles worth trying where the threads run along the channels.
    fn tiles(&self, vector: usize) -> Vec<Tile> {
        self.tiles_of(
            vector,
            if self.is_flat() { &[(1, 4), (1, 8), (1, 16)] } else { &[(1, 4), (2, 7), (4, 4), (4, 7)] },
        )
    }

    /// Those of `shapes` that fit. A data gradient's cover whole strides, so that every tile meets the same taps.
    fn tiles_of(&self, vector: usize, shapes: &[(usize, usize)]) -> Vec<Tile> {
        let whole = |length: usize, axis| {
            length.next_multiple_of(if self.problem.kind == Kind::Data { self.held(axis).1.stride } else { 1 })
        };
        let mut tiles = Vec::new();
        for tile in shapes.iter().map(|&(down, across)| Tile {
            vector,
            down: whole(down, 1),
            across: whole(across, 2),
            run: None,
        }) {
            if self.values(tile) <= MOST_VALUES
                && self.inputs(1, tile.down) * self.inputs(2, tile.across) <= MOST_INPUTS
                && !tiles.contains(&tile)
            {
                tiles.push(tile);
            }
        }
        tiles
    }

    fn values(&self, tile: Tile) -> usize {
        let sums_per_output = if self.is_long() { 2 } else { 1 };
        (self.held_taps() + sums_per_output * tile.down * tile.across) * tile.vector
    }

    /// The tiles along N, D, H and W.
    fn counts(&self, tile: Tile) -> [usize; 4] {
        let [d, h, w] = self.problem.axes.map(|axis| axis.output);
        [self.problem.batch(), d, h.div_ceil(tile.down), w.div_ceil(tile.across)]
    }

    /// The multiplications of one thread for one tile in one pass.
    fn products(&self, tile: Tile) -> usize {
        let phases = self.problem.axes[2].phases * self.problem.axes[1].phases.min(tile.down);
        self.held_taps() * tile.down * tile.across * tile.vector / phases
    }

    /// The instructions of one thread for one tile in one pass, if reading a pixel takes `per_load` and its conversion.
    fn instructions(&self, tile: Tile, per_load: usize) -> f64 {
        let outputs = tile.down * tile.across;
        let passes = self.passes();
        let loads = self.inputs(1, tile.down) * self.inputs(2, tile.across) * (per_load + tile.vector);
        let ends = match self.is_weights() {
            true => outputs * (per_load + tile.vector),
            false => {
                outputs * (4 + 2 * tile.vector) / passes
                    + if passes > 1 { 4 * self.held_taps() * tile.vector } else { 0 }
            }
        };
        (self.products(tile) + loads + ends + 50) as f64
    }
}

/// How the work is dealt out.
#[derive(Clone, Copy)]
struct Grid {
    /// The threads of a block that run along the channels.
    lanes: usize,
    /// The tiles or regions along N, D, H and W.
    counts: [usize; 4],
    /// The blocks that share them, for each block of channels.
    parts: usize,
}

/// The launches of one solution.
struct Launches {
    layer: Layer,
    tile: Tile,
    grid: Grid,
    main: Kernel,
    reduce: Option<Kernel>,
}

impl Launches {
    /// `main` has its own settings, and gets those of `depthwise_tile.cuh` here.
    fn new(layer: &Layer, tile: Tile, grid: Grid, mut main: Kernel) -> Self {
        let names = [
            ["TILE_Y", "TAPS_Y", "STRIDE_Y", "DILATION_Y", "SHIFT_Y", "OVERHANGS_Y"],
            ["TILE_X", "TAPS_X", "STRIDE_X", "DILATION_X", "SHIFT_X", "OVERHANGS_X"],
        ];
        for (axis, length, names) in [(1, tile.down, names[0]), (2, tile.across, names[1])] {
            let (taps, AxisGeometry { stride, dilation, .. }) = layer.held(axis);
            let overhangs = layer.is_weights() && !layer.problem.axes[axis].output.is_multiple_of(length);
            let numbers = [length, taps, stride, dilation, layer.shift(axis), overhangs.into()];
            main = names.into_iter().zip(numbers).fold(main, |kernel, (name, number)| kernel.number(name, number));
        }
        main = main
            .number("VECTOR", tile.vector)
            .flag("PLANAR", tile.run.is_some())
            .number("OUTPUT_RUN", tile.run.unwrap_or(1));
        let largest = grid.counts.iter().product::<usize>() + grid.parts * THREADS;
        let configure = |kernel, finishes| epilogue::configure(kernel, &layer.problem, largest, finishes);
        let reduce =
            layer.is_weights().then(|| configure(Kernel::new::<Params>(&REDUCE, "depthwise_reduce", 256), true));
        Self { layer: layer.clone(), tile, grid, main: configure(main, reduce.is_none()), reduce }
    }

    fn label(&self) -> String {
        format!("{}x{}x{}", self.tile.down, self.tile.across, self.tile.vector)
    }

    fn workspace(&self) -> usize {
        self.reduce
            .as_ref()
            .map_or(0, |_| self.grid.parts * self.layer.problem.taps() * self.layer.problem.groups * size_of::<f32>())
    }

    fn kernels(&self) -> Vec<&Kernel> {
        std::iter::once(&self.main).chain(&self.reduce).collect()
    }

    /// `complete` makes the main kernel's parameters from the shared ones.
    ///
    /// # Safety
    /// As for `Solution::run`, with valid addresses from `complete`.
    unsafe fn launch<Main>(&self, call: &Call, complete: impl FnOnce(Params) -> Main) -> Result<()> {
        const PIXELS: [usize; 4] = [0, 2, 3, 4];
        let Layer { problem, axes, .. } = &self.layer;
        let Grid { lanes, counts: [n, d, h, w], parts } = self.grid;
        let weights = self.layer.is_weights();
        let channel_blocks = (problem.groups / self.tile.vector).div_ceil(lanes);
        let passes = if weights { self.layer.passes() } else { 1 };
        let narrow = |values: [[usize; 3]; 3]| values.map(|values| values.map(|value| value as i32));
        let params = Params {
            a: Operand::new(call, &problem.a, PIXELS, 1),
            b: Operand::new(call, &problem.b, PIXELS, weights.into()),
            epilogue: match self.tile.run {
                _ if weights => Epilogue::new(problem, call, [2, 3, 4, 1]),
                Some(_) => Epilogue::with_columns(problem, call, [0, 2, 3, 1], 4),
                None => Epilogue::new(problem, call, PIXELS),
            },
            tiles: [d * h * w, h * w, w].map(Divisor::from),
            lanes: lanes.into(),
            channel_blocks: channel_blocks.into(),
            passes: passes.into(),
            tile_count: n * d * h * w,
            partials: call.workspace,
            lengths: narrow([
                problem.axes.map(|it| it.input),
                problem.axes.map(|it| it.output),
                problem.axes.map(|it| it.taps),
            ]),
            settings: narrow([axes.map(|it| it.stride), axes.map(|it| it.dilation), axes.map(|it| it.pad_before)]),
            channels: problem.groups as i32,
            parts: parts as i32,
        };
        // SAFETY: the caller's promise; the workspace holds each part's sums.
        unsafe {
            self.main.launch(call.stream, channel_blocks * passes * parts, &complete(params))?;
            self.reduce.iter().try_for_each(|reduce| {
                reduce.launch(call.stream, (problem.taps() * problem.groups).div_ceil(8), &params)
            })
        }
    }
}
