//! The sigmoid gate on packed f32, in one loop, so that memory and arithmetic overlap.

use std::ops::Range;
use std::slice;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Problem, Solution, Solutions, boxed};
use oxidnn_core::tensor::{DType, Layout};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::math::exp_of_vector;
use oxidnn_cpu::vector::Vector;
use oxidnn_cpu::{CpuInfo, for_each_vector, items_per_task, runs};
use pulp::Simd;

use super::Glu;
use crate::engines::activation::Mode;
use crate::engines::formula::Elementwise;
use crate::registration::Tensors;

/// x is rows of two halves, and y is rows of one.
struct Rows {
    is_backward: bool,
    half: usize,
    /// The elements of y.
    length: usize,
    cpu: CpuInfo,
}

pub fn solve(problem: &Elementwise<Glu>, cpu: &CpuInfo) -> Solutions {
    let &Glu { pass, axis, gate } = problem.formula();
    let operands = problem.operands();
    Decline::unless(gate == Mode::Sigmoid, "a sigmoid gate")?;
    let is_plain = operands.iter().all(|it| it.desc.dtype() == DType::F32 && it.desc.is_packed(Layout::ChannelsFirst));
    Decline::unless(is_plain, "packed fp32 tensors whose last axis is the fastest")?;
    let x = Tensors::from_operands(&operands)["x"];
    let half = x.shape()[axis..].iter().product::<usize>() / 2;
    Decline::unless(half >= 4, "halves of four or more neighbours")?;
    boxed([Rows { is_backward: pass.is_backward(), half, length: x.len() / 2, cpu: *cpu }])
}

#[inline(always)]
fn forward<S: Simd>(simd: S, [a, b]: [&[f32]; 2], y: &mut [f32]) {
    let one = Vector::splat(simd, 1.0);
    for_each_vector!(simd, y.len(), |at| at.store(y, at.load(a) * (one / (exp_of_vector(at.load(b) * -1.0) + 1.0))));
}

#[inline(always)]
fn backward<S: Simd>(simd: S, [a, b]: [&[f32]; 2], dy: &[f32], [da, db]: [&mut [f32]; 2]) {
    for_each_vector!(simd, dy.len(), |at| {
        let exponential = exp_of_vector(at.load(b).abs() * -1.0);
        // The sigmoids of |b| and of -|b|.
        let larger = Vector::splat(simd, 1.0) / (exponential + 1.0);
        let smaller = exponential * larger;
        at.store(da, at.load(dy) * at.load(b).if_less(0.0, smaller, larger));
        at.store(db, at.load(dy) * at.load(a) * (smaller * larger));
    });
}

impl Rows {
    /// # Safety
    /// The call must hold the problem's tensors, and the outputs for these elements of y must be this thread's.
    unsafe fn task(&self, call: &Call, elements: Range<usize>) {
        let [x, y, dy, dx] = ["x", "y", "dy", "dx"].map(|name| call.tensor_or_null(name).cast::<f32>());
        dispatch!(self.cpu.isa, |simd| for (row, part) in runs(&elements, self.half) {
            let in_y = elements.start + part.start;
            let in_x = [in_y + row * self.half, in_y + (row + 1) * self.half];
            // SAFETY: the caller's promise, for a part of one row.
            unsafe {
                let inputs = in_x.map(|at| slice::from_raw_parts(x.add(at), part.len()));
                if self.is_backward {
                    let outputs = in_x.map(|at| slice::from_raw_parts_mut(dx.add(at), part.len()));
                    backward(simd, inputs, slice::from_raw_parts(dy.add(in_y), part.len()), outputs);
                } else {
                    forward(simd, inputs, slice::from_raw_parts_mut(y.add(in_y), part.len()));
                }
            }
        });
    }
}

impl Solution for Rows {
    fn config(&self) -> String {
        "rows".into()
    }

    fn cost(&self) -> Cost {
        let per_task = items_per_task(&self.cpu, self.length, 2);
        self.cpu.parallel(self.length.div_ceil(per_task), 0.8 * per_task as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        // SAFETY: the caller's promise, and the ranges do not overlap.
        let task = |elements| unsafe { self.task(call, elements) };
        call.pool().for_each_range(self.length, items_per_task(&self.cpu, self.length, 2), task);
        Ok(())
    }
}
