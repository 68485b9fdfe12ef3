//! The forward pass's two products on a dot product for bf16, whose words hold two neighbours along the sum.
//!
//! Operands  They come as f32, and are paired for each product. q, k and v stay exact. The weights are
//!           rounded, as on matrix cores.
//! Subnormal The instruction reads such inputs as zeros, so a product that has one takes a slower way to the same sums.

use oxidnn_core::dispatch;
use oxidnn_core::tensor::DType;
use oxidnn_cpu::gemm::{Block, LoopOrder, OffsetTables, multiply_indirect, panel_width};
use oxidnn_cpu::product::{Product, Word};
use oxidnn_cpu::{Isa, with_scratch};
use pulp::bytemuck::cast_slice_mut;

use super::products::{lines, pitch};
use super::{KEYS, Line, PANEL};
use crate::attention::MAX_HEAD_SIZE;

/// With fewer rows, pairing k and v takes longer than it saves.
const FEWEST_ROWS: usize = 17;
/// The words from one row of A to the next. It is fixed, so that the tables can be.
const PITCH: usize = pitch(MAX_HEAD_SIZE);

static NEIGHBOURS: [usize; MAX_HEAD_SIZE] = multiples(1);
static ROWS: [usize; MAX_HEAD_SIZE] = multiples(PITCH);
static LINES: [usize; MAX_HEAD_SIZE] = multiples(PANEL);

const fn multiples(step: usize) -> [usize; MAX_HEAD_SIZE] {
    let mut table = [0; MAX_HEAD_SIZE];
    let mut index = 0;
    while index < MAX_HEAD_SIZE {
        table[index] = index * step;
        index += 1;
    }
    table
}

/// Makes words of f32 values that are exact in bf16, and watches for subnormal ones.
struct Pairing {
    /// The least of the magnitudes' bits, less one so that zero wraps around, in each of some lanes.
    least: [u32; 16],
}

impl Pairing {
    #[inline(always)]
    fn new() -> Self {
        Self { least: [u32::MAX; 16] }
    }

    #[inline(always)]
    fn watch(&mut self, values: &[f32; 16]) {
        for (least, value) in self.least.iter_mut().zip(values) {
            *least = value.abs().to_bits().wrapping_sub(1).min(*least);
        }
    }

    #[inline(always)]
    fn words(&mut self, low: &[f32; 16], high: &[f32; 16], to: &mut [f32; 16]) {
        self.watch(low);
        self.watch(high);
        for lane in 0..16 {
            to[lane] = f32::from_bits(low[lane].to_bits() >> 16 | high[lane].to_bits());
        }
    }

    #[inline(always)]
    fn has_subnormals(&self) -> bool {
        self.least.iter().fold(u32::MAX, |least, &rank| least.min(rank)) < f32::MIN_POSITIVE.to_bits() - 1
    }
}

/// The products of one panel.
#[derive(Clone, Copy)]
pub struct Pairs {
    isa: Isa,
    product: Product,
    has_subnormal_queries: bool,
}

impl Pairs {
    /// Replaces the first half of a panel's transposed queries by words, unless the products are better done in f32.
    pub fn new(isa: Isa, dtype: DType, rows: usize, queries: &mut [Line]) -> Option<Self> {
        if dtype != DType::BF16 || rows < FEWEST_ROWS {
            return None;
        }
        let product = Product::all(isa, dtype).into_iter().find(|it| it.word() == Word::Bf16Pair)?;
        let has_subnormal_queries = dispatch!(isa, |_simd| {
            let mut pairing = Pairing::new();
            for word in 0..queries.len().div_ceil(2) {
                let low = queries[2 * word];
                let high = queries.get(2 * word + 1).copied().unwrap_or([0.0; PANEL]);
                for (vector, to) in queries[word].as_chunks_mut().0[..rows.div_ceil(16)].iter_mut().enumerate() {
                    pairing.words(&low.as_chunks().0[vector], &high.as_chunks().0[vector], to);
                }
            }
            pairing.has_subnormals()
        });
        Some(Self { isa, product, has_subnormal_queries })
    }

