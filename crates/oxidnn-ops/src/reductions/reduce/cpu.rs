//! Reductions on a CPU, in lanes of f64. The lanes hold neighbouring results, or neighbouring terms of one result,
//! whichever are closer in memory.

use std::hint::select_unpredictable;
use std::ops::Range;

use oxidnn_core::cost::Cost;
use oxidnn_core::device::Address;
use oxidnn_core::plan::{Call, Solution, Solutions, boxed};
use oxidnn_core::tensor::DType;
use oxidnn_core::{Result, dispatch};
use oxidnn_cpu::{CpuInfo, Floats};

use super::{Combine, NanMode, Reduce, ReduceOp};
use crate::engines::joint_walk::JointWalk;

const LANES: usize = 128;
/// The elements in a task. It does not follow the thread count, so neither do the results.
const TASK_ELEMENTS: usize = 1 << 16;

struct LanesSolution {
    problem: Reduce,
    cpu: CpuInfo,
    results: JointWalk<3>,
    terms: JointWalk<1>,
    /// Whether the lanes hold different results.
    across: bool,
}

/// The solver for CPUs.
pub fn solve(problem: &Reduce, cpu: &CpuInfo) -> Solutions {
    let results = problem.results();
    let terms = problem.terms();
    boxed([LanesSolution { problem: problem.clone(), cpu: *cpu, results, terms, across: problem.runs_across() }])
}

/// Each lane's partial result. For an extreme, `indices` says which term it was; for a mean that skips NaN, it counts
/// the terms.
#[derive(Clone)]
struct Partials {
    values: [f64; LANES],
    indices: [f64; LANES],
}

impl Combine {
    /// Combines one term into each lane. A term's index is `first` plus its position. Of equal extremes, and of NaNs, the
    /// first wins.
    #[inline(always)]
    fn accumulate(self, (values, indices): (&mut [f64], &mut [f64]), terms: &[f64], positions: &[f64], first: f64) {
        match self {
            Self::Add => values.iter_mut().zip(terms).for_each(|(value, term)| *value += term),
            Self::AddAndCount => {
                values.iter_mut().zip(terms).for_each(|(value, term)| *value += term);
                indices.iter_mut().zip(positions).for_each(|(count, more)| *count += more);
            }
            Self::Multiply => values.iter_mut().zip(terms).for_each(|(value, term)| *value *= term),
            Self::Largest => {
                for ((value, index), (&term, position)) in
                    values.iter_mut().zip(indices).zip(terms.iter().zip(positions))
                {
                    let position = first + position;
                    let ties = (term == *value) | term.is_nan() & value.is_nan();
                    let wins = if ties { position < *index } else { (term > *value) | term.is_nan() };
                    *value = select_unpredictable(wins, term, *value);
                    *index = select_unpredictable(wins, position, *index);
                }
            }
        }
    }
}

/// [`oxidnn_cpu::sums::carry`] for one sum in f64.
#[inline(always)]
pub(super) fn carry(total: &mut f64, chain: &mut f64) {
    let sum = *total + *chain;
    let lost = *chain - (sum - *total);
    *total = sum;
    *chain = select_unpredictable(lost.is_finite(), lost, 0.0);
}

/// # Safety
/// As for [`Floats::read`], and `to` is at most `LANES` long.
#[inline(always)]
unsafe fn read(data: Address, dtype: DType, (offset, stride): (usize, usize), to: &mut [f64]) {
    // SAFETY: the caller's promise.
    unsafe {
        if dtype == DType::F64 {
            to.iter_mut().enumerate().for_each(|(i, value)| *value = *data.cast::<f64>().add(offset + i * stride));
        } else {
            let narrow = &mut [0.0; LANES][..to.len()];
            Floats { data, dtype }.read(offset, stride, narrow);
            to.iter_mut().zip(narrow).for_each(|(value, narrow)| *value = f64::from(*narrow));
        }
    }
}

