//! The soft-margin loss on a CPU, in f32, a piece of the fastest axis at a time.
//!
//! A total is kept in f64, and its tasks do not follow the thread count.

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::math::{sigmoid, softplus};
use oxidnn_cpu::{CpuInfo, Floats};

use super::SoftMargin;
use crate::engines::joint_walk::JointWalk;

const PIECE: usize = 256;
const TASK_ELEMENTS: usize = 1 << 14;

struct Pieces {
    problem: SoftMargin,
    walk: JointWalk<4>,
    cpu: CpuInfo,
}

pub fn solve(problem: &SoftMargin, cpu: &CpuInfo) -> Solutions {
    boxed([Pieces { problem: problem.clone(), walk: problem.walk(), cpu: *cpu }])
}

impl Solution for Pieces {
    fn config(&self) -> String {
        "pieces".into()
    }

    fn cost(&self) -> Cost {
        self.cpu.parallel(self.walk.len().div_ceil(TASK_ELEMENTS), 3.0 * self.walk.len().min(TASK_ELEMENTS) as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self { problem, walk, cpu } = self;
        let tensors =
            problem.tensors().map(|(name, desc)| Floats { data: call.tensor_or_null(name), dtype: desc.dtype() });
        let (_, strides) = walk.run();
        let factor = problem.reduction.factor(walk.len());
        let is_total = problem.is_total();
        // The output follows the inputs among the tensors.
        let inputs = if problem.dx.is_some() { 3 } else { 2 };
        let output = inputs;

        let totals = call.pool().try_map_ranges(walk.len(), TASK_ELEMENTS, |task| {
            let mut buffers = [[0.0; PIECE]; 3];
            let mut sums = [0.0f64; PIECE];
            dispatch!(cpu.isa, |_simd| for piece in walk.pieces(task, PIECE) {
                let offsets = walk.offsets(piece.start);
                for (i, buffer) in buffers.iter_mut().enumerate().take(inputs) {
                    // SAFETY: elements of an input, for which the caller vouches.
                    unsafe { tensors[i].read(offsets[i], strides[i], &mut buffer[..piece.len()]) };
                }
                let [values, targets, gradients] = &mut buffers;
                let values = &mut values[..piece.len()];
                if problem.dx.is_some() {
                    for (value, (&target, &dy)) in values.iter_mut().zip(targets.iter().zip(&*gradients)) {
                        *value = -target * dy * factor as f32 * sigmoid(-*value * target);
                    }
                } else {
                    for (value, target) in values.iter_mut().zip(&*targets) {
                        *value = softplus(-*value * target);
                    }
                }
                if is_total {
                    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += f64::from(*value));
                } else {
                    // SAFETY: this task's own elements of the output.
                    unsafe { tensors[output].write(offsets[output], strides[output], values) };
                }
            });
            Ok(sums.into_iter().sum::<f64>())
        })?;
        if is_total {
            // SAFETY: the one element of y.
            unsafe { tensors[2].write(0, 1, &[(factor * totals.iter().sum::<f64>()) as f32]) };
        }
        Ok(())
    }
}
