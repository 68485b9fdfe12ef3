//! Maxima with channels first, one axis after the other, for windows of any size and spacing.
//!
//! Task     Some rows of y, a block of columns at a time.
//! Step     Vectors take the maxima down a window's rows into a *line*. Each output is then the largest of a run of the line.
//! Traffic  x is read in place, each row once for each row of y whose windows hold it. The line stays in L1.

use std::ops::Range;
use std::slice;

use bytemuck::cast_slice_mut;
use oxidnn_core::plan::Call;
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::vector::Vector;
use oxidnn_cpu::{CpuInfo, for_each_vector, items_per_task, try_with_scratch};
use pulp::Simd;

use super::{At, Run, Span, offset};
use crate::pool::Pooling;
use crate::pool::cpu::{Tensors, blocks, update_maxima};

/// About the elements of a line.
const LINE: usize = 1024;
/// A vector of the line stays in registers through this many rows. With one, the compiler would update it by a masked
/// store, which AMD's CPUs run slowly in AVX2.
const ROWS_TOGETHER: usize = 8;
/// A line holds at least one window.
pub const WIDEST_WINDOW: usize = 1 << 16;

/// About the cycles of the whole pass.
pub fn cycles(pooling: &Pooling, cpu: &CpuInfo) -> f64 {
    let [_, height, width] = &pooling.axes;
    let down = width.input.div_ceil(cpu.isa.lanes()) as f64 * (4.0 + 1.2 * height.window.size as f64);
    let across = width.output as f64 * (10.0 + 0.8 * width.window.size as f64);
    (pooling.y.len() / width.output) as f64 * (down + across + 80.0)
}

/// # Safety
/// The run must hold the pooling's tensors, and all of its windows must meet the input.
pub(super) unsafe fn run(run: &Run, pooling: &Pooling, cpu: &CpuInfo, call: &Call) -> Result<()> {
    let [_, height, width] = &pooling.axes;
    let channels = pooling.x.shape()[1];
    let block = (LINE * width.output / width.input).clamp(1, width.output);
    let across = width.output.div_ceil(block);
    let longest = blocks(0..width.output, block).map(|columns| run.line_of(&columns).len()).max().unwrap_or(0);
    let count = pooling.y.len() / width.output * across;
    let per_task = items_per_task(cpu, count, longest * height.window.size.min(height.input));
    call.pool().try_for_each_range(count, per_task, |items| {
        try_with_scratch([longest, longest, 2 * longest, block], |[maxima, places, keys, names]| {
            let (keys, names) = (cast_slice_mut(keys), cast_slice_mut(names));
            dispatch!(cpu.isa, |simd| for item in items {
                let row = item / across;
                let plane = row / height.output;
                let first = item % across * block;
                let at = [plane / channels, plane % channels, row % height.output, first];
                let columns = first..width.output.min(first + block);
                let line = run.line_of(&columns);
                // SAFETY: the caller's promise, and each item has outputs of its own.
                unsafe {
                    run.take_rows(simd, at, &line, maxima, places);
                    for (column, key) in keys[..line.len()].iter_mut().enumerate() {
                        *key = Key::of(maxima[column], places[column].to_bits() + column as u32).0;
                    }
                    run.take_columns(at, &line, (maxima, keys), &mut names[..columns.len()]);
                }
            })
        })
    })
}

/// Orders elements as [`update_maxima`] does: the first of equal maxima wins, and the last NaN.
///
/// A *place* counts elements through the rows of a line's windows.
#[derive(Clone, Copy)]
struct Key(u64);

impl Key {
    const SIGN: u32 = 1 << 31;

    #[inline(always)]
    fn of(value: f32, place: u32) -> Self {
        // The addition makes both zeros equal.
        let bits = (value + 0.0).to_bits();
        let rank = if bits & Self::SIGN == 0 { bits | Self::SIGN } else { !bits };
        let (rank, tie) = if value.is_nan() { (u32::MAX, place) } else { (rank, !place) };
        Self(u64::from(rank) << 32 | u64::from(tie))
    }

    #[inline(always)]
    fn place(self) -> u32 {
        let tie = self.0 as u32;
        if tie & Self::SIGN == 0 { tie } else { !tie }
    }
}

impl Run {
    /// The columns of x that some columns of y read.
    #[inline(always)]
    fn line_of(&self, columns: &Range<usize>) -> Range<usize> {
        let last = self.columns.get(columns.end - 1);
        self.columns.get(columns.start).start as usize..(last.start + last.length) as usize
    }

    /// Finds the maximum of each column of a line, and the bits of the place where its row starts.
    ///
    /// # Safety
    /// The row of y must exist.
    #[inline(always)]
    unsafe fn take_rows<S: Simd>(&self, simd: S, at: At, line: &Range<usize>, maxima: &mut [f32], places: &mut [f32]) {
        let [sample, channel, row, _] = at;
        let Tensors { image, strides: [x, ..], .. } = self.tensors;
        let rows = self.rows.get(row);
        let first =
            image.data.cast::<f32>().wrapping_add(offset(x, [sample, channel, rows.start as usize, line.start]));
        for group in blocks(0..rows.length as usize, ROWS_TOGETHER) {
            for_each_vector!(simd, line.len(), |at| {
                let (mut largest, mut place) = match group.start {
                    0 => (Vector::splat(simd, f32::NEG_INFINITY), Vector::splat(simd, 0.0)),
                    _ => (at.load(maxima), at.load(places)),
                };
                let mut bits = simd.transmute_u32s_f32s(place.lanes);
                for row in group.clone() {
                    // SAFETY: windows lie in x.
                    let values = at.load(unsafe { slice::from_raw_parts(first.add(row * x[3]), line.len()) });
                    update_maxima(simd, &mut largest.lanes, &mut bits, values.lanes, (row * line.len()) as i32);
                }
                place.lanes = simd.transmute_f32s_u32s(bits);
                at.store(maxima, largest);
                at.store(places, place);
            });
        }
    }

    /// Writes as many outputs from `at` on as there are `names`, which is room for their indices.
    ///
    /// # Safety
    /// Those outputs must exist, and be this thread's to write.
    #[inline(always)]
    unsafe fn take_columns(&self, at: At, line: &Range<usize>, (maxima, keys): (&[f32], &[u64]), names: &mut [i32]) {
        let Tensors { pooled, indices, strides: [_, y, index_strides], .. } = self.tensors;
        let [.., row, first] = at;
        let first_name = self.rows.get(row).argmax;
        let to = pooled.data.cast::<f32>().wrapping_add(offset(y, at));
        for (output, name) in names.iter_mut().enumerate() {
            let Span { start, length, argmax } = self.columns.get(first + output);
            let start = start as usize - line.start;
            let place = Key(keys[start..][..length as usize].iter().fold(0, |best, &key| best.max(key))).place();
            let (row, column) = (place / line.len() as u32, (place % line.len() as u32) as usize);
            *name = first_name + argmax + row as i32 * self.pitch + (column - start) as i32;
            // SAFETY: the caller's promise.
            unsafe { *to.add(output * y[4]) = maxima[column] };
        }
        // SAFETY: likewise.
        unsafe { indices.write(offset(index_strides, at), index_strides[4], names) };
    }
}
