//! A sample at a time, in f32. A total is kept in f64, and its tasks do not follow the thread count.

use oxidnn_core::cpu::{CpuInfo, Floats, with_scratch};
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};

use super::{MultiMargin, Setup};
use crate::status::{self, Integers};

const LANES: usize = 16;

struct Samples(Setup, CpuInfo);

pub fn solve(problem: &MultiMargin, cpu: &CpuInfo) -> Solutions {
    boxed([Samples(problem.0, *cpu)])
}

/// Replaces each score by its hinge, or by that one's slope, and returns their sum. `row` is padded to whole vectors.
#[inline(always)]
fn hinges(setup: &Setup, row: &mut [f32], right: usize, margin: f32) -> f32 {
    let (shift, squared, backward) = (margin - row[right], setup.power == 2, setup.dx.is_some());
    for score in &mut *row {
        let excess = shift + *score;
        let hinge = if backward && !squared {
            1.0
        } else {
            excess
                * if backward {
                    2.0
                } else if squared {
                    excess
                } else {
                    1.0
                }
        };
        *score = if excess > 0.0 {
            hinge
        } else if excess.is_nan() {
            excess
        } else {
            0.0
        };
    }
    row[right] = 0.0;
    row[setup.x.shape()[1]..].fill(0.0);
    let mut sums = [0.0; LANES];
    for vector in row.as_chunks::<LANES>().0 {
        sums.iter_mut().zip(vector).for_each(|(sum, hinge)| *sum += hinge);
    }
    sums.iter().sum()
}

impl Solution for Samples {
    fn config(&self) -> String {
        "samples".into()
    }

    fn estimate_us(&self) -> f64 {
        self.1.parallel_us(self.0.target.len(), self.0.x.shape()[1] as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self(setup @ Setup { x, target, weight, dx, .. }, cpu) = self;
        let [scores, weights, y, gradients] =
            ["x", "weight", setup.y_name(), "dx"].map(|name| Floats { data: call.tensor(name), dtype: x.dtype() });
        let (targets, classes, margin) =
            (Integers::new(call.tensor("target"), target), x.shape()[1], call.scalars.float("margin") as f32);

        let totals = call.pool().map_ranges(target.len(), (1 << 14) / classes, |samples| {
            with_scratch([classes.next_multiple_of(LANES)], |[row]| {
                let mut total = 0.0;
                // SAFETY: the caller vouches for the tensors, a class is checked before it is used, and no other task has
                // these samples.
                dispatch!(cpu.isa, |_simd| unsafe {
                    for sample in samples {
                        let (mut loss, mut factors) = (0.0, [[1.0]; 2]);
                        match usize::try_from(targets.get(sample * target.strides()[0])) {
                            Ok(right) if right < classes => {
                                scores.read(sample * x.strides()[0], x.strides()[1], &mut row[..classes]);
                                weight.iter().for_each(|it| weights.read(right * it.strides()[0], 1, &mut factors[0]));
                                loss = hinges(setup, row, right, margin);
                                row[right] = -loss;
                            }
                            _ => {
                                status::report(call.tensor("status"), status::OUT_OF_RANGE);
                                row.fill(0.0);
                            }
                        }
                        total += f64::from(loss * factors[0][0]);
                        let factor = setup.factor() as f32 * factors[0][0];
                        if let Some(dx) = dx {
                            y.read(sample * setup.y_stride(), 1, &mut factors[1]);
                            row.iter_mut().for_each(|slope| *slope *= factor * factors[1][0]);
                            gradients.write(sample * dx.strides()[0], dx.strides()[1], &row[..classes]);
                        } else if !setup.is_total() {
                            y.write(sample * setup.y_stride(), 1, &[factor * loss]);
                        }
                    }
                });
                total
            })
        });
        if setup.is_total() {
            // SAFETY: the one element of y.
            unsafe { y.write(0, 1, &[(setup.factor() * totals.iter().sum::<f64>()) as f32]) };
        }
        Ok(())
    }
}
