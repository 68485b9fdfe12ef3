//! Each task sums whole channels: in f32 across a few vectors, emptied into f64 before the error can grow.

use oxidnn_core::cpu::{CpuInfo, Floats};
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::tensor::Walk;
use oxidnn_core::{Result, dispatch};

use super::BiasGradient;

const LANES: usize = 32;
/// The elements of a channel between two moves to f64.
const BATCH: usize = 4096;

struct Sum(BiasGradient, CpuInfo);

pub fn solve(problem: &BiasGradient, cpu: &CpuInfo) -> Solutions {
    boxed([Sum(problem.clone(), *cpu)])
}

impl Solution for Sum {
    fn config(&self) -> String {
        "channels".into()
    }

    fn estimate_us(&self) -> f64 {
        self.1.parallel_us(self.0.channels(), self.0.plane.len() as f64 / 4.0)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self(problem @ BiasGradient { dy, db, plane }, cpu) = self;
        let [from, to] =
            [("dy", dy), ("db", db)].map(|(name, desc)| Floats { data: call.tensor(name), dtype: desc.dtype() });
        let (walk, channel_stride, across) = (Walk::new(plane), dy.strides()[1], problem.channels_are_fastest());
        let (alpha, beta) = (call.scalars.float("alpha") as f32, call.scalars.float("beta") as f32);

        // The lanes hold neighbouring channels if those are fastest, and else neighbouring elements of one channel.
        call.pool().for_each_range(problem.channels(), if across { LANES } else { 1 }, |channels| {
            let mut totals = [0.0; LANES];
            dispatch!(cpu.isa, |_simd| for start in (0..plane.len()).step_by(BATCH) {
                let (mut sums, mut values) = ([0.0f32; LANES], [0.0; LANES]);
                for (first, length) in walk.runs(start..plane.len().min(start + BATCH)) {
                    for at in (0..length).step_by(if across { 1 } else { LANES }) {
                        let (stride, count) = if across {
                            (channel_stride, channels.len())
                        } else {
                            (walk.run_stride(), LANES.min(length - at))
                        };
                        // SAFETY: elements of dy, for which the caller vouches.
                        unsafe {
                            from.read(
                                channels.start * channel_stride + first + at * walk.run_stride(),
                                stride,
                                &mut values[..count],
                            )
                        };
                        sums.iter_mut().zip(&values[..count]).for_each(|(sum, value)| *sum += value);
                    }
                }
                totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += f64::from(sum));
            });
            for (lane, channel) in channels.enumerate() {
                let (total, mut old): (f64, _) = (if across { totals[lane] } else { totals.iter().sum() }, [0.0]);
                // SAFETY: this task's own element of db.
                unsafe {
                    if beta != 0.0 {
                        to.read(channel * db.strides()[0], 1, &mut old);
                    }
                    to.write(channel * db.strides()[0], 1, &[alpha * total as f32 + beta * old[0]]);
                }
            }
        });
        Ok(())
    }
}
