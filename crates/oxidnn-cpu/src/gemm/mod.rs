//! The matrix kernel: one cache-sized block of C (+)= A B, on one thread, in f32 or in the words of a [`Product`].
//!
//! Tile     6 rows x 2 vectors with 16 registers, 6 x 4 with 32: 12 or 24 accumulators hide two FMA units' latency.
//! Step     Loads one row of B's panel and broadcasts one element of each row of A: 8 loads for 12 FMAs.
//! Traffic  A panel of B stays in L1 while all rows of A stream past it from L2, at 4 bytes a cycle. With
//!          [`LoopOrder::RowsOuter`] a tile of A stays, and B streams past at 11. Every step prefetches, or
//!          every fourth where the loop [is unrolled](is_unrolled).
//! Order    Each element is summed from zero in the order of K, then added to C, whatever the tile that it falls in.

#[cfg(all(any(unoptimized, test), any(target_arch = "x86_64", target_arch = "aarch64")))]
mod assembly;
mod microkernel;
mod strips;

use std::ops::Range;

use pulp::Simd;

use self::strips::loop_over_strips;
use crate::product::{Float, Instruction, Kernel, Product, sign_bits};
use crate::{IS_OPTIMISED, Isa, Output, PrefetchRegion};

/// The rows of a full tile.
pub const TILE_ROWS: usize = 6;

/// The bytes of a cache line: the most that one step can prefetch.
const CACHE_LINE: usize = 64;

/// The steps in one turn of an unrolled loop over K.
pub(crate) const UNROLL: usize = 4;

/// Whether a tile's loop over K is unrolled. A step of AVX2 takes only six cycles, so its counters and its prefetch hold up
/// the products, above all on a core that runs two threads. Small tiles are too rare to be worth the code.
pub(crate) const fn is_unrolled<S: Simd>(rows: usize, vectors: usize) -> bool {
    S::F32_LANES == 8 && rows >= 4 && vectors == 2
}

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
    /// Null, or a value to add to each column. With integer words it holds the bits of int32 values.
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
#[derive(Clone, Copy, Default)]
pub struct OffsetTables<'a> {
    /// `A[row, k]` is at `a_rows[row] + a_steps[k]`, with wrapping arithmetic.
    pub a_rows: &'a [usize],
    /// A's offset for each k.
    pub a_steps: &'a [usize],
    /// If `a_steps` is made of groups of consecutive offsets, their length. Each of the `runs` must start a group.
    pub adjacent_steps: Option<usize>,
    /// The steps to take, if not all.
    pub runs: Option<Runs>,
    /// `C[row, column]` is at `c_rows[row] + column`. A block that neither reads nor writes C needs none.
    pub c_rows: &'a [usize],
    /// What takes each finished tile, which is then not written to C. It needs an optimised build.
    pub sink: Option<Sink<'a>>,
}

/// The first `length` of every `period` steps along K. The last run must end where K does.
#[derive(Clone, Copy)]
pub struct Runs {
    /// The steps of a run.
    pub length: usize,
    /// The steps from the start of one run to that of the next.
    pub period: usize,
}

/// One finished tile of a block, or several that are above each other.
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

/// What applies an epilogue to finished tiles.
#[derive(Clone, Copy)]
pub enum Sink<'a> {
    /// The kernel itself, while they are in registers. The matrix kernel writes only its
    /// [words' type](crate::product::Word::output_type).
    Registers(&'a Output<'a>),
    /// A function, while they are in L1.
    Function(&'a dyn Fn(Tile)),
}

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
/// As for [`multiply`]. An [`Output`] must be valid for the block, and `adjacent_steps` must be true of the table.
pub unsafe fn multiply_indirect(product: Product, block: &Block, tables: OffsetTables, schedule: Schedule) {
    assert!(tables.a_rows.len() >= block.m && tables.a_steps.len() >= block.k);
    assert!(tables.c_rows.len() >= block.m || (tables.sink.is_some() && !block.accumulate));
    assert!(tables.runs.is_none_or(|it| it.length <= it.period && block.k % it.period == it.length % it.period));
    if let Some(Sink::Registers(output)) = tables.sink {
        assert!(output.rows.len() >= block.m && Some(output.dtype) == product.word().output_type());
    }
    assert!(tables.sink.is_none() || (IS_OPTIMISED && !block.is_trimmed));
    if block.m > 0 && block.n > 0 {
        // SAFETY: the caller's promise, and the tables are long enough.
        unsafe { product.run(Indirect { block, tables, schedule }) }
    }
}

