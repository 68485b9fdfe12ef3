//! A sample for each task. Log probabilities are f64, since they grow with the steps; their differences go through f32.

use oxidnn_core::cpu::math::{exp, log};
use oxidnn_core::cpu::{CpuInfo, Floats};
use oxidnn_core::plan::{Call, Problem, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};

use super::{Ctc, CtcInput, Setup};
use crate::status::{self, Integers};

const LANES: usize = 16;

struct Samples(Ctc, CpuInfo);

pub fn solve(problem: &Ctc, cpu: &CpuInfo) -> Solutions {
    boxed([Samples(problem.clone(), *cpu)])
}

#[inline(always)]
fn log_sum_exp(a: f64, b: f64, c: f64) -> f64 {
    let larger = |a: f64, b: f64| if a > b { a } else { b };
    let largest = larger(larger(a, b), larger(c, f64::MIN));
    let sum = exp((a - largest) as f32) + exp((b - largest) as f32) + exp((c - largest) as f32);
    if sum == 0.0 { f64::NEG_INFINITY } else { largest + f64::from(log(sum)) }
}

/// The log of the sum of the exponentials of `row`, which is padded to whole vectors with minus infinity.
#[inline(always)]
fn normaliser(row: &[f32]) -> f32 {
    let (vectors, mut largest, mut sums) = (row.as_chunks::<LANES>().0, [f32::MIN; LANES], [0.0; LANES]);
    for vector in vectors {
        largest
            .iter_mut()
            .zip(vector)
            .for_each(|(largest, &value)| *largest = if value > *largest { value } else { *largest });
    }
    let largest = largest.into_iter().fold(f32::MIN, f32::max);
    for vector in vectors {
        for (sum, value) in sums.iter_mut().zip(vector) {
            *sum += exp(value - largest);
        }
    }
    largest + log(sums.iter().sum())
}

/// Fills each step's row of `arrivals` with the log probability of reaching each state, that step's emission left out.
/// Returns the log probability of the whole. With everything reversed, it runs from the end.
#[inline(always)]
fn sweep(path: &[usize], emissions: &[f32], arrivals: &mut [f64]) -> f64 {
    let skips = |state: usize| state % 2 == 1 && state > 1 && path[state] != path[state - 2];
    let may_skip = Vec::from_iter((0..path.len()).map(skips));
    // Two states that are never reached stand before the first.
    let mut reached = vec![f64::NEG_INFINITY; path.len() + 2];
    reached[2] = 0.0;
    for (arrivals, emissions) in arrivals.chunks_mut(path.len()).zip(emissions.chunks(path.len())) {
        let sources = reached[2..].iter().zip(&reached[1..]).zip(reached.iter().zip(&may_skip));
        for (arrival, ((&stay, &advance), (&skip, &allowed))) in arrivals.iter_mut().zip(sources) {
            // Adding minus infinity would let a NaN through.
            *arrival = log_sum_exp(stay, advance, if allowed { skip } else { f64::NEG_INFINITY });
        }
        reached[2..].iter_mut().zip(arrivals.iter().zip(emissions)).for_each(|(to, (a, &e))| *to = a + f64::from(e));
    }
    log_sum_exp(reached[path.len() + 1], reached[path.len()], f64::NEG_INFINITY)
}

/// Returns the loss, and unless that is infinite writes the gradient of the first `steps`, if there is one.
///
/// # Safety
/// The tensors must be the problem's, with this sample of dx this thread's to write, and `steps` and `labels` in range.
#[inline(always)]
unsafe fn align(setup: &Setup, [x, dx]: [Floats; 2], sample: usize, steps: usize, labels: &[usize]) -> f64 {
    let (classes, is_logits, states) = (setup.x.shape()[2], setup.input == CtcInput::Logits, 2 * labels.len() + 1);
    let mut path =
        Vec::from_iter((0..states).map(|state| if state % 2 == 0 { setup.blank } else { labels[state / 2] }));
    let mut row = vec![f32::NEG_INFINITY; classes.next_multiple_of(LANES)];
    let (mut emissions, mut normalisers) = (Vec::with_capacity(steps * states), vec![0.0; steps]);
    for (step, shift) in normalisers.iter_mut().enumerate() {
        // SAFETY: a row of x.
        unsafe { x.read(setup.x.offset(&[step, sample]), setup.x.strides()[2], &mut row[..classes]) };
        *shift = if is_logits { normaliser(&row) } else { 0.0 };
        emissions.extend(path.iter().map(|&class| row[class] - *shift));
    }
    let mut posteriors = vec![0.0; steps * states];
    let loss = -sweep(&path, &emissions, &mut posteriors);
    let Some(dx_desc) = setup.dx.filter(|_| loss != f64::INFINITY) else { return loss };

    let mut departures = vec![0.0; steps * states];
    posteriors.iter_mut().zip(&emissions).for_each(|(posterior, &emission)| *posterior += f64::from(emission) + loss);
    path.reverse();
    emissions.reverse();
    sweep(&path, &emissions, &mut departures);
    for (posterior, departure) in posteriors.iter_mut().zip(departures.iter().rev()) {
        *posterior = exp((*posterior + departure) as f32).into();
    }
    for (step, (posteriors, shift)) in posteriors.chunks(states).zip(normalisers).enumerate() {
        let row = &mut row[..classes];
        // SAFETY: likewise.
        unsafe { x.read(setup.x.offset(&[step, sample]), setup.x.strides()[2], row) };
        for value in &mut *row {
            *value = if is_logits { exp(*value - shift) } else { 0.0 };
        }
        path.iter().rev().zip(posteriors).for_each(|(&class, &posterior)| row[class] -= posterior as f32);
        // SAFETY: the caller's promise.
        unsafe { dx.write(dx_desc.offset(&[step, sample]), dx_desc.strides()[2], row) };
    }
    loss
}

impl Solution for Samples {
    fn config(&self) -> String {
        "samples".into()
    }

    fn estimate_us(&self) -> f64 {
        self.1.parallel_us(self.0.0.y.len(), self.0.work().flops / self.0.0.y.len().max(1) as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let (Self(Ctc(setup), cpu), [all_steps, samples, classes]) = (self, self.0.0.sizes());
        let [x, dx, y] = ["x", "dx", "y"].map(|name| Floats { data: call.tensor(name), dtype: setup.x.dtype() });
        let integers = setup.integers().map(|(name, desc)| Integers::new(call.tensor(name), &desc));
        // SAFETY: `sequences` asks only for elements of the tensors, for which the caller vouches.
        let (sequences, zeros) =
            (setup.sequences(|tensor, offset| unsafe { integers[tensor].get(offset) }), vec![0.0; classes]);
        call.pool().for_each(samples, |sample| {
            let ((loss, fault), written) = match &sequences[sample] {
                Ok((steps, labels)) => {
                    // SAFETY: the caller's promise; `sequences` checked the ranges, and no other task has this sample.
                    match dispatch!(cpu.isa, |_simd| unsafe { align(setup, [x, dx], sample, *steps, labels) }) {
                        f64::INFINITY => (setup.when_infeasible(), 0),
                        loss => ((loss as f32, 0), *steps),
                    }
                }
                Err(fault) => ((f32::NAN, *fault), 0),
            };
            // SAFETY: likewise.
            unsafe {
                status::report(call.tensor("status"), fault);
                y.write(sample * setup.y.strides()[0], 1, &[loss]);
                if let Some(desc) = setup.dx {
                    (written..all_steps)
                        .for_each(|step| dx.write(desc.offset(&[step, sample]), desc.strides()[2], &zeros));
                }
            }
        });
        Ok(())
    }
}
