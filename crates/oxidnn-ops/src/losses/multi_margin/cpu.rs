//! The multi-margin loss on a CPU, a sample at a time, in f32 unless its hinges overflow.
//!
//! A total is kept in f64, and its tasks do not follow the thread count.

use std::ops::{Add, Mul, Sub};

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, Floats, try_with_scratch};

use super::{MultiMargin, Setup};
use crate::status::{self, Integers};

const LANES: usize = 16;

struct Samples {
    setup: Setup,
    cpu: CpuInfo,
}

pub fn solve(problem: &MultiMargin, cpu: &CpuInfo) -> Solutions {
    boxed([Samples { setup: problem.0, cpu: *cpu }])
}

/// A class's hinge, or going backward its slope.
#[inline(always)]
fn hinge<Real>(setup: &Setup, [score, target_score, margin]: [f32; 3]) -> Real
where
    Real: Copy + PartialOrd + From<f32> + Add<Output = Real> + Sub<Output = Real> + Mul<Output = Real>,
{
    // The scores are subtracted first, or a large offset would swallow the margin.
    let excess = Real::from(score) - Real::from(target_score) + Real::from(margin);
    let hinge = match (setup.dx.is_some(), setup.power == 2) {
        (false, false) => excess,
        (false, true) => excess * excess,
        (true, false) => Real::from(1.0),
        (true, true) => excess + excess,
    };
    if excess > Real::from(0.0) { hinge } else { Real::from(0.0) }
}

/// Returns the sum of a sample's hinges, and going backward sets `slopes` to each one times `factor`. `slopes` is padded
/// to whole vectors.
#[inline(always)]
fn hinges(setup: &Setup, scores: &[f32], target_class: usize, margin: f32, factor: f32, slopes: &mut [f32]) -> f64 {
    let target_score = scores[target_class];
    for (slope, &score) in slopes.iter_mut().zip(scores) {
        *slope = hinge(setup, [score, target_score, margin]);
    }
    slopes[target_class] = 0.0;
    slopes[scores.len()..].fill(0.0);
    let mut sum = 0.0;
    for chains in slopes.chunks(LONGEST_CHAIN * LANES) {
        let mut sums = [0.0; LANES];
        for vector in chains.as_chunks::<LANES>().0 {
            sums.iter_mut().zip(vector).for_each(|(sum, hinge)| *sum += hinge);
        }
        sum += f64::from(sums.iter().sum::<f32>());
    }
    if sum.is_infinite() {
        sum = 0.0;
        for class in (0..scores.len()).filter(|&class| class != target_class) {
            let term: f64 = hinge(setup, [scores[class], target_score, margin]);
            sum += term;
            slopes[class] = (term * f64::from(factor)) as f32;
        }
    } else if setup.dx.is_some() {
        slopes.iter_mut().for_each(|slope| *slope *= factor);
    }
    sum
}

impl Solution for Samples {
    fn config(&self) -> String {
        "samples".into()
    }

    fn cost(&self) -> Cost {
        self.cpu.parallel(self.setup.target.len(), self.setup.x.shape()[1] as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self { setup: setup @ Setup { x, target, weight, dx, .. }, cpu } = self;
        let [scores, y] = ["x", setup.y_name()].map(|name| Floats { data: call.tensor(name), dtype: x.dtype() });
        let [weights, gradients] = ["weight", "dx"].map(|name| Floats { data: call.tensor_or_null(name), ..scores });
        let targets = Integers::new(call.tensor("target"), target);
        let classes = x.shape()[1];
        let margin = call.scalars.float("margin") as f32;

        let totals = call.pool().try_map_ranges(target.len(), (1 << 14) / classes, |samples| {
            try_with_scratch([classes, classes.next_multiple_of(LANES)], |[row, slopes]| {
                let mut total = 0.0;
                // SAFETY: the caller vouches for the tensors, a class is checked before it is used, and no other task has
                // these samples.
                dispatch!(cpu.isa, |_simd| unsafe {
                    for sample in samples {
                        let mut class_weight = [1.0];
                        let mut dy = [1.0];
                        let loss;
                        match usize::try_from(targets.get(sample * target.strides()[0])) {
                            Ok(target_class) if target_class < classes => {
                                scores.read(sample * x.strides()[0], x.strides()[1], row);
                                if let Some(weight) = weight {
                                    weights.read(target_class * weight.strides()[0], 1, &mut class_weight);
                                }
                                if dx.is_some() {
                                    y.read(sample * setup.y_stride(), 1, &mut dy);
                                }
                                let factor = setup.factor() as f32 * class_weight[0] * dy[0];
                                let sum = hinges(setup, row, target_class, margin, factor, slopes);
                                total += sum * f64::from(class_weight[0]);
                                loss = (sum * f64::from(factor)) as f32;
                                slopes[target_class] = -loss;
                            }
                            _ => {
                                status::report(call.tensor("status"), status::OUT_OF_RANGE);
                                // A caller who has no status to look at still sees the fault.
                                loss = f32::NAN;
                                total = f64::NAN;
                                slopes.fill(0.0);
                            }
                        }
                        if let Some(dx) = dx {
                            gradients.write(sample * dx.strides()[0], dx.strides()[1], &slopes[..classes]);
                        } else if !setup.is_total() {
                            y.write(sample * setup.y_stride(), 1, &[loss]);
                        }
                    }
                });
                total
            })
        })?;
        if setup.is_total() {
            // SAFETY: the one element of y.
            unsafe { y.write(0, 1, &[(setup.factor() * totals.iter().sum::<f64>()) as f32]) };
        }
        Ok(())
    }
}
