//! Reading a tensor's channels as the words of a dot-product instruction.

use std::slice;
use std::sync::atomic::{AtomicBool, Ordering};

use oxidnn_core::device::Address;
use oxidnn_core::dispatch;
use oxidnn_core::plan::Call;
use oxidnn_core::tensor::{DType, TensorDesc, Walk};
use oxidnn_cpu::product::Word;
use oxidnn_cpu::{CpuInfo, Floats, Isa, items_per_task, transpose};

use super::blocks::Matrix;

/// The lines that are built together before they are transposed, and their length.
const PATCH: [usize; 2] = [16, 64];

/// A tensor's bits as f32 elements, if its neighbours make words as they are and it is aligned for that.
pub fn as_words(data: Floats, word: Word) -> Option<Floats> {
    let fits = data.dtype.size() * word.elements() == size_of::<f32>() && data.data.cast::<f32>().is_aligned();
    fits.then_some(Floats { dtype: DType::F32, ..data })
}

impl Matrix {
    /// Writes each row as words, the last of which is filled up with zeros. One of the pitches, those from row to row and
    /// from word to word, must be 1. The word must be one for this type.
    ///
    /// # Safety
    /// The elements must be readable, and those words writable.
    pub unsafe fn read_words(&self, isa: Isa, word: Word, to: *mut f32, pitches: [usize; 2]) {
        let &Self { data, offset, strides: [down, across], rows, columns } = self;
        let elements = word.elements();
        let is_whole = across == 1 && [offset, down, columns].iter().all(|it| it.is_multiple_of(elements));
        let is_narrow = across == 1 && down == columns && columns < 8 * elements;
        let plain = match as_words(data, word).filter(|_| is_whole) {
            _ if word == Word::F32 => Some(*self),
            Some(data) => Some(Self {
                data,
                offset: offset / elements,
                strides: [down / elements, 1],
                rows,
                columns: columns / elements,
            }),
            None => None,
        };
        // SAFETY: the caller's promise.
        unsafe {
            match (plain, word) {
                (Some(plain), _) if pitches[1] == 1 => plain.read(isa, to, pitches[0]),
                (Some(Self { strides: [down, across], rows, columns, data, offset }), _) => {
                    Self { data, offset, strides: [across, down], rows: columns, columns: rows }
                        .read(isa, to, pitches[1]);
                }
                (None, Word::I8Quad) if is_narrow && columns == 3 && pitches == [1, 1] => {
                    dispatch!(isa, |_simd| self.pad_triples::<u8>(to));
                }
                (None, Word::Bf16Pair) if is_narrow && columns == 3 && pitches == [2, 1] => {
                    dispatch!(isa, |_simd| self.pad_triples::<u16>(to));
                }
                (None, Word::Bf16Pair | Word::I8Quad) if is_narrow && pitches[1] == 1 => {
                    self.pad_rows(to, pitches[0]);
                }
                (None, Word::Bf16Pair) => dispatch!(isa, |_simd| self.interleave::<i16, 2>(isa, to, pitches)),
                (None, Word::I16Pair) => dispatch!(isa, |_simd| self.interleave::<i8, 2>(isa, to, pitches)),
                (None, _) => dispatch!(isa, |_simd| self.interleave::<i8, 4>(isa, to, pitches)),
            }
        }
    }

    /// Copies rows that follow each other without gaps, as an image's pixels do, and fills up the last word of each.
    unsafe fn pad_rows(self, to: *mut f32, pitch: usize) {
        let Self { data, offset, rows, columns, .. } = self;
        let bytes = columns * data.dtype.size();
        let first = data.data.cast::<u8>().wrapping_add(offset * data.dtype.size());
        let to = to.cast::<u32>();
        for (word, start) in (0..bytes).step_by(4).enumerate() {
            let kept = (bytes - start).min(4);
            // A whole word is read and then masked, unless it would pass the end of the last row.
            let read_whole = rows.saturating_sub((4 - kept).div_ceil(bytes));
            // SAFETY: only the caller's elements are read, and only its words written.
            unsafe {
                for row in 0..read_whole {
                    let bits = first.add(row * bytes + start).cast::<u32>().read_unaligned();
                    to.add(row * pitch + word).write(bits & u32::MAX >> (32 - 8 * kept));
                }
                for row in read_whole..rows {
                    let bits = (0..kept).map(|byte| u32::from(*first.add(row * bytes + start + byte)) << (8 * byte));
                    to.add(row * pitch + word).write(bits.sum());
                }
            }
        }
    }

    /// The same for the three channels of a colour image, in a loop that vectorises.
    #[inline(always)]
    unsafe fn pad_triples<T: Copy + Default>(self, to: *mut f32) {
        // SAFETY: these are the caller's elements and words, which do not overlap.
        let (from, to) = unsafe {
            let from = self.data.data.cast::<T>().add(self.offset);
            (slice::from_raw_parts(from, 3 * self.rows), slice::from_raw_parts_mut(to.cast::<T>(), 4 * self.rows))
        };
        for (to, from) in to.chunks_exact_mut(4).zip(from.chunks_exact(3)) {
            to[0] = from[0];
            to[1] = from[1];
            to[2] = from[2];
            to[3] = T::default();
        }
    }

