//! CTC's forward-backward algorithm on a CPU, with a task for each sample.
//!
//! Log probabilities are f64, since they grow with the steps. Their differences go through f32.

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Problem, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::math::{exp, exp_m1, log_1p};
use oxidnn_cpu::{CpuInfo, Floats};

use super::{Ctc, CtcInput, Setup};
use crate::engines::rows::cpu::{BLOCK, Exponentials, Total};
use crate::status::{self, Integers};

/// From this sum of a sample's steps and its loss on, the sweeps' rounding errors may show in the posteriors.
const DRIFT_LIMIT: f64 = 4096.0;
/// A class with a larger log probability is dominant. At most one can be.
const DOMINANT: f32 = -0.5;

struct Samples {
    problem: Ctc,
    cpu: CpuInfo,
}

pub fn solve(problem: &Ctc, cpu: &CpuInfo) -> Solutions {
    boxed([Samples { problem: problem.clone(), cpu: *cpu }])
}

/// The largest term is kept apart from the rest, so that a tiny loss is not rounded to zero.
#[inline(always)]
fn log_sum_exp(a: f64, b: f64, c: f64) -> f64 {
    let (high, low) = if a > b { (a, b) } else { (b, a) };
    let (largest, middle) = if high > c { (high, c) } else { (c, high) };
    let finite = if largest < f64::MIN { f64::MIN } else { largest };
    largest + f64::from(log_1p(exp((low - finite) as f32) + exp((middle - finite) as f32)))
}

/// Two numbers that, taken off each of a row's logits in turn, leave its log probability.
#[inline(always)]
fn normaliser(row: &[f32]) -> [f32; 2] {
    let mut total = Exponentials::<true>::EMPTY;
    for (index, block) in row.chunks(BLOCK).enumerate() {
        let more = Exponentials::<true>::of(block, block);
        total = if index == 0 { more } else { Exponentials::<true>::merge(total, more) };
    }
    [total[0] as f32, Exponentials::logarithm(total)]
}

/// Shifts the logarithms of a step's posteriors so that those add up to 1. Most of what a sweep's roundings add up to is
/// common to all states, and this removes it.
#[inline(always)]
fn renormalise(exponents: &mut [f64]) {
    let largest = exponents.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = exponents.iter().map(|exponent| f64::from(exp((exponent - largest) as f32).max(0.0))).sum();
    if total > 0.0 {
        let logarithm = total.ln();
        exponents.iter_mut().for_each(|exponent| *exponent = *exponent - largest - logarithm);
    }
}

/// Turns a step's row of x into its gradient. `path` has the class of each of `posteriors`.
#[inline(always)]
fn differentiate(row: &mut [f32], normaliser: Option<[f32; 2]>, path: &[usize], posteriors: &[f64]) {
    let mut dominant = None;
    if let Some([largest, logarithm]) = normaliser {
        if -logarithm > DOMINANT {
            dominant = path.iter().find(|&&class| row[class] == largest).map(|&class| (class, -logarithm));
        }
        row.iter_mut().for_each(|value| *value = exp(*value - largest - logarithm));
    } else {
        row.fill(0.0);
    }
    path.iter().zip(posteriors).for_each(|(&class, &posterior)| row[class] -= posterior as f32);

    // If a probability and its posterior are both near 1, their difference is taken from what each lacks of 1.
    if let Some((dominant, emission)) = dominant {
        let others: f64 = path.iter().zip(posteriors).filter(|it| *it.0 != dominant).map(|it| it.1).sum();
        if others < 0.5 && !row[dominant].is_nan() {
            row[dominant] = exp_m1(emission) + others as f32;
        }
    }
}

/// Fills each step's row of `alphas` with the log probability of reaching each state, that step's emission left out.
/// Returns the log probability of the whole. With everything reversed, it gives the backward variables.
#[inline(always)]
fn forward_variables(path: &[usize], emissions: &[f32], alphas: &mut [f64]) -> Result<f64> {
    let skips = |state: usize| state % 2 == 1 && state > 1 && path[state] != path[state - 2];
    let may_skip = memory::collect((0..path.len()).map(skips))?;
    // Two states that are never reached stand before the first.
    let mut reached = memory::filled(f64::NEG_INFINITY, path.len() + 2)?;
    reached[2] = 0.0;
    for (alphas, emissions) in alphas.chunks_mut(path.len()).zip(emissions.chunks(path.len())) {
        let predecessors = reached[2..].iter().zip(&reached[1..]).zip(reached.iter().zip(&may_skip));
        for (alpha, ((&stay, &advance), (&skip, &allowed))) in alphas.iter_mut().zip(predecessors) {
            // Adding minus infinity would let a NaN through.
            *alpha = log_sum_exp(stay, advance, if allowed { skip } else { f64::NEG_INFINITY });
        }
        reached[2..].iter_mut().zip(alphas.iter().zip(emissions)).for_each(|(to, (a, &e))| *to = a + f64::from(e));
    }
    Ok(log_sum_exp(reached[path.len() + 1], reached[path.len()], f64::NEG_INFINITY))
}

