//! The three shapes of matrix product, and the sums that they add to.
//!
//! A matrix of tokens is row-major, with rows [`pitch`] apart. A transposed one is a slice of [`Line`]s.

use oxidnn_core::dispatch;
use oxidnn_cpu::gemm::{Block, multiply, panel_width};
use oxidnn_cpu::sums::{LONGEST_CHAIN, add, carry};
use oxidnn_cpu::{Isa, transpose, with_scratch};
use pulp::Simd;

use super::pairs::Pairs;
use super::{Line, PANEL};

/// The floats from one token to the next: an odd number of cache lines, so that a column does not crowd a few of L1's sets.
pub const fn pitch(size: usize) -> usize {
    size.next_multiple_of(16) | 16
}

pub fn lines(floats: &mut [f32]) -> &mut [Line] {
    floats.as_chunks_mut().0
}

/// Transposes the first `rows` rows of `from`, which are `pitch` apart. The rest of each line's last vector is zeroed.
pub fn to_lines(isa: Isa, from: &[f32], pitch: usize, rows: usize, to: &mut [Line]) {
    assert!(rows <= PANEL && to.len() <= pitch && from.len() >= rows * pitch);
    dispatch!(isa, |_simd| {
        if !rows.is_multiple_of(16) {
            to.iter_mut().for_each(|line| line[rows / 16 * 16..][..16].fill(0.0));
        }
        // SAFETY: both blocks are within their slices, as was just checked.
        unsafe { transpose(isa, (from.as_ptr(), pitch), (to.as_mut_ptr().cast(), PANEL), rows, to.len()) }
    })
}

/// The reverse of [`to_lines`], into a matrix of tokens.
pub fn from_lines(isa: Isa, from: &[Line], rows: usize, to: &mut [f32]) {
    let pitch = pitch(from.len());
    assert!(rows <= PANEL && to.len() >= rows * pitch);
    // SAFETY: both blocks are within their slices, as was just checked.
    dispatch!(isa, |_simd| unsafe {
        transpose(isa, (from.as_ptr().cast(), PANEL), (to.as_mut_ptr(), pitch), from.len(), rows)
    })
}

/// `to[key][row]` becomes the dot product of token `key` of `keys` with that row of `panel`, for the first `rows` rows.
pub fn dot_products(isa: Isa, keys: &[f32], panel: &[Line], rows: usize, to: &mut [Line]) {
    let size = panel.len();
    assert!(rows <= PANEL && keys.len() >= to.len() * pitch(size));
    let block = Block {
        a: keys.as_ptr(),
        a_row: pitch(size),
        a_step: 1,
        b: panel.as_ptr().cast(),
        b_panel: panel_width(isa),
        b_step: PANEL,
        c: to.as_mut_ptr().cast(),
        c_row: PANEL,
        m: to.len(),
        n: rows,
        k: size,
        accumulate: false,
        ..Block::EMPTY
    };
    // SAFETY: the block is within the slices, as was just checked, and a line is whole vectors.
    unsafe { multiply(isa, &block) }
}

/// A weight for each key and row of a tile.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub isa: Isa,
    pub lines: &'a [Line],
    pub rows: usize,
    /// Minus infinity where a position is hidden, if any may be. The weight is zero there.
    pub terms: Option<&'a [Line]>,
    /// What multiplies them over the keys, unless that is done in f32.
    pub pairs: Option<Pairs>,
}

