//! The gradient of maxima: each element of dy is added where its index points.
//!
//! Task     A band of rows of dx, so the order of the additions is fixed. It has one plane, or else whole pixels.
//! Step     A scatter of single elements, which is as little work for a large window as for a small one. With channels last
//!          and a small window, each of its pixels instead takes a vector of dy under a mask.
//! Traffic  Rows are cleared just before the first window that reaches them, so dx goes through the cache once.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::slice;

use bytemuck::cast_slice;
use oxidnn_core::dispatch;
use oxidnn_core::plan::Call;
use oxidnn_cpu::{CpuInfo, for_each_vector, items_per_task};
use pulp::Simd;

use super::{Run, Span, offset};
use crate::pool::Pooling;
use crate::pool::cpu::{Tensors, blocks};

/// The indices that are read at a time, and with channels last the fewest channels of a task.
const RUN: usize = 128;
/// About the elements of dx in a band.
const BAND: usize = 1 << 15;
/// Each band looks at all rows of y, so there are few.
const MOST_BANDS: usize = 64;
/// The masked additions of a vector that take as long as the scatter of one element.
const MASKS_PER_SCATTER: usize = 2;

/// # Safety
/// The run must hold the pooling's tensors.
pub(super) unsafe fn run(run: &Run, pooling: &Pooling, cpu: &CpuInfo, call: &Call) {
    let [_, height, width] = &pooling.axes;
    let [samples, channels] = [0, 1].map(|axis| pooling.x.shape()[axis]);
    let is_last = pooling.channels_are_fastest();
    // A window that two bands share is read by both, so a band is several windows high.
    let fewest_rows = (8 * height.window.size).max(height.input.div_ceil(MOST_BANDS));
    let whole_row = if is_last { channels * width.input } else { width.input };
    let band = height.input.div_ceil(height.input.div_ceil(fewest_rows.max(BAND / whole_row)));
    let bands = height.input.div_ceil(band);
    // Whole pixels make long runs of memory, so the channels are cut only to give each thread a task.
    let cuts = cpu.threads.div_ceil(samples * bands);
    let together = if is_last { channels.div_ceil(cuts).next_multiple_of(RUN) } else { 1 };
    let parts = channels.div_ceil(together);
    let count = samples * bands * parts;
    let per_task = items_per_task(cpu, count, band * together.min(channels) * width.input);
    call.pool().for_each_range(count, per_task, |items| {
        let indices = &mut [0; RUN];
        dispatch!(cpu.isa, |simd| for item in items {
            let sample = item / parts / bands;
            let first = item % parts * together;
            let top = item / parts % bands * band;
            let band = top..height.input.min(top + band);
            // SAFETY: the caller's promise, and each item has elements of its own.
            unsafe {
                match is_last {
                    true => run.write_pixels(simd, sample, first..channels.min(first + together), band, indices),
                    false => run.write_plane(sample, first, band, indices),
                }
            }
        });
    });
}

impl Run {
    /// The parts of the windows' rows that lie in a band, each with its row of y.
    #[inline(always)]
    fn rows_in(&self, band: Range<usize>) -> impl Iterator<Item = (usize, Span)> {
        (0..self.rows.len()).filter_map(move |row| {
            let whole = self.rows.get(row);
            let start = whole.start.max(band.start as i32);
            let length = (whole.start + whole.length).min(band.end as i32) - start;
            (length > 0)
                .then(|| (row, Span { start, length, argmax: whole.argmax + (start - whole.start) * self.pitch }))
        })
    }

    /// The pixel that an index names, counted through the plane, if it is in these spans. Else it is negative.
    #[inline(always)]
    fn pixel(&self, index: i32, rows: Span, columns: Span, per_pitch: f64) -> i32 {
        // Anything before the spans wraps around.
        let distance = index.wrapping_sub(rows.argmax).wrapping_sub(columns.argmax);
        // SAFETY: the quotient is no larger than the distance. Unlike a division or a cast, this vectorises.
        let row = unsafe { ((f64::from(distance) + 0.5) * per_pitch).to_int_unchecked::<i32>() };
        let column = distance.wrapping_sub(row.wrapping_mul(self.pitch));
        let is_inside = (distance >= 0) & (row < rows.length) & (column < columns.length);
        let first_of_row = rows.start.wrapping_add(row).wrapping_mul(self.width as i32);
        select_unpredictable(is_inside, first_of_row.wrapping_add(columns.start).wrapping_add(column), -1)
    }

