//! All that reads or writes a tensor.

use std::ops::Range;

use oxidnn_core::dispatch;
use oxidnn_core::tensor::DType;
use oxidnn_cpu::{Floats, Isa};
use oxidnn_ops::status;

use super::products::pitch;
use crate::attention::arguments::{Arguments, Strided};
use crate::attention::window::Band;

/// Consecutive tokens of a unit.
#[derive(Clone)]
pub enum Tokens {
    Rows(Range<usize>),
    Keys(Range<usize>),
}

impl Tokens {
    fn range(&self) -> Range<usize> {
        let (Self::Rows(range) | Self::Keys(range)) = self;
        range.clone()
    }
}

/// One sample's head of k and v, with heads of q that attend to it. Row r is query r / heads of head r % heads.
///
/// Having one proves that the tensors are valid. Each method checks its tokens against their shapes.
pub struct Unit<'a> {
    pub arguments: &'a Arguments,
    pub isa: Isa,
    pub band: Band,
    /// What the dot products of q and k are multiplied by, and what y is besides its normalisation.
    pub scale: f32,
    pub result_scale: f32,
    /// The type of q, k and v, and that of the results.
    pub input_dtype: DType,
    dtype: DType,
    sample: usize,
    key_head: usize,
    heads: Range<usize>,
}

impl Strided {
    /// Its elements, which have the type `dtype` or else fp32.
    pub(super) fn floats(&self, dtype: DType) -> Floats {
        Floats { data: self.data, dtype: if self.element_bytes == 4 { DType::F32 } else { dtype } }
    }
}

impl<'a> Unit<'a> {
    /// Reads the sample's lengths. One that is out of range is reported, and the nearest valid one is used.
    ///
    /// # Safety
    /// The arguments must be those of a run on the CPU, with the sample and the heads within their shapes. No other thread
    /// may use the tokens that are written through the result.
    pub unsafe fn new(
        arguments: &'a Arguments,
        isa: Isa,
        [input_dtype, dtype]: [DType; 2],
        sample: usize,
        key_head: usize,
        heads: Range<usize>,
    ) -> Self {
        let sizes = &arguments.sizes;
        let length = |lengths: &Strided, most: usize| {
            let offset = lengths.offset(sample, 0, 0);
            // SAFETY: the caller's promise; a problem with lengths has a status.
            unsafe {
                let given = match lengths.element_bytes {
                    0 => return most,
                    4 => i64::from(*lengths.data.cast::<i32>().add(offset)),
                    _ => *lengths.data.cast::<i64>().add(offset),
                };
                let valid = given.clamp(0, most as i64);
                if valid != given && sizes.heads * sizes.queries > 0 {
                    status::report(arguments.status, status::BAD_LENGTH);
                }
                valid as usize
            }
        };
        let queries = length(&arguments.query_lengths, sizes.queries);
        let band = arguments.window.band(queries, length(&arguments.key_lengths, sizes.keys));
        let [q_scale, k_scale, v_scale] = arguments.scales.map(|it| match it.is_present() {
            // SAFETY: the caller's promise; a scale is broadcast to the samples and the heads of k.
            true => unsafe { *it.data.cast::<f32>().add(it.offset(sample, key_head, 0)) },
            false => 1.0,
        });
        let scale = arguments.scale * (q_scale * k_scale);
        let result_scale = arguments.rate.scale * v_scale;
        Self { arguments, isa, band, scale, result_scale, input_dtype, dtype, sample, key_head, heads }
    }

    /// The rows that are within the sample's length.
    pub fn rows(&self) -> Range<usize> {
        0..self.band.queries * self.heads.len()
    }

    /// The head and the token of each of `tokens`.
    #[inline(always)]
    fn places(&self, tokens: &Tokens) -> impl Iterator<Item = (usize, usize)> + use<> {
        let sizes = &self.arguments.sizes;
        let (heads, length) = match tokens {
            Tokens::Rows(_) => (self.heads.clone(), sizes.queries),
            Tokens::Keys(_) => (self.key_head..self.key_head + 1, sizes.keys),
        };
        let range = tokens.range();
        assert!(range.end <= length * heads.len());
        let count = heads.len().max(1);
        let mut next = (heads.start + range.start % count, range.start / count);
        range.map(move |_| {
            let (head, token) = next;
            next = if head + 1 < heads.end { (head + 1, token) } else { (heads.start, token + 1) };
            (head, token)
        })
    }

    /// The keys that each of `rows` has in its window.
    #[inline(always)]
    pub fn windows(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.places(&Tokens::Rows(rows)).map(|(_, query)| self.band.keys_of(query))
    }

    /// The keys that are in the window of any of `rows`, and those that are in the window of all.
    pub fn keys_of(&self, rows: &Range<usize>) -> [Range<usize>; 2] {
        if rows.is_empty() {
            return [0..0, 0..0];
        }
        let [first, last] = [rows.start, rows.end - 1].map(|row| self.band.keys_of(row / self.heads.len()));
        [first.start..last.end, last.start..first.end]
    }

