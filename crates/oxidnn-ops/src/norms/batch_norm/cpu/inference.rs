//! Inference as one sweep in the order of memory, after all channels' coefficients have been worked out together.
//!
//! Planes take their channel's coefficients as scalars. With channels last or tiny planes, each element of a block has
//! coefficients of its own, and a block is a whole number of their periods.

use std::ops::Range;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Decline, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::vector::{Operand, Vector};
use oxidnn_cpu::{CpuInfo, Floats, for_each_vector, items_per_task, runs, try_with_scratch};
use pulp::Simd;

use super::statistics::unit_for;
use crate::engines::rows::cpu::{Matrix, Reader, Writer};
use crate::norms::batch_norm::{BatchNorm, Pass};

/// From this many neighbouring values of a channel on, they are taken as a plane.
const SMALLEST_PLANE: usize = 16;
/// The elements of a block of planes, and about those of any other.
const PLANES_BLOCK: usize = 4096;
const LANES_BLOCK: usize = 512;

struct Inference {
    problem: BatchNorm,
    cpu: CpuInfo,
    /// The neighbouring values of one channel.
    span: usize,
    block: usize,
    /// x, y and the residual, each as one row in the order of x.
    x: Matrix,
    y: Matrix,
    residual: Option<Matrix>,
}

pub fn solve(problem: &BatchNorm, cpu: &CpuInfo) -> Solutions {
    let layer = &problem.layer;
    let x = &layer.x;
    Decline::unless(matches!(problem.pass, Pass::Inference { .. }), "inference")?;
    Decline::unless(!layer.per_activation, "statistics for each channel")?;
    Decline::unless(problem.saved_type().is_none(), "no statistics to save")?;
    Decline::unless(!x.is_empty(), "an x that has elements")?;
    let order = &x.memory_order()[..x.rank()];
    let span = order.iter().rev().take_while(|&&axis| axis != 1).map(|&axis| x.shape()[axis]).product();
    let period = span * problem.features();
    let block = if span >= SMALLEST_PLANE { PLANES_BLOCK } else { LANES_BLOCK.next_multiple_of(period) };
    let matrix = |desc| Matrix::new(desc, &[], order);
    let residual = layer.residual.as_ref().map(matrix);
    boxed([Inference { problem: problem.clone(), cpu: *cpu, span, block, x: matrix(x), y: matrix(&layer.y), residual }])
}

/// The coefficients are those of a [`Feature`](super::coefficients::Feature), with the centre negated.
#[inline(always)]
fn normalise<S: Simd, T: Operand<S>>(x: Vector<S>, [unit, offset, gain, shift]: [T; 4]) -> Vector<S> {
    x.mul_add(unit, offset).mul_add(gain, shift)
}

impl Inference {
    /// Fills the arrays with what [`normalise`] takes: for each channel, or else for each element of a block.
    ///
    /// # Safety
    /// The call must hold the problem's tensors.
    unsafe fn coefficients(&self, call: &Call, arrays: &mut [&mut [f32]; 4]) {
        let Self { problem, span, .. } = self;
        let channels = problem.features();
        let is_inverse = problem.statistics().is_inverse();
        let epsilon = f64::from(call.scalars.float_or("epsilon", 0.0) as f32);
        let [mean, spread] = problem.statistics().names().unwrap_or_default();
        let [statistics, parameters] = [problem.layer.statistics_type, problem.layer.scale_type];
        let sources = [(spread, statistics), (mean, statistics), ("scale", parameters), ("bias", parameters)];

        for (to, (name, dtype)) in arrays.iter_mut().zip(sources) {
            // SAFETY: a parameter has a value for each channel.
            unsafe { Floats { data: call.tensor(name), dtype }.read(0, 1, &mut to[..channels]) };
        }
        let [spreads, means, scales, _] = arrays.each_mut().map(|array| &mut array[..channels]);
        dispatch!(self.cpu.isa, |_simd| for ((spread, mean), scale) in spreads.iter_mut().zip(means).zip(scales) {
            let inv_std = if is_inverse { f64::from(*spread) } else { 1.0 / (f64::from(*spread) + epsilon).sqrt() };
            let unit = unit_for(inv_std as f32, *mean);
            *spread = unit;
            *mean *= -unit;
            *scale = (f64::from(*scale) * (inv_std / f64::from(unit))) as f32;
        });
        for lanes in arrays.iter_mut().filter(|_| *span < SMALLEST_PLANE) {
            let (first, others) = lanes.split_at_mut(span * channels);
            for channel in (0..if *span > 1 { channels } else { 0 }).rev() {
                let value = first[channel];
                first[channel * span..][..*span].fill(value);
            }
            others.chunks_mut(first.len()).for_each(|period| period.copy_from_slice(first));
        }
    }

