//! The post-ops that reduce the output: `sum`, `mean` and `variance`.
//!
//! They take the output as it is stored, so they can be steps that follow any solution, and read it once more. Kernels that
//! take them as they store their output have solvers of their own.

use std::sync::Arc;

use oxidnn_core::device::Target;
use oxidnn_core::gpu::SourceFile;
use oxidnn_core::plan::{Decline, Program, Solution, Solutions, Step, boxed};
use oxidnn_core::source_file;
use oxidnn_core::tensor::TensorDesc;

use super::{Entry, PostOp};
use crate::engines::rows::cpu::{Formula, Moments, Pair, State, Summary, Sums};
use crate::engines::rows::{INPUTS, Rows, SUMMARIES, cpu, gpu};

static SOURCE: SourceFile = source_file!("reductions.cu", gpu::SOURCE);

/// The reductions of one tensor.
pub struct Reductions(Vec<Pass>);

/// One reading of the tensor. A mean and a variance of the same shape share one.
struct Pass {
    rows: Rows,
    is_sum: bool,
    /// The shape of its results.
    shape: Vec<usize>,
}

impl Reductions {
    /// Each of `entries` must be a reduction whose tensor has the rank of `source`.
    pub fn new((name, source): (&'static str, TensorDesc), entries: &[Entry]) -> Self {
        let mut passes = Vec::<Pass>::new();
        for (op, (result_name, result)) in entries.iter().filter_map(|&(op, tensor)| Some((op, tensor?))) {
            let is_sum = op == PostOp::Sum;
            let shape = result.shape().to_vec();
            let shared = passes.iter().position(|pass| pass.is_sum == is_sum && pass.shape == shape);
            let rows = match shared {
                Some(index) => passes.remove(index).rows,
                None => Rows::new(name, &source, |axis| shape.get(axis) == Some(&1)),
            };
            let rows = rows.with(SUMMARIES[usize::from(op == PostOp::Variance)], result_name, result.expanded(&source));
            passes.push(Pass { rows, is_sum, shape });
        }
        Self(passes)
    }

    /// Each of `solutions`, which write the source, followed by the fastest steps. If those need a workspace, the best
    /// solution that needs none is also offered with steps that need none.
    pub fn after(&self, mut solutions: Vec<Box<dyn Solution>>, target: &Target) -> Solutions {
        // Such an error is bounded for each element, and not for a sum of many.
        solutions.retain(|solution| solution.method_error() == 0.0);
        Decline::unless(!solutions.is_empty(), "post-ops without a sum, a mean or a variance")?;
        let by_cost = |solutions: Vec<Box<dyn Solution>>| {
            let mut solutions = Vec::from_iter(solutions.into_iter().map(Arc::<dyn Solution>::from));
            solutions.sort_by_cached_key(|solution| target.costs().microseconds(&solution.cost()).to_bits());
            solutions
        };
        let mains = by_cost(solutions);
        let passes = self.0.iter().map(|pass| pass.solve(target).map(by_cost)).collect::<Result<Vec<_>, _>>()?;
        let best_within = |limit: usize| {
            Vec::from_iter(passes.iter().filter_map(|pass| pass.iter().find(|it| it.workspace() <= limit)))
        };

        let fastest = best_within(usize::MAX);
        let mut programs = Vec::from_iter(mains.iter().map(|main| sequence(main, &fastest)));
        let leanest = best_within(0);
        if leanest.len() == passes.len() && fastest.iter().any(|step| step.workspace() > 0) {
            programs.extend(mains.iter().find(|main| main.workspace() == 0).map(|main| sequence(main, &leanest)));
        }
        boxed(programs)
    }
}

fn sequence(main: &Arc<dyn Solution>, reductions: &[&Arc<dyn Solution>]) -> Program {
    let steps = || std::iter::once(main).chain(reductions.iter().copied());
    let mut program = Program::new(Vec::from_iter(steps().map(|step| step.config())).join("+"));
    for step in steps() {
        program.push(Step::new(step.clone()).inherit_operands());
    }
    if main.packing().is_some() { program.packed_by(main.clone()) } else { program }
}

impl Pass {
    fn solve(&self, target: &Target) -> Solutions {
        match target {
            Target::Gpu(info) => {
                let formula = gpu::Formula::new(&SOURCE, if self.is_sum { "Sum" } else { "MeanAndVariance" });
                gpu::portable(&self.rows, &formula, info)
            }
            Target::Cpu(info) if self.is_sum => Ok(cpu::solution(self.rows.clone(), info, |_| Sum)),
            Target::Cpu(info) => Ok(cpu::solution(self.rows.clone(), info, |_| MeanAndVariance)),
        }
    }
}

struct Sum;

impl Formula for Sum {
    type Total = Sums<1>;

    #[inline(always)]
    fn terms(&self, [value, ..]: [f32; INPUTS]) -> Pair {
        (value, 0.0)
    }

    #[inline(always)]
    fn summary(&self, [sum, ..]: State, _: f64) -> Summary {
        (sum as f32, 0.0, 0.0, 0.0)
    }
}

struct MeanAndVariance;

impl Formula for MeanAndVariance {
    type Total = Moments<true>;

    #[inline(always)]
    fn terms(&self, [value, ..]: [f32; INPUTS]) -> Pair {
        (value, 0.0)
    }

    #[inline(always)]
    fn summary(&self, [origin, distances, squares, _]: State, length: f64) -> Summary {
        let drift = distances / length;
        let variance = (squares / length - drift * drift).clamp(0.0, f64::INFINITY);
        ((origin + drift) as f32, variance as f32, 0.0, 0.0)
    }

    /// Squares that underflow are of no account, since the variance then does too.
    fn needs_f64(&self, [_, _, squares, _]: State) -> bool {
        !squares.is_finite()
    }

    fn total_in_f64(&self, [value, ..]: [f32; INPUTS]) -> State {
        Moments::<true>::of_one(value)
    }
}
