//! Gathering a block of the implicit matrix: a row for each pixel, a column for each (tap, channel).

use std::ops::Range;

use oxidnn_core::cpu::{Floats, Isa};
use oxidnn_core::dispatch;

use super::pieces;
use crate::conv::correlation::{Axis, Phase, View, digits};

/// The implicit matrix of one group in one phase.
pub struct Patches<'a> {
    pub data: Floats,
    pub view: &'a View,
    pub axes: &'a [Axis; 3],
    pub phase: &'a Phase,
    pub channels: Range<usize>,
}

impl Patches<'_> {
    /// Writes the block `pixels` x `window` to `to`, with rows `pitch` apart and zeros for the padding.
    ///
    /// # Safety
    /// The data must be a readable tensor as in the view, and the ranges must lie within the phase.
    pub unsafe fn gather(&self, isa: Isa, pixels: Range<usize>, window: Range<usize>, to: &mut [f32], pitch: usize) {
        // SAFETY: the caller's promise.
        dispatch!(isa, |_simd| unsafe { self.gather_inline(pixels, window, to, pitch) });
    }

    #[inline(always)]
    unsafe fn gather_inline(&self, pixels: Range<usize>, window: Range<usize>, to: &mut [f32], pitch: usize) {
        let [depth, height, width] = self.phase;
        let line_length = width.taps * self.channels.len();
        for (row, positions) in pieces(pixels.clone(), width.positions) {
            let [n, _, z, y] = digits(row, [1, depth.positions, height.positions]);
            let to = &mut to[(row * width.positions + positions.start - pixels.start) * pitch..];
            // A line is the part of the window that one row of the filter covers.
            for (line, part) in pieces(window.clone(), line_length) {
                let to = &mut to[line * line_length + part.start - window.start..];
                match (self.locate(0, z, line / height.taps), self.locate(1, y, line % height.taps)) {
                    (Some(z), Some(y)) => {
                        let start = self.view.offset([n, self.channels.start, z, y, 0]);
                        // SAFETY: a row of the source, within the caller's tensor.
                        unsafe { self.gather_line(start, positions.clone(), part, to, pitch) }
                    }
                    _ => to.chunks_mut(pitch).take(positions.len()).for_each(|row| row[..part.len()].fill(0.0)),
                }
            }
        }
    }

    /// Reads `part` of one line for each of `positions`, from the source's row at `start`.
    #[inline(always)]
    unsafe fn gather_line(
        &self,
        start: usize,
        positions: Range<usize>,
        part: Range<usize>,
        to: &mut [f32],
        pitch: usize,
    ) {
        let channels = self.channels.len();
        let [_, channel_stride, _, _, x_stride] = self.view.strides;
        // With few channels, one copy for the whole line is much cheaper than one for each tap.
        let taps_adjoin = self.axes[2].source_step == 1 && (channels == 1 || x_stride == channels * channel_stride);
        let (first_tap, last_tap) = (part.start / channels, (part.end - 1) / channels);
        for (position, row) in positions.zip(to.chunks_mut(pitch)) {
            let offset = |x: usize, channel: usize| start + x * x_stride + channel * channel_stride;
            if let (true, Some(x), Some(_)) =
                (taps_adjoin, self.locate(2, position, first_tap), self.locate(2, position, last_tap))
            {
                let stride = if channels == 1 { x_stride } else { channel_stride };
                // SAFETY: the first and the last tap lie inside the row, so those between them do.
                unsafe { self.data.read(offset(x, part.start - first_tap * channels), stride, &mut row[..part.len()]) };
                continue;
            }
            for tap in first_tap..=last_tap {
                let (from, until) = (part.start.max(tap * channels), part.end.min((tap + 1) * channels));
                let run = &mut row[from - part.start..until - part.start];
                match self.locate(2, position, tap) {
                    // SAFETY: channels of this group, at a pixel inside the row.
                    Some(x) => unsafe { self.data.read(offset(x, from - tap * channels), channel_stride, run) },
                    None => run.fill(0.0),
                }
            }
        }
    }

    /// Where the phase's `tap`-th tap of `position` reads along an axis, unless that is padding.
    #[inline(always)]
    fn locate(&self, axis: usize, position: usize, tap: usize) -> Option<usize> {
        let Axis { source, stride, source_step, .. } = self.axes[axis];
        let at = (position * stride) as isize + self.phase[axis].first_source + tap as isize * source_step;
        Some(at as usize).filter(|&at| at < source)
    }
}