    /// Builds words of `N` elements in lines that run the way the tensor does, and transposes those if it must.
    #[inline(always)]
    unsafe fn interleave<T: Copy + Into<i32>, const N: usize>(self, isa: Isa, to: *mut f32, pitches: [usize; 2]) {
        let Self { data, offset, strides: [down, across], rows, columns } = self;
        let first = data.data.cast::<T>().wrapping_add(offset).cast_const();
        let words = columns.div_ceil(N);
        let is_by_rows = across < down && words >= 8;
        let (lines, length, [line_pitch, step_pitch]) =
            if is_by_rows { (rows, words, pitches) } else { (words, rows, [pitches[1], pitches[0]]) };
        let mut patch = [[0.0; PATCH[1]]; PATCH[0]];
        for first_line in (0..lines).step_by(PATCH[0]) {
            for start in (0..length).step_by(PATCH[1]) {
                let height = PATCH[0].min(lines - first_line);
                let width = PATCH[1].min(length - start);
                // SAFETY: each line is a part of the caller's elements, and goes to its place or through the patch.
                unsafe {
                    for (line, spare) in (first_line..first_line + height).zip(&mut patch) {
                        let to = if step_pitch == 1 { to.add(line * line_pitch + start) } else { spare.as_mut_ptr() };
                        let to = slice::from_raw_parts_mut(to.cast::<u32>(), width);
                        if is_by_rows {
                            let from = first.add(line * down + start * N * across);
                            let (whole, ragged) = to.split_at_mut(width.min(columns / N - start));
                            build::<T, N>(whole, from, [N * across, across], N);
                            build::<T, N>(
                                ragged,
                                from.wrapping_add(whole.len() * N * across),
                                [0, across],
                                columns % N,
                            );
                        } else {
                            let from = first.add(start * down + line * N * across);
                            build::<T, N>(to, from, [down, across], N.min(columns - line * N));
                        }
                    }
                    if step_pitch != 1 {
                        let to = (to.add(start * step_pitch + first_line), step_pitch);
                        transpose(isa, (patch.as_ptr().cast(), PATCH[1]), to, height, width);
                    }
                }
            }
        }
    }
}

/// Fills words with `count` elements each. The strides are from word to word, and within one.
///
/// # Safety
/// Those elements must be readable.
#[inline(always)]
unsafe fn build<T: Copy + Into<i32>, const N: usize>(
    to: &mut [u32],
    from: *const T,
    strides: [usize; 2],
    count: usize,
) {
    /// It is called with constants where it can be, and then vectorises.
    #[inline(always)]
    unsafe fn fill<T: Copy + Into<i32>, const N: usize>(
        to: &mut [u32],
        from: *const T,
        strides: [usize; 2],
        count: usize,
    ) {
        let bits = 32 / N;
        for (index, word) in to.iter_mut().enumerate() {
            let mut packed = 0;
            for place in 0..N {
                if place < count {
                    // SAFETY: the caller's promise.
                    let element: i32 = unsafe { *from.add(index * strides[0] + place * strides[1]) }.into();
                    packed |= (element as u32 & ((1 << bits) - 1)) << (place * bits);
                }
            }
            *word = packed;
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match strides {
            _ if count < N => fill::<T, N>(to, from, strides, count),
            [1, within] => fill::<T, N>(to, from, [1, within], N),
            [step, 1] if step == N => fill::<T, N>(to, from, [N, 1], N),
            _ => fill::<T, N>(to, from, strides, N),
        }
    }
}

/// A search of a bf16 tensor for subnormal elements, which threads share.
pub struct SubnormalSearch {
    isa: Isa,
    walk: Walk,
    length: usize,
    data: Address,
    is_found: AtomicBool,
}

impl SubnormalSearch {
    pub fn new(isa: Isa, desc: &TensorDesc, data: Address) -> Self {
        Self { isa, walk: Walk::new(desc), length: desc.len(), data, is_found: AtomicBool::new(false) }
    }

    /// Whether any part that has been searched has one.
    pub fn is_found(&self) -> bool {
        self.is_found.load(Ordering::Relaxed)
    }

    /// Searches the whole tensor on all threads, and says whether it has one.
    ///
    /// # Safety
    /// The tensor must be readable.
    pub unsafe fn all(&self, cpu: &CpuInfo, call: &Call) -> bool {
        // An element is an eighth of the work that one is in most sweeps.
        let parts = self.length.div_ceil(8 * items_per_task(cpu, self.length.div_ceil(8), 1));
        // SAFETY: the caller's promise.
        call.pool().for_each(parts, |part| unsafe { self.part(part, parts) });
        self.is_found()
    }

    /// Searches one of some even parts, which follow each other in memory.
    ///
    /// # Safety
    /// The tensor must be readable.
    pub unsafe fn part(&self, index: usize, parts: usize) {
        /// Less than this for a subnormal number alone: zero wraps around.
        const NORMAL: u16 = 0x7f;
        let rank = |bits: u16| (bits & 0x7fff).wrapping_sub(1);
        let each = self.length.div_ceil(parts).next_multiple_of(32);
        let [start, end] = [index, index + 1].map(|index| self.length.min(index * each));
        let mut least = u16::MAX;
        // SAFETY: runs of a tensor for which the caller vouches.
        dispatch!(self.isa, |_simd| unsafe {
            for (offset, count) in self.walk.runs(start..end) {
                let run = self.data.cast::<u16>().add(offset);
                least = match self.walk.run_stride() {
                    1 => slice::from_raw_parts(run, count).iter().fold(least, |least, &bits| least.min(rank(bits))),
                    stride => (0..count).fold(least, |least, index| least.min(rank(*run.add(index * stride)))),
                };
            }
        });
        if least < NORMAL {
            self.is_found.store(true, Ordering::Relaxed);
        }
    }
}
