//! The matrix kernel: one cache-sized block of C (+)= A B, on one thread, in f32 or in the words of a [`Product`].
//!
//! Tile     6 rows x 2 vectors with 16 registers, 6 x 4 with 32: 12 or 24 accumulators hide two FMA units' latency.
//! Step     Loads one row of B's panel and broadcasts one element of each row of A: 8 loads for 12 FMAs.
//! Traffic  A panel of B stays in L1 while all rows of A stream past it from L2, at 4 bytes a cycle. With
//!          [`LoopOrder::RowsOuter`] a tile of A stays, and B streams past at 11. Every step prefetches.
//! Order    Each element is summed from zero in the order of K, then added to C, whatever the tile that it falls in.

#[cfg(all(any(unoptimized, test), any(target_arch = "x86_64", target_arch = "aarch64")))]
mod assembly;

use std::mem::MaybeUninit;
use std::ops::Range;

use pulp::Simd;

use crate::product::{Float, Instruction, Kernel, Product};
use crate::vector::{Mask, Vector};
use crate::{IS_OPTIMISED, Isa, PrefetchRegion, prefetch};

/// The rows of a full tile.
pub const TILE_ROWS: usize = 6;

/// The most columns of a block of integer words.
pub const MOST_INTEGER_COLUMNS: usize = 1024;

/// The bytes of a cache line: the most that one step can prefetch.
const CACHE_LINE: usize = 64;

/// The columns of a panel of B, and of a full tile.
pub fn panel_width(isa: Isa) -> usize {
    isa.lanes() * isa.registers() / 8
}

/// What the columns of B and C must be padded to: a vector.
pub fn column_unit(isa: Isa) -> usize {
    isa.lanes()
}

/// The cycles of one block at the peak rate.
pub fn cycles(isa: Isa, m: usize, n: usize, k: usize) -> f64 {
    m as f64 * n.next_multiple_of(column_unit(isa)) as f64 * k as f64 / (2 * isa.lanes()) as f64
}

/// One block. Strides count elements.
#[derive(Clone, Copy)]
pub struct Block {
    /// `A[row, k]` is at `row * a_row + k * a_step`.
    pub a: *const f32,
    /// A's stride along M.
    pub a_row: usize,
    /// A's stride along K.
    pub a_step: usize,
    /// `B[k, column]` is at `column / width * b_panel + k * b_step + column % width`, for the panel's width.
    pub b: *const f32,
    /// B's stride from one panel to the next.
    pub b_panel: usize,
    /// B's stride along K.
    pub b_step: usize,
    /// `C[row, column]` is at `row * c_row + column`.
    pub c: *mut f32,
    /// C's stride along M.
    pub c_row: usize,
    /// The rows of A and C.
    pub m: usize,
    /// The columns of B and C. They are rounded up to [`column_unit`].
    pub n: usize,
    /// A's columns, and B's rows.
    pub k: usize,
    /// Whether to add to C rather than replace it.
    pub accumulate: bool,
    /// Null, or a value to add to each column at the end. Integer words take none.
    pub bias: *const f32,
    /// Whether C ends with its `n` columns, so that only B and the bias are rounded up.
    pub is_trimmed: bool,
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
        m: 0,
        n: 0,
        k: 0,
        accumulate: false,
        bias: std::ptr::null(),
        is_trimmed: false,
    };
}

/// Offsets that replace a block's strides, so that a convolution needs no matrix of patches.
#[derive(Clone, Copy)]
pub struct OffsetTables<'a> {
    /// `A[row, k]` is at `a_rows[row] + a_steps[k]`, with wrapping arithmetic.
    pub a_rows: &'a [usize],
    /// A's offset for each k.
    pub a_steps: &'a [usize],
    /// `C[row, column]` is at `c_rows[row] + column`.
    pub c_rows: &'a [usize],
    /// What takes each finished tile, which is then not written to C. It needs an optimised build.
    pub sink: Option<Sink<'a>>,
}

/// A finished tile of a block.
pub struct Tile<'a> {
    /// Its rows in the block.
    pub rows: Range<usize>,
    /// Its columns in the block.
    pub columns: Range<usize>,
    /// Its rows, each padded to whole vectors.
    pub values: &'a mut [f32],
    /// The floats from one of them to the next.
    pub pitch: usize,
}

impl Tile<'_> {
    /// The same tile in a larger block, in which its own starts at this row and column.
    #[inline(always)]
    pub fn shifted(self, row: usize, column: usize) -> Self {
        let Self { rows, columns, .. } = &self;
        Self { rows: rows.start + row..rows.end + row, columns: columns.start + column..columns.end + column, ..self }
    }
}

