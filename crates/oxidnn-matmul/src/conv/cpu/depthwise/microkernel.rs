//! The depthwise microkernel, in which each lane of a vector has a GEMM of its own.

use oxidnn_core::dispatch;
use oxidnn_core::tensor::DType;
use oxidnn_cpu::element::Element;
use oxidnn_cpu::gemm::{OffsetTables, Sink, Tile};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::vector::Vector;
use oxidnn_cpu::{Isa, with_element};
use pulp::Simd;

/// The rows of a tile, which cover a 3x3 filter's gradient exactly.
pub const ROWS: usize = 9;
const FEW_ROWS: usize = 4;
// These are the cycles of one step of a tile, and of starting and storing the tile.
const STEP_CYCLES: f64 = 6.0;
const TILE_CYCLES: f64 = 20.0;

/// `C[row, lane] (+)= sum over k of A[row, k, lane] B[k, lane]`, with the rows and steps in tables.
#[derive(Clone, Copy)]
pub struct Microkernel<'a> {
    /// Its elements have the type `a_type`, which must be an [`Element`].
    pub a: *const f32,
    pub a_type: DType,
    pub b: *const f32,
    pub b_steps: &'a [usize],
    /// With a sink, it is room for [`ROWS`] rows of whole vectors, and there must be no more steps than make one chain.
    pub c: *mut f32,
    /// They must have no runs.
    pub tables: OffsetTables<'a>,
    /// The channels: at least a vector. Unless they are whole vectors, the last overlaps the one before it, and then
    /// there must be no more steps than make one chain, and nothing to accumulate.
    pub lanes: usize,
    pub accumulate: bool,
    /// Null, or a value to add to each lane at the end.
    pub bias: *const f32,
}

impl Microkernel<'_> {
    pub fn cycles(isa: Isa, m: usize, lanes: usize, k: usize) -> f64 {
        let last = match m % ROWS {
            0 => 0.0,
            1 => 0.3,
            2..=FEW_ROWS => 0.55,
            _ => 1.0,
        };
        ((m / ROWS) as f64 + last) * lanes.div_ceil(isa.lanes()) as f64 * (STEP_CYCLES * k as f64 + TILE_CYCLES)
    }

    /// # Safety
    /// Every element that this names must be valid, and C must be this thread's alone.
    pub unsafe fn sum(&self, isa: Isa) {
        let k = self.tables.a_steps.len();
        for first in (0..k.max(1)).step_by(LONGEST_CHAIN) {
            let steps = first..k.min(first + LONGEST_CHAIN);
            let chain = Self {
                bias: if steps.end == k { self.bias } else { std::ptr::null() },
                b_steps: &self.b_steps[steps.clone()],
                tables: OffsetTables { a_steps: &self.tables.a_steps[steps], ..self.tables },
                accumulate: self.accumulate || first > 0,
                ..*self
            };
            // SAFETY: some of the steps that the caller vouches for.
            dispatch!(isa, |simd| with_element!(self.a_type, T => unsafe { chain.sum_with::<_, T>(simd) }));
        }
    }

    #[inline(always)]
    unsafe fn sum_with<S: Simd, T: Element>(self, simd: S) {
        let OffsetTables { a_rows, c_rows, sink, .. } = self.tables;
        let pitch = self.lanes.next_multiple_of(S::F32_LANES);
        let packed_rows: [usize; ROWS] = std::array::from_fn(|row| row * pitch);
        for (tile, a_rows) in a_rows.chunks(ROWS).enumerate() {
            let rows = tile * ROWS..tile * ROWS + a_rows.len();
            let c_rows = match sink {
                Some(Sink::Registers(output)) => &output.rows[rows.clone()],
                Some(Sink::Function(_)) => &packed_rows,
                None => &c_rows[rows.clone()],
            };
            // SAFETY: the caller's promise.
            unsafe {
                match a_rows.len() {
                    1 => self.tiles::<S, T, 1>(simd, a_rows, c_rows),
                    2..=FEW_ROWS => self.tiles::<S, T, FEW_ROWS>(simd, a_rows, c_rows),
                    _ => self.tiles::<S, T, ROWS>(simd, a_rows, c_rows),
                }
                if let Some(Sink::Function(sink)) = sink {
                    let values = std::slice::from_raw_parts_mut(self.c, rows.len() * pitch);
                    sink(Tile { rows, columns: 0..self.lanes, values, pitch });
                }
            }
        }
    }

    /// Computes all lanes of some rows. If those are fewer than `MR`, it repeats the last, and stores the same results again.
    #[inline(always)]
    unsafe fn tiles<S: Simd, T: Element, const MR: usize>(self, simd: S, a_rows: &[usize], c_rows: &[usize]) {
        let Self { a, b, b_steps, c, tables: OffsetTables { a_steps, sink, .. }, lanes, accumulate, bias, .. } = self;
        let a = a.cast::<T>();
        let mut from = [a; MR];
        let mut to = [0; MR];
        for row in 0..MR {
            let at = row.min(a_rows.len() - 1);
            from[row] = a.wrapping_add(a_rows[at]);
            to[row] = c_rows[at];
        }
        for vector in 0..lanes.div_ceil(S::F32_LANES) {
            let lane = (vector * S::F32_LANES).min(lanes - S::F32_LANES);
            let mut accumulators = [Vector::splat(simd, 0.0); MR];
            // SAFETY: the caller's promise.
            unsafe {
                for (a_step, b_step) in a_steps.iter().zip(b_steps) {
                    let weights = Vector::load(simd, b.add(b_step.wrapping_add(lane)));
                    let offset = a_step.wrapping_add(lane);
                    for row in 0..MR {
                        let values = T::load(simd, from[row].wrapping_add(offset), S::F32_LANES);
                        accumulators[row] = values.mul_add(weights, accumulators[row]);
                    }
                }
                if accumulate {
                    for row in 0..MR {
                        accumulators[row] = accumulators[row] + Vector::load(simd, c.add(to[row] + lane));
                    }
                }
                if !bias.is_null() {
                    let bias = Vector::load(simd, bias.add(lane));
                    for accumulator in &mut accumulators {
                        *accumulator = *accumulator + bias;
                    }
                }
                if let Some(Sink::Registers(output)) = sink {
                    let mut tile = [[accumulators[0]]; MR];
                    for row in 0..MR {
                        tile[row] = [accumulators[row]];
                    }
                    with_element!(output.dtype, U => output.write::<S, U, MR, 1>(simd, tile, to, (lane, S::F32_LANES)));
                    continue;
                }
                for row in 0..MR {
                    accumulators[row].store(c.add(to[row] + lane));
                }
            }
        }
    }
}
