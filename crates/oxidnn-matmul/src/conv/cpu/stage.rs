//! The part of a tensor that a region's taps read, as f32 with its channels last and zeros for its padding.

use std::array;
use std::ops::Range;

use oxidnn_core::tensor::DType;
use oxidnn_cpu::product::Word;
use oxidnn_cpu::{Floats, Isa, PrefetchRegion};

use super::blocks::{Matrix, fetch};
use super::odd_pitch;
use super::split::{Region, packed_strides};
use super::words::as_words;
use crate::conv::correlation::{Axis, AxisPhase, Correlation, Phase, View};

/// What is staged along one axis: everything from the first read to the last, or, if that is more, a segment for each
/// tap. So neither a large stride nor a large dilation stages what no tap reads.
#[derive(Clone, Copy)]
struct Span {
    /// These three are in the input: where the first segment starts, and the steps between segments and within one.
    first: isize,
    segment_step: isize,
    step: usize,
    segments: usize,
    /// The length of one segment.
    length: usize,
    /// These three are in the stage: the first position's first tap, and the steps between positions and between taps.
    origin: usize,
    position_step: usize,
    tap_step: isize,
}

impl Span {
    fn new(axis: &Axis, phase: &AxisPhase, positions: &Range<usize>) -> Self {
        let start = (positions.start * axis.stride) as isize + phase.first_input;
        let count = positions.len();
        let last_tap = (phase.taps as isize - 1) * axis.input_step;
        let whole = count.saturating_sub(1) * axis.stride + last_tap.unsigned_abs() + 1;
        let for_each_tap = Self {
            first: start,
            segment_step: axis.input_step,
            step: axis.stride,
            segments: phase.taps,
            length: count,
            origin: 0,
            position_step: 1,
            tap_step: count as isize,
        };
        if whole > phase.taps * count {
            return for_each_tap;
        }
        let first = start + last_tap.min(0);
        let position_step = axis.stride;
        let tap_step = axis.input_step;
        let origin = start.abs_diff(first);
        Self { first, step: 1, segments: 1, length: whole, origin, position_step, tap_step, ..for_each_tap }
    }

    fn len(&self) -> usize {
        self.segments * self.length
    }

    fn starts(self) -> impl Iterator<Item = isize> {
        (0..self.segments as isize).map(move |segment| self.first + segment * self.segment_step)
    }

    /// Each staged place's index in an input of this length, or `None` in the padding.
    fn inputs(self, input: usize) -> impl Iterator<Item = Option<usize>> {
        let places =
            move |start: isize| (0..self.length).map(move |index| (start + (index * self.step) as isize) as usize);
        self.starts().flat_map(places).map(move |at| Some(at).filter(|&at| at < input))
    }

    /// The places of a segment that are not padding.
    fn inside(&self, start: isize, input: usize) -> Range<usize> {
        let reached = |at: isize| ((at - start).max(0) as usize).div_ceil(self.step).min(self.length);
        reached(0)..reached(input as isize)
    }
}

/// Where a kernel finds a window's elements. Channels are neighbours. Negative strides wrap.
#[derive(Clone, Copy)]
pub struct Placed {
    /// The first channel of the first position's first tap.
    pub data: *const f32,
    /// The strides between positions along the batch, the depth, the height and the width.
    pub positions: [usize; 4],
    /// The strides between taps along the depth, the height and the width, and between channels.
    pub taps: [usize; 4],
}

/// What one region of one phase reads. The phase must have a tap.
pub struct Window<'a> {
    view: &'a View,
    images: Range<usize>,
    spans: [Span; 3],
}

impl<'a> Window<'a> {
    pub fn new(view: &'a View, axes: &[Axis; 3], phase: &Phase, region: &Region) -> Self {
        let spans = array::from_fn(|axis| Span::new(&axes[axis], &phase[axis], &region[axis + 1]));
        Self { view, images: region[0].clone(), spans }
    }

    /// The largest window of a region with these lengths, in any phase. It serves for its size alone.
    pub fn largest(view: &'a View, axes: &[Axis; 3], lengths: [usize; 4]) -> Self {
        let phase = axes.map(|axis| AxisPhase { taps: axis.taps.div_ceil(axis.tap_step), ..Default::default() });
        Self::new(view, axes, &phase, &lengths.map(|length| 0..length))
    }