/// What applies an epilogue to tiles while they are in L1.
pub type Sink<'a> = &'a dyn Fn(Tile);

/// How to go through a block. It never changes a result, and its addresses need not be valid.
#[derive(Clone, Copy)]
pub struct Schedule {
    /// The order of the tiles, and what is prefetched during them.
    pub order: LoopOrder,
    /// What the caller needs afterwards, which every other tile prefetches.
    pub later: [PrefetchRegion; 2],
    /// More of that, in runs that are too short for a tile each. Every tile asks for its share before it starts.
    pub scattered: PrefetchRegion,
}

impl From<LoopOrder> for Schedule {
    fn from(order: LoopOrder) -> Self {
        Self { order, later: [PrefetchRegion::NOTHING; 2], scattered: PrefetchRegion::NOTHING }
    }
}

/// Which loop over the tiles is the outer one, and what the tiles prefetch.
#[derive(Clone, Copy)]
pub enum LoopOrder {
    /// Panel by panel, fetching the next one: for a B that comes from beyond L2. This address follows the last panel.
    PanelsOuter(*const f32),
    /// Row by row, fetching the next ones: for a B that stays in L2, while A and C stream through memory.
    RowsOuter,
    /// Panel by panel, fetching this many floats for whatever comes next.
    Prefetching(*const f32, usize),
}

/// Several blocks of one shape.
#[derive(Clone, Copy)]
pub struct Batch {
    /// The number of blocks.
    pub count: usize,
    /// The strides from one block to the next in A, B and C.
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
    unsafe { multiply_batch(isa, block, Batch::ONE, LoopOrder::Prefetching(block.b, 0).into()) }
}

/// Multiplies a batch of blocks.
///
/// # Safety
/// As for [`multiply`], for each of them.
pub unsafe fn multiply_batch(isa: Isa, block: &Block, batch: Batch, schedule: Schedule) {
    // SAFETY: the caller's promise.
    unsafe { dispatch_isa(isa, block, *block, batch, schedule) }
}

/// Multiplies a block whose `a_row`, `a_step` and `c_row` are replaced by tables. Its elements are the product's words.
///
/// # Safety
/// As for [`multiply`]. With integer words, B's columns are rounded up to whole panels.
pub unsafe fn multiply_indirect(product: Product, block: &Block, tables: OffsetTables, schedule: Schedule) {
    assert!(tables.a_rows.len().min(tables.c_rows.len()) >= block.m && tables.a_steps.len() >= block.k);
    assert!(!product.word().is_integer() || (block.n <= MOST_INTEGER_COLUMNS && block.bias.is_null()));
    assert!(tables.sink.is_none() || (IS_OPTIMISED && !block.is_trimmed));
    if block.m > 0 && block.n > 0 {
        // SAFETY: the caller's promise, and the tables are long enough.
        unsafe { product.run(Indirect { block, tables, schedule }) }
    }
}

struct Indirect<'a> {
    block: &'a Block,
    tables: OffsetTables<'a>,
    schedule: Schedule,
}

impl Kernel for Indirect<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd, I: Instruction<S>>(self, simd: S) {
        // SAFETY: the promise of `multiply_indirect`'s caller.
        unsafe { dispatch_width::<S, I>(simd, *self.block, self.tables, Batch::ONE, self.schedule) }
    }

    unsafe fn run_in_f32(self, isa: Isa) {
        // SAFETY: likewise.
        unsafe { dispatch_isa(isa, self.block, self.tables, Batch::ONE, self.schedule) }
    }
}

/// Gives the offsets of A's and C's elements, by strides or by tables. Each index must be inside the block.
trait Addressing: Copy {
    unsafe fn a_row(&self, row: usize) -> usize;
    unsafe fn a_step(&self, k: usize) -> usize;
    unsafe fn c_row(&self, row: usize) -> usize;

    #[inline(always)]
    fn sink(&self) -> Option<Sink<'_>> {
        None
    }
}

impl Addressing for Block {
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
        // SAFETY: the assembly has no instruction.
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

impl Addressing for OffsetTables<'_> {
    #[inline(always)]
    unsafe fn a_row(&self, row: usize) -> usize {
        // SAFETY: the index is inside the block, which `multiply_indirect` checked the tables against.
        unsafe { *self.a_rows.as_ptr().add(row) }
    }

    #[inline(always)]
    unsafe fn a_step(&self, k: usize) -> usize {
        // SAFETY: the index is inside the block, which `multiply_indirect` checked the tables against.
        unsafe { *self.a_steps.as_ptr().add(k) }
    }

