//! The planar kernel: C (+)= A B in f32, where A is an unpacked filter, and each row of B is a shifted plane of pixels.
//!
//! Tile     That of the [matrix kernel](crate::gemm), with filters as its rows and pixels as its columns.
//! Step     A table gives the place of the weights and of the pixels, so neither operand is packed.
//! Traffic  A tile's rows of A stay in L1 while B streams past. They are read once, and the next ones are prefetched.
//! Order    Each element is summed from zero in the order of the table, then added to C.

use bytemuck::{Pod, Zeroable};
use oxidnn_core::dispatch;
use pulp::Simd;

use crate::gemm::{TILE_ROWS, UNROLL, is_unrolled};
use crate::vector::{Mask, Vector, each_row};
use crate::{Isa, prefetch};

/// One step along K.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Step {
    a: u32,
    b: u32,
    /// An offset in A to prefetch.
    ahead: u32,
}

// SAFETY: it is three integers, without padding.
unsafe impl Zeroable for Step {}
// SAFETY: likewise.
unsafe impl Pod for Step {}

impl Step {
    /// The `index`-th step, with its offsets in A's first row and in B. Those must fit in 32 bits.
    #[inline(always)]
    pub fn new(index: usize, a: usize, a_row: usize, b: usize) -> Self {
        // The steps take turns at the rows of the next tile, and a cache line lasts for more steps than it has rows.
        let ahead = (TILE_ROWS + index % TILE_ROWS).wrapping_mul(a_row).wrapping_add(a);
        Self { a: a as u32, b: b as u32, ahead: ahead as u32 }
    }

    /// The same step in another A.
    pub fn with_a(self, a: usize) -> Self {
        Self { a: a as u32, ..self }
    }

    /// Its offset in A's first row.
    pub fn a(self) -> usize {
        self.a as usize
    }
}

/// One block. Strides count elements.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    /// `A[row, k]` is at `row * a_row + steps[k].a`.
    pub a: *const f32,
    /// A's stride along M.
    pub a_row: usize,
    /// `B[k, column]` is at `steps[k].b + column`.
    pub b: *const f32,
    /// The steps along K.
    pub steps: &'a [Step],
    /// `C[row, column]` is at `row * c_row + column`.
    pub c: *mut f32,
    /// C's stride along M.
    pub c_row: usize,
    /// The rows of A and C.
    pub m: usize,
    /// The columns of B and C. Those of B are rounded up to whole vectors.
    pub n: usize,
    /// Whether to add to C rather than replace it.
    pub accumulate: bool,
    /// Null, or a value to add to each row at the end.
    pub bias: *const f32,
}

/// About the cycles of one block.
pub fn cycles(isa: Isa, m: usize, n: usize, k: usize, is_aligned: bool) -> f64 {
    /// The whole tiles along one side and the rest, each as a size and a count.
    fn tiles(length: usize, most: usize) -> [(f64, f64); 2] {
        [(most as f64, (length / most) as f64), ((length % most) as f64, f64::from(!length.is_multiple_of(most)))]
    }
    let mut cycles = 0.0;
    for (rows, down) in tiles(m, TILE_ROWS) {
        for (vectors, across) in tiles(n.div_ceil(isa.lanes()), isa.registers() / 8) {
            let loads = rows + vectors * if is_aligned { 1.0 } else { 2.0 } + 2.0;
            let step = (rows * vectors).max(loads).max(8.0) / 2.0;
            cycles += down * across * (step * k as f64 + rows * vectors + 10.0);
        }
    }
    cycles
}

/// Multiplies a block.
///
/// # Safety
/// Every element that the block names must be valid, and C must be this thread's alone.
pub unsafe fn multiply(isa: Isa, block: &Block) {
    // SAFETY: the caller's promise.
    dispatch!(isa, |simd| unsafe { dispatch_width(simd, *block) });
}

#[inline(always)]
unsafe fn dispatch_width<S: Simd>(simd: S, block: Block) {
    // SAFETY: the caller's promise.
    unsafe {
        if const { S::F32_LANES == 16 || S::REGISTER_COUNT == 32 } {
            loop_over_rows::<S, 4>(simd, block)
        } else {
            loop_over_rows::<S, 2>(simd, block)
        }
    }
}