    /// As [`dot_products`](super::products::dot_products), with the panel that [`new`](Self::new) has paired.
    pub fn dot_products(&self, keys: &[f32], panel: &[Line], rows: usize, to: &mut [Line]) {
        let size = panel.len();
        assert!(rows <= PANEL && to.len() <= KEYS && keys.len() >= to.len() * pitch(size));
        with_scratch([to.len() * PITCH], |[words]| {
            let has_subnormals = dispatch!(self.isa, |_simd| {
                let mut pairing = Pairing::new();
                for (key, words) in keys.chunks_exact(pitch(size)).zip(words.chunks_exact_mut(PITCH)) {
                    let halves: &mut [u16] = cast_slice_mut(words);
                    for (values, to) in
                        key.as_chunks().0[..size.div_ceil(16)].iter().zip(halves.as_chunks_mut::<16>().0)
                    {
                        pairing.watch(values);
                        for (to, value) in to.iter_mut().zip(values) {
                            *to = (value.to_bits() >> 16) as u16;
                        }
                    }
                }
                pairing.has_subnormals()
            });
            let tables = OffsetTables { a_rows: &ROWS, a_steps: &NEIGHBOURS, c_rows: &LINES, ..Default::default() };
            let block = Block { a: words.as_ptr(), n: rows, k: size.div_ceil(2), ..Block::EMPTY };
            // SAFETY: there is a row of words for each line of `to`.
            unsafe { self.multiply(has_subnormals || self.has_subnormal_queries, block, tables, panel, to) }
        });
    }

    /// `sums[element][row] += weights[key][row] * keys[key][element]`, over the keys.
    pub fn add_over_keys(&self, keys: &[f32], weights: &[Line], rows: usize, sums: &mut [Line]) {
        let size = sums.len();
        let pairs = weights.len().div_ceil(2);
        let keys = &keys[..weights.len() * pitch(size)];
        assert!(rows <= PANEL);
        with_scratch([pairs * PITCH, pairs * PANEL], |[words, rounded]| {
            let rounded = lines(rounded);
            let has_subnormals = dispatch!(self.isa, |_simd| {
                for (both, to) in weights.chunks(2).zip(&mut *rounded) {
                    // A NaN may be lost here, but it is in the sum of the weights too.
                    let round = |weight: f32| weight.to_bits().wrapping_add(0x8000) & 0xffff_0000;
                    for ((to, &low), &high) in to.iter_mut().zip(&both[0]).zip(both.get(1).unwrap_or(&[0.0; PANEL])) {
                        *to = f32::from_bits(round(low) >> 16 | round(high));
                    }
                }
                let mut pairing = Pairing::new();
                for (both, words) in keys.chunks(2 * pitch(size)).zip(words.chunks_exact_mut(PITCH)) {
                    let (low, high) = both.split_at(pitch(size));
                    for (vector, to) in words.as_chunks_mut().0[..size.div_ceil(16)].iter_mut().enumerate() {
                        let high = high.as_chunks().0.get(vector).unwrap_or(&[0.0; 16]);
                        pairing.words(&low.as_chunks().0[vector], high, to);
                    }
                }
                pairing.has_subnormals()
            });
            let tables = OffsetTables { a_rows: &NEIGHBOURS, a_steps: &ROWS, c_rows: &LINES, ..Default::default() };
            let block = Block { a: words.as_ptr(), n: rows, k: pairs, accumulate: true, ..Block::EMPTY };
            // SAFETY: each row of words has one for each line of `sums`.
            unsafe { self.multiply(has_subnormals, block, tables, rounded, sums) }
        });
    }

    /// # Safety
    /// The block's A must have a row for each line of C, B a line for each step, and `n` must be at most a panel.
    unsafe fn multiply(&self, has_subnormals: bool, block: Block, tables: OffsetTables, b: &[Line], c: &mut [Line]) {
        let product = self.product.for_subnormals().filter(|_| has_subnormals).unwrap_or(self.product);
        let b = b.as_ptr().cast();
        let b_panel = panel_width(self.isa);
        let block = Block { b, b_panel, b_step: PANEL, c: c.as_mut_ptr().cast(), m: c.len(), ..block };
        // SAFETY: the caller's promise, and a line is whole vectors.
        unsafe { multiply_indirect(product, &block, tables, LoopOrder::Prefetching(b, 0).into()) }
    }
}
