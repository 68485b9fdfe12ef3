//! All of layer norm's gradients from one reading of x and dy, a row at a time.
//!
//! Each task sums the parameters' gradients over its own rows, and those sums are then added in order. The tasks depend
//! only on the shape, so results do not depend on the number of threads.

use std::ops::Range;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, try_with_scratch};
use pulp::Simd;

use super::statistics::{half_distance, normalised};
use super::{NormProblem, slot};
use crate::engines::rows::cpu::{Matrix, Reader};
use crate::engines::rows::{OUTPUT, Rows, SUMMARIES};

const FEWEST_TASK_ELEMENTS: usize = 1 << 16;
/// A task has enough rows to outweigh its own sums.
const FEWEST_ROWS: usize = 16;
const ENOUGH_TASKS: usize = 64;

struct OnePass {
    cpu: CpuInfo,
    rows: Rows,
    /// x, dy, weight, mean, rstd and dx.
    matrices: [Option<Matrix>; 6],
    /// dweight and dbias.
    sums: [Option<Matrix>; 2],
}

/// For the problems that [`cpu_rows::solve`](super::cpu_rows::solve) has accepted.
pub fn solve(problem: &NormProblem, cpu: &CpuInfo) -> Solutions {
    let rows = &problem.rows;
    let columns = problem.parameter_rows.as_ref();
    let columns = columns.ok_or(Decline::Needs("the gradient of a weight or a bias"))?;
    let matrices = [0, slot::DY, slot::WEIGHT, slot::MEAN, slot::RSTD, OUTPUT].map(|slot| Matrix::of_rows(rows, slot));
    boxed([OnePass {
        cpu: *cpu,
        rows: rows.clone(),
        matrices,
        sums: SUMMARIES.map(|slot| Matrix::of_summary(columns, slot)),
    }])
}

impl OnePass {
    /// Writes these rows of dx, and returns their part of dweight and then of dbias.
    ///
    /// # Safety
    /// The call must hold the problem's tensors, and no other thread may be using these rows of dx.
    unsafe fn task(&self, call: &Call, range: Range<usize>) -> Result<Vec<f32>> {
        // SAFETY: the caller's promise.
        let chain = |first: usize| unsafe { self.chain(call, first..range.end.min(first + LONGEST_CHAIN)) };
        if range.len() <= LONGEST_CHAIN {
            return chain(range.start);
        }
        let mut totals = memory::zeroed::<f64>(2 * self.rows.length())?;
        for sums in range.clone().step_by(LONGEST_CHAIN).map(chain) {
            totals.iter_mut().zip(sums?).for_each(|(total, sum)| *total += f64::from(sum));
        }
        memory::collect(totals.into_iter().map(|total| total as f32))
    }

    /// Does the work of [`task`](Self::task) for at most [`LONGEST_CHAIN`] rows.
    ///
    /// # Safety
    /// As for `task`.
    unsafe fn chain(&self, call: &Call, range: Range<usize>) -> Result<Vec<f32>> {
        let isa = self.cpu.isa;
        let all = &(0..self.rows.length());
        let length = self.rows.length();
        let mut sums = memory::zeroed::<f32>(2 * length)?;
        let [Some(x), Some(dy), weight, mean, Some(rstd), Some(dx)] = &self.matrices else { return Ok(sums) };
        let mean_data = call.tensor_or_null("mean");
        let [rstd_data, dx_data] = ["rstd", "dx"].map(|name| call.tensor(name));
        // SAFETY: the caller's promise; every access is to one of `range`, and the statistics are f32.
        try_with_scratch([length; 4], |[x_buffer, dy_buffer, weights, buffer]| unsafe {
            let mut x = Reader::new(x, call.tensor("x"), x_buffer);
            let mut dy = Reader::new(dy, call.tensor("dy"), dy_buffer);
            weights.fill(1.0);
            weight.iter().for_each(|weight| weight.read(isa, call.tensor("weight"), 0, all.clone(), weights));
            let (dweight, dbias) = sums.split_at_mut(length);
            dispatch!(isa, |simd| for index in range {
                let centre = mean.as_ref().map(|mean| *mean.first(mean_data, index));
                let rstd = *rstd.first(rstd_data, index);
                let inputs = [x.block(isa, index, all), dy.block(isa, index, all), weights];
                let in_place = dx.in_place(dx_data, index, all);
                let is_buffered = in_place.is_none();
                row_gradients(simd, inputs, centre, rstd, dweight, dbias, in_place.unwrap_or(buffer));
                if is_buffered {
                    dx.write(isa, dx_data, index, all.clone(), buffer);
                }
            });
        })?;
        Ok(sums)
    }
}

