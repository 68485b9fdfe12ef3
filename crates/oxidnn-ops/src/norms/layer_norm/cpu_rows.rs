//! Layer and RMS norm a whole row at a time, which suits short rows better than blocks do.

use std::ops::Range;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, try_with_scratch};
use pulp::Simd;

use super::statistics::{Normaliser, needs_f64};
use super::{Kind, NormProblem, Pass, cpu_rows_backward, slot};
use crate::engines::activation::Mode;
use crate::engines::rows::cpu::{Matrix, Moments, Reader, State};
use crate::engines::rows::{OUTPUT, Rows, SUMMARIES};

const LONGEST_ROW: usize = 1 << 16;
/// A task has about this many elements.
const TASK_ELEMENTS: usize = 1 << 15;

struct OnePass {
    cpu: CpuInfo,
    rows: Rows,
    is_centred: bool,
    /// x, weight, bias, y, mean and rstd.
    matrices: [Option<Matrix>; 6],
}

pub fn solve(problem: &NormProblem, cpu: &CpuInfo) -> Solutions {
    let NormProblem { layer, rows, .. } = problem;
    Decline::unless(!matches!(layer.kind, Kind::Group(_)), "a layer norm or an RMS norm")?;
    Decline::unless(layer.activation == Mode::Identity, "no activation")?;
    Decline::unless(layer.residual.is_none(), "no residual")?;
    Decline::unless(!layer.x.is_empty(), "an x that has elements")?;
    Decline::unless(rows.are_contiguous(), "normalised axes that are the fastest in memory")?;
    Decline::unless_at_most("a row's length", rows.length(), LONGEST_ROW)?;
    if let Pass::Backward { .. } = problem.pass {
        return cpu_rows_backward::solve(problem, cpu);
    }
    let matrices =
        [0, slot::WEIGHT, slot::BIAS, OUTPUT, SUMMARIES[0], SUMMARIES[1]].map(|slot| Matrix::of_rows(rows, slot));
    boxed([OnePass { cpu: *cpu, rows: rows.clone(), is_centred: layer.is_centred(), matrices }])
}

/// The sums of `x - centre` and of its square.
#[inline(always)]
fn deviations<S: Simd>(simd: S, x: &[f32], centre: f32) -> (f32, f32) {
    let (vectors, rest) = S::as_simd_f32s(x);
    let centres = simd.splat_f32s(centre);
    let mut sum = simd.splat_f32s(0.0);
    let mut squares = simd.splat_f32s(0.0);
    for &x in vectors {
        let deviation = simd.sub_f32s(x, centres);
        sum = simd.add_f32s(sum, deviation);
        squares = simd.mul_add_e_f32s(deviation, deviation, squares);
    }
    let mut sum = simd.reduce_sum_f32s(sum);
    let mut squares = simd.reduce_sum_f32s(squares);
    for x in rest {
        sum += x - centre;
        squares += (x - centre) * (x - centre);
    }
    (sum, squares)
}

/// A row's [`Moments`].
#[inline(always)]
fn moments<S: Simd>(simd: S, x: &[f32], is_centred: bool, epsilon: f32) -> State {
    // Any origin near the mean will do, since the sum of the distances from it makes up for its error.
    let origin = if is_centred { x[0] + deviations(simd, x, x[0]).0 * (1.0 / x.len() as f32) } else { 0.0 };
    let mut distances = 0.0;
    let mut squares = 0.0;
    for chains in x.chunks(LONGEST_CHAIN * S::F32_LANES) {
        let sums = deviations(simd, chains, origin);
        distances += f64::from(sums.0);
        squares += f64::from(sums.1);
    }
    let total = [origin.into(), if is_centred { distances } else { 0.0 }, squares, x.len() as f64];
    match (needs_f64(total, epsilon), is_centred) {
        (false, _) => total,
        (true, true) => Moments::<true>::in_f64(x),
        (true, false) => Moments::<false>::in_f64(x),
    }
}

impl OnePass {
    /// # Safety
    /// The call must hold the problem's tensors, and no other thread may be using these rows of the outputs.
    unsafe fn task(&self, call: &Call, range: Range<usize>) -> Result<()> {
        let isa = self.cpu.isa;
        let all = &(0..self.rows.length());
        let length = self.rows.length();
        let [Some(x), weight, bias, Some(y), means, rstds] = &self.matrices else { return Ok(()) };
        let y_data = call.tensor("y");
        let [mean_data, rstd_data] = ["mean", "rstd"].map(|name| call.tensor_or_null(name));
        let epsilon = call.scalars.float("eps") as f32;
        // SAFETY: the caller's promise; every access is to one of `range`, and the statistics are f32.
        try_with_scratch([length; 4], |[inputs, weights, biases, outputs]| unsafe {
            for (matrix, name, absent, to) in [(weight, "weight", 1.0, &mut *weights), (bias, "bias", 0.0, biases)] {
                match matrix {
                    Some(matrix) => matrix.read(isa, call.tensor(name), 0, all.clone(), to),
                    None => to.fill(absent),
                }
            }
            let mut x = Reader::new(x, call.tensor("x"), inputs);
            dispatch!(isa, |simd| for index in range {
                let x = x.block(isa, index, all);
                let normaliser = Normaliser::new(moments(simd, x, self.is_centred, epsilon), length as f64, epsilon);
                let in_place = y.in_place(y_data, index, all);
                let is_buffered = in_place.is_none();
                for (((y, x), weight), bias) in
                    in_place.unwrap_or(outputs).iter_mut().zip(x).zip(&*weights).zip(&*biases)
                {
                    *y = normaliser.apply(*x) * weight + bias;
                }
                if is_buffered {
                    y.write(isa, y_data, index, all.clone(), outputs);
                }
                let (mean, rstd) = normaliser.statistics();
                means.iter().for_each(|means| means.first(mean_data, index).write(mean));
                rstds.iter().for_each(|rstds| rstds.first(rstd_data, index).write(rstd));
            });
        })
    }
}

impl Solution for OnePass {
    fn config(&self) -> String {
        "rows".into()
    }

    fn cost(&self) -> Cost {
        // Long rows wait on one chain of additions here, and not in blocks.
        let cycles = if self.rows.length() <= 1024 { 1.0 } else { 2.0 };
        self.cpu
            .parallel((self.rows.count() * self.rows.length()).div_ceil(TASK_ELEMENTS), cycles * TASK_ELEMENTS as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise, and the ranges do not overlap.
        let task = |range| unsafe { self.task(call, range) };
        call.pool().try_for_each_range(self.rows.count(), TASK_ELEMENTS.div_ceil(self.rows.length()), task)
    }
}
