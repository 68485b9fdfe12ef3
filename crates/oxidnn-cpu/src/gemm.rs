//! The matrix kernel: one cache-sized block of C (+)= A B in f32, on one thread.
//!
//! Tile     6 rows x 2 vectors with 16 registers, 6 x 4 with 32: 12 or 24 sums, which hides the latency of two FMA units.
//! Step     Loads one row of B's panel and broadcasts one element of each row of A: 8 loads for 12 FMAs.
//! Traffic  A panel of B stays in L1 while all rows of A stream past it from L2, at 4 bytes a cycle. With
//!          [`Order::RowsOuter`] a tile of A stays, and B streams past at 11. Every step prefetches.
//! Order    Each element is summed from zero in depth order, then added to C, whatever the tile that it falls in.

use pulp::Simd;

use crate::{Fetch, Isa, multiply_add, prefetch};

/// The rows of a full tile.
pub const TILE_ROWS: usize = 6;

/// The bytes of a cache line: the most that one step can prefetch.
const LINE: usize = 64;

/// The columns of a panel of B, and of a full tile.
pub fn panel_width(isa: Isa) -> usize {
    isa.lanes() * isa.registers() / 8
}

/// What the columns of B and C must be padded to: a vector.
pub fn column_unit(isa: Isa) -> usize {
    isa.lanes()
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

impl Block {
    /// A block of nothing, from which to take the fields that do not matter.
    pub const EMPTY: Self = Self {
        a: std::ptr::null(),
        a_row: 0,
        a_step: 0,
        b: std::ptr::null(),
        b_panel: 0,
        b_step: 0,
        c: std::ptr::null_mut(),
        c_row: 0,
        rows: 0,
        columns: 0,
        depth: 0,
        accumulate: false,
    };
}

/// Offsets that replace a block's strides, so that a convolution needs no matrix of patches.
#[derive(Clone, Copy)]
pub struct Tables<'a> {
    /// `A[row, k]` is at `a_rows[row] + a_steps[k]`, with wrapping arithmetic.
    pub a_rows: &'a [usize],
    /// See `a_rows`.
    pub a_steps: &'a [usize],
    /// `C[row, column]` is at `c_rows[row] + column`.
    pub c_rows: &'a [usize],
}

/// How to go through a block. It never changes a result, and its addresses need not be valid.
#[derive(Clone, Copy)]
pub struct Route {
    /// The order of the tiles, and what is prefetched during them.
    pub order: Order,
    /// What the caller needs afterwards, which every other tile prefetches.
    pub later: [Fetch; 2],
}

impl From<Order> for Route {
    fn from(order: Order) -> Self {
        Self { order, later: [Fetch::NOTHING; 2] }
    }
}

/// See [`Route`].
#[derive(Clone, Copy)]
pub enum Order {
    /// Panel by panel, fetching the next one: for a B that comes from beyond L2. This address follows the last panel.
    PanelsOuter(*const f32),
    /// Row by row, fetching the next ones: for a B that lies in L2, while A and C stream through memory.
    RowsOuter,
    /// Panel by panel, fetching this many floats for whatever comes next.
    Fetching(*const f32, usize),
}

/// Several blocks of one shape.
#[derive(Clone, Copy)]
pub struct Batch {
    /// How many.
    pub count: usize,
    /// From one block to the next in A, B and C.
    pub strides: [usize; 3],
}

impl Batch {
    const ONE: Self = Self { count: 1, strides: [0; 3] };
}

/// Multiplies a block.
///
/// # Safety
/// Every element that the block names must be valid, the padding columns included, and C must be this thread's alone.
pub unsafe fn multiply(isa: Isa, block: &Block) {
    // SAFETY: the caller's promise.
    unsafe { multiply_batch(isa, block, Batch::ONE, Order::Fetching(block.b, 0).into()) }
}

/// Multiplies a batch of blocks.
///
/// # Safety
/// As for [`multiply`], for each of them.
pub unsafe fn multiply_batch(isa: Isa, block: &Block, batch: Batch, route: Route) {
    // SAFETY: the caller's promise.
    unsafe { enter(isa, block, *block, batch, route) }
}

/// Multiplies a block whose `a_row`, `a_step` and `c_row` are replaced by tables.
///
/// # Safety
/// As for [`multiply`].
pub unsafe fn multiply_indirect(isa: Isa, block: &Block, tables: Tables, route: Route) {
    assert!(tables.a_rows.len().min(tables.c_rows.len()) >= block.rows && tables.a_steps.len() >= block.depth);
    // SAFETY: the caller's promise, and the tables are long enough.
    unsafe { enter(isa, block, tables, Batch::ONE, route) }
}