    /// Reads tokens of `size` elements into a row-major matrix, whose rows are padded with zeros to whole vectors.
    pub fn read(&self, tensor: &Strided, tokens: Tokens, size: usize, to: &mut [f32]) {
        let from = tensor.floats(self.input_dtype);
        dispatch!(self.isa, |_simd| {
            for ((head, token), row) in self.places(&tokens).zip(to.chunks_exact_mut(pitch(size))) {
                if !size.is_multiple_of(16) {
                    row[size / 16 * 16..][..16].fill(0.0);
                }
                // SAFETY: a token of the tensor, which has this size.
                unsafe { from.read(tensor.offset(self.sample, head, token), tensor.strides[3], &mut row[..size]) };
            }
        })
    }

    /// Writes tokens of `size` elements from rows that are `pitch` apart. With a pitch of zero, all get the same row.
    pub fn write(&self, tensor: &Strided, tokens: Tokens, size: usize, from: &[f32], pitch: usize) {
        let to = tensor.floats(self.dtype);
        dispatch!(self.isa, |_simd| {
            for (index, (head, token)) in self.places(&tokens).enumerate() {
                let row = &from[index * pitch..][..size];
                // SAFETY: a token of the tensor, which has this size, and which is this thread's to write.
                unsafe { to.write(tensor.offset(self.sample, head, token), tensor.strides[3], row) };
            }
        })
    }

    /// Reads the log-sum-exp of each of `rows`.
    pub fn read_lse(&self, rows: Range<usize>, to: &mut [f32]) {
        let lse = &self.arguments.lse;
        for ((head, query), value) in self.places(&Tokens::Rows(rows)).zip(to) {
            // SAFETY: an element of the tensor.
            *value = unsafe { *lse.data.cast::<f32>().add(lse.offset(self.sample, head, query)) };
        }
    }

    /// Whether all rows have the same mask and the same bias.
    pub fn rows_share_terms(&self) -> bool {
        let is_shared = |it: &Strided| it.strides[2] == 0 && (it.strides[1] == 0 || self.heads.len() == 1);
        is_shared(&self.arguments.mask) && is_shared(&self.arguments.bias)
    }

    /// Reads what is added to the scores of `rows` for `keys`, into rows that are `pitch` apart. It is the bias, or minus
    /// infinity where the mask is zero.
    pub fn read_terms(&self, rows: Range<usize>, keys: Range<usize>, to: &mut [f32], pitch: usize) {
        let Arguments { mask, bias, sizes, .. } = self.arguments;
        assert!(keys.end <= sizes.keys);
        dispatch!(self.isa, |_simd| {
            for ((head, query), row) in self.places(&Tokens::Rows(rows)).zip(to.chunks_exact_mut(pitch)) {
                let row = &mut row[..keys.len()];
                let offset = |it: &Strided| it.offset(self.sample, head, query) + keys.start * it.strides[3];
                if bias.is_present() {
                    // SAFETY: positions of the score matrix, to which the bias is broadcast.
                    unsafe { bias.floats(self.dtype).read(offset(bias), bias.strides[3], row) };
                } else {
                    row.fill(0.0);
                }
                if mask.is_present() {
                    let first = mask.data.cast::<u8>().wrapping_add(offset(mask));
                    for (index, term) in row.iter_mut().enumerate() {
                        // SAFETY: likewise for the mask.
                        let is_visible = unsafe { *first.add(index * mask.strides[3]) } != 0;
                        *term = oxidnn_cpu::math::select(is_visible, *term, f32::NEG_INFINITY);
                    }
                }
            }
        })
    }

    /// Writes 1 for each weight of `rows` and `keys` that dropout keeps, and else 0, into rows that are `pitch` apart.
    pub fn draw(&self, rows: Range<usize>, keys: Range<usize>, to: &mut [f32], pitch: usize) {
        let Arguments { counter, rate, sizes, .. } = self.arguments;
        let mut philox = self.arguments.philox;
        if counter.is_present() {
            // SAFETY: the tensor's two elements.
            let [seed, offset] = [0, counter.strides[0]].map(|at| unsafe { *counter.data.cast::<u64>().add(at) });
            philox.seed = philox.seed.wrapping_add(seed);
            philox.offset = philox.offset.wrapping_add(offset);
        }
        dispatch!(self.isa, |_simd| {
            for ((head, query), row) in self.places(&Tokens::Rows(rows)).zip(to.chunks_exact_mut(pitch)) {
                let first = sizes.first_draw(self.sample, head, query).wrapping_add(keys.start as u64);
                philox.mask(*rate, first, 1, &mut row[..keys.len()]);
            }
        })
    }
}