/// Returns the loss, and unless that is infinite writes the gradient of the first `steps`, if there is one.
///
/// # Safety
/// The tensors must be the problem's, with this sample of dx this thread's to write, and `steps` and `labels` in range.
#[inline(always)]
unsafe fn loss_and_gradient(
    setup: &Setup,
    [x, dx]: [Floats; 2],
    sample: usize,
    steps: usize,
    labels: &[usize],
) -> Result<f64> {
    let classes = setup.x.shape()[2];
    let is_logits = setup.input == CtcInput::Logits;
    let states = 2 * labels.len() + 1;
    let mut path =
        memory::collect((0..states).map(|state| if state % 2 == 0 { setup.blank } else { labels[state / 2] }))?;
    let mut row = memory::zeroed::<f32>(classes)?;
    let mut emissions = memory::with_capacity(steps * states)?;
    let mut normalisers = memory::filled(None, steps)?;
    for (step, shift) in normalisers.iter_mut().enumerate() {
        // SAFETY: a row of x.
        unsafe { x.read(setup.x.offset(&[step, sample]), setup.x.strides()[2], &mut row) };
        *shift = if is_logits { Some(normaliser(&row)) } else { None };
        let [largest, logarithm] = shift.unwrap_or_default();
        emissions.extend(path.iter().map(|&class| row[class] - largest - logarithm));
    }
    // No path starts at a later label, so not even a NaN there counts.
    emissions.iter_mut().take(states).skip(2).for_each(|emission| *emission = f32::NEG_INFINITY);
    let mut posteriors = memory::zeroed::<f64>(steps * states)?;
    // An infinite log probability gives NaN, as in PyTorch.
    let loss = match forward_variables(&path, &emissions, &mut posteriors)? {
        f64::INFINITY => f64::NAN,
        whole => -whole,
    };
    let Some(dx_desc) = setup.dx.filter(|_| loss != f64::INFINITY) else { return Ok(loss) };

    let mut betas = memory::zeroed::<f64>(steps * states)?;
    posteriors.iter_mut().zip(&emissions).for_each(|(posterior, &emission)| *posterior += f64::from(emission) + loss);
    path.reverse();
    emissions.reverse();
    forward_variables(&path, &emissions, &mut betas)?;
    path.reverse();
    posteriors.iter_mut().zip(betas.iter().rev()).for_each(|(posterior, beta)| *posterior += beta);
    if loss.abs() + steps as f64 > DRIFT_LIMIT {
        for exponents in posteriors.chunks_mut(states) {
            renormalise(exponents);
        }
    }
    for posterior in &mut posteriors {
        *posterior = exp(*posterior as f32).into();
    }
    for (step, (posteriors, shift)) in posteriors.chunks(states).zip(normalisers).enumerate() {
        // SAFETY: this is a row of x, for which the caller vouches.
        unsafe { x.read(setup.x.offset(&[step, sample]), setup.x.strides()[2], &mut row) };
        differentiate(&mut row, shift, &path, posteriors);
        // SAFETY: the caller's promise.
        unsafe { dx.write(dx_desc.offset(&[step, sample]), dx_desc.strides()[2], &row) };
    }
    Ok(loss)
}

impl Solution for Samples {
    fn config(&self) -> String {
        "samples".into()
    }

    fn cost(&self) -> Cost {
        let Ctc(setup) = &self.problem;
        let samples = setup.y.len();
        self.cpu.parallel(samples, self.problem.work().flops / samples.max(1) as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self { problem: Ctc(setup), cpu } = self;
        let [all_steps, samples, classes] = setup.sizes();
        let [x, y] = ["x", "y"].map(|name| Floats { data: call.tensor(name), dtype: setup.x.dtype() });
        let dx = Floats { data: call.tensor_or_null("dx"), ..x };
        let integers = setup.integers().map(|(name, desc)| Integers::new(call.tensor(name), &desc));
        // SAFETY: `sequences` asks only for elements of the tensors, for which the caller vouches.
        let read = |tensor: usize, offset| unsafe { integers[tensor].get(offset) };
        let sequences = memory::collect(setup.sequences(&read))?;
        let zeros = memory::zeroed::<f32>(classes)?;
        call.pool().try_for_each(samples, |sample| {
            let ((loss, fault), written) = match &sequences[sample] {
                Ok((steps, labels)) => {
                    let labels = &memory::collect(labels.clone())?;
                    // SAFETY: the caller's promise; `sequences` checked the ranges, and no other task has this sample.
                    match dispatch!(cpu.isa, |_simd| unsafe {
                        loss_and_gradient(setup, [x, dx], sample, *steps, labels)
                    })? {
                        f64::INFINITY => (setup.when_infeasible(), 0),
                        loss => ((loss as f32, 0), *steps),
                    }
                }
                Err(fault) => ((f32::NAN, *fault), 0),
            };
            // SAFETY: the caller vouches for the tensors, and no other task has this sample.
            unsafe {
                status::report(call.tensor("status"), fault);
                y.write(sample * setup.y.strides()[0], 1, &[loss]);
                if let Some(desc) = setup.dx {
                    for step in written..all_steps {
                        dx.write(desc.offset(&[step, sample]), desc.strides()[2], &zeros);
                    }
                }
            }
            Ok(())
        })
    }
}