    /// The region itself, with no taps around it.
    pub fn pointwise(view: &'a View, region: &Region) -> Self {
        let phase = [AxisPhase { taps: 1, ..Default::default() }; 3];
        Self::new(view, &[Axis::pointwise(1); 3], &phase, region)
    }

    fn lengths(&self) -> [usize; 4] {
        [self.images.len(), self.spans[0].len(), self.spans[1].len(), self.spans[2].len()]
    }

    pub fn pixels(&self) -> usize {
        self.lengths().iter().product()
    }

    /// The scratch floats for staging up to this many channels, in whole units.
    pub fn floats(&self, channels: usize, unit: usize) -> usize {
        self.pixels() * odd_pitch(channels.next_multiple_of(unit))
    }

    /// About what staging this many channels costs.
    pub fn cycles(&self, channels: usize) -> f64 {
        let [images, depth, height, _] = self.lengths();
        let each = Matrix::cycles(self.view.dtype, self.row_strides(), channels);
        (self.pixels() * channels) as f64 * each + 80.0 * (images * depth * height * self.spans[2].segments) as f64
    }

    /// The same for a kernel that reads the input [in place](Self::in_place) if it can, as a pointwise layer's always can.
    pub fn cycles_unless_in_place(&self, problem: &Correlation, channels: usize) -> f64 {
        let is_in_place = problem.taps() == 1 && self.view.dtype == DType::F32 && self.view.strides[1] == 1;
        if is_in_place { 0.1 * (self.pixels() * channels) as f64 } else { self.cycles(channels) }
    }

    fn row_strides(&self) -> [usize; 2] {
        [self.view.strides[4].wrapping_mul(self.spans[2].step), self.view.strides[1]]
    }

    /// What to prefetch for these channels: the first image's first plane, which in a large tensor is the whole window.
    pub fn fetch(&self, data: Floats, channels: Range<usize>) -> PrefetchRegion {
        let mut view = *self.view;
        let [z, y, x] = [0, 1, 2].map(|axis| self.spans[axis].inside(self.spans[axis].first, view.shape[axis + 2]));
        if [&z, &y, &x].iter().any(|inside| inside.is_empty()) {
            return PrefetchRegion::NOTHING;
        }
        let place =
            |axis: usize, index: usize| (self.spans[axis].first + (index * self.spans[axis].step) as isize) as usize;
        let offset = view.offset([self.images.start, 0, place(0, z.start), place(1, y.start), place(2, x.start)]);
        // Skipped pixels are skipped here too, unless they share cache lines with those that are read.
        let step = self.spans[2].step;
        let mut width = x.len();
        if view.strides[4] == 1 {
            width *= step
        } else {
            view.strides[4] = view.strides[4].wrapping_mul(step)
        }
        view.strides[3] = view.strides[3].wrapping_mul(self.spans[1].step);
        fetch(
            &view,
            Floats { data: data.data.plus(offset * view.dtype.size()), ..data },
            [0, 0],
            [channels, 0..y.len(), 0..width],
        )
    }

    /// The window in the input itself, if that has the staged layout and it meets no padding.
    pub fn in_place(&self, data: Floats, first_channel: usize) -> Option<Placed> {
        self.words_in_place(data, Word::F32, first_channel)
    }

    /// The same in words, for channels that make whole ones.
    pub fn words_in_place(&self, data: Floats, word: Word, first_channel: usize) -> Option<Placed> {
        let is_inside =
            |(span, &input): (&Span, &usize)| span.starts().all(|start| span.inside(start, input).len() == span.length);
        let placed = self.words_without_padding(data, word, first_channel)?;
        self.spans.iter().zip(&self.view.shape[2..]).all(is_inside).then_some(placed)
    }

    /// The same for a kernel that skips all taps that meet padding. Their addresses are not valid.
    pub fn words_without_padding(&self, data: Floats, word: Word, first_channel: usize) -> Option<Placed> {
        self.locate(as_words(data, word)?, word.elements(), first_channel)
    }

    /// The same in elements of the input's own type, which the result's address then has too.
    pub fn elements_without_padding(&self, data: Floats, first_channel: usize) -> Option<Placed> {
        self.locate(data, 1, first_channel)
    }

