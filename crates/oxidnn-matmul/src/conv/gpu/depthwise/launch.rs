//! The kernels of a depthwise solution and their launch: the main kernel, and for a weight gradient the reduction.

use oxidnn_core::device::Address;
use oxidnn_core::gpu::{Divisor, Kernel, SourceFile};
use oxidnn_core::plan::Call;
use oxidnn_core::{Result, source_file};

use super::layer::{Layer, Tile, X, Y};
use super::{PARAMS, THREADS};
use crate::conv::gpu::epilogue::{self, Epilogue, Operand, PIXEL_AXES, WINDOW_AXES};

static REDUCE: SourceFile = source_file!("depthwise_reduce.cu", PARAMS);

const REDUCE_THREADS: usize = 256;
/// The threads of the reduction that share an element, if it has few parts and if it has many.
const REDUCERS: [usize; 2] = [4, 32];
/// A thread of the reduction has this many loads in flight, so more parts than that count as many.
const REDUCE_LOADS: usize = 8;

/// Mirrors `depthwise.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    a: Operand,
    b: Operand,
    epilogue: Epilogue,
    tiles: [Divisor; 3],
    lanes: Divisor,
    channel_blocks: Divisor,
    passes: Divisor,
    tile_count: usize,
    partials: Address,
    input_length: [i32; 3],
    output_length: [i32; 3],
    taps: [i32; 3],
    stride: [i32; 3],
    dilation: [i32; 3],
    pad: [i32; 3],
    channels: i32,
    group_size: i32,
    parts: i32,
}

/// How the work is dealt to blocks.
#[derive(Clone, Copy)]
pub struct Grid {
    /// The threads of a block that run along the channels.
    pub lanes: usize,
    /// The tiles or regions along N, D, H and W.
    pub counts: [usize; 4],
    /// The blocks that share them, for each block of channels.
    pub parts: usize,
}

/// The launches of one solution.
pub struct Launches {
    pub layer: Layer,
    tile: Tile,
    grid: Grid,
    main: Kernel,
    reduce: Option<Kernel>,
}

/// Adds the settings of `depthwise_tile.cuh`.
fn configure_tile(kernel: Kernel, layer: &Layer, tile: Tile) -> Kernel {
    let y = layer.held(Y);
    let x = layer.held(X);
    let overhangs = |axis: usize, length| layer.is_weights() && !layer.problem.axes[axis].output.is_multiple_of(length);
    let kernel = layer.problem.extras.totals.configure(kernel);
    kernel
        .number("TILE_Y", tile.height)
        .number("TAPS_Y", y.taps)
        .number("STRIDE_Y", y.stride)
        .number("DILATION_Y", y.dilation)
        .number("SHIFT_Y", layer.shift(Y))
        .flag("OVERHANGS_Y", overhangs(Y, tile.height))
        .number("TILE_X", tile.width)
        .number("TAPS_X", x.taps)
        .number("STRIDE_X", x.stride)
        .number("DILATION_X", x.dilation)
        .number("SHIFT_X", layer.shift(X))
        .flag("OVERHANGS_X", overhangs(X, tile.width))
        .number("VECTOR", tile.vector)
        .flag("PLANAR", tile.run.is_some())
        .number("OUTPUT_RUN", tile.run.unwrap_or(1))
}

impl Grid {
    fn reducers(self) -> usize {
        REDUCERS[usize::from(self.parts > 2 * REDUCE_LOADS * REDUCERS[0])]
    }
}

impl Launches {
    /// `main` has its own settings, and gets the shared ones here.
    pub fn new(layer: &Layer, tile: Tile, grid: Grid, main: Kernel) -> Self {
        let problem = &layer.problem;
        let largest_index = grid.counts.iter().product::<usize>() + grid.parts * THREADS;
        let main = epilogue::configure(configure_tile(main, layer, tile), problem, largest_index, !layer.is_weights());
        let reduce = layer.is_weights().then(|| {
            let kernel = Kernel::new::<Params>(&REDUCE, "depthwise_reduce", REDUCE_THREADS);
            epilogue::configure(kernel.number("REDUCERS", grid.reducers()), problem, largest_index, true)
        });
        Self { layer: layer.clone(), tile, grid, main, reduce }
    }

    pub fn label(&self) -> String {
        format!("{}x{}x{}", self.tile.height, self.tile.width, self.tile.vector)
    }

    pub fn workspace(&self) -> usize {
        if self.reduce.is_some() { self.grid.parts * self.layer.filter_elements() * size_of::<f32>() } else { 0 }
    }

    pub fn kernels(&self) -> Vec<&Kernel> {
        let mut kernels = vec![&self.main];
        kernels.extend(&self.reduce);
        kernels
    }

    /// `complete` makes the main kernel's parameters from the shared ones.
    ///
    /// # Safety
    /// As for `Solution::run`, with valid addresses from `complete`.
    pub unsafe fn launch<Main>(&self, call: &Call, complete: impl FnOnce(Params) -> Main) -> Result<()> {
        let Layer { problem, axes, .. } = &self.layer;
        let Grid { lanes, counts: [n, d, h, w], parts } = self.grid;
        let is_weights = self.layer.is_weights();
        let channel_blocks = (self.layer.channels() / self.tile.vector).div_ceil(lanes);
        // A weight gradient has blocks for each pass. In the other kernels a thread loops over them.
        let passes = if is_weights { self.layer.passes() } else { 1 };
        // The channels are dy's second axis, and a filter's first.
        let (b_digit_axes, b_channel_axis) = if is_weights { (PIXEL_AXES, 1) } else { ([1, 2, 3, 4], 0) };
        let epilogue = if is_weights {
            Epilogue::new(problem, call, WINDOW_AXES)
        } else if self.tile.run.is_some() {
            // The columns are the pixels of a row, so the channel takes their place among the digits.
            Epilogue::with_columns(problem, call, [0, 2, 3, 1], 4)
        } else {
            Epilogue::new(problem, call, PIXEL_AXES)
        };
        let params = Params {
            a: Operand::of_pixels(call, &problem.a),
            b: Operand::new(call, &problem.b, b_digit_axes, b_channel_axis),
            epilogue,
            tiles: [d * h * w, h * w, w].map(Divisor::from),
            lanes: lanes.into(),
            channel_blocks: channel_blocks.into(),
            passes: passes.into(),
            tile_count: n * d * h * w,
            partials: call.workspace,
            input_length: problem.axes.map(|axis| axis.input as i32),
            output_length: problem.axes.map(|axis| axis.output as i32),
            taps: problem.axes.map(|axis| axis.taps as i32),
            stride: axes.map(|axis| axis.stride as i32),
            dilation: axes.map(|axis| axis.dilation as i32),
            pad: axes.map(|axis| axis.pad_before as i32),
            channels: self.layer.channels() as i32,
            group_size: problem.channels as i32,
            parts: parts as i32,
        };
        // SAFETY: the caller vouches for the tensors, and for a workspace that holds each part's sums.
        unsafe { self.main.launch(call.stream, channel_blocks * passes * parts, &complete(params))? };
        if let Some(reduce) = &self.reduce {
            let blocks = self.layer.filter_elements().div_ceil(REDUCE_THREADS / self.grid.reducers());
            // SAFETY: it reads the partial sums that the main kernel wrote, and writes the caller's output.
            unsafe { reduce.launch(call.stream, blocks, &params)? };
        }
        Ok(())
    }
}
