//! The formulas on each back end.

use oxidnn_core::gpu::SourceFile;
use oxidnn_core::plan::{Op, Solutions, Solver};
use oxidnn_core::source_file;
use oxidnn_cpu::CpuInfo;
use oxidnn_cpu::math::exp;

use super::SoftmaxProblem;
use crate::engines::rows::cpu::{Exponentials, Formula, Pair, State, Summary, Sums};
use crate::engines::rows::{INPUTS, cpu, gpu};

static SOURCE: SourceFile = source_file!("softmax.cu", gpu::SOURCE);

/// A logarithm of less than this magnitude is that of a probability of nearly 1.
pub(super) const NEARLY_CERTAIN: f32 = 1.0 / 32.0;

impl Op for SoftmaxProblem {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "lines_gpu", |it, info| gpu::portable(&it.rows(), &it.gpu_formula(), info)),
        Solver::gpu(1002, "lines_sm90", |it, info| gpu::clustered(&it.rows(), &it.gpu_formula(), info)),
        Solver::cpu(1003, "lines_cpu", Self::on_cpu),
        Solver::cpu(1004, "one_pass_cpu", super::cpu::rows::solve),
        Solver::cpu(1005, "columns_cpu", super::cpu::columns::solve),
    ];
}

impl SoftmaxProblem {
    fn gpu_formula(&self) -> gpu::Formula {
        let log = if self.log { "Log" } else { "" };
        let gradient = if self.y.is_some() { "Gradient" } else { "" };
        gpu::Formula::new(&SOURCE, &format!("{log}Softmax{gradient}"))
    }

    pub(super) fn on_cpu(&self, info: &CpuInfo) -> Solutions {
        Ok(match (self.y, self.log) {
            (None, false) => cpu::solution(self.rows(), info, |_| Forward::<false>),
            (None, true) => cpu::solution(self.rows(), info, |_| Forward::<true>),
            (Some(_), false) => cpu::solution(self.rows(), info, |_| Gradient::<false>),
            (Some(_), true) => cpu::solution(self.rows(), info, |_| Gradient::<true>),
        })
    }
}

struct Forward<const LOG: bool>;

impl<const LOG: bool> Formula for Forward<LOG> {
    type Total = Exponentials<LOG>;

    #[inline(always)]
    fn terms(&self, [x, ..]: [f32; INPUTS]) -> Pair {
        (x, 0.0)
    }

    #[inline(always)]
    fn summary(&self, total @ [largest, sum, ..]: State, _: f64) -> Summary {
        (largest as f32, if LOG { Exponentials::logarithm(total) } else { 1.0 / sum as f32 }, 0.0, 0.0)
    }

    #[inline(always)]
    fn map(&self, [x, ..]: [f32; INPUTS], (largest, scale, ..): Summary) -> f32 {
        if LOG { x - largest - scale } else { exp(x - largest) * scale }
    }
}

struct Gradient<const LOG: bool>;

impl<const LOG: bool> Formula for Gradient<LOG> {
    type Total = Sums<1>;

    #[inline(always)]
    fn terms(&self, [dy, y, ..]: [f32; INPUTS]) -> Pair {
        (if LOG { dy } else { y * dy }, 0.0)
    }

    /// The sum, and the |y| below which `map` takes its second form. That form would turn an infinite sum into NaN.
    #[inline(always)]
    fn summary(&self, [sum, ..]: State, _: f64) -> Summary {
        (sum as f32, if (sum as f32).is_finite() { NEARLY_CERTAIN } else { 0.0 }, 0.0, 0.0)
    }

    #[inline(always)]
    fn map(&self, [dy, y, ..]: [f32; INPUTS], (sum, near, ..): Summary) -> f32 {
        if !LOG {
            return y * (dy - sum);
        }
        // Where the probability is nearly 1, dy - exp(y) sum would cancel, so it is taken as (dy - sum) - (exp(y) - 1) sum.
        let less_one = y * (1.0 + y * (1.0 / 2.0 + y * (1.0 / 6.0 + y * (1.0 / 24.0))));
        let probability = exp(y);
        let (first, factor) = if y.abs() < near { (dy - sum, less_one) } else { (dy, probability) };
        first - factor * sum
    }
}
