//! A region of tiles, on its way to and from the transformed domain.

use std::ops::Range;

use oxidnn_core::plan::Decline;
use oxidnn_cpu::{Floats, Isa};

use super::transforms::{SIDE, Squares, TILE, transform};
use crate::conv::correlation::{Axis, Correlation, View, digits};
use crate::conv::cpu::odd_pitch;
use crate::conv::cpu::split::{Region, Regions, lengths, packed_strides};
use crate::conv::cpu::stage::Window;

/// The error that is promised, as a share of the output's largest magnitude.
pub const ERROR: f64 = 2e-5;
/// How users allow the method. It is not a default, since it mixes the inputs of neighbouring windows.
pub const OPTION: &str = "--winograd 1 or allow_winograd";
/// With fewer channels or columns, the transforms cost more than they save.
const FEWEST_CHANNELS: usize = 8;

pub fn accepts(problem: &Correlation) -> Result<(), Decline> {
    let fits = |axis: &Axis| axis.taps == 3 && axis.stride == 1 && axis.phases == 1 && axis.input_step.abs() == 1;
    let [depth, height, width] = &problem.axes;
    let is_flat = depth.taps == 1 && depth.phases == 1;
    Decline::require(
        is_flat && fits(height) && fits(width),
        "a 3x3 filter with no stride or dilation",
        problem.filter_settings(),
    )?;
    Decline::require(problem.a.dtype.is_float(), "floating-point inputs", problem.a.dtype)?;
    Decline::require(
        problem.channels.min(problem.gemm_n) >= FEWEST_CHANNELS,
        "at least 8 input and output channels in a group",
        format_args!("{} and {}", problem.channels, problem.gemm_n),
    )
}

/// The tiles, cut into regions of at most `most`.
pub fn regions(problem: &Correlation, most: usize) -> Regions {
    let [depth, height, width] = problem.axes.map(|axis| axis.output);
    Regions::new([problem.batch(), depth, height.div_ceil(TILE), width.div_ceil(TILE)], most, most)
}

/// The floats from one point's matrix to the next: an odd number of cache lines, so that a square uses many cache sets.
pub fn point_pitch(rows: usize, row: usize) -> usize {
    odd_pitch((rows * row).max(64))
}

pub struct Tiles<'a> {
    problem: &'a Correlation,
    isa: Isa,
    /// The tiles along each axis.
    shape: [usize; 4],
    /// Their positions, which may reach past the output's end.
    pub positions: Region,
}

impl<'a> Tiles<'a> {
    pub fn new(problem: &'a Correlation, isa: Isa, mut region: Region) -> Self {
        let shape = lengths(&region);
        for range in &mut region[2..] {
            *range = range.start * TILE..range.end * TILE;
        }
        Self { problem, isa, shape, positions: region }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn input_window(&self) -> Window<'a> {
        Window::new(&self.problem.a, &self.problem.axes, &self.problem.phase(0), &self.positions)
    }

    pub fn pointwise_window(&self, view: &'a View) -> Window<'a> {
        Window::pointwise(view, &self.positions)
    }

    /// Each row of tiles: its first tile's index, and its squares in a box of positions.
    fn rows(&self, data: *const f32, strides: [usize; 4]) -> impl Iterator<Item = (usize, Squares)> {
        let [images, depth, height, width] = self.shape;
        (0..images * depth * height).map(move |row| {
            let [_, image, z, y] = digits(row, [images, depth, height]);
            let data = data.wrapping_add(image * strides[0] + z * strides[1] + y * TILE * strides[2]).cast_mut();
            (row * width, Squares { data, strides: [TILE * strides[3], strides[2], strides[3]] })
        })
    }

    /// Transforms `channels` of a window, whose squares have the side `FROM`, and zeros up to a multiple of `unit`.
    ///
    /// # Safety
    /// As for `Window::stage`, and `to` must have room for every tile.
    pub unsafe fn transform_window<const FROM: usize>(
        &self,
        (window, data): (&Window, Floats),
        channels: Range<usize>,
        unit: usize,
        staged: &mut [f32],
        to: Squares,
    ) {
        let floats = channels.len().next_multiple_of(unit);
        // SAFETY: the caller's promise; the stage holds each square in whole units.
        unsafe {
            let placed = window.stage(self.isa, data, channels, unit, staged);
            // A data gradient's taps run backwards, so its first one is a square's last corner.
            let flipped = FROM == SIDE && self.problem.axes[2].input_step < 0;
            let corner =
                placed.data.wrapping_sub(if flipped { 2 * (placed.positions[2] + placed.positions[3]) } else { 0 });
            for (tile, from) in self.rows(corner, placed.positions) {
                let to = Squares { data: to.data.add(tile * to.strides[0]), ..to };
                transform::<FROM, SIDE>(self.isa, from, to, self.shape[3], floats);
            }
        }
    }

    /// Transforms accumulators back into a packed box of the positions, and returns that box's strides.
    ///
    /// # Safety
    /// `from` must hold every tile, with `columns` in whole vectors.
    pub unsafe fn transform_accumulators(&self, from: Squares, columns: usize, to: &mut [f32]) -> [usize; 4] {
        let pitch = odd_pitch(columns.next_multiple_of(self.isa.lanes()));
        let strides = packed_strides(lengths(&self.positions), pitch);
        let to = &mut to[..self.count() * TILE * TILE * pitch];
        for (tile, to) in self.rows(to.as_mut_ptr(), strides) {
            // SAFETY: the caller's promise, and the box was sliced to its size above.
            unsafe {
                let from = Squares { data: from.data.add(tile * from.strides[0]), ..from };
                transform::<SIDE, TILE>(self.isa, from, to, self.shape[3], columns);
            }
        }
        strides
    }
}
