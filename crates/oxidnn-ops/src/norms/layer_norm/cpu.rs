//! The formulas on a CPU: the twin of norm.cu.

use std::sync::Arc;

use oxidnn_core::cost::CostTable;
use oxidnn_core::dispatch;
use oxidnn_core::plan::{Scalars, Solutions};
use oxidnn_cpu::{CpuInfo, Isa};

use super::statistics::{Normaliser, half_distance, needs_f64};
use super::{ABSENT, NormProblem, Pass, slot};
use crate::engines::activation::{Function, Mode};
use crate::engines::rows::cpu::{
    Block, Formula, Moments, Pair, Spare, State, Summary, Sums, for_each_element, solution,
};
use crate::engines::rows::{INPUTS, in_sequence};
use crate::post_ops::PostOp;

pub fn solve(problem: &NormProblem, cpu: &CpuInfo) -> Solutions {
    let rows = problem.rows.clone();
    let mode = problem.layer.activation;
    let is_centred = problem.layer.is_centred();
    let activation = move |scalars: &Scalars| (mode != Mode::Identity).then(|| mode.with(scalars));
    if let Pass::Forward { .. } = problem.pass {
        let steps = Arc::<[_]>::from(problem.steps());
        let mode = problem.epilogue.mode();
        let settings = move |it: &Scalars| Settings {
            epsilon: it.float("eps") as f32,
            steps: steps.clone(),
            activation: mode.with(it),
            residual_scale: it.float_or("residual_scale", 0.0) as f32,
        };
        return Ok(match is_centred {
            true => solution(rows, cpu, move |it| Forward::<true>(settings(it))),
            false => solution(rows, cpu, move |it| Forward::<false>(settings(it))),
        });
    }
    let data = solution(rows, cpu, move |it| InputGradient { is_centred, activation: activation(it) });
    let Some(rows) = problem.parameter_rows.clone() else { return Ok(data) };
    Ok(in_sequence(data, solution(rows, cpu, move |it| ParameterGradients(activation(it))), CostTable::of_cpu()))
}

#[inline(always)]
fn normalised([x, residual, _, _, mean, rstd, _]: [f32; INPUTS]) -> f32 {
    half_distance(x + residual, mean) * (2.0 * rstd)
}

/// Replaces dy by the gradient before the activation.
fn through_activation<'a>(activation: Option<Function>, isa: Isa, mut block: Block<'a>, spare: Spare<'a>) -> Block<'a> {
    let Some(activation) = activation else { return block };
    let [arguments, gradients] = spare.map(|values| &mut values[..block[0].len()]);
    gradients.copy_from_slice(&block[slot::DY][..arguments.len()]);
    dispatch!(isa, |_simd| {
        for_each_element(
            block,
            arguments.len(),
            #[inline(always)]
            |i, element| {
                arguments[i] = normalised(element) * element[slot::WEIGHT] + element[slot::BIAS];
            },
        );
        activation.apply_gradient(arguments, gradients);
    });
    block[slot::DY] = gradients;
    block
}

struct Settings {
    epsilon: f32,
    /// Each post-op, and the slot of its tensor.
    steps: Arc<[(PostOp, usize)]>,
    activation: Function,
    residual_scale: f32,
}

struct Forward<const CENTRED: bool>(Settings);

impl<const CENTRED: bool> Formula for Forward<CENTRED> {
    type Total = Moments<CENTRED>;
    const ABSENT: [f32; INPUTS] = ABSENT;

    #[inline(always)]
    fn terms(&self, [x, residual, ..]: [f32; INPUTS]) -> Pair {
        (x + residual, 0.0)
    }

    #[inline(always)]
    fn summary(&self, total: State, length: f64) -> Summary {
        Normaliser::new(total, length, self.0.epsilon).to_summary()
    }

    #[inline(always)]
    fn saved(&self, summary: Summary) -> Pair {
        Normaliser::from_summary(summary).statistics()
    }

    #[inline(always)]
    fn map(&self, [x, residual, weight, bias, ..]: [f32; INPUTS], summary: Summary) -> f32 {
        Normaliser::from_summary(summary).apply(x + residual) * weight + bias
    }

    fn needs_f64(&self, total: State) -> bool {
        needs_f64(total, self.0.epsilon)
    }

    fn total_in_f64(&self, element: [f32; INPUTS]) -> State {
        Moments::<CENTRED>::of_one(self.terms(element).0)
    }

    fn after(&self, isa: Isa, block: Block, outputs: &mut [f32], saved: &mut [f32]) {
        let Settings { ref steps, activation, residual_scale, .. } = self.0;
        for &(op, slot) in steps.iter() {
            dispatch!(isa, |_simd| match op {
                PostOp::Save => saved.copy_from_slice(outputs),
                PostOp::Scale => outputs.iter_mut().zip(block[slot]).for_each(|(value, scale)| *value *= scale),
                PostOp::Bias | PostOp::Residual => {
                    let factor = if op == PostOp::Bias { 1.0 } else { residual_scale };
                    outputs.iter_mut().zip(block[slot]).for_each(|(value, term)| *value += factor * term);
                }
                _ => activation.apply(outputs),
            });
        }
    }
}

struct InputGradient {
    is_centred: bool,
    activation: Option<Function>,
}

impl Formula for InputGradient {
    type Total = Sums<2>;
    const ABSENT: [f32; INPUTS] = ABSENT;

    fn before<'a>(&self, isa: Isa, block: Block<'a>, spare: Spare<'a>) -> Block<'a> {
        through_activation(self.activation, isa, block, spare)
    }

    #[inline(always)]
    fn terms(&self, element @ [_, _, weight, .., dy]: [f32; INPUTS]) -> Pair {
        (dy * weight * normalised(element), dy * weight)
    }

    #[inline(always)]
    fn summary(&self, [slope, offset, ..]: State, length: f64) -> Summary {
        ((slope / length) as f32, if self.is_centred { (offset / length) as f32 } else { 0.0 }, 0.0, 0.0)
    }

    #[inline(always)]
    fn map(&self, element @ [_, _, weight, .., rstd, dy]: [f32; INPUTS], (slope, offset, ..): Summary) -> f32 {
        (dy * weight - offset - normalised(element) * slope) * rstd
    }
}

struct ParameterGradients(Option<Function>);

impl Formula for ParameterGradients {
    type Total = Sums<2>;
    const ABSENT: [f32; INPUTS] = ABSENT;

    fn before<'a>(&self, isa: Isa, block: Block<'a>, spare: Spare<'a>) -> Block<'a> {
        through_activation(self.0, isa, block, spare)
    }

    #[inline(always)]
    fn terms(&self, element @ [.., dy]: [f32; INPUTS]) -> Pair {
        (dy * normalised(element), dy)
    }

    #[inline(always)]
    fn summary(&self, [dweight, dbias, ..]: State, _: f64) -> Summary {
        (dweight as f32, dbias as f32, 0.0, 0.0)
    }
}
