//! Blocks of each tensor as f32: in place where they already are, and else through a buffer.

use std::ops::Range;
use std::slice;

use oxidnn_core::device::Address;
use oxidnn_core::tensor::{DType, TensorDesc, Walk};
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::{Floats, Isa};

use crate::engines::rows::Rows;

/// The most elements in a block. The buffers of a pass then share the first cache level.
pub const BLOCK: usize = 1024;

pub static ZEROS: [f32; BLOCK] = [0.0; BLOCK];
pub static ONES: [f32; BLOCK] = [1.0; BLOCK];

/// A tensor as a matrix in the order of memory, of which a block is a part of one row.
#[derive(Clone, Copy)]
pub struct Matrix {
    dtype: DType,
    rows: Walk,
    columns: Walk,
    /// Whether the columns are all evenly spaced.
    is_even: bool,
    /// Whether blocks of one length in one row are all the same.
    is_periodic: bool,
}

impl Matrix {
    /// Each side's axes are given slowest first.
    pub fn new(desc: &TensorDesc, rows: &[usize], columns: &[usize]) -> Self {
        let count = columns.iter().map(|&axis| desc.shape()[axis]).product();
        let rows = Walk::in_order(desc, rows);
        let columns = Walk::in_order(desc, columns);
        let is_even = count > 0 && columns.runs(0..count).nth(1).is_none();
        Self { dtype: desc.dtype(), rows, columns, is_even, is_periodic: false }
    }

    /// The tensor in a slot, with the reduced axes as its columns.
    pub fn of_rows(rows: &Rows, slot: usize) -> Option<Self> {
        rows.desc(slot).map(|desc| Self::new(desc, &rows.order(false), &rows.order(true)))
    }

    /// The whole of a vector, as f32.
    ///
    /// # Safety
    /// `data` must be the tensor that `desc` describes.
    pub unsafe fn read_vector(isa: Isa, desc: &TensorDesc, data: Address) -> Result<Vec<f32>> {
        let mut values = memory::zeroed(desc.len())?;
        // SAFETY: the caller's promise.
        unsafe { Self::new(desc, &[], &[0]).read(isa, data, 0, 0..desc.len(), &mut values) };
        Ok(values)
    }

    /// A summary, as one row.
    pub fn of_summary(rows: &Rows, slot: usize) -> Option<Self> {
        rows.desc(slot).map(|desc| Self::new(desc, &[], &rows.order(false)))
    }

    /// The start of a row of a tensor of f32.
    #[inline(always)]
    pub fn first(&self, data: Address, row: usize) -> *mut f32 {
        data.cast::<f32>().wrapping_add(self.rows.offset(row))
    }

    pub fn periodic_if(self, is_periodic: bool) -> Self {
        Self { is_periodic, ..self }
    }

    /// A block's first offset, and whether the rest follow it evenly.
    #[inline(always)]
    fn locate(&self, row: usize, columns: &Range<usize>) -> (usize, bool) {
        if self.is_even {
            return (self.rows.offset(row) + columns.start * self.columns.run_stride(), true);
        }
        let (first, length) = self.columns.runs(columns.clone()).next().unwrap_or_default();
        (self.rows.offset(row) + first, length == columns.len())
    }

    #[inline(always)]
    fn is_plain(&self) -> bool {
        self.dtype == DType::F32 && self.columns.run_stride() == 1
    }

    /// A block to write in place, if it is neighbouring f32.
    ///
    /// # Safety
    /// `data` must be this tensor, and the block inside it and in no other use while the result lives.
    #[inline(always)]
    pub unsafe fn in_place<'a>(&self, data: Address, row: usize, columns: &Range<usize>) -> Option<&'a mut [f32]> {
        let (first, even) = self.locate(row, columns);
        // SAFETY: the caller's promise.
        (even && self.is_plain())
            .then(|| unsafe { slice::from_raw_parts_mut(data.cast::<f32>().add(first), columns.len()) })
    }

