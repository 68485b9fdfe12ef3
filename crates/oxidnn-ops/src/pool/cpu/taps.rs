//! The taps of pooling windows, one axis at a time. They are computed as they are needed, so a plan holds no table.

use std::ops::Range;

use crate::pool::axis::Axis;
use crate::pool::{PoolMode, Pooling};

/// One term of a result, along one axis or several. Going forward it is an element of x, and going backward one of dy.
#[derive(Clone, Copy, Default)]
pub struct Tap {
    /// The term's offset in the tensor that is read.
    pub offset: usize,
    /// Going backward, the offset of its index.
    pub index_offset: usize,
    /// This axis's part of the index that is stored if this tap holds the maximum.
    pub argmax: i32,
    /// Going backward, the reciprocal of the window's divisor in a mean.
    pub reciprocal: f32,
}

impl Tap {
    /// Combines the taps along two axes.
    #[inline(always)]
    pub fn combine(self, other: Self) -> Self {
        Self {
            offset: self.offset + other.offset,
            index_offset: self.index_offset + other.index_offset,
            argmax: self.argmax.wrapping_add(other.argmax),
            reciprocal: self.reciprocal * other.reciprocal,
        }
    }
}

/// The taps of one window that lie in the input. They are evenly spaced.
#[derive(Clone, Copy)]
pub struct WindowTaps {
    pub count: usize,
    first: Tap,
    step: Tap,
}

impl WindowTaps {
    #[inline(always)]
    pub fn get(&self, index: usize) -> Tap {
        let offset = self.first.offset + index * self.step.offset;
        let argmax = self.first.argmax.wrapping_add(self.step.argmax.wrapping_mul(index as i32));
        Tap { offset, argmax, ..Tap::default() }
    }

    #[inline(always)]
    pub fn iter(self) -> impl Iterator<Item = Tap> {
        (0..self.count).map(move |index| self.get(index))
    }
}

/// The taps along one axis.
pub struct AxisTaps {
    axis: Axis,
    mode: PoolMode,
    /// The strides of x, y and the indices.
    strides: [usize; 3],
    name_pitch: usize,
    names_by_image: bool,
    /// The outputs whose windows lie wholly in the input. Their taps and their divisor are known without dividing.
    interior: Range<usize>,
    interior_reciprocal: f32,
}

impl AxisTaps {
    /// Returns those along the depth, the height and the width.
    pub fn for_each_axis(pooling: &Pooling) -> [Self; 3] {
        [0, 1, 2].map(|index| {
            let axis = pooling.axes[index];
            Self {
                axis,
                mode: pooling.mode,
                strides: pooling.strides().map(|strides| strides[index + 2]),
                name_pitch: pooling.name_pitches()[index],
                names_by_image: pooling.names_by_image(),
                interior: axis.interior(),
                interior_reciprocal: 1.0 / axis.window.size as f32,
            }
        })
    }

    #[inline(always)]
    fn argmax(&self, tap: usize, position: usize) -> i32 {
        let place = if self.names_by_image { position } else { tap };
        place.wrapping_mul(self.name_pitch) as i32
    }

    /// Going forward, the taps of an output.
    #[inline(always)]
    pub fn taps(&self, output: usize) -> WindowTaps {
        let window = &self.axis.window;
        let taps = if self.interior.contains(&output) { 0..window.size } else { self.axis.taps(output) };
        let tap_at = |tap, position: usize| Tap {
            offset: position.wrapping_mul(self.strides[0]),
            argmax: self.argmax(tap, position),
            ..Tap::default()
        };
        let first = tap_at(taps.start, self.axis.position(output, taps.start));
        WindowTaps { count: taps.len(), first, step: tap_at(1, window.dilation) }
    }

    /// Going backward, the taps of an element of the input: one for each window that holds it.
    #[inline(always)]
    pub fn windows(&self, position: usize) -> impl Iterator<Item = Tap> {
        self.axis.covering(position).map(
            #[inline(always)]
            move |(output, tap)| Tap {
                offset: output * self.strides[1],
                index_offset: output * self.strides[2],
                argmax: self.argmax(tap, position),
                reciprocal: self.reciprocal(output),
            },
        )
    }

    /// The reciprocal of an output's divisor, or 1 for a maximum.
    #[inline(always)]
    pub fn reciprocal(&self, output: usize) -> f32 {
        match self.mode {
            PoolMode::Max => 1.0,
            _ if self.interior.contains(&output) => self.interior_reciprocal,
            mode => 1.0 / self.axis.divisor(output, mode == PoolMode::AverageWithPadding) as f32,
        }
    }

    /// The [`reciprocal`](Self::reciprocal) of each of `outputs`, for a mean.
    pub fn fill_reciprocals(&self, outputs: Range<usize>, reciprocals: &mut [f32]) {
        reciprocals[..outputs.len()].fill(self.interior_reciprocal);
        let before = outputs.start..outputs.end.min(self.interior.start);
        let after = outputs.start.max(self.interior.end)..outputs.end;
        for output in before.chain(after) {
            reciprocals[output - outputs.start] = self.reciprocal(output);
        }
    }
}
