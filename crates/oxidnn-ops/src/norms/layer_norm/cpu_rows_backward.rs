//! All of layer norm's gradients from one reading of x and dy, a row at a time.
//!
//! Each task sums the parameters' gradients over its own rows, and those sums are then added in order. The tasks depend
//! only on the shape, so results do not depend on the number of threads.

use std::ops::Range;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, for_each_vector, sum_vectors, try_with_scratch};
use pulp::Simd;

use super::cpu_rows::parameter;
use super::statistics::Saved;
use super::{NormProblem, slot};
use crate::engines::rows::cpu::{Matrix, Reader, Writer};
use crate::engines::rows::{OUTPUT, Rows, SUMMARIES};

const FEWEST_TASK_ELEMENTS: usize = 1 << 15;
/// A task has enough rows to outweigh its own sums.
const FEWEST_ROWS: usize = 16;
const ENOUGH_TASKS: usize = 32;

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
            let mut dx = Writer::new(dx, dx_data, buffer);
            let weights = parameter(&self.cpu, call, ("weight", weight, 1.0), weights);
            let (dweight, dbias) = sums.split_at_mut(length);
            dispatch!(isa, |simd| for index in range {
                let centre = mean.as_ref().map(|mean| *mean.first(mean_data, index));
                let rstd = *rstd.first(rstd_data, index);
                let inputs = [x.block(isa, index, all), dy.block(isa, index, all), weights];
                row_gradients(simd, inputs, centre, rstd, dweight, dbias, dx.block(index, all));
                dx.flush(isa);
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
    let saved = Saved::new(mean.unwrap_or(0.0), rstd);
    let [weighted, plain] = sum_vectors!(simd, dx.len(), |at| {
        let term = at.load(dy) * saved.normalised(at.load(x));
        let terms = [term * at.load(weight), at.load(dy) * at.load(weight)];
        at.add_to(dbias, at.load(dy));
        at.add_to(dweight, term);
        terms
    });
    let coefficients = saved.coefficients([weighted, if mean.is_some() { plain } else { 0.0 }], dx.len());
    for_each_vector!(simd, dx.len(), |at| {
        at.store(dx, saved.input_gradient(at.load(x), at.load(dy) * at.load(weight), coefficients))
    });
}

impl Solution for OnePass {
    fn config(&self) -> String {
        "rows".into()
    }

    fn cost(&self) -> Cost {
        self.rows.cost_in_one_pass(&self.cpu)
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
