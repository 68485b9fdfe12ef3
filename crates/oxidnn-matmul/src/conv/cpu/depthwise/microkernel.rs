//! The depthwise microkernel, in which each lane of a vector has a GEMM of its own.

use oxidnn_core::dispatch;
use oxidnn_cpu::gemm::OffsetTables;
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{Isa, multiply_add};
use pulp::Simd;

/// The rows of a tile, which cover a 3x3 filter's gradient exactly.
const ROWS: usize = 9;
// These are the cycles of one step of a tile, and of starting and storing the tile.
const STEP_CYCLES: f64 = 6.0;
const TILE_CYCLES: f64 = 20.0;

/// `C[row, lane] (+)= sum over k of A[row, k, lane] B[k, lane]`, with the rows and steps in tables.
pub struct Microkernel<'a> {
    pub a: *const f32,
    pub b: *const f32,
    pub b_step: usize,
    pub c: *mut f32,
    pub tables: OffsetTables<'a>,
    /// The channels, which are rounded up to whole vectors.
    pub lanes: usize,
    pub accumulate: bool,
}

impl Microkernel<'_> {
    pub fn cycles(isa: Isa, m: usize, lanes: usize, k: usize) -> f64 {
        (m.div_ceil(ROWS) * lanes.div_ceil(isa.lanes())) as f64 * (STEP_CYCLES * k as f64 + TILE_CYCLES)
    }

    /// # Safety
    /// Every element that this names must be valid, and C must be this thread's alone.
    pub unsafe fn sum(&self, isa: Isa) {
        for (index, a_steps) in self.tables.a_steps.chunks(LONGEST_CHAIN).enumerate() {
            let chain = Self {
                b: self.b.wrapping_add(index * LONGEST_CHAIN * self.b_step),
                tables: OffsetTables { a_steps, ..self.tables },
                accumulate: self.accumulate || index > 0,
                ..*self
            };
            // SAFETY: some of the steps that the caller vouches for.
            dispatch!(isa, |simd| unsafe { chain.sum_with(simd) });
        }
    }

    #[inline(always)]
    unsafe fn sum_with<S: Simd>(&self, simd: S) {
        let &Self { a, b, b_step, c, tables: OffsetTables { a_rows, a_steps, c_rows }, lanes, accumulate } = self;
        for (a_rows, c_rows) in a_rows.chunks(ROWS).zip(c_rows.chunks(ROWS)) {
            // A short tile repeats its last row, and stores the same results there again.
            let mut from = [a; ROWS];
            let mut to = [c; ROWS];
            for row in 0..ROWS {
                let at = row.min(a_rows.len() - 1);
                from[row] = a.wrapping_add(a_rows[at]);
                to[row] = c.wrapping_add(c_rows[at]);
            }
            for lane in (0..lanes).step_by(S::F32_LANES) {
                let mut accumulators = [simd.splat_f32s(0.0); ROWS];
                // SAFETY: the caller's promise.
                unsafe {
                    let mut b = b.add(lane);
                    for step in a_steps {
                        let weights = b.cast::<S::f32s>().read_unaligned();
                        let offset = step.wrapping_add(lane);
                        for row in 0..ROWS {
                            let values = from[row].wrapping_add(offset).cast::<S::f32s>().read_unaligned();
                            accumulators[row] = multiply_add(simd, values, weights, accumulators[row]);
                        }
                        b = b.wrapping_add(b_step);
                    }
                    for row in (0..ROWS).filter(|_| accumulate) {
                        accumulators[row] =
                            simd.add_f32s(accumulators[row], to[row].add(lane).cast::<S::f32s>().read_unaligned());
                    }
                    for row in 0..ROWS {
                        to[row].add(lane).cast::<S::f32s>().write_unaligned(accumulators[row]);
                    }
                }
            }
        }
    }
}