/// Adds to each of `corrections` what makes up for [raising](crate::product::Word::is_raised) A's bytes, in a product with
/// that column of some rows of a panel. The corrections hold the bits of int32 values, and are as many as a panel is wide.
pub fn add_corrections(product: Product, rows: &[f32], corrections: &mut [f32]) {
    // SAFETY: this kernel asks for nothing but its instruction.
    unsafe { product.run(Correction { rows, corrections }) }
}

struct Correction<'a> {
    rows: &'a [f32],
    corrections: &'a mut [f32],
}

impl Kernel for Correction<'_> {
    /// Subtracts the product with a row of zeros that was raised.
    #[inline(always)]
    unsafe fn run<S: Simd, I: Instruction<S>>(self, simd: S) {
        let corrections = S::as_mut_simd_f32s(self.corrections).0;
        let vectors = const { panel_vectors::<S>() };
        let raised_zeros = sign_bits::<S, I>(simd);
        let mut sums = [simd.splat_f32s(0.0); 4];
        for row in S::as_simd_f32s(self.rows).0.chunks_exact(vectors) {
            for (sum, &b) in sums.iter_mut().zip(row) {
                // SAFETY: the caller vouches for the instruction.
                *sum = unsafe { I::multiply_add(simd, raised_zeros, b, *sum) };
            }
        }
        for (correction, sum) in corrections[..vectors].iter_mut().zip(sums) {
            let difference = simd.sub_u32s(simd.transmute_u32s_f32s(*correction), simd.transmute_u32s_f32s(sum));
            *correction = simd.transmute_f32s_u32s(difference);
        }
    }

    unsafe fn run_in_f32(self, _: Isa) {}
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

/// The same value, which on x86 the compiler can no longer relate to any other.
#[inline(always)]
fn opaque(#[allow(unused_mut)] mut value: usize) -> usize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the assembly has no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags));
    }
    value
}

/// Gives the offsets of A's and C's elements, by strides or by tables. Each index must be inside the block.
trait Addressing: Copy {
    unsafe fn a_row(&self, row: usize) -> usize;
    unsafe fn a_step(&self, k: usize) -> usize;
    unsafe fn c_row(&self, row: usize) -> usize;

    #[inline(always)]
    fn adjacent_steps(&self) -> usize {
        1
    }

    #[inline(always)]
    fn runs(&self) -> Option<Runs> {
        None
    }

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
        // If it saw a progression, the compiler would step a pointer for each row instead of one index.
        opaque(k.wrapping_mul(self.a_step))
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
    fn adjacent_steps(&self) -> usize {
        self.adjacent_steps.unwrap_or(1)
    }

    #[inline(always)]
    fn runs(&self) -> Option<Runs> {
        self.runs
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
    if assembly::takes(isa, block) && addressing.runs().is_none() {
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

/// The vectors in a [panel's width](panel_width).
const fn panel_vectors<S: Simd>() -> usize {
    if S::F32_LANES == 16 || S::REGISTER_COUNT == 32 { 4 } else { 2 }
}

/// The test is a constant, so each instruction set compiles one width.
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
        if const { panel_vectors::<S>() == 4 } {
            loop_over_strips::<S, I, 4>(simd, block, addressing, batch, schedule)
        } else {
            loop_over_strips::<S, I, 2>(simd, block, addressing, batch, schedule)
        }
    }
}
