//! The matrix kernel: one cache-sized block of C (+)= A B in f32, on one thread.
//!
//! Tile     6 rows x 2 vectors with 16 registers, 6 x 4 with 32: 12 or 24 sums, which hides the latency of two FMA units.
//! Step     Loads one row of B's panel and broadcasts one element of each row of A: 8 loads for 12 FMAs.
//! Traffic  A panel of B stays in L1 while all rows of A stream past it from L2, at 4 bytes a cycle.
//! Order    Each element is summed from zero in depth order, then added to C, whatever the tile that it falls in.

use pulp::Simd;

use super::Isa;

/// The rows of a full tile.
pub const TILE_ROWS: usize = 6;

/// The columns of a panel of B, and of a full tile.
pub fn panel_width(isa: Isa) -> usize {
    isa.lanes() * isa.registers() / 8
}

/// What the columns of B and C must be padded to: half a panel.
pub fn column_unit(isa: Isa) -> usize {
    panel_width(isa) / 2
}

/// The cycles of one block at the peak rate.
pub fn cycles(isa: Isa, rows: usize, columns: usize, depth: usize) -> f64 {
    rows as f64 * columns.next_multiple_of(column_unit(isa)) as f64 * depth as f64 / (2 * isa.lanes()) as f64
}

/// One block. Strides count elements.
#[derive(Clone, Copy)]
pub struct Block {
    /// `A[row, k]` is at `row * a_row + k * a_step`.
    pub a: *const f32,
    /// See `a`.
    pub a_row: usize,
    /// See `a`.
    pub a_step: usize,
    /// `B[k, column]` is at `column / width * b_panel + k * b_step + column % width`, for the panel's width.
    pub b: *const f32,
    /// See `b`.
    pub b_panel: usize,
    /// See `b`.
    pub b_step: usize,
    /// `C[row, column]` is at `row * c_row + column`.
    pub c: *mut f32,
    /// See `c`.
    pub c_row: usize,
    /// Of A and C.
    pub rows: usize,
    /// Of B and C. It is rounded up to [`column_unit`].
    pub columns: usize,
    /// A's columns, and B's rows.
    pub depth: usize,
    /// Whether to add to C rather than replace it.
    pub accumulate: bool,
}

/// Multiplies a block.
///
/// # Safety
/// Every element that the block names must be valid, the padding columns included, and C must be this thread's alone.
pub unsafe fn multiply(isa: Isa, block: &Block) {
    // SAFETY: the caller's promise.
    unsafe {
        crate::dispatch!(isa, |simd| match isa.registers() {
            32 => panels::<_, 4, 2>(simd, block),
            _ => panels::<_, 2, 1>(simd, block),
        })
    }
}

#[inline(always)]
unsafe fn panels<S: Simd, const FULL: usize, const HALF: usize>(simd: S, block: &Block) {
    // Rows are dealt evenly, since a last tile of one or two would not fill the FMA pipes.
    let tiles = block.rows.div_ceil(TILE_ROWS).max(1);
    let (short, tall_tiles) = (block.rows / tiles, block.rows % tiles);
    for (panel, column) in (0..block.columns).step_by(FULL * S::F32_LANES).enumerate() {
        let mut row = 0;
        for index in 0..tiles {
            let rows = short + usize::from(index < tall_tiles);
            // SAFETY: this tile lies inside the block.
            unsafe {
                let (a, b) = (block.a.add(row * block.a_row), block.b.add(panel * block.b_panel));
                let tile = Block { a, b, c: block.c.add(row * block.c_row + column), rows, ..*block };
                match block.columns - column > HALF * S::F32_LANES {
                    true => any_tile::<S, FULL>(simd, &tile),
                    false => any_tile::<S, HALF>(simd, &tile),
                }
            }
            row += rows;
        }
    }
}

#[inline(always)]
unsafe fn any_tile<S: Simd, const VECTORS: usize>(simd: S, tile: &Block) {
    // SAFETY: the caller's promise.
    unsafe {
        match tile.rows {
            6 => one_tile::<S, 6, VECTORS>(simd, tile),
            5 => one_tile::<S, 5, VECTORS>(simd, tile),
            4 => one_tile::<S, 4, VECTORS>(simd, tile),
            3 => one_tile::<S, 3, VECTORS>(simd, tile),
            2 => one_tile::<S, 2, VECTORS>(simd, tile),
            1 => one_tile::<S, 1, VECTORS>(simd, tile),
            _ => {}
        }
    }
}

#[inline(always)]
unsafe fn one_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(simd: S, tile: &Block) {
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
    let (mut a, mut b) = (tile.a, tile.b);
    // SAFETY: the caller vouches for ROWS rows of A and C, and for VECTORS vectors in each row of B and C.
    unsafe {
        for _ in 0..tile.depth {
            let weights = b.cast::<[S::f32s; VECTORS]>().read_unaligned();
            for (row, sums) in sums.iter_mut().enumerate() {
                let value = simd.splat_f32s(*a.add(row * tile.a_row));
                for (sum, &weight) in sums.iter_mut().zip(&weights) {
                    *sum = simd.mul_add_e_f32s(value, weight, *sum);
                }
            }
            (a, b) = (a.wrapping_add(tile.a_step), b.wrapping_add(tile.b_step));
        }
        for (row, sums) in sums.iter().enumerate() {
            for (vector, &sum) in sums.iter().enumerate() {
                let to = tile.c.add(row * tile.c_row).cast::<S::f32s>().add(vector);
                to.write_unaligned(if tile.accumulate { simd.add_f32s(to.read_unaligned(), sum) } else { sum });
            }
        }
    }
}