/// Where A's and C's elements lie. Each index must be inside the block.
trait Places: Copy {
    unsafe fn a_row(&self, row: usize) -> usize;
    unsafe fn a_step(&self, k: usize) -> usize;
    unsafe fn c_row(&self, row: usize) -> usize;
}

impl Places for Block {
    #[inline(always)]
    unsafe fn a_row(&self, row: usize) -> usize {
        row.wrapping_mul(self.a_row)
    }

    #[inline(always)]
    unsafe fn a_step(&self, k: usize) -> usize {
        #[allow(unused_mut)]
        let mut offset = k.wrapping_mul(self.a_step);
        // Hides that this is a progression, or the compiler steps a pointer for each row instead of one index.
        #[cfg(target_arch = "x86_64")]
        // SAFETY: it does nothing.
        unsafe {
            std::arch::asm!("/* {} */", inout(reg) offset, options(pure, nomem, nostack, preserves_flags));
        }
        offset
    }

    #[inline(always)]
    unsafe fn c_row(&self, row: usize) -> usize {
        row.wrapping_mul(self.c_row)
    }
}

impl Places for Tables<'_> {
    #[inline(always)]
    unsafe fn a_row(&self, row: usize) -> usize {
        // SAFETY: the index is inside the block, which `multiply_indirect` checked the tables against.
        unsafe { *self.a_rows.as_ptr().add(row) }
    }

    #[inline(always)]
    unsafe fn a_step(&self, k: usize) -> usize {
        // SAFETY: likewise.
        unsafe { *self.a_steps.as_ptr().add(k) }
    }

    #[inline(always)]
    unsafe fn c_row(&self, row: usize) -> usize {
        // SAFETY: likewise.
        unsafe { *self.c_rows.as_ptr().add(row) }
    }
}

unsafe fn enter(isa: Isa, block: &Block, places: impl Places, batch: Batch, route: Route) {
    if block.rows == 0 || block.columns == 0 {
        return;
    }
    // SAFETY: the caller's promise.
    oxidnn_core::dispatch!(isa, |simd| unsafe { any_width(simd, *block, places, batch, route) });
}

/// The test is a constant, so each instruction set compiles one width: the one that [`panel_width`] gives.
#[inline(always)]
unsafe fn any_width<S: Simd>(simd: S, block: Block, places: impl Places, batch: Batch, route: Route) {
    // SAFETY: the caller's promise.
    unsafe {
        if const { S::F32_LANES == 16 || S::REGISTER_COUNT == 32 } {
            tiles::<S, 4>(simd, block, places, batch, route)
        } else {
            tiles::<S, 2>(simd, block, places, batch, route)
        }
    }
}

/// A stream of prefetches, one for each step.
#[derive(Clone, Copy)]
struct Ahead {
    next: *const u8,
    pace: usize,
}