/// Writes one row of dx, and adds that row's terms to dweight and dbias.
#[inline(always)]
fn row_gradients<S: Simd>(
    simd: S,
    [x, dy, weight]: [&[f32]; 3],
    mean: Option<f32>,
    rstd: f32,
    dweight: &mut [f32],
    dbias: &mut [f32],
    dx: &mut [f32],
) {
    let centre = mean.unwrap_or(0.0);
    let whole = x.len() / S::F32_LANES * S::F32_LANES;
    let rest = [&x[whole..], &dy[whole..], &weight[whole..]];
    let tail = accumulate(pulp::Scalar, rest, (centre, rstd), &mut dweight[whole..], &mut dbias[whole..]);
    let mut slope = f64::from(tail.0);
    let mut offset = f64::from(tail.1);
    for first in (0..whole).step_by(LONGEST_CHAIN * S::F32_LANES) {
        let part = first..whole.min(first + LONGEST_CHAIN * S::F32_LANES);
        let inputs = [&x[part.clone()], &dy[part.clone()], &weight[part.clone()]];
        let sums = accumulate(simd, inputs, (centre, rstd), &mut dweight[part.clone()], &mut dbias[part]);
        slope += f64::from(sums.0);
        offset += f64::from(sums.1);
    }
    // The second factor of rstd comes last, since its square may leave the range of f32.
    let per_element = 1.0 / x.len() as f64;
    let slope = (2.0 * slope * per_element) as f32 * rstd;
    let offset = if mean.is_some() { (offset * per_element) as f32 } else { 0.0 };
    for (((dx, &x), dy), weight) in dx.iter_mut().zip(x).zip(dy).zip(weight) {
        *dx = (dy * weight - offset - half_distance(x, centre) * slope) * rstd;
    }
}

/// Adds to the parameters' gradients, and returns the row's sums of `dy weight normalised` and of `dy weight`.
#[inline(always)]
fn accumulate<S: Simd>(
    simd: S,
    [x, dy, weight]: [&[f32]; 3],
    (mean, rstd): (f32, f32),
    dweight: &mut [f32],
    dbias: &mut [f32],
) -> (f32, f32) {
    let mut slope = simd.splat_f32s(0.0);
    let mut offset = simd.splat_f32s(0.0);
    let inputs = S::as_simd_f32s(x).0.iter().zip(S::as_simd_f32s(dy).0).zip(S::as_simd_f32s(weight).0);
    let outputs = S::as_mut_simd_f32s(dweight).0.iter_mut().zip(S::as_mut_simd_f32s(dbias).0);
    for (((&x, &dy), &weight), (dweight, dbias)) in inputs.zip(outputs) {
        let term = simd.mul_f32s(dy, normalised(simd, x, mean, rstd));
        *dweight = simd.add_f32s(*dweight, term);
        *dbias = simd.add_f32s(*dbias, dy);
        slope = simd.mul_add_e_f32s(term, weight, slope);
        offset = simd.mul_add_e_f32s(dy, weight, offset);
    }
    (simd.reduce_sum_f32s(slope), simd.reduce_sum_f32s(offset))
}

impl Solution for OnePass {
    fn config(&self) -> String {
        "rows".into()
    }

    fn cost(&self) -> Cost {
        self.cpu.parallel(
            (self.rows.count() * self.rows.length()).div_ceil(FEWEST_TASK_ELEMENTS),
            FEWEST_TASK_ELEMENTS as f64,
        )
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let count = self.rows.count();
        let length = self.rows.length();
        let per_task = count.div_ceil(ENOUGH_TASKS).max(FEWEST_TASK_ELEMENTS / length).max(FEWEST_ROWS);
        // SAFETY: the caller's promise, and the ranges do not overlap.
        let parts = call.pool().try_map_ranges(count, per_task, |range| unsafe { self.task(call, range) })?;
        let add = |mut total: Vec<f32>, part: Vec<f32>| {
            total.iter_mut().zip(part).for_each(|(total, part)| *total += part);
            total
        };
        let totals = parts.into_iter().reduce(add).unwrap_or_default();
        for ((matrix, name), total) in self.sums.iter().zip(["dweight", "dbias"]).zip(totals.chunks(length)) {
            // SAFETY: the whole of an output.
            matrix
                .iter()
                .for_each(|matrix| unsafe { matrix.write(self.cpu.isa, call.tensor(name), 0, 0..length, total) });
        }
        Ok(())
    }
}