#[inline(always)]
unsafe fn loop_over_rows<S: Simd, const NR_VECTORS: usize>(simd: S, block: Block) {
    for row in (0..block.m).step_by(TILE_ROWS) {
        let a = block.a.wrapping_add(row * block.a_row);
        let c = block.c.wrapping_add(row * block.c_row);
        let bias = if block.bias.is_null() { block.bias } else { block.bias.wrapping_add(row) };
        let rows = Block { a, c, bias, ..block };
        // SAFETY: these rows are inside the block.
        unsafe {
            match block.m - row {
                1 => loop_over_columns::<S, 1, NR_VECTORS>(simd, rows),
                2 => loop_over_columns::<S, 2, NR_VECTORS>(simd, rows),
                3 => loop_over_columns::<S, 3, NR_VECTORS>(simd, rows),
                4 => loop_over_columns::<S, 4, NR_VECTORS>(simd, rows),
                5 => loop_over_columns::<S, 5, NR_VECTORS>(simd, rows),
                _ => loop_over_columns::<S, TILE_ROWS, NR_VECTORS>(simd, rows),
            }
        }
    }
}

#[inline(always)]
unsafe fn loop_over_columns<S: Simd, const MR: usize, const NR_VECTORS: usize>(simd: S, block: Block) {
    let width = NR_VECTORS * S::F32_LANES;
    for column in (0..block.n).step_by(width) {
        let n = width.min(block.n - column);
        let tile = Block { b: block.b.wrapping_add(column), c: block.c.wrapping_add(column), n, ..block };
        // SAFETY: this tile is inside the block.
        unsafe {
            match n.div_ceil(S::F32_LANES) {
                1 => microkernel::<S, MR, 1>(simd, tile, column == 0),
                2 if const { NR_VECTORS > 2 } => microkernel::<S, MR, 2>(simd, tile, column == 0),
                3 if const { NR_VECTORS > 3 } => microkernel::<S, MR, 3>(simd, tile, column == 0),
                _ => microkernel::<S, MR, NR_VECTORS>(simd, tile, column == 0),
            }
        }
    }
}

/// Computes one tile of `MR` rows and `VECTORS` vectors of columns, which stays in registers through all of K.
#[inline(always)]
unsafe fn microkernel<S: Simd, const MR: usize, const VECTORS: usize>(simd: S, tile: Block, is_first: bool) {
    let mut accumulators = [[Vector::splat(simd, 0.0); VECTORS]; MR];
    let mut a_rows = [tile.a; MR];
    for (row, a) in a_rows.iter_mut().enumerate() {
        *a = a.wrapping_add(row * tile.a_row);
    }
    // SAFETY: the caller vouches for MR rows of A and C, for `n` columns of C, and for whole vectors of B.
    unsafe {
        let mut steps = tile.steps;
        // The first tile of these rows has prefetched the next ones.
        if const { is_unrolled::<S>(MR, VECTORS) } && !is_first {
            let turns;
            (turns, steps) = steps.as_chunks::<UNROLL>();
            for turn in turns {
                let turn = turn.as_slice();
                each_row!(step < UNROLL => add_step(simd, &mut accumulators, a_rows, tile.b, &turn[step]));
            }
        }
        for step in steps {
            if MR == TILE_ROWS {
                prefetch(tile.a.wrapping_add(step.ahead as usize));
            }
            add_step(simd, &mut accumulators, a_rows, tile.b, step);
        }
        let is_ragged = tile.n < VECTORS * S::F32_LANES;
        let mask = Mask::first(simd, tile.n - (VECTORS - 1) * S::F32_LANES);
        for (row, accumulators) in accumulators.into_iter().enumerate() {
            for (vector, mut sum) in accumulators.into_iter().enumerate() {
                let to = tile.c.add(row * tile.c_row + vector * S::F32_LANES);
                let mask = (vector + 1 == VECTORS && is_ragged).then_some(mask);
                if tile.accumulate {
                    sum = sum + Vector::load_if(simd, mask, to);
                }
                if !tile.bias.is_null() {
                    sum = sum + *tile.bias.add(row);
                }
                sum.store_if(mask, to);
            }
        }
    }
}

/// Adds the products of one step.
#[inline(always)]
unsafe fn add_step<S: Simd, const MR: usize, const VECTORS: usize>(
    simd: S,
    accumulators: &mut [[Vector<S>; VECTORS]; MR],
    a_rows: [*const f32; MR],
    b: *const f32,
    step: &Step,
) {
    // This is a copy, or it would be read again after each pinned sum.
    let step = *step;
    // SAFETY: the caller vouches for the step's weights, and for whole vectors of B.
    unsafe {
        let mut b_row = [Vector::splat(simd, 0.0); VECTORS];
        for (vector, pixels) in b_row.iter_mut().enumerate() {
            *pixels = Vector::load(simd, b.add(step.b as usize + vector * S::F32_LANES));
        }
        for (accumulators, a) in accumulators.iter_mut().zip(a_rows) {
            let weight = *a.add(step.a as usize);
            for (accumulator, pixels) in accumulators.iter_mut().zip(b_row) {
                *accumulator = pixels.mul_add(weight, *accumulator).pinned();
            }
        }
    }
}