impl LanesSolution {
    /// Reduces `terms` of `results`, which are neighbours if `across` and else only one, into the first lanes.
    ///
    /// # Safety
    /// `x` must be the problem's tensor.
    #[inline(always)]
    unsafe fn reduce(&self, x: Address, results: Range<usize>, terms: Range<usize>, partials: &mut Partials) {
        // The first row numbers the lanes, for terms of one result. The second is zero, for one term of each result.
        static POSITIONS: [[f64; LANES]; 2] = {
            let mut positions = [[0.0; LANES]; 2];
            let mut lane = 0;
            while lane < LANES {
                positions[0][lane] = lane as f64;
                lane += 1;
            }
            positions
        };
        let &Reduce { op, nans, .. } = &self.problem;
        let Partials { values, indices } = partials;
        let mut used = if self.across { results.len() } else { terms.len().clamp(1, LANES) };
        values[..used].fill(op.neutral());
        indices[..used].fill(0.0);

        let [first, ..] = self.results.offsets(results.start);
        let buffer = &mut [0.0; LANES];
        let combine = self.problem.combine();
        let counts = &mut [0.0; LANES];
        // fp64 data has no wider type to be added in, so its chains are carried into totals.
        let carries = self.problem.x.dtype() == DType::F64 && matches!(combine, Combine::Add | Combine::AddAndCount);
        let totals = &mut [0.0; LANES][..if carries { used } else { 0 }];
        for piece in self.terms.pieces(terms, if self.across { 1 } else { LANES }) {
            let (count, stride) =
                if self.across { (used, self.results.run().1[0]) } else { (piece.len(), self.terms.run().1[0]) };
            let terms = &mut buffer[..count];
            // SAFETY: elements of x.
            unsafe { read(x, self.problem.x.dtype(), (first + self.terms.offsets(piece.start)[0], stride), terms) };
            match op {
                ReduceOp::Min => terms.iter_mut().for_each(|term| *term = -*term),
                ReduceOp::Norm2 => terms.iter_mut().for_each(|term| *term *= *term),
                _ if op.takes_magnitudes() => terms.iter_mut().for_each(|term| *term = term.abs()),
                _ => {}
            }
            let positions = if combine == Combine::AddAndCount {
                counts.iter_mut().zip(&*terms).for_each(|(count, term)| *count = f64::from(!term.is_nan()));
                &counts[..count]
            } else {
                &POSITIONS[usize::from(self.across)]
            };
            if nans == NanMode::Ignore {
                terms.iter_mut().for_each(|term| *term = select_unpredictable(term.is_nan(), op.neutral(), *term));
            }
            combine.accumulate((values, indices), terms, positions, piece.start as f64);
            totals.iter_mut().zip(&mut *values).for_each(|(total, chain)| carry(total, chain));
        }
        values.iter_mut().zip(totals).for_each(|(value, total)| *value += *total);
        while !self.across && used > 1 {
            let half = used.div_ceil(2);
            let (values, upper) = values[..used].split_at_mut(half);
            let (indices, positions) = indices[..used].split_at_mut(half);
            combine.accumulate((values, indices), upper, positions, 0.0);
            used = half;
        }
    }

    /// # Safety
    /// The call must be the problem's, and `results` this thread's to write.
    unsafe fn store(&self, call: &Call, results: Range<usize>, partials: &Partials) {
        let Reduce { op, y, indices, names, .. } = &self.problem;
        let alpha = call.scalars.float_or("alpha", 1.0) * self.problem.factor(self.terms.len());
        let beta = call.scalars.float_or("beta", 0.0);
        let y_data = call.tensor_or_null(names[1]);
        let index_data = call.tensor_or_null("indices");
        let [_, y_first, index_first] = self.results.offsets(results.start);
        let (_, [_, y_stride, index_stride]) = self.results.run();
        let write = |data: Address, dtype: DType, offset: usize, value: f64| {
            // SAFETY: an element of an output, which the caller vouches for.
            let bytes =
                unsafe { std::slice::from_raw_parts_mut(data.cast::<u8>().add(offset * dtype.size()), dtype.size()) };
            dtype.encode(value, bytes);
        };
        for lane in 0..results.len() {
            if let Some(y) = y {
                let value = partials.values[lane];
                let offset = y_first + lane * y_stride;
                let mut old = [0.0];
                if beta != 0.0 {
                    // SAFETY: this is an element of y, which the caller vouches for.
                    unsafe { read(y_data, y.dtype(), (offset, 1), &mut old) };
                }
                let value = match self.problem.combine() {
                    Combine::AddAndCount => value / partials.indices[lane],
                    _ if *op == ReduceOp::Norm2 => value.sqrt(),
                    _ => value,
                };
                write(y_data, y.dtype(), offset, alpha * value + beta * old[0]);
            }
            if let Some(indices) = indices {
                write(index_data, indices.dtype(), index_first + lane * index_stride, partials.indices[lane]);
            }
        }
    }
}

impl Solution for LanesSolution {
    fn config(&self) -> String {
        if self.across { "across" } else { "along" }.into()
    }

    fn cost(&self) -> Cost {
        self.cpu.parallel(self.problem.x.len().div_ceil(TASK_ELEMENTS), self.problem.x.len().min(TASK_ELEMENTS) as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let x = call.tensor(self.problem.names[0]);
        let count = self.terms.len();
        let width = if self.across { LANES } else { 1 };
        let zeroed = || Partials { values: [0.0; LANES], indices: [0.0; LANES] };
        let reduce = |results: &Range<usize>, terms: Range<usize>, partials: &mut Partials| {
            // SAFETY: the caller's promise.
            dispatch!(self.cpu.isa, |_simd| unsafe { self.reduce(x, results.clone(), terms, partials) })
        };
        let part = TASK_ELEMENTS / width.min(self.results.run().0.max(1));
        if count > 4 * part && self.results.len() < 32 * width {
            // There are too few results for all threads, so the threads share the terms of each.
            for results in self.results.pieces(0..self.results.len(), width) {
                let parts = call.pool().try_map_ranges(count, part, |terms| {
                    let mut partials = zeroed();
                    reduce(&results, terms, &mut partials);
                    Ok(partials)
                })?;
                let total = parts.into_iter().reduce(|mut total, Partials { values, indices }| {
                    self.problem.combine().accumulate((&mut total.values, &mut total.indices), &values, &indices, 0.0);
                    total
                });
                // SAFETY: the caller's promise.
                total.iter().for_each(|total| unsafe { self.store(call, results.clone(), total) });
            }
            return Ok(());
        }
        call.pool().for_each_range(
            self.results.len(),
            (TASK_ELEMENTS / count.max(1)).max(1).next_multiple_of(width),
            |task| {
                let mut partials = zeroed();
                for results in self.results.pieces(task, width) {
                    reduce(&results, 0..count, &mut partials);
                    // SAFETY: the caller's promise; no other task has these results.
                    unsafe { self.store(call, results, &partials) };
                }
            },
        );
        Ok(())
    }
}
