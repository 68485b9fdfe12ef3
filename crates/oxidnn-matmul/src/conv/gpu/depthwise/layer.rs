//! A depthwise problem, the tiles that a thread can hold of it, and the work of one tile.

use oxidnn_core::plan::Decline;
use oxidnn_cpu::sums::LONGEST_CHAIN;

use crate::conv::correlation::{Correlation, Kind};
use crate::conv::gpu::epilogue;
use crate::conv::{AxisGeometry, ConvProblem};

/// The spatial axes that a tile spans.
pub const Y: usize = 1;
pub const X: usize = 2;

/// The registers that the filter and the tile may take together, that the filter may take, and that one row of it may.
const MOST_VALUES: usize = 160;
const MOST_FILTER_VALUES: usize = 100;
const MOST_FILTER_ROW_VALUES: usize = 64;
/// A filter with more taps in a plane, or that covers more of the input, is held one row at a time.
const MOST_HELD_TAPS: usize = 49;
const LARGEST_HELD_AREA: usize = 140;
/// Beyond these, the unrolled loops get too long to compile quickly.
const MOST_INPUTS: usize = 200;
const MOST_TAPS_X: usize = 32;
const LONGEST_EXTENT: usize = 64;
const LARGEST_STRIDE: usize = 4;
/// One thread adds at most this many terms to a tap of the weight gradient. They err by 4e-5 of their sum at most.
const MOST_TERMS_IN_THREAD: usize = 2048;
/// The instructions that find a tile's place and set it up.
pub const TILE_INSTRUCTIONS: usize = 50;

/// The heights and widths that are worth trying where the threads run along the channels.
const TILES: &[(usize, usize)] = &[(1, 4), (2, 7), (4, 4), (4, 7)];
const FLAT_TILES: &[(usize, usize)] = &[(1, 4), (1, 8), (1, 16)];

/// A depthwise problem.
#[derive(Clone)]
pub struct Layer {
    pub problem: Correlation,
    pub axes: [AxisGeometry; 3],
    /// Whether the registers hold only one row of the filter at a time.
    pub by_rows: bool,
}

/// The outputs that one thread holds.
#[derive(Clone, Copy, PartialEq)]
pub struct Tile {
    /// The channels.
    pub vector: usize,
    pub height: usize,
    pub width: usize,
    /// If rows are contiguous, this many pixels move at once.
    pub run: Option<usize>,
}

impl Tile {
    pub fn pixels(self) -> usize {
        self.height * self.width
    }
}

/// What the registers hold of the filter along one axis, and the settings that apply to that.
#[derive(Clone, Copy)]
pub struct HeldAxis {
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pad: usize,
}

impl HeldAxis {
    /// The distance from the first tap to the last.
    pub fn reach(self) -> usize {
        (self.taps - 1) * self.dilation
    }
}

impl Layer {
    pub fn new(conv: &ConvProblem) -> Result<Self, Decline> {
        let Correlation { channels, gemm_n, .. } = Correlation::new(conv);
        Decline::require(
            channels == 1 && gemm_n == 1,
            "one input and one output channel in each group",
            format_args!("{channels} and {gemm_n}"),
        )?;
        Self::with_any_groups(conv)
    }

    pub fn with_any_groups(conv: &ConvProblem) -> Result<Self, Decline> {
        let problem = Correlation::new(conv);
        let axes = conv.layer.axes;
        if !problem.a.dtype.is_common_float() {
            return Err(Decline::DType { need: "fp32, fp16 or bf16", have: problem.a.dtype });
        }
        let taps = problem.axes.map(|axis| axis.taps);
        let extent = |axis: usize| (taps[axis] - 1) * axes[axis].dilation + 1;
        Decline::unless_at_most("the filter's width", taps[X], MOST_TAPS_X)?;
        Decline::unless_at_most("the filter's dilated width", extent(X), LONGEST_EXTENT)?;
        Decline::unless_at_most("the stride along the width", axes[X].stride, LARGEST_STRIDE)?;
        let elements = problem.taps() * problem.groups * problem.channels * problem.gemm_n;
        Decline::unless_at_most("the filter's elements", elements, 1 << 30)?;
        let by_rows = taps[Y] * taps[X] > MOST_HELD_TAPS
            || extent(Y) * extent(X) > LARGEST_HELD_AREA
            || axes[Y].stride > LARGEST_STRIDE;
        Ok(Self { problem, axes, by_rows })
    }

    /// The output channels of all groups.
    pub fn channels(&self) -> usize {
        self.problem.groups * self.problem.gemm_n
    }

    pub fn filter_elements(&self) -> usize {
        self.problem.taps() * self.problem.channels * self.channels()
    }

    pub fn is_weights(&self) -> bool {
        self.problem.kind == Kind::Weights
    }

    pub fn held(&self, axis: usize) -> HeldAxis {
        let AxisGeometry { stride, dilation, pad_before: pad, .. } = self.axes[axis];
        if axis == Y && self.by_rows {
            return HeldAxis { taps: 1, stride: 1, dilation: 1, pad };
        }
        let taps = self.problem.axes[axis].taps;
        HeldAxis { taps, stride, dilation: if taps == 1 { 1 } else { dilation }, pad }
    }

