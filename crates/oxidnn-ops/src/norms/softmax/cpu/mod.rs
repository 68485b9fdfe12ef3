//! Softmax with loops of its own, which keep a row or a tile of columns in cache, and so take each exponential once.

pub mod columns;
pub mod rows;

use oxidnn_core::Result;
use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_cpu::CpuInfo;
use oxidnn_cpu::math::exp_of_vector;
use oxidnn_cpu::vector::{Operand, Vector};
use pulp::Simd;

use super::SoftmaxProblem;
use super::solvers::NEARLY_CERTAIN;
use crate::engines::rows::blend;

/// A solution that cannot scale its result or blend it with the old output, and the general one for the runs that do.
struct UnlessBlended<T> {
    own: T,
    general: Box<dyn Solution>,
}

fn unless_blended<T: Solution + Clone + 'static>(own: T, problem: &SoftmaxProblem, cpu: &CpuInfo) -> Solutions {
    boxed(problem.on_cpu(cpu)?.into_iter().map(|general| UnlessBlended { own: own.clone(), general }))
}

impl<T: Solution> Solution for UnlessBlended<T> {
    fn config(&self) -> String {
        self.own.config()
    }

    fn cost(&self) -> Cost {
        self.own.cost()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { if blend(call) == [1.0, 0.0] { self.own.run(call) } else { self.general.run(call) } }
    }
}

/// Log-softmax's terms for elements less their row's largest: the exponentials of those below it, and a count of those that
/// equal it, in which a NaN shows. They are apart since a small rest would be rounded away in their sum.
#[inline(always)]
fn rest_and_leaders<S: Simd>(shifted: Vector<S>) -> [Vector<S>; 2] {
    [shifted.if_less(0.0, exp_of_vector(shifted), 0.0), shifted.if_less(0.0, 0.0, shifted + 1.0)]
}

/// Log-softmax's dx, given the sum of dy. The general formula explains its two forms.
#[inline(always)]
fn log_gradient<S: Simd>(simd: S, y: Vector<S>, dy: Vector<S>, sum: impl Operand<S>) -> Vector<S> {
    let negated = Vector::splat(simd, 0.0) - sum;
    let near = negated.abs().if_less(f32::INFINITY, NEARLY_CERTAIN, 0.0);
    let less_one = y.mul_add(1.0 / 24.0, 1.0 / 6.0).mul_add(y, 1.0 / 2.0).mul_add(y, 1.0) * y;
    y.abs().if_less(near, less_one.mul_add(negated, dy + negated), exp_of_vector(y).mul_add(negated, dy))
}
