//! A region's input as planes in which each tap reads one run of neighbours, whatever the stride and the dilation.
//!
//! A channel is staged as `[segment along z][along y][along x][y][image][x]`. With a stride, taps that read different
//! remainders have segments of their own. The region's outputs are then one flat run too, `[y][image][x]`, with a gap after
//! each row where the taps along x share a segment.

use std::array;
use std::ops::Range;

use oxidnn_core::dispatch;
use oxidnn_core::tensor::DType;
use oxidnn_cpu::vector::{Mask, Vector};
use oxidnn_cpu::{Floats, Isa};
use pulp::Simd;

use crate::conv::correlation::{Axis, AxisPhase, Correlation, Phase, digits, gcd};
use crate::conv::cpu::blocks::{Matrix, copy_vectors};
use crate::conv::cpu::split::Region;
use crate::conv::cpu::{LINE_FLOATS, odd_pitch};

/// What is staged along one axis. Tap `m` reads segment `m % period`, from `origin + m / period * shift` on.
#[derive(Clone, Copy)]
struct Span {
    period: usize,
    shift: isize,
    origin: usize,
    segments: usize,
    length: usize,
    /// These are in the input: where the first segment starts, the steps between segments and within one, and its length.
    first: isize,
    segment_step: isize,
    step: usize,
    input: usize,
}

impl Span {
    fn new(axis: &Axis, phase: &AxisPhase, positions: &Range<usize>, may_share: bool) -> Self {
        let common = gcd(axis.input_step.unsigned_abs(), axis.stride);
        let shift = axis.input_step / common as isize;
        let shares = may_share && shift.unsigned_abs() < positions.len();
        let period = if shares { axis.stride / common } else { phase.taps.max(1) };
        let halo = phase.taps.saturating_sub(1) / period * shift.unsigned_abs();
        let origin = if shift < 0 { halo } else { 0 };
        Self {
            period,
            shift,
            origin,
            segments: period.min(phase.taps),
            length: positions.len() + halo,
            first: (positions.start as isize - origin as isize) * axis.stride as isize + phase.first_input,
            segment_step: axis.input_step,
            step: axis.stride,
            input: axis.input,
        }
    }

    /// A tap's segment, and its place in that.
    fn of_tap(&self, tap: usize) -> (usize, usize) {
        (tap % self.period, self.origin.wrapping_add_signed((tap / self.period) as isize * self.shift))
    }

    /// Each segment that is not all padding: its number, its places that are not, and the first of those in the input.
    fn inside(self) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
        (0..self.segments).filter_map(move |segment| {
            let start = self.first + segment as isize * self.segment_step;
            let reached = |at: isize| ((at - start).max(0) as usize).div_ceil(self.step).min(self.length);
            let places = reached(0)..reached(self.input as isize);
            let first = start + (places.start * self.step) as isize;
            (!places.is_empty()).then_some((segment, places, first as usize))
        })
    }
}

/// A run along x that is copied for each channel: its offset in the source, that in the destination, and its length.
pub type Row = [usize; 3];

/// What one region of one phase reads. The region must be one position deep.
pub struct Planes<'a> {
    problem: &'a Correlation,
    region: &'a Region,
    spans: [Span; 3],
}

impl<'a> Planes<'a> {
    /// If `has_gaps`, the taps along x share what is staged.
    pub fn new(problem: &'a Correlation, phase: &Phase, region: &'a Region, has_gaps: bool) -> Self {
        let span = |axis: usize| Span::new(&problem.axes[axis], &phase[axis], &region[axis + 1], axis < 2 || has_gaps);
        Self { problem, region, spans: array::from_fn(span) }
    }

    /// The strides from image to image and from row to row, in a segment and among the outputs.
    pub fn strides(&self) -> [usize; 2] {
        [self.spans[2].length, self.region[0].len() * self.spans[2].length]
    }

    /// The length of the flat run of outputs, with its gaps.
    pub fn outputs(&self) -> usize {
        self.region[2].len() * self.strides()[1] - self.spans[2].length + self.region[3].len()
    }

    fn segment_floats(&self) -> usize {
        (self.spans[1].length * self.strides()[1]).next_multiple_of(LINE_FLOATS)
    }

    fn segments(&self) -> usize {
        self.spans.iter().map(|span| span.segments).product()
    }

    /// The floats from one channel to the next.
    pub fn pitch(&self) -> usize {
        odd_pitch(self.segments() * self.segment_floats())
    }

    /// The most rows that a channel has.
    pub fn most_rows(&self) -> usize {
        self.segments() * self.spans[1].length * self.region[0].len()
    }

    /// Whether the taps read whole cache lines.
    pub fn is_aligned(&self) -> bool {
        let [_, y, x] = self.spans;
        x.length == self.region[3].len()
            && (y.length == self.region[2].len() || self.strides()[1].is_multiple_of(LINE_FLOATS))
    }

    /// Where a tap reads for the first output.
    pub fn tap_offset(&self, phase: &Phase, tap: usize) -> usize {
        let taps = digits(tap, phase.map(|axis| axis.taps));
        let [z, y, x] = [0, 1, 2].map(|axis| self.spans[axis].of_tap(taps[axis + 1]));
        self.segment_offset([z.0, y.0, x.0]) + y.1 * self.strides()[1] + x.1
    }

    fn segment_offset(&self, [z, y, x]: [usize; 3]) -> usize {
        ((z * self.spans[1].segments + y) * self.spans[2].segments + x) * self.segment_floats()
    }