    pub fn held_taps(&self) -> usize {
        self.held(Y).taps * self.held(X).taps
    }

    /// How many times the registers must be loaded to cover the filter.
    pub fn passes(&self) -> usize {
        self.problem.taps() / self.held_taps()
    }

    /// Whether an output has too many terms for one chain of additions.
    pub fn is_long(&self) -> bool {
        !self.is_weights() && self.problem.taps() > LONGEST_CHAIN
    }

    /// The multiple of `parts` that keeps a weight gradient's sums short, if with `parts` a thread takes `rounds` tiles.
    pub fn accurate_parts(&self, parts: usize, tile: Tile, rounds: usize) -> usize {
        if !self.is_weights() {
            return parts;
        }
        parts * (rounds * tile.pixels()).div_ceil(MOST_TERMS_IN_THREAD).max(1)
    }

    /// Where a data gradient's padding falls within the stride.
    pub fn shift(&self, axis: usize) -> usize {
        let held = self.held(axis);
        if self.problem.kind == Kind::Data { held.pad % held.stride } else { 0 }
    }

    /// The input's elements under `outputs` neighbours along an axis, as `Axis` in the kernels counts them.
    pub fn inputs(&self, axis: usize, outputs: usize) -> usize {
        let held = self.held(axis);
        if self.problem.kind == Kind::Data {
            (outputs - 1 + self.shift(axis)) / held.stride + held.reach() / held.stride + 1
        } else {
            (outputs - 1) * held.stride + held.reach() + 1
        }
    }

    pub fn input_pixels(&self, tile: Tile) -> usize {
        self.inputs(Y, tile.height) * self.inputs(X, tile.width)
    }

    /// Whether a thread can move `vector` channels at once, and hold their taps.
    pub fn takes(&self, vector: usize) -> bool {
        let problem = &self.problem;
        let tile_has_vectors = if self.is_weights() {
            problem.b.has_vectors_of(1, problem.groups, vector)
        } else {
            epilogue::takes_vectors(problem, problem.groups, vector)
        };
        tile_has_vectors
            && problem.a.has_vectors_of(1, problem.groups, vector)
            && vector * self.held_taps() <= MOST_FILTER_VALUES
            && vector * self.held(X).taps <= MOST_FILTER_ROW_VALUES
    }

    /// Whether a tile has a single row.
    pub fn is_flat(&self) -> bool {
        self.by_rows || self.problem.axes[Y].output == 1
    }

    /// The tiles that are worth trying where the threads run along the channels.
    pub fn tiles(&self, vector: usize) -> Vec<Tile> {
        self.tiles_of(vector, if self.is_flat() { FLAT_TILES } else { TILES })
    }

    /// Those of `shapes` that fit. A data gradient's tiles cover whole strides, so that each meets the same taps.
    pub fn tiles_of(&self, vector: usize, shapes: &[(usize, usize)]) -> Vec<Tile> {
        let unit = |axis| if self.problem.kind == Kind::Data { self.held(axis).stride } else { 1 };
        let mut tiles = Vec::new();
        for &(height, width) in shapes {
            let height = height.next_multiple_of(unit(Y));
            let width = width.next_multiple_of(unit(X));
            let tile = Tile { vector, height, width, run: None };
            let fits = self.values(tile) <= MOST_VALUES && self.input_pixels(tile) <= MOST_INPUTS;
            if fits && !tiles.contains(&tile) {
                tiles.push(tile);
            }
        }
        tiles
    }

    /// The registers that hold the filter and the tile.
    pub fn values(&self, tile: Tile) -> usize {
        (self.held_taps() + tile.pixels()) * tile.vector
    }

    /// The tiles along N, D, H and W.
    pub fn counts(&self, tile: Tile) -> [usize; 4] {
        let [d, h, w] = self.problem.axes.map(|axis| axis.output);
        [self.problem.batch(), d, h.div_ceil(tile.height), w.div_ceil(tile.width)]
    }

    /// The multiplications of one thread for one tile in one pass.
    pub fn products(&self, tile: Tile) -> usize {
        let phases = self.problem.axes[X].phases * self.problem.axes[Y].phases.min(tile.height);
        self.held_taps() * tile.pixels() * tile.vector / phases
    }

    /// The instructions of one thread for one tile in one pass, if loading a pixel takes `per_load` of them.
    pub fn instructions(&self, tile: Tile, per_load: usize) -> f64 {
        // Each channel is also converted.
        let load_pixel = per_load + tile.vector;
        let mut count = TILE_INSTRUCTIONS + self.products(tile) + self.input_pixels(tile) * load_pixel;
        if self.is_weights() {
            count += tile.pixels() * load_pixel;
        } else {
            let store_pixel = 4 + (2 + self.problem.extras.totals.instructions()) * tile.vector;
            count += tile.pixels() * store_pixel / self.passes();
            if self.passes() > 1 {
                // Each pass loads its taps anew.
                count += 4 * self.held_taps() * tile.vector;
            }
        }
        count as f64
    }
}