    #[inline(always)]
    unsafe fn c_row(&self, row: usize) -> usize {
        // SAFETY: the index is inside the block, which `multiply_indirect` checked the tables against.
        unsafe { *self.c_rows.as_ptr().add(row) }
    }

    #[inline(always)]
    fn sink(&self) -> Option<Sink<'_>> {
        self.sink
    }
}

unsafe fn dispatch_isa(isa: Isa, block: &Block, addressing: impl Addressing, batch: Batch, schedule: Schedule) {
    if block.m == 0 || block.n == 0 {
        return;
    }
    #[cfg(all(unoptimized, any(target_arch = "x86_64", target_arch = "aarch64")))]
    if assembly::takes(isa, block) {
        // SAFETY: the caller's promise, and the kernel takes the block.
        return unsafe { assembly::multiply(isa, block, addressing, batch) };
    }
    // SAFETY: the caller's promise.
    unsafe { dispatch_generic(isa, block, addressing, batch, schedule) }
}

unsafe fn dispatch_generic(isa: Isa, block: &Block, addressing: impl Addressing, batch: Batch, schedule: Schedule) {
    // SAFETY: the caller's promise.
    oxidnn_core::dispatch!(isa, |simd| unsafe {
        dispatch_width::<_, Float>(simd, *block, addressing, batch, schedule)
    });
}

/// The test is a constant, so each instruction set compiles one width: the one that [`panel_width`] gives.
#[inline(always)]
unsafe fn dispatch_width<S: Simd, I: Instruction<S>>(
    simd: S,
    block: Block,
    addressing: impl Addressing,
    batch: Batch,
    schedule: Schedule,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if const { S::F32_LANES == 16 || S::REGISTER_COUNT == 32 } {
            loop_over_tiles::<S, I, 4>(simd, block, addressing, batch, schedule)
        } else {
            loop_over_tiles::<S, I, 2>(simd, block, addressing, batch, schedule)
        }
    }
}

/// A stream of prefetches, one for each step.
#[derive(Clone, Copy)]
struct PrefetchStream {
    next: *const u8,
    step_bytes: usize,
}

/// A tile's first row in its block, and where its packed results go if there is a sink.
#[derive(Clone, Copy)]
struct Place {
    row: usize,
    finished: *mut f32,
}