    #[inline(always)]
    fn normalise_block<S: Simd>(&self, simd: S, block: &Range<usize>, arrays: [&[f32]; 4], x: &[f32], y: &mut [f32]) {
        let [units, offsets, gains, shifts] = arrays;
        if self.span < SMALLEST_PLANE {
            return for_each_vector!(simd, x.len(), |at| {
                at.store(y, normalise(at.load(x), [at.load(units), at.load(offsets), at.load(gains), at.load(shifts)]))
            });
        }
        let mut channel = block.start / self.span % units.len();
        for (_, plane) in runs(block, self.span) {
            let coefficients = [units[channel], offsets[channel], gains[channel], shifts[channel]];
            let x = &x[plane.clone()];
            let y = &mut y[plane];
            for_each_vector!(simd, x.len(), |at| at.store(y, normalise(at.load(x), coefficients)));
            channel = if channel + 1 < units.len() { channel + 1 } else { 0 };
        }
    }

    /// # Safety
    /// The call must hold the problem's tensors, and these blocks of y must be this thread's.
    unsafe fn task(&self, call: &Call, coefficients: [&[f32]; 4], blocks: Range<usize>) -> Result<()> {
        let isa = self.cpu.isa;
        let length = self.problem.layer.x.len();
        let activation = self.problem.layer.activation.with(call.scalars);
        // SAFETY: the caller's promise.
        try_with_scratch([self.block; 3], |[xs, residuals, ys]| unsafe {
            let mut x = Reader::new(&self.x, call.tensor("x"), xs);
            let mut y = Writer::new(&self.y, call.tensor("y"), ys);
            let mut residual = self.residual.as_ref().map(|it| Reader::new(it, call.tensor("residual"), residuals));
            dispatch!(isa, |simd| for block in blocks {
                let block = &(block * self.block..length.min((block + 1) * self.block));
                let values = y.block(0, block);
                self.normalise_block(simd, block, coefficients, x.block(isa, 0, block), values);
                if let Some(residual) = &mut residual {
                    oxidnn_cpu::sums::add(values, residual.block(isa, 0, block));
                }
                activation.apply(values);
                y.flush(isa);
            });
        })
    }
}

impl Solution for Inference {
    fn config(&self) -> String {
        if self.span >= SMALLEST_PLANE { "planes" } else { "lanes" }.into()
    }

    fn cost(&self) -> Cost {
        let length = self.problem.layer.x.len();
        let per_task = items_per_task(&self.cpu, length, 1);
        self.cpu.parallel(length.div_ceil(per_task), per_task as f64 / 8.0)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let blocks = self.problem.layer.x.len().div_ceil(self.block);
        let length = if self.span >= SMALLEST_PLANE { self.problem.features() } else { self.block };
        // SAFETY: the caller's promise, and the ranges do not overlap.
        try_with_scratch([length; 4], |mut arrays| unsafe {
            self.coefficients(call, &mut arrays);
            let coefficients = arrays.map(|array| &*array);
            let per_task = items_per_task(&self.cpu, blocks, self.block);
            call.pool().try_for_each_range(blocks, per_task, |blocks| self.task(call, coefficients, blocks))
        })?
    }
}
