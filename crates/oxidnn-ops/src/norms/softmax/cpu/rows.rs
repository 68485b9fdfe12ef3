//! Softmax a whole row at a time, where its elements are neighbours.

use std::ops::Range;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::math::exp_of_vector;
use oxidnn_cpu::vector::largest;
use oxidnn_cpu::{BATCH, CpuInfo, Isa, batches, for_each_vector, items_per_task, sum_vectors, try_with_scratch};
use pulp::Simd;

use super::{log_gradient, rest_and_leaders, unless_blended};
use crate::engines::rows::cpu::{Exponentials, Matrix, Reader, Writer};
use crate::engines::rows::{OUTPUT, Rows};
use crate::norms::softmax::SoftmaxProblem;

const LONGEST_ROW: usize = 1 << 18;

#[derive(Clone)]
struct OnePass {
    problem: SoftmaxProblem,
    rows: Rows,
    cpu: CpuInfo,
    /// x or dy, y going backward, and the output.
    matrices: [Option<Matrix>; 3],
}

pub fn solve(problem: &SoftmaxProblem, cpu: &CpuInfo) -> Solutions {
    let rows = problem.rows();
    Decline::unless(!problem.input.is_empty(), "an x that has elements")?;
    Decline::unless(rows.are_contiguous() && rows.length() > 1, "softmax axes that are the fastest in memory")?;
    Decline::unless_at_most("a row's length", rows.length(), LONGEST_ROW)?;
    let matrices = [0, 1, OUTPUT].map(|slot| Matrix::of_rows(&rows, slot));
    unless_blended(OnePass { problem: problem.clone(), rows, cpu: *cpu, matrices }, problem, cpu)
}

#[inline(always)]
fn softmax<S: Simd>(simd: S, x: &[f32], y: &mut [f32]) {
    let largest = largest(simd, x, f32::MIN);
    let [sum] = sum_vectors!(simd, x.len(), |at| {
        let exponential = exp_of_vector(at.load(x) - largest);
        at.store(y, exponential);
        [exponential]
    });
    let scale = 1.0 / sum as f32;
    for_each_vector!(simd, x.len(), |at| {
        let probability = at.load(y) * scale;
        at.store(y, probability)
    });
}

#[inline(always)]
fn largest_and_rest<S: Simd>(simd: S, x: &[f32]) -> [f32; 2] {
    let largest = largest(simd, x, f32::MIN);
    let [rest, leaders] = sum_vectors!(simd, x.len(), |at| rest_and_leaders(at.load(x) - largest));
    [largest, (rest + (leaders - 1.0)) as f32]
}

/// Log-softmax of a batch of rows, whose logarithms are taken together.
///
/// # Safety
/// The rows must exist, and be this thread's to write.
#[inline(always)]
unsafe fn log_softmax<S: Simd>(
    simd: S,
    isa: Isa,
    x: &mut Reader,
    y: &mut Writer,
    batch: Range<usize>,
    all: &Range<usize>,
) {
    let mut totals = [[0.0; 2]; BATCH];
    // SAFETY: the caller's promise.
    unsafe {
        for (total, row) in totals.iter_mut().zip(batch.clone()) {
            *total = largest_and_rest(simd, x.block(isa, row, all));
        }
        for [largest, rest] in &mut totals[..batch.len()] {
            *rest = Exponentials::logarithm([f64::from(*largest), f64::from(*rest), 0.0, 0.0]);
        }
        for (&[largest, logarithm], row) in totals.iter().zip(batch) {
            let (from, to) = (x.block(isa, row, all), y.block(row, all));
            for_each_vector!(simd, from.len(), |at| at.store(to, at.load(from) - largest - logarithm));
            y.flush(isa);
        }
    }
}

#[inline(always)]
fn softmax_gradient<S: Simd>(simd: S, dy: &[f32], y: &[f32], dx: &mut [f32]) {
    let sum = sum_vectors!(simd, dy.len(), |at| [at.load(y) * at.load(dy)])[0] as f32;
    for_each_vector!(simd, dy.len(), |at| at.store(dx, at.load(y) * (at.load(dy) - sum)));
}

#[inline(always)]
fn log_softmax_gradient<S: Simd>(simd: S, dy: &[f32], y: &[f32], dx: &mut [f32]) {
    let sum = sum_vectors!(simd, dy.len(), |at| [at.load(dy)])[0] as f32;
    for_each_vector!(simd, dy.len(), |at| at.store(dx, log_gradient(simd, at.load(y), at.load(dy), sum)));
}

impl OnePass {
    /// # Safety
    /// The call must hold the problem's tensors, and no other thread may be using these rows of the output.
    unsafe fn task(&self, call: &Call, range: Range<usize>) -> Result<()> {
        let isa = self.cpu.isa;
        let all = &(0..self.rows.length());
        let [Some(input), y, Some(output)] = &self.matrices else { return Ok(()) };
        let [input_name, output_name] = self.problem.names();
        // SAFETY: the caller's promise; every access is to one of `range`.
        try_with_scratch([all.len(); 3], |[inputs, ys, outputs]| unsafe {
            let mut input = Reader::new(input, call.tensor(input_name), inputs);
            let mut y = y.as_ref().map(|y| Reader::new(y, call.tensor("y"), ys));
            let mut output = Writer::new(output, call.tensor(output_name), outputs);
            if y.is_none() && self.problem.log {
                return dispatch!(isa, |simd| for batch in batches(range, all.len()) {
                    log_softmax(simd, isa, &mut input, &mut output, batch, all);
                });
            }
            dispatch!(isa, |simd| for row in range {
                let from = input.block(isa, row, all);
                let to = output.block(row, all);
                match (&mut y, self.problem.log) {
                    (None, _) => softmax(simd, from, to),
                    (Some(y), false) => softmax_gradient(simd, from, y.block(isa, row, all), to),
                    (Some(y), true) => log_softmax_gradient(simd, from, y.block(isa, row, all), to),
                }
                output.flush(isa);
            });
        })
    }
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
        let per_task = items_per_task(&self.cpu, count, self.rows.length());
        // SAFETY: the caller's promise, and the ranges do not overlap.
        call.pool().try_for_each_range(count, per_task, |range| unsafe { self.task(call, range) })
    }
}