/// Cuts each block into tiles, whose full width is `NR_VECTORS`, and tells each one what to prefetch.
#[inline(always)]
unsafe fn loop_over_tiles<S: Simd, I: Instruction<S>, const NR_VECTORS: usize>(
    simd: S,
    block: Block,
    addressing: impl Addressing,
    batch: Batch,
    schedule: Schedule,
) {
    let width = NR_VECTORS * S::F32_LANES;
    let Schedule { order, later: mut regions, mut scattered } = schedule;
    // The rows are spread evenly over the tiles, since a last tile of one or two would not fill the FMA pipes.
    let row_tiles = block.m.div_ceil(TILE_ROWS);
    let panels = block.n.div_ceil(width);
    let fewest_rows = block.m / row_tiles;
    let taller_tiles = block.m % row_tiles;
    let first_row = |row_tile: usize| row_tile * fewest_rows + row_tile.min(taller_tiles);

    let rows_outer = matches!(order, LoopOrder::RowsOuter);
    let (outer_count, inner_count) = if rows_outer { (row_tiles, panels) } else { (panels, row_tiles) };
    // The tiles share the prefetching of what the order needs next: its address, its size, and how many tiles share it.
    let (next, floats, tiles) = match order {
        LoopOrder::PanelsOuter(next) => (next, block.k * width, row_tiles),
        LoopOrder::RowsOuter => (block.a, block.k * TILE_ROWS, panels),
        LoopOrder::Prefetching(next, floats) => (next, floats, batch.count * row_tiles * panels),
    };
    // Every other tile prefetches what the caller needs later instead. The pieces are half as large again as an even
    // split would make them, since the last piece of each run is cut short.
    let all_tiles = batch.count * row_tiles * panels;
    let later_bytes = regions[0].bytes() + regions[1].bytes();
    let mut prefetches_later = later_bytes > 0 && inner_count >= 2 && block.k > 0;
    let piece_bytes = (3 * later_bytes / all_tiles).clamp(16 * CACHE_LINE, block.k.max(16) * CACHE_LINE);
    let steps = if prefetches_later { tiles.div_ceil(2) } else { tiles } * block.k;
    let step_bytes = (floats * size_of::<f32>()).div_ceil(steps.max(1)).min(CACHE_LINE);
    let scattered_share = scattered.bytes().div_ceil(all_tiles);
    let mut own_stream = PrefetchStream { next: next.cast(), step_bytes };

    let mut corrections = [MaybeUninit::<f32>::uninit(); MOST_INTEGER_COLUMNS];
    let mut finished = [[MaybeUninit::<S::f32s>::uninit(); NR_VECTORS]; TILE_ROWS];
    let finished = finished.as_mut_ptr().cast::<f32>();
    let Block { mut a, mut b, mut c, .. } = block;
    for blocks_left in (0..batch.count).rev() {
        for outer in 0..outer_count {
            match order {
                LoopOrder::PanelsOuter(_) if outer + 1 < outer_count => {
                    own_stream.next = b.wrapping_add((outer + 1) * block.b_panel).cast();
                }
                LoopOrder::PanelsOuter(_) if blocks_left > 0 => {
                    own_stream.next = b.wrapping_add(batch.strides[1]).cast()
                }
                LoopOrder::PanelsOuter(next) => own_stream.next = next.cast(),
                LoopOrder::RowsOuter if outer + 1 < outer_count => {
                    // SAFETY: the first row of the next tile is inside the block.
                    own_stream.next = a.wrapping_add(unsafe { addressing.a_row(first_row(outer + 1)) }).cast();
                }
                _ => {}
            }
            for inner in 0..inner_count {
                let (row_tile, panel) = if rows_outer { (outer, inner) } else { (inner, outer) };
                let b = b.wrapping_add(panel * block.b_panel);
                let c = c.wrapping_add(panel * width);
                let mut bias = if block.bias.is_null() { block.bias } else { block.bias.wrapping_add(panel * width) };
                if I::IS_A_UNSIGNED {
                    let correction = corrections[panel * width..][..width].as_mut_ptr().cast::<f32>();
                    if row_tile == 0 {
                        // SAFETY: a whole panel of the block, and as many corrections.
                        unsafe { correct::<S, I, NR_VECTORS>(simd, &Block { b, ..block }, correction) };
                    }
                    bias = correction;
                }
                let m = fewest_rows + usize::from(row_tile < taller_tiles);
                let tile = Block { a, b, c, bias, m, n: width.min(block.n - panel * width), ..block };
                scattered.prefetch(scattered_share);
                let mut later_stream = None;
                let mut stream = &mut own_stream;
                if prefetches_later && inner % 2 == 1 {
                    match regions[0].take(piece_bytes).or_else(|| regions[1].take(piece_bytes)) {
                        Some((next, bytes)) => {
                            stream = later_stream.insert(PrefetchStream { next, step_bytes: bytes.div_ceil(block.k) })
                        }
                        None => prefetches_later = false,
                    }
                }
                // SAFETY: this tile lies inside the block.
                unsafe {
                    let row = first_row(row_tile);
                    let vectors = tile.n.div_ceil(S::F32_LANES);
                    let place = Place { row, finished };
                    match vectors {
                        1 => dispatch_rows::<S, I, 1>(simd, &tile, &addressing, place, stream),
                        2 if const { NR_VECTORS > 2 } => {
                            dispatch_rows::<S, I, 2>(simd, &tile, &addressing, place, stream)
                        }
                        3 if const { NR_VECTORS > 3 } => {
                            dispatch_rows::<S, I, 3>(simd, &tile, &addressing, place, stream)
                        }
                        _ => dispatch_rows::<S, I, NR_VECTORS>(simd, &tile, &addressing, place, stream),
                    }
                    if let Some(sink) = addressing.sink() {
                        let pitch = vectors * S::F32_LANES;
                        let values = std::slice::from_raw_parts_mut(finished, m * pitch);
                        sink(Tile {
                            rows: row..row + m,
                            columns: panel * width..panel * width + tile.n,
                            values,
                            pitch,
                        });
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

/// Writes what makes up for raising A's bytes: minus the product of a panel with a row of zeros that was raised.
#[inline(always)]
unsafe fn correct<S: Simd, I: Instruction<S>, const VECTORS: usize>(simd: S, panel: &Block, to: *mut f32) {
    let mut sums = [simd.splat_f32s(0.0); VECTORS];
    // SAFETY: the caller vouches for the panel, the instruction, and VECTORS vectors at `to`.
    unsafe {
        for k in 0..panel.k {
            let b_row = panel.b.add(k * panel.b_step).cast::<[S::f32s; VECTORS]>().read_unaligned();
            for (sum, b_vector) in sums.iter_mut().zip(b_row) {
                *sum = I::multiply_add(simd, I::broadcast(simd, 0.0), b_vector, *sum);
            }
        }
        for (vector, sum) in sums.into_iter().enumerate() {
            let negated = simd.sub_u32s(simd.splat_u32s(0), simd.transmute_u32s_f32s(sum));
            to.cast::<S::u32s>().add(vector).write_unaligned(negated);
        }
    }
}

/// Turns the tile's number of rows into a constant.
#[inline(always)]
unsafe fn dispatch_rows<S: Simd, I: Instruction<S>, const VECTORS: usize>(
    simd: S,
    tile: &Block,
    addressing: &impl Addressing,
    place: Place,
    stream: &mut PrefetchStream,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match tile.m {
            6 => microkernel::<S, I, 6, VECTORS>(simd, tile, addressing, place, stream),
            5 => microkernel::<S, I, 5, VECTORS>(simd, tile, addressing, place, stream),
            4 => microkernel::<S, I, 4, VECTORS>(simd, tile, addressing, place, stream),
            3 => microkernel::<S, I, 3, VECTORS>(simd, tile, addressing, place, stream),
            2 => microkernel::<S, I, 2, VECTORS>(simd, tile, addressing, place, stream),
            _ => microkernel::<S, I, 1, VECTORS>(simd, tile, addressing, place, stream),
        }
    }
}

/// Computes one tile of `MR` rows and `VECTORS` vectors of columns, which stays in registers through all of K.
#[inline(always)]
unsafe fn microkernel<S: Simd, I: Instruction<S>, const MR: usize, const VECTORS: usize>(
    simd: S,
    tile: &Block,
    addressing: &impl Addressing,
    Place { row: first_row, finished }: Place,
    stream: &mut PrefetchStream,
) {
    let mut accumulators = [[simd.splat_f32s(0.0); VECTORS]; MR];
    let mut a_rows = [tile.a; MR];
    let mut b = tile.b;
    let PrefetchStream { mut next, step_bytes } = *stream;
    // SAFETY: the caller vouches for MR rows of A and C, and for VECTORS vectors in each row of B and C.
    unsafe {
        for (row, a) in a_rows.iter_mut().enumerate() {
            *a = a.wrapping_add(addressing.a_row(first_row + row));
        }
        if tile.accumulate || addressing.sink().is_none() {
            for row in 0..MR {
                let c = tile.c.wrapping_add(addressing.c_row(first_row + row));
                for column in (0..VECTORS * S::F32_LANES).step_by(CACHE_LINE / size_of::<f32>()) {
                    prefetch(c.wrapping_add(column));
                }
            }
        }
        // Not unrolled: given two steps, the compiler loads for both first, and spills.
        for k in 0..tile.k {
            prefetch(next);
            let b_row = b.cast::<[S::f32s; VECTORS]>().read_unaligned();
            let offset = addressing.a_step(k);
            for (accumulators, a) in accumulators.iter_mut().zip(&a_rows) {
                let a_value = I::broadcast(simd, *a.wrapping_add(offset));
                for (accumulator, &b_vector) in accumulators.iter_mut().zip(&b_row) {
                    *accumulator = I::multiply_add(simd, a_value, b_vector, *accumulator);
                }
            }
            b = b.wrapping_add(tile.b_step);
            next = next.wrapping_add(step_bytes);
        }
        stream.next = next;
        let is_ragged = tile.is_trimmed && tile.n < VECTORS * S::F32_LANES;
        let last = Mask::first(simd, tile.n - (VECTORS - 1) * S::F32_LANES);
        let mask = |vector: usize| (vector + 1 == VECTORS && is_ragged).then_some(last);
        if tile.accumulate {
            for (row, accumulators) in accumulators.iter_mut().enumerate() {
                let c = tile.c.add(addressing.c_row(first_row + row));
                for (vector, sum) in accumulators.iter_mut().enumerate() {
                    *sum = I::add(simd, Vector::load_if(simd, mask(vector), c.add(vector * S::F32_LANES)).lanes, *sum);
                }
            }
        }
        if !tile.bias.is_null() {
            let biases = tile.bias.cast::<[S::f32s; VECTORS]>().read_unaligned();
            for accumulators in &mut accumulators {
                for (sum, &bias) in accumulators.iter_mut().zip(&biases) {
                    *sum = I::add(simd, *sum, bias);
                }
            }
        }
        let has_sink = addressing.sink().is_some();
        for (row, accumulators) in accumulators.into_iter().enumerate() {
            let to = match has_sink {
                true => finished.add(row * VECTORS * S::F32_LANES),
                false => tile.c.add(addressing.c_row(first_row + row)),
            };
            for (vector, lanes) in accumulators.into_iter().enumerate() {
                Vector { simd, lanes }.store_if(mask(vector), to.add(vector * S::F32_LANES));
            }
        }
    }
}
