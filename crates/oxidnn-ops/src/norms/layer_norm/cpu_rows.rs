//! Layer and RMS norm a whole row at a time, which suits short rows better than blocks do.

use std::ops::Range;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::{BATCH, CpuInfo, batches, for_each_vector, items_per_task, try_with_scratch};
use pulp::Simd;

use super::statistics::{Normaliser, moments};
use super::{Kind, NormProblem, Pass, cpu_rows_backward, slot};
use crate::engines::activation::Mode;
use crate::engines::rows::cpu::{Matrix, Reader, Writer};
use crate::engines::rows::{OUTPUT, Rows, SUMMARIES};

const LONGEST_ROW: usize = 1 << 16;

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
    Decline::unless(problem.post_ops().is_empty(), "no post-ops")?;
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

/// A parameter as f32, or `absent` throughout if the layer has none.
///
/// # Safety
/// The call must hold the parameter, which must be as long as the buffer.
pub unsafe fn parameter<'a>(
    cpu: &CpuInfo,
    call: &Call,
    (name, matrix, absent): (&str, &Option<Matrix>, f32),
    buffer: &'a mut [f32],
) -> &'a [f32] {
    let Some(matrix) = matrix else {
        buffer.fill(absent);
        return buffer;
    };
    // SAFETY: the caller's promise.
    unsafe { matrix.row(cpu.isa, call.tensor(name), 0, buffer) }
}

#[inline(always)]
fn normalise<S: Simd>(simd: S, normaliser: Normaliser, [x, weight, bias]: [&[f32]; 3], y: &mut [f32]) {
    for_each_vector!(simd, y.len(), |at| {
        at.store(y, normaliser.apply_to_vector(at.load(x)).mul_add(at.load(weight), at.load(bias)))
    });
}

impl OnePass {
    /// # Safety
    /// The call must hold the problem's tensors, and no other thread may be using these rows of the outputs.
    unsafe fn task(&self, call: &Call, range: Range<usize>) -> Result<()> {
        let isa = self.cpu.isa;
        let all = &(0..self.rows.length());
        let length = self.rows.length();
        let [Some(x), weight, bias, Some(y), means, rstds] = &self.matrices else { return Ok(()) };
        let [mean_data, rstd_data] = ["mean", "rstd"].map(|name| call.tensor_or_null(name));
        let epsilon = call.scalars.float("eps") as f32;
        // SAFETY: the caller's promise; every access is to one of `range`, and the statistics are f32.
        try_with_scratch([length; 4], |[inputs, weights, biases, outputs]| unsafe {
            let weight = parameter(&self.cpu, call, ("weight", weight, 1.0), weights);
            let bias = parameter(&self.cpu, call, ("bias", bias, 0.0), biases);
            let mut x = Reader::new(x, call.tensor("x"), inputs);
            let mut y = Writer::new(y, call.tensor("y"), outputs);
            let mut totals = [[0.0; 4]; BATCH];
            dispatch!(isa, |simd| for batch in batches(range, length) {
                for (total, index) in totals.iter_mut().zip(batch.clone()) {
                    *total = moments(simd, x.block(isa, index, all), self.is_centred, epsilon);
                }
                for (normaliser, index) in Normaliser::for_each(&totals, batch.len(), length, epsilon).iter().zip(batch)
                {
                    normalise(simd, *normaliser, [x.block(isa, index, all), weight, bias], y.block(index, all));
                    y.flush(isa);
                    let (mean, rstd) = normaliser.statistics();
                    means.iter().for_each(|means| means.first(mean_data, index).write(mean));
                    rstds.iter().for_each(|rstds| rstds.first(rstd_data, index).write(rstd));
                }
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
        // SAFETY: the caller's promise, and the ranges do not overlap.
        let task = |range| unsafe { self.task(call, range) };
        let count = self.rows.count();
        call.pool().try_for_each_range(count, items_per_task(&self.cpu, count, self.rows.length()), task)
    }
}
