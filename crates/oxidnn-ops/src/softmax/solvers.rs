//! The formulas on each back end.

use oxidnn_core::cpu::CpuInfo;
use oxidnn_core::cpu::math::{exp, log};
use oxidnn_core::gpu::SourceFile;
use oxidnn_core::plan::{Op, Solutions, Solver};
use oxidnn_core::source_file;

use super::SoftmaxProblem;
use crate::lines::cpu::{Exponentials, Formula, Pair, State, Sums};
use crate::lines::{INPUTS, cpu, gpu};

static SOURCE: SourceFile = source_file!("softmax.cu", gpu::SOURCE);

impl Op for SoftmaxProblem {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "lines_gpu", |it, info| gpu::portable(&it.lines(), &it.gpu_formula(), info)),
        Solver::gpu(1002, "lines_sm90", |it, info| gpu::clustered(&it.lines(), &it.gpu_formula(), info)),
        Solver::cpu(1003, "lines_cpu", Self::on_cpu),
    ];
}

impl SoftmaxProblem {
    fn gpu_formula(&self) -> gpu::Formula {
        let (log, gradient) = (if self.log { "Log" } else { "" }, if self.y.is_some() { "Gradient" } else { "" });
        gpu::Formula::new(&SOURCE, &format!("{log}Softmax{gradient}"))
    }

    fn on_cpu(&self, info: &CpuInfo) -> Solutions {
        Ok(match (self.y, self.log) {
            (None, false) => cpu::solution(self.lines(), info, |_| Forward::<false>),
            (None, true) => cpu::solution(self.lines(), info, |_| Forward::<true>),
            (Some(_), false) => cpu::solution(self.lines(), info, |_| Gradient::<false>),
            (Some(_), true) => cpu::solution(self.lines(), info, |_| Gradient::<true>),
        })
    }
}

struct Forward<const LOG: bool>;

impl<const LOG: bool> Formula for Forward<LOG> {
    type Total = Exponentials;

    #[inline(always)]
    fn terms(&self, [x, ..]: [f32; INPUTS]) -> Pair {
        (x, 0.0)
    }

    #[inline(always)]
    fn summary(&self, [largest, sum, _]: State, _: f32) -> Pair {
        (largest, if LOG { log(sum) } else { 1.0 / sum })
    }

    #[inline(always)]
    fn map(&self, [x, ..]: [f32; INPUTS], (largest, scale): Pair) -> f32 {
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

    #[inline(always)]
    fn summary(&self, [sum, ..]: State, _: f32) -> Pair {
        (sum, 0.0)
    }

    #[inline(always)]
    fn map(&self, [dy, y, ..]: [f32; INPUTS], (sum, _): Pair) -> f32 {
        if LOG { dy - exp(y) * sum } else { y * (dy - sum) }
    }
}