    /// A row that is as long as `buffer`: in place if it can be, and else in the buffer.
    ///
    /// # Safety
    /// `data` must be this tensor, and stay unchanged while the result lives.
    pub unsafe fn row<'a>(&self, isa: Isa, data: Address, row: usize, buffer: &'a mut [f32]) -> &'a [f32] {
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_even && self.is_plain() {
                return slice::from_raw_parts(self.first(data, row), buffer.len());
            }
            self.read(isa, data, row, 0..buffer.len(), buffer);
        }
        buffer
    }

    /// # Safety
    /// `data` must be this tensor, and the block inside it.
    pub unsafe fn read(&self, isa: Isa, data: Address, row: usize, columns: Range<usize>, mut to: &mut [f32]) {
        let from = Floats { data, dtype: self.dtype };
        let start = self.rows.offset(row);
        let stride = self.columns.run_stride();
        dispatch!(isa, |_simd| for (first, length) in self.columns.runs(columns) {
            let Some(run) = to.split_off_mut(..length) else { break };
            // SAFETY: the caller's promise.
            unsafe { from.read(start + first, stride, &mut run[..if stride == 0 { 1 } else { length }]) };
            if stride == 0 {
                let value = run[0];
                run.fill(value);
            }
        });
    }

    /// # Safety
    /// `data` must be this tensor, and the block inside it and in no other use.
    pub unsafe fn write(&self, isa: Isa, data: Address, row: usize, columns: Range<usize>, mut from: &[f32]) {
        let to = Floats { data, dtype: self.dtype };
        let start = self.rows.offset(row);
        dispatch!(isa, |_simd| for (first, length) in self.columns.runs(columns) {
            let Some(run) = from.split_off(..length) else { break };
            // SAFETY: the caller's promise.
            unsafe { to.write(start + first, self.columns.run_stride(), run) };
        });
    }
}

/// Reads blocks of an input for one thread. It skips the conversion when a block repeats the last, as weights do.
pub struct Reader<'a> {
    matrix: &'a Matrix,
    data: Address,
    buffer: &'a mut [f32],
    /// The first offset, the length and, unless that says it all, the first column of what the buffer holds.
    held: (usize, usize, Option<usize>),
}

impl<'a> Reader<'a> {
    pub fn new(matrix: &'a Matrix, data: Address, buffer: &'a mut [f32]) -> Self {
        Self { matrix, data, buffer, held: (0, 0, None) }
    }

    /// # Safety
    /// The address must be this tensor, and the block inside it.
    #[inline(always)]
    pub unsafe fn block(&mut self, isa: Isa, row: usize, columns: &Range<usize>) -> &[f32] {
        let (first, even) = self.matrix.locate(row, columns);
        if even && self.matrix.is_plain() {
            // SAFETY: the caller's promise.
            return unsafe { slice::from_raw_parts(self.data.cast::<f32>().add(first), columns.len()) };
        }
        let wanted = (first, columns.len(), (!even && !self.matrix.is_periodic).then_some(columns.start));
        if std::mem::replace(&mut self.held, wanted) != wanted {
            // SAFETY: the caller's promise.
            unsafe { self.matrix.read(isa, self.data, row, columns.clone(), self.buffer) };
        }
        &self.buffer[..columns.len()]
    }
}

/// Writes blocks of an output for one thread.
pub struct Writer<'a> {
    matrix: &'a Matrix,
    data: Address,
    buffer: &'a mut [f32],
    /// The row and the columns that the buffer stands for.
    buffered: Option<(usize, Range<usize>)>,
}

impl<'a> Writer<'a> {
    pub fn new(matrix: &'a Matrix, data: Address, buffer: &'a mut [f32]) -> Self {
        Self { matrix, data, buffer, buffered: None }
    }

    /// Memory for the caller to fill with a block, before it calls [`flush`](Self::flush).
    ///
    /// # Safety
    /// The address must be this tensor, and the block inside it and in no other use until it is flushed.
    #[inline(always)]
    pub unsafe fn block(&mut self, row: usize, columns: &Range<usize>) -> &mut [f32] {
        // SAFETY: the caller's promise.
        if let Some(block) = unsafe { self.matrix.in_place(self.data, row, columns) } {
            return block;
        }
        self.buffered = Some((row, columns.clone()));
        &mut self.buffer[..columns.len()]
    }

    #[inline(always)]
    pub fn flush(&mut self, isa: Isa) {
        if let Some((row, columns)) = self.buffered.take() {
            // SAFETY: `block`'s caller vouched for these elements.
            unsafe { self.matrix.write(isa, self.data, row, columns, self.buffer) };
        }
    }
}