    /// Lists the rows that are not padding, in the order of the input.
    pub fn rows<'b>(&self, memory: &'b mut [Row]) -> &'b [Row] {
        let [depth, height, width] = self.spans;
        let [image_stride, row_stride] = self.strides();
        let mut count = 0;
        for (x_segment, columns, x) in width.inside() {
            for (z_segment, _, z) in depth.inside() {
                for (y_segment, rows, y) in height.inside() {
                    let first = self.segment_offset([z_segment, y_segment, x_segment]) + columns.start;
                    for (nth, image) in self.region[0].clone().enumerate() {
                        for (row, y) in rows.clone().zip((y..).step_by(height.step)) {
                            let from = self.problem.a.offset([image, 0, z, y, x]);
                            memory[count] = [from, first + row * row_stride + nth * image_stride, columns.len()];
                            count += 1;
                        }
                    }
                }
            }
        }
        &memory[..count]
    }

    /// The stride of the input within a row.
    fn step(&self) -> usize {
        self.problem.a.strides[4].wrapping_mul(self.spans[2].step)
    }

    /// About what staging one channel costs, if this many are staged together.
    pub fn cycles(&self, isa: Isa, channels: usize) -> f64 {
        let view = &self.problem.a;
        let width = self.spans[2].length;
        let each_row = match self.step() {
            step @ 1..=2 if view.dtype == DType::F32 => 3.0 + 1.5 * (step * width.div_ceil(isa.lanes())) as f64,
            0 | 1 => 15.0 + 0.2 * width as f64,
            step if view.strides[1] < step && channels >= 8 => {
                60.0 / channels as f64 + width as f64 * Matrix::cycles(view.dtype, [view.strides[1], step], width)
            }
            _ => 10.0 + 1.2 * width as f64,
        };
        let read = self.most_rows() * width / self.spans[2].segments.max(1) * self.spans[2].step.min(2);
        self.most_rows() as f64 * each_row + 0.1 * read as f64
    }

    /// Makes zeros of all that [`stage`](Self::stage) leaves out, in as many channels as `staged` has room for.
    pub fn clear(&self, rows: &[Row], staged: &mut [f32]) {
        let copied: usize = rows.iter().map(|row| row[2]).sum();
        if self.segments() != 1 || copied != self.spans[1].length * self.strides()[1] {
            return staged.fill(0.0);
        }
        for channel in staged.chunks_mut(self.pitch()) {
            let start = if channel.len() < self.pitch() { 0 } else { copied };
            channel[start..].fill(0.0);
        }
    }

    /// Stages these rows of each of `channels`. It leaves the padding as it is.
    ///
    /// # Safety
    /// `data` must be the problem's input, with those channels, and `rows` must be those of these planes.
    pub unsafe fn stage(&self, isa: Isa, data: Floats, channels: Range<usize>, rows: &[Row], to: &mut [f32]) {
        let pitch = self.pitch();
        let to = to[..channels.len() * pitch].as_mut_ptr();
        let channel_stride = self.problem.a.strides[1];
        let step = self.step();
        // SAFETY: the caller's promise, and each row ends within its channel's planes.
        unsafe {
            if channel_stride < step && channels.len() >= 8 {
                for &[from, place, columns] in rows {
                    let offset = channels.start * channel_stride + from;
                    let row = Matrix { data, offset, strides: [channel_stride, step], rows: channels.len(), columns };
                    row.read(isa, to.add(place), pitch);
                }
                return;
            }
            dispatch!(isa, |simd| for (nth, channel) in channels.enumerate() {
                copy_rows(simd, (data, channel * channel_stride, step), to.add(nth * pitch), rows);
            });
        }
    }
}

/// Copies rows that start from an offset in a tensor, and whose elements are a step apart there.
///
/// # Safety
/// Those elements must be readable, and the rows writable from `to` on.
#[inline(always)]
pub unsafe fn copy_rows<S: Simd>(simd: S, (data, offset, step): (Floats, usize, usize), to: *mut f32, rows: &[Row]) {
    let first = data.data.cast::<f32>().wrapping_add(offset);
    let lanes = S::F32_LANES;
    // SAFETY: the caller's promise; the masks keep to each row, and to the span of its source.
    unsafe {
        match (data.dtype, step) {
            (DType::F32, 1) => {
                for &[from, place, count] in rows {
                    copy_vectors(simd, first.add(from), to.add(place), count);
                }
            }
            (DType::F32, 2) => {
                for &[from, place, count] in rows {
                    let (from, to) = (first.add(from), to.add(place));
                    let last = (count - 1) / lanes * lanes;
                    for at in (0..last).step_by(lanes) {
                        let from = from.add(2 * at);
                        Vector::load(simd, from).even_lanes(Vector::load(simd, from.add(lanes))).store(to.add(at));
                    }
                    let span = 2 * (count - last) - 1;
                    let low = Mask::first(simd, span).load(from.add(2 * last));
                    let high = Mask::first(simd, span.saturating_sub(lanes)).load(from.wrapping_add(2 * last + lanes));
                    Mask::first(simd, count - last).store(to.add(last), low.even_lanes(high));
                }
            }
            _ => {
                for &[from, place, count] in rows {
                    data.read(offset + from, step, std::slice::from_raw_parts_mut(to.add(place), count));
                }
            }
        }
    }
}