    /// Clears some rows of as many neighbouring channels of dx, or of one plane.
    ///
    /// # Safety
    /// Those elements must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn clear(&self, dx: *mut f32, rows: Range<usize>, channels: usize) {
        let pixel_stride = self.tensors.strides[0][4];
        let pixels = rows.start * self.width..rows.end * self.width;
        // SAFETY: the caller's promise.
        unsafe {
            if pixel_stride == channels {
                dx.wrapping_add(pixels.start * channels).write_bytes(0, pixels.len() * channels);
            } else {
                pixels.for_each(|pixel| dx.add(pixel * pixel_stride).write_bytes(0, channels));
            }
        }
    }

    /// Adds elements of dy to their pixels, unless those are negative. The steps lead from one element to the next.
    ///
    /// # Safety
    /// Those elements of dy must be readable, and those of dx this thread's to write.
    #[inline(always)]
    unsafe fn scatter(&self, pixels: &[i32], (dy, dy_step): (*const f32, usize), (dx, dx_step): (*mut f32, usize)) {
        let pixel_stride = self.tensors.strides[0][4];
        // A gradient for another band goes nowhere, with no branch to mispredict.
        let mut nowhere = 0.0;
        for (at, &pixel) in pixels.iter().enumerate() {
            let to = dx.wrapping_add((pixel as usize).wrapping_mul(pixel_stride).wrapping_add(at * dx_step));
            // SAFETY: the caller's promise.
            unsafe { *select_unpredictable(pixel >= 0, to, &raw mut nowhere) += *dy.add(at * dy_step) };
        }
    }

    /// Adds to each pixel of a window those channels of `dy` whose index names it.
    ///
    /// # Safety
    /// Those channels of the window's pixels must be this thread's to write.
    #[inline(always)]
    unsafe fn add_masked<S: Simd>(
        &self,
        simd: S,
        [rows, columns]: [Span; 2],
        indices: &[i32],
        dy: &[f32],
        dx: *mut f32,
    ) {
        let pixel_stride = self.tensors.strides[0][4];
        let index_bits: &[f32] = cast_slice(indices);
        let zero = simd.splat_f32s(0.0);
        for row in 0..rows.length {
            for column in 0..columns.length {
                let name = simd.splat_u32s((rows.argmax + columns.argmax + row * self.pitch + column) as u32);
                let pixel = (rows.start + row) as usize * self.width + (columns.start + column) as usize;
                // SAFETY: the caller's promise.
                let to = unsafe { slice::from_raw_parts_mut(dx.add(pixel * pixel_stride), dy.len()) };
                for_each_vector!(simd, dy.len(), |at| {
                    let is_named = simd.equal_u32s(simd.transmute_u32s_f32s(at.load(index_bits).lanes), name);
                    let mut term = at.load(dy);
                    term.lanes = simd.select_f32s(is_named, term.lanes, zero);
                    at.add_to(to, term);
                });
            }
        }
    }

    /// Writes a band of one plane of dx, with channels first.
    ///
    /// # Safety
    /// Those elements must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn write_plane(&self, sample: usize, channel: usize, band: Range<usize>, buffer: &mut [i32; RUN]) {
        let Tensors { image, pooled, indices, strides: [x, y, index_strides] } = self.tensors;
        let dx = image.data.cast::<f32>().wrapping_add(offset(x, [sample, channel, 0, 0]));
        let per_pitch = 1.0 / f64::from(self.pitch);
        // SAFETY: the caller's promise, and an index is used only if it lies in the band.
        unsafe {
            self.clear(dx, band.clone(), 1);
            for (row, rows) in self.rows_in(band) {
                for run in blocks(0..self.columns.len(), RUN) {
                    let at = [sample, channel, row, run.start];
                    let pixels = &mut buffer[..run.len()];
                    indices.read(offset(index_strides, at), index_strides[4], pixels);
                    let [starts, lengths, argmaxes] = self.columns.0.each_ref().map(|it| &it[run.start..][..run.len()]);
                    for (at, index) in pixels.iter_mut().enumerate() {
                        let columns = Span { start: starts[at], length: lengths[at], argmax: argmaxes[at] };
                        *index = self.pixel(*index, rows, columns, per_pitch);
                    }
                    self.scatter(pixels, (pooled.data.cast::<f32>().add(offset(y, at)), y[4]), (dx, 0));
                }
            }
        }
    }

    /// Writes a band of some channels of dx, with channels last.
    ///
    /// # Safety
    /// Those elements must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn write_pixels<S: Simd>(
        &self,
        simd: S,
        sample: usize,
        channels: Range<usize>,
        band: Range<usize>,
        buffer: &mut [i32; RUN],
    ) {
        let Tensors { image, pooled, indices, strides: [x, y, index_strides] } = self.tensors;
        let dx = |channel| image.data.cast::<f32>().wrapping_add(offset(x, [sample, channel, 0, 0]));
        let per_pitch = 1.0 / f64::from(self.pitch);
        let mut cleared = band.start;
        // SAFETY: the caller's promise, and an index is used only if it lies in the band.
        unsafe {
            for (row, rows) in self.rows_in(band.clone()) {
                let end = cleared.max((rows.start + rows.length) as usize);
                self.clear(dx(channels.start), cleared..end, channels.len());
                cleared = end;
                for column in 0..self.columns.len() {
                    let columns = self.columns.get(column);
                    for run in blocks(channels.clone(), RUN) {
                        let at = [sample, run.start, row, column];
                        let found = &mut buffer[..run.len()];
                        indices.read(offset(index_strides, at), index_strides[1], found);
                        let dy = pooled.data.cast::<f32>().add(offset(y, at));
                        let masks = (rows.length * columns.length) as usize * run.len().div_ceil(S::F32_LANES);
                        if y[1] == 1 && masks <= MASKS_PER_SCATTER * run.len() {
                            let dy = slice::from_raw_parts(dy, run.len());
                            self.add_masked(simd, [rows, columns], found, dy, dx(run.start));
                        } else {
                            found.iter_mut().for_each(|index| *index = self.pixel(*index, rows, columns, per_pitch));
                            self.scatter(found, (dy, y[1]), (dx(run.start), 1));
                        }
                    }
                }
            }
            self.clear(dx(channels.start), cleared..band.end, channels.len());
        }
    }
}
