//! Reading a block of a tensor into f32 rows, and the tables of offsets that kernels walk.

use std::{ptr, slice};

use oxidnn_core::dispatch;
use oxidnn_core::tensor::DType;
use oxidnn_cpu::element::{Element, is_element};
use oxidnn_cpu::vector::Mask;
use oxidnn_cpu::{Floats, Isa, PrefetchRegion, transpose, with_element};
use pulp::Simd;
use std::ops::Range;

use crate::conv::correlation::View;

/// The rows and columns that are converted together before they are transposed.
const PATCH: [usize; 2] = [64, 16];

/// Elements of a tensor, as a matrix.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub data: Floats,
    pub offset: usize,
    /// The strides from row to row, and from column to column.
    pub strides: [usize; 2],
    pub rows: usize,
    pub columns: usize,
}

impl Matrix {
    /// Writes each row as neighbouring f32 values, with the rows `pitch` apart.
    ///
    /// # Safety
    /// The elements must be readable, and those rows writable.
    pub unsafe fn read(&self, isa: Isa, to: *mut f32, pitch: usize) {
        // SAFETY: the caller's promise.
        dispatch!(isa, |simd| unsafe { self.read_with(simd, isa, to, pitch) });
    }

    #[inline(always)]
    unsafe fn read_with<S: Simd>(self, simd: S, isa: Isa, to: *mut f32, pitch: usize) {
        let Self { data, offset, strides: [down, across], rows, columns } = self;
        let first = (data.dtype == DType::F32).then(|| data.data.cast::<f32>().wrapping_add(offset));
        // SAFETY: each arm moves exactly the caller's elements; a patch holds the part that passes through it.
        unsafe {
            match first {
                Some(from) if across == 1 && down == columns && pitch == columns => {
                    ptr::copy_nonoverlapping(from, to, rows * columns);
                }
                Some(from) if across == 1 => {
                    for row in 0..rows {
                        copy_vectors(simd, from.add(row * down), to.add(row * pitch), columns);
                    }
                }
                Some(from) if down == 1 => transpose(isa, (from, across), (to, pitch), columns, rows),
                _ if down < across && rows >= 7 => {
                    let mut patch = [[0.0; PATCH[0]]; PATCH[1]];
                    for column in (0..columns).step_by(PATCH[1]) {
                        for row in (0..rows).step_by(PATCH[0]) {
                            let height = PATCH[0].min(rows - row);
                            let width = PATCH[1].min(columns - column);
                            for (index, patch_row) in patch[..width].iter_mut().enumerate() {
                                data.read(
                                    offset + row * down + (column + index) * across,
                                    down,
                                    &mut patch_row[..height],
                                );
                            }
                            let to = (to.add(row * pitch + column), pitch);
                            transpose(isa, (patch.as_ptr().cast(), PATCH[0]), to, width, height);
                        }
                    }
                }
                _ if across == 1 && is_element(data.dtype) => with_element!(data.dtype, T => {
                    for row in 0..rows {
                        let from = data.data.cast::<T>().add(offset + row * down);
                        let whole = columns / S::F32_LANES * S::F32_LANES;
                        for at in (0..whole).step_by(S::F32_LANES) {
                            T::load(simd, from.add(at), S::F32_LANES).store(to.add(row * pitch + at));
                        }
                        if whole < columns {
                            let rest = columns - whole;
                            f32::store(T::load(simd, from.add(whole), rest), to.add(row * pitch + whole), rest);
                        }
                    }
                }),
                _ => {
                    for row in 0..rows {
                        data.read(offset + row * down, across, slice::from_raw_parts_mut(to.add(row * pitch), columns));
                    }
                }
            }
        }
    }

    /// About what reading one element costs.
    pub fn cycles(dtype: DType, [down, across]: [usize; 2], columns: usize) -> f64 {
        match dtype {
            DType::F32 if across == 1 && down == columns => 0.15,
            DType::F32 if across == 1 => 0.2 + 4.0 / columns as f64,
            DType::F32 if down == 1 && columns >= 8 => 0.5,
            _ if across == 1 => 0.3 + 10.0 / columns as f64,
            _ => 1.4,
        }
    }
}

/// Copies floats, of which there are often few. The last vector overlaps the one before it, or else is masked.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`.
#[inline(always)]
pub unsafe fn copy_vectors<S: Simd>(simd: S, from: *const f32, to: *mut f32, count: usize) {
    if count < S::F32_LANES {
        let mask = Mask::first(simd, count);
        // SAFETY: the mask has `count` lanes.
        return unsafe { mask.store(to, mask.load(from)) };
    }
    let last = count - S::F32_LANES;
    for at in (0..count.div_ceil(S::F32_LANES)).map(|vector| last.min(vector * S::F32_LANES)) {
        // SAFETY: this vector ends within `count`.
        unsafe { to.add(at).cast::<S::f32s>().write_unaligned(from.add(at).cast::<S::f32s>().read_unaligned()) };
    }
}

/// The memory of some channels, rows and columns of one image, if the channels or the columns are neighbours.
pub fn fetch(
    view: &View,
    data: Floats,
    [image, z]: [usize; 2],
    [channels, rows, columns]: [Range<usize>; 3],
) -> PrefetchRegion {
    let size = view.dtype.size();
    let first =
        data.data.cast::<u8>().wrapping_add(view.offset([image, channels.start, z, rows.start, columns.start]) * size);
    let [_, channel, _, row, column] = view.strides.map(|stride| stride.wrapping_mul(size));
    if channel == size {
        PrefetchRegion::new(first, channels.len() * size, [rows.len(), columns.len()], [row, column])
    } else if column == size {
        PrefetchRegion::new(first, columns.len() * size, [rows.len(), channels.len()], [row, channel])
    } else {
        PrefetchRegion::NOTHING
    }
}

/// The floats of scratch memory that a table needs.
pub fn table_floats(entries: usize) -> usize {
    entries * size_of::<usize>() / size_of::<f32>()
}

/// The table that some scratch memory holds.
pub fn as_table(memory: &[f32]) -> &[usize] {
    pulp::bytemuck::cast_slice(memory)
}

/// Lists the offset of each point of a box, in scratch memory. Negative strides and offsets wrap.
pub fn table(memory: &mut [f32], lengths: [usize; 4], strides: [usize; 4]) -> &[usize] {
    table_from(0, memory, lengths, strides)
}

/// The same for a box whose first point has this offset.
pub fn table_from(first: usize, memory: &mut [f32], lengths: [usize; 4], strides: [usize; 4]) -> &[usize] {
    let entries: &mut [usize] = pulp::bytemuck::cast_slice_mut(&mut memory[..table_floats(lengths.iter().product())]);
    if let Some(entry) = entries.first_mut() {
        *entry = first;
    }
    // Each axis repeats what the axes inside it have listed.
    let mut inner = 1;
    for axis in (0..4).rev().filter(|&axis| lengths[axis] > 1) {
        if inner == 1 {
            for (entry, index) in entries.iter_mut().zip(0..lengths[axis]) {
                *entry = first.wrapping_add(index.wrapping_mul(strides[axis]));
            }
            inner = lengths[axis];
            continue;
        }
        let Some((known, repeats)) = entries.split_at_mut_checked(inner) else { break };
        for (repeat, index) in repeats.chunks_exact_mut(inner).zip(1..lengths[axis]) {
            let shift = index.wrapping_mul(strides[axis]);
            for (entry, known) in repeat.iter_mut().zip(&*known) {
                *entry = known.wrapping_add(shift);
            }
        }
        inner *= lengths[axis];
    }
    entries
}