impl Weights<'_> {
    /// `sums[element][row] += weight[key][row] * keys[key][element]`, over the keys.
    pub fn add_over_keys(&self, keys: &[f32], sums: &mut [Line]) {
        let size = sums.len();
        let keys = &keys[..self.lines.len() * pitch(size)];
        let block = Block {
            a_row: 1,
            a_step: pitch(size),
            b: self.lines.as_ptr().cast(),
            b_panel: panel_width(self.isa),
            b_step: PANEL,
            c_row: PANEL,
            m: size,
            n: self.rows.min(PANEL),
            k: self.lines.len(),
            accumulate: true,
            ..Block::EMPTY
        };
        let product = |keys: &[f32]| match self.pairs {
            Some(pairs) => pairs.add_over_keys(keys, self.lines, self.rows, sums),
            // SAFETY: the block is within the slices, and `with_finite` passes one that is as long as `keys`.
            None => unsafe { multiply(self.isa, &Block { a: keys.as_ptr(), c: sums.as_mut_ptr().cast(), ..block }) },
        };
        let Some(terms) = self.with_finite(keys, size, product) else { return };
        for (key, element, value) in non_finite(keys, size) {
            for row in (0..self.rows).filter(|&row| terms[key][row] != f32::NEG_INFINITY) {
                sums[element][row] += self.lines[key][row] * value;
            }
        }
    }

    /// `sums[key][element] += weight[key][row] * rows[row][element]`, over the rows.
    pub fn add_over_rows(&self, rows: &[f32], size: usize, sums: &mut [f32]) {
        let rows = &rows[..self.rows * pitch(size)];
        let sums = &mut sums[..self.lines.len() * pitch(size)];
        let block = Block {
            a: self.lines.as_ptr().cast(),
            a_row: PANEL,
            a_step: 1,
            b_panel: panel_width(self.isa),
            b_step: pitch(size),
            c: sums.as_mut_ptr(),
            c_row: pitch(size),
            m: self.lines.len(),
            n: size,
            k: self.rows.min(PANEL),
            accumulate: true,
            ..Block::EMPTY
        };
        // SAFETY: as above, and a pitch is whole vectors.
        let product = |rows: &[f32]| unsafe { multiply(self.isa, &Block { b: rows.as_ptr(), ..block }) };
        let Some(terms) = self.with_finite(rows, size, product) else { return };
        for (row, element, value) in non_finite(rows, size) {
            for key in (0..self.lines.len()).filter(|&key| terms[key][row] != f32::NEG_INFINITY) {
                sums[key * pitch(size) + element] += self.lines[key][row] * value;
            }
        }
    }

    /// Calls `product` with the tokens. A hidden position's zero would make NaN of an element that is not finite, so such
    /// elements are passed as zeros, and the terms are returned for the caller to add them where they are visible.
    fn with_finite(&self, tokens: &[f32], size: usize, product: impl FnOnce(&[f32])) -> Option<&[Line]> {
        let Some(terms) = self.terms.filter(|_| !are_finite(self.isa, tokens, size)) else {
            product(tokens);
            return None;
        };
        with_scratch([tokens.len()], |[finite]| {
            for (to, &from) in finite.iter_mut().zip(tokens) {
                *to = if from.is_finite() { from } else { 0.0 };
            }
            product(finite);
        });
        Some(terms)
    }
}

fn are_finite(isa: Isa, tokens: &[f32], size: usize) -> bool {
    dispatch!(isa, |_simd| {
        let mut largest = [0; 16];
        for token in tokens.chunks_exact(pitch(size)) {
            for vector in &token.as_chunks::<16>().0[..size.div_ceil(16)] {
                for (largest, value) in largest.iter_mut().zip(vector) {
                    *largest = value.abs().to_bits().max(*largest);
                }
            }
        }
        largest.iter().fold(true, |all, &bits| all & (bits < f32::INFINITY.to_bits()))
    })
}

/// The token, the place in it and the value of each element that is not finite.
fn non_finite(tokens: &[f32], size: usize) -> impl Iterator<Item = (usize, usize, f32)> {
    let elements = tokens.iter().enumerate().map(move |(at, &value)| (at / pitch(size), at % pitch(size), value));
    elements.filter(move |&(_, element, value)| element < size && !value.is_finite())
}

/// Sums of any number of terms. Their totals are not touched until a chain gets long.
pub struct Sums<'a> {
    /// What terms are added to.
    pub chains: &'a mut [f32],
    totals: &'a mut [f32],
    terms: usize,
    has_totals: bool,
}

impl<'a> Sums<'a> {
    /// Zeros, as many as half of `memory`.
    pub fn new(memory: &'a mut [f32]) -> Self {
        let (chains, totals) = memory.split_at_mut(memory.len() / 2);
        chains.fill(0.0);
        Self { chains, totals, terms: 0, has_totals: false }
    }

    /// Notes that each chain has got up to `terms` more terms.
    pub fn count(&mut self, terms: usize) {
        self.terms += terms;
        if self.terms < LONGEST_CHAIN {
            return;
        }
        if !self.has_totals {
            self.totals.fill(0.0);
        }
        carry(self.totals, self.chains);
        self.terms = 0;
        self.has_totals = true;
    }

    /// Multiplies the sums, which are lines, by a factor for each row.
    pub fn rescale(&mut self, isa: Isa, factors: &Line, rows: usize) {
        scale_lines(isa, lines(self.chains), factors, rows);
        if self.has_totals {
            scale_lines(isa, lines(self.totals), factors, rows);
        }
    }

    /// The results.
    pub fn finish(self) -> &'a mut [f32] {
        if self.has_totals {
            add(self.chains, self.totals);
        }
        self.chains
    }
}

/// Multiplies the first `rows` values of each line, and the rest of their last vector, by their factors.
pub fn scale_lines(isa: Isa, lines: &mut [Line], factors: &Line, rows: usize) {
    #[inline(always)]
    fn scale<S: Simd>(simd: S, lines: &mut [Line], factors: &Line, rows: usize) {
        for (index, &factor) in S::as_simd_f32s(factors).0[..rows.div_ceil(S::F32_LANES)].iter().enumerate() {
            for line in lines.iter_mut() {
                let vector = &mut S::as_mut_simd_f32s(line).0[index];
                *vector = simd.mul_f32s(*vector, factor);
            }
        }
    }
    dispatch!(isa, |simd| scale(simd, lines, factors, rows))
}