#[inline(always)]
unsafe fn tiles<S: Simd, const FULL: usize>(simd: S, block: Block, places: impl Places, batch: Batch, route: Route) {
    let width = FULL * S::F32_LANES;
    let Route { order, later: mut fetches } = route;
    // Rows are dealt evenly, since a last tile of one or two would not fill the FMA pipes.
    let bands = block.rows.div_ceil(TILE_ROWS);
    let panels = block.columns.div_ceil(width);
    let short = block.rows / bands;
    let tall_bands = block.rows % bands;
    let first_row = |band: usize| band * short + band.min(tall_bands);

    let rows_outer = matches!(order, Order::RowsOuter);
    let (outers, inners) = if rows_outer { (bands, panels) } else { (panels, bands) };
    let (next, floats, tiles) = match order {
        Order::PanelsOuter(next) => (next, block.depth * width, bands),
        Order::RowsOuter => (block.a, block.depth * TILE_ROWS, panels),
        Order::Fetching(next, floats) => (next, floats, batch.count * bands * panels),
    };
    // Half of the tiles fetch for later, in pieces of a size that leaves some to spare for the ends of runs.
    let all_tiles = batch.count * bands * panels;
    let later_bytes = fetches[0].bytes() + fetches[1].bytes();
    let mut sharing = later_bytes > 0 && inners >= 2 && block.depth > 0;
    let piece = (3 * later_bytes / all_tiles).clamp(16 * LINE, block.depth.max(16) * LINE);
    let steps = if sharing { tiles.div_ceil(2) } else { tiles } * block.depth;
    let mut own = Ahead { next: next.cast(), pace: (floats * size_of::<f32>()).div_ceil(steps.max(1)).min(LINE) };

    let Block { mut a, mut b, mut c, .. } = block;
    for later in (0..batch.count).rev() {
        for outer in 0..outers {
            match order {
                Order::PanelsOuter(_) if outer + 1 < outers => {
                    own.next = b.wrapping_add((outer + 1) * block.b_panel).cast();
                }
                Order::PanelsOuter(_) if later > 0 => own.next = b.wrapping_add(batch.strides[1]).cast(),
                Order::PanelsOuter(next) => own.next = next.cast(),
                Order::RowsOuter if outer + 1 < outers => {
                    // SAFETY: the first row of the next band.
                    own.next = a.wrapping_add(unsafe { places.a_row(first_row(outer + 1)) }).cast();
                }
                _ => {}
            }
            for inner in 0..inners {
                let (band, panel) = if rows_outer { (outer, inner) } else { (inner, outer) };
                let b = b.wrapping_add(panel * block.b_panel);
                let c = c.wrapping_add(panel * width);
                let tile = Block { a, b, c, rows: short + usize::from(band < tall_bands), ..block };
                let mut shared = None;
                let mut ahead = &mut own;
                if sharing && inner % 2 == 1 {
                    match fetches[0].take(piece).or_else(|| fetches[1].take(piece)) {
                        Some((next, bytes)) => ahead = shared.insert(Ahead { next, pace: bytes.div_ceil(block.depth) }),
                        None => sharing = false,
                    }
                }
                // SAFETY: this tile lies inside the block.
                unsafe {
                    let row = first_row(band);
                    match (block.columns - panel * width).div_ceil(S::F32_LANES) {
                        1 => any_tile::<S, 1>(simd, &tile, &places, row, ahead),
                        2 if const { FULL > 2 } => any_tile::<S, 2>(simd, &tile, &places, row, ahead),
                        3 if const { FULL > 3 } => any_tile::<S, 3>(simd, &tile, &places, row, ahead),
                        _ => any_tile::<S, FULL>(simd, &tile, &places, row, ahead),
                    }
                }
            }
        }
        let [a_stride, b_stride, c_stride] = batch.strides;
        a = a.wrapping_add(a_stride);
        b = b.wrapping_add(b_stride);
        c = c.wrapping_add(c_stride);
    }
}

#[inline(always)]
unsafe fn any_tile<S: Simd, const VECTORS: usize>(
    simd: S,
    tile: &Block,
    places: &impl Places,
    row: usize,
    ahead: &mut Ahead,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match tile.rows {
            6 => one_tile::<S, 6, VECTORS>(simd, tile, places, row, ahead),
            5 => one_tile::<S, 5, VECTORS>(simd, tile, places, row, ahead),
            4 => one_tile::<S, 4, VECTORS>(simd, tile, places, row, ahead),
            3 => one_tile::<S, 3, VECTORS>(simd, tile, places, row, ahead),
            2 => one_tile::<S, 2, VECTORS>(simd, tile, places, row, ahead),
            _ => one_tile::<S, 1, VECTORS>(simd, tile, places, row, ahead),
        }
    }
}

#[inline(always)]
unsafe fn one_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    tile: &Block,
    places: &impl Places,
    first_row: usize,
    ahead: &mut Ahead,
) {
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
    let mut rows = [tile.a; ROWS];
    let mut b = tile.b;
    let Ahead { mut next, pace } = *ahead;
    // SAFETY: the caller vouches for ROWS rows of A and C, and for VECTORS vectors in each row of B and C.
    unsafe {
        for (row, a) in rows.iter_mut().enumerate() {
            *a = a.wrapping_add(places.a_row(first_row + row));
            prefetch(tile.c.wrapping_add(places.c_row(first_row + row)));
        }
        // Not unrolled: given two steps, the compiler loads for both first, and spills.
        for k in 0..tile.depth {
            prefetch(next);
            let weights = b.cast::<[S::f32s; VECTORS]>().read_unaligned();
            let offset = places.a_step(k);
            for (sums, a) in sums.iter_mut().zip(&rows) {
                let value = simd.splat_f32s(*a.wrapping_add(offset));
                for (sum, &weight) in sums.iter_mut().zip(&weights) {
                    *sum = multiply_add(simd, value, weight, *sum);
                }
            }
            b = b.wrapping_add(tile.b_step);
            next = next.wrapping_add(pace);
        }
        ahead.next = next;
        for (row, sums) in sums.iter().enumerate() {
            let to = tile.c.wrapping_add(places.c_row(first_row + row)).cast::<S::f32s>();
            for (vector, &sum) in sums.iter().enumerate() {
                let to = to.add(vector);
                to.write_unaligned(if tile.accumulate { simd.add_f32s(to.read_unaligned(), sum) } else { sum });
            }
        }
    }
}
