//! The dot kernel: C (+)= A B in f32, with vectors along K, for a few rows of A and a B in a filter's layout.
//!
//! Tile     Up to 4 rows by 4 columns with 32 registers, and 2 by 4 with 16. Each element is a vector of partial sums.
//! Traffic  Four columns of B stay in L1 while A's rows go by, so B is read once. The next four are prefetched.
//! Order    Each lane is summed in the order of K, then the lanes are added, and their sum is added to C.

use oxidnn_core::dispatch;
use pulp::Simd;

use crate::vector::{Mask, Vector};
use crate::{Isa, prefetch};

/// The columns of a tile.
pub const TILE_COLUMNS: usize = 4;

/// One block. K comes in runs that are neighbours in both operands. Offsets count elements, and wrap.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    /// A run of a row of A starts at `a_rows[row] + a_runs[run]`.
    pub a: *const f32,
    /// The offset of each row of A.
    pub a_rows: &'a [usize],
    /// The offset of each run in a row of A.
    pub a_runs: &'a [usize],
    /// A run of a column of B starts at `column * b_column + b_runs[run]`.
    pub b: *const f32,
    /// B's stride along N.
    pub b_column: usize,
    /// The offset of each run in a column of B.
    pub b_runs: &'a [usize],
    /// The elements in a run.
    pub run: usize,
    /// `C[row, column]` is at `row * c_row + column`.
    pub c: *mut f32,
    /// C's stride along M.
    pub c_row: usize,
    /// The columns of B and C.
    pub n: usize,
    /// Whether to add to C rather than replace it.
    pub accumulate: bool,
}

/// About the cycles of one block, whose K is `runs` runs of `run`.
pub fn cycles(isa: Isa, m: usize, n: usize, runs: usize, run: usize) -> f64 {
    let steps = (runs * run.div_ceil(isa.lanes())) as f64;
    let tiles = m.div_ceil(isa.registers() / 8) as f64;
    let each_column = (0.55 * m as f64).max(tiles) * steps + 5.0 * m as f64 + tiles * (5.0 + 2.0 * runs as f64);
    n.next_multiple_of(TILE_COLUMNS) as f64 * each_column
}

/// Multiplies a block.
///
/// # Safety
/// Every element that the block names must be valid, and C must be this thread's alone.
pub unsafe fn multiply(isa: Isa, block: &Block) {
    // SAFETY: the caller's promise.
    dispatch!(isa, |simd| unsafe { loop_over_tiles(simd, *block) });
}

#[inline(always)]
unsafe fn loop_over_tiles<S: Simd>(simd: S, block: Block) {
    let is_tall = const { S::F32_LANES == 16 || S::REGISTER_COUNT == 32 };
    let most_rows = if is_tall { 4 } else { 2 };
    for column in (0..block.n).step_by(TILE_COLUMNS) {
        for (index, a_rows) in block.a_rows.chunks(most_rows).enumerate() {
            let b = block.b.wrapping_add(column * block.b_column);
            let c = block.c.wrapping_add(index * most_rows * block.c_row + column);
            let tile = Block { a_rows, b, c, n: TILE_COLUMNS.min(block.n - column), ..block };
            // SAFETY: this tile is inside the block.
            unsafe {
                match a_rows.len() {
                    4 if is_tall => microkernel::<S, 4>(simd, tile),
                    3 if is_tall => microkernel::<S, 3>(simd, tile),
                    2 => microkernel::<S, 2>(simd, tile),
                    _ => microkernel::<S, 1>(simd, tile),
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn microkernel<S: Simd, const MR: usize>(simd: S, tile: Block) {
    let mut accumulators = [[Vector::splat(simd, 0.0); TILE_COLUMNS]; MR];
    let whole = tile.run / S::F32_LANES * S::F32_LANES;
    let mask = Mask::first(simd, tile.run - whole);
    let ahead = TILE_COLUMNS * tile.b_column;
    // SAFETY: the caller vouches for each run of these rows and columns, and the mask keeps to its end.
    unsafe {
        for (&a_run, &b_run) in tile.a_runs.iter().zip(tile.b_runs) {
            let mut a = [tile.a; MR];
            for (a, &row) in a.iter_mut().zip(tile.a_rows) {
                *a = a.wrapping_add(row.wrapping_add(a_run));
            }
            // A narrow tile repeats its last column.
            let mut b = [tile.b; TILE_COLUMNS];
            for (column, b) in b.iter_mut().enumerate() {
                *b = b.wrapping_add(column.min(tile.n - 1) * tile.b_column + b_run);
            }
            for k in (0..whole).step_by(S::F32_LANES) {
                b.iter().for_each(|b| prefetch(b.wrapping_add(ahead + k)));
                step(simd, None, (a, b, k), &mut accumulators);
            }
            if whole < tile.run {
                step(simd, Some(mask), (a, b, whole), &mut accumulators);
            }
        }
        for (row, accumulators) in accumulators.into_iter().enumerate() {
            let mut sums = [0.0; TILE_COLUMNS];
            for (sum, accumulator) in sums.iter_mut().zip(accumulators) {
                *sum = accumulator.sum();
            }
            for (column, &sum) in sums[..tile.n].iter().enumerate() {
                let to = tile.c.add(row * tile.c_row + column);
                *to = if tile.accumulate { *to + sum } else { sum };
            }
        }
    }
}

/// Adds the products of one vector of each row and column, or of its masked lanes.
#[inline(always)]
unsafe fn step<S: Simd, const MR: usize>(
    simd: S,
    mask: Option<Mask<S>>,
    (a, b, k): ([*const f32; MR], [*const f32; TILE_COLUMNS], usize),
    accumulators: &mut [[Vector<S>; TILE_COLUMNS]; MR],
) {
    let mut columns = [Vector::splat(simd, 0.0); TILE_COLUMNS];
    // SAFETY: the caller's promise.
    unsafe {
        for (column, b) in columns.iter_mut().zip(b) {
            *column = Vector::load_if(simd, mask, b.add(k));
        }
        for (accumulators, a) in accumulators.iter_mut().zip(a) {
            let row = Vector::load_if(simd, mask, a.add(k));
            for (accumulator, column) in accumulators.iter_mut().zip(columns) {
                *accumulator = row.mul_add(column, *accumulator);
            }
        }
    }
}