    /// Each element of `data` stands for this many of the view's.
    fn locate(&self, data: Floats, elements: usize, first_channel: usize) -> Option<Placed> {
        let mut strides = self.view.strides;
        let channel_stride = std::mem::replace(&mut strides[1], 0);
        if channel_stride != 1 || !strides.iter().all(|stride| stride.is_multiple_of(elements)) {
            return None;
        }
        let strides = strides.map(|stride| stride / elements);
        let steps = |step: fn(&Span) -> usize| [0, 1, 2].map(|i| step(&self.spans[i]).wrapping_mul(strides[i + 2]));
        let positions = steps(|span| span.position_step * span.step);
        let taps = steps(|span| span.segment_step as usize);
        let image = self.images.start * strides[0] + first_channel / elements;
        let first =
            steps(|span| span.origin.wrapping_add_signed(span.first)).into_iter().fold(image, usize::wrapping_add);
        Some(Placed {
            data: data.data.cast::<f32>().wrapping_byte_add(first.wrapping_mul(data.dtype.size())),
            positions: [strides[0], positions[0], positions[1], positions[2]],
            taps: [taps[0], taps[1], taps[2], 1],
        })
    }

    /// Where the elements are once they are staged at `data`, with pixels `pitch` apart.
    pub fn placed(&self, data: *const f32, pitch: usize) -> Placed {
        let strides = packed_strides(self.lengths(), pitch);
        let steps = |step: fn(&Span) -> usize| [0, 1, 2].map(|i| step(&self.spans[i]).wrapping_mul(strides[i + 1]));
        let positions = steps(|span| span.position_step);
        let taps = steps(|span| span.tap_step as usize);
        Placed {
            data: data.wrapping_add(steps(|span| span.origin).iter().sum()),
            positions: [strides[0], positions[0], positions[1], positions[2]],
            taps: [taps[0], taps[1], taps[2], 1],
        }
    }

    /// Stages `channels`, and zeros up to a multiple of `unit`.
    ///
    /// # Safety
    /// `data` must be a readable tensor as in the view, with those channels and the region's images.
    pub unsafe fn stage(&self, isa: Isa, data: Floats, channels: Range<usize>, unit: usize, to: &mut [f32]) -> Placed {
        let pitch = odd_pitch(channels.len().next_multiple_of(unit));
        if !channels.len().is_multiple_of(unit) {
            to[..self.pixels() * pitch].fill(0.0); // What was left there could be denormal, and slow.
        }
        // SAFETY: the caller's promise.
        unsafe { self.stage_words(isa, (data, Word::F32), channels, pitch, to) }
    }

    /// Stages `channels` as words, with the pixels `pitch` apart.
    ///
    /// # Safety
    /// As for [`stage`](Self::stage), and the pitch must hold the words.
    pub unsafe fn stage_words(
        &self,
        isa: Isa,
        (data, word): (Floats, Word),
        channels: Range<usize>,
        pitch: usize,
        to: &mut [f32],
    ) -> Placed {
        let columns = channels.len();
        let [depth, height, width] = self.spans;
        let to = &mut to[..self.pixels() * pitch];
        let shape = self.view.shape;
        let strides = self.row_strides();
        let mut segments = to.chunks_exact_mut(width.length * pitch);
        for image in self.images.clone() {
            for z in depth.inputs(shape[2]) {
                for y in height.inputs(shape[3]) {
                    for (start, segment) in width.starts().zip(&mut segments) {
                        let inside = width.inside(start, shape[4]);
                        let (Some(z), Some(y), false) = (z, y, inside.is_empty()) else {
                            segment.fill(0.0);
                            continue;
                        };
                        segment[..inside.start * pitch].fill(0.0);
                        segment[inside.end * pitch..].fill(0.0);
                        let x = (start + (inside.start * width.step) as isize) as usize;
                        let offset = self.view.offset([image, channels.start, z, y, x]);
                        let pixels = Matrix { data, offset, strides, rows: inside.len(), columns };
                        // SAFETY: these pixels are inside the input, and the segment has a row for each.
                        unsafe {
                            pixels.read_words(isa, word, segment[inside.start * pitch..].as_mut_ptr(), [pitch, 1])
                        };
                    }
                }
            }
        }
        self.placed(to.as_ptr(), pitch)
    }
}
