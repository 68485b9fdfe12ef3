//! LRN on a CPU, a tile at a time. A tile holds the window's axes whole, with rows as contiguous as the layout allows.

use std::ops::AddAssign;

use oxidnn_core::cost::Cost;
use oxidnn_core::plan::{Call, Problem, Solution, Solutions, boxed};
use oxidnn_core::{Result, dispatch, memory};
use oxidnn_cpu::math::{exp, log};
use oxidnn_cpu::sums::LONGEST_CHAIN;
use oxidnn_cpu::{CpuInfo, Floats, try_with_scratch};

use super::Lrn;
use crate::engines::joint_walk::{JointAxis, JointWalk};

/// The most pixels in a tile's row.
const MOST_COLUMNS: usize = 64;

struct Tiles {
    problem: Lrn,
    cpu: CpuInfo,
    /// The axes outside the window.
    others: JointWalk<3>,
    rows: JointAxis<3>,
    /// `None` if a row is a piece of the other axes.
    columns: Option<JointAxis<3>>,
    /// The window's height and width in a tile.
    window: [usize; 2],
}

pub fn solve(problem: &Lrn, cpu: &CpuInfo) -> Solutions {
    let axes = problem.axes();
    let size = problem.size;
    let others =
        JointWalk::new((0..problem.x.rank()).filter(|axis| !axes.contains(axis)).map(|axis| problem.axis(axis)));
    let last = problem.axis(axes.end - 1);
    let (rows, columns, window) = match axes.len() {
        2 => (problem.axis(axes.start), Some(last), [size, size]),
        _ if others.len() == 1 || last.1[0] < others.run().1[0] => ((1, [0; 3]), Some(last), [1, size]),
        _ => (last, None, [size, 1]),
    };
    boxed([Tiles { problem: problem.clone(), cpu: *cpu, others, rows, columns, window }])
}

/// Adds `from`, shifted by each of `size` steps that start `back` steps before, into `to`.
#[inline(always)]
fn add_shifted<Real: Copy + AddAssign>(to: &mut [Real], from: &[Real], step: usize, size: usize, back: usize) {
    for tap in 0..size {
        let to_start = back.saturating_sub(tap) * step;
        let from_start = tap.saturating_sub(back) * step;
        if let (Some(to), Some(from)) = (to.get_mut(to_start..), from.get(from_start..)) {
            to.iter_mut().zip(from).for_each(|(sum, &term)| *sum += term);
        }
    }
}

/// Replaces each element by the sum over its window, or if `mirrored` over the elements whose window holds it.
#[inline(always)]
fn sum_windows<Real: Copy + AddAssign + Default>(
    tile: &mut [Real],
    spare: &mut [Real],
    width: usize,
    window: [usize; 2],
    mirrored: bool,
) {
    let back = |size: usize| (size - usize::from(!mirrored)) / 2;
    spare.fill(Real::default());
    add_shifted(spare, tile, width, window[0], back(window[0]));
    tile.fill(Real::default());
    for (to, from) in tile.chunks_mut(width).zip(spare.chunks(width)) {
        add_shifted(to, from, 1, window[1], back(window[1]));
    }
}

impl Tiles {
    /// Turns a tile of x or dy in `results` into y or dx in f64, which is many times slower than f32.
    #[cold]
    fn normalise_in_f64(&self, xs: &[f32], results: &mut [f32], width: usize, constants: [f32; 3]) -> Result<()> {
        let [k, rate, beta] = constants.map(f64::from);
        let mut scales = memory::collect(xs.iter().map(|&x| f64::from(x).powi(2)))?;
        let mut spare = memory::zeroed(xs.len())?;
        sum_windows(&mut scales, &mut spare, width, self.window, false);
        scales.iter_mut().for_each(|squares| *squares = k + rate * *squares);
        let direct =
            memory::collect(results.iter().zip(&scales).map(|(&it, scale)| f64::from(it) * scale.powf(-beta)))?;
        if self.problem.dy.is_none() {
            results.iter_mut().zip(direct).for_each(|(y, direct)| *y = direct as f32);
            return Ok(());
        }
        let mut cross_terms = memory::collect((0..xs.len()).map(|i| direct[i] * f64::from(xs[i]) / scales[i]))?;
        sum_windows(&mut cross_terms, &mut spare, width, self.window, true);
        for (i, dx) in results.iter_mut().enumerate() {
            *dx = (direct[i] - 2.0 * rate * beta * f64::from(xs[i]) * cross_terms[i]) as f32;
        }
        Ok(())
    }
}

impl Solution for Tiles {
    fn config(&self) -> String {
        "tiles".into()
    }

    fn cost(&self) -> Cost {
        self.cpu.parallel(self.cpu.threads, self.problem.work().bytes / 2.0 / self.cpu.threads as f64)
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let &Self { ref problem, cpu, ref others, rows: (height, row_strides), columns, window } = self;
        let [x, dy, result] =
            problem.names().map(|name| Floats { data: call.tensor_or_null(name), dtype: problem.x.dtype() });
        let [k, rate, beta] = problem.constants(call.scalars);
        let piece = if columns.is_some() { 1 } else { MOST_COLUMNS };
        let area = height * columns.map_or(MOST_COLUMNS, |(width, _)| width);
        let largest_scale = Lrn::largest_logarithm(call.scalars).exp2();
        let smallest_scale = 1.0 / largest_scale;
        if problem.x.is_empty() {
            return Ok(());
        }
        call.pool().try_for_each_range(others.len(), piece * (1usize << 14).div_ceil(area), |task| {
            try_with_scratch([area; 4], |[xs, results, sums, spare]| {
                dispatch!(cpu.isa, |_simd| {
                    for piece in others.pieces(task, piece) {
                        let first = others.offsets(piece.start);
                        let (width, strides) = columns.unwrap_or((piece.len(), others.run().1));
                        let [xs, results, sums, spare] =
                            [&mut *xs, &mut *results, &mut *sums, &mut *spare].map(|it| &mut it[..height * width]);
                        let start = |tensor: usize, row: usize| first[tensor] + row * row_strides[tensor];
                        for (row, (xs, dys)) in xs.chunks_mut(width).zip(results.chunks_mut(width)).enumerate() {
                            // SAFETY: rows of the inputs, for which the caller vouches.
                            unsafe {
                                x.read(start(0, row), strides[0], xs);
                                if problem.dy.is_some() {
                                    dy.read(start(1, row), strides[1], dys);
                                } else {
                                    dys.copy_from_slice(xs);
                                }
                            }
                        }
                        sums.iter_mut().zip(&*xs).for_each(|(square, x)| *square = x * x);
                        sum_windows(sums, spare, width, window, false);
                        let mut needs_f64 = problem.size > LONGEST_CHAIN;
                        for sum in &mut *sums {
                            *sum = k + rate * *sum;
                            needs_f64 |= (*sum < smallest_scale) | (*sum > largest_scale);
                        }
                        if needs_f64 {
                            self.normalise_in_f64(xs, results, width, [k, rate, beta])?;
                        } else {
                            for ((result, sum), x) in results.iter_mut().zip(&mut *sums).zip(&*xs) {
                                let scale = *sum;
                                *result *= exp(-beta * log(scale));
                                *sum = *result * x / scale;
                            }
                            if problem.dy.is_some() {
                                sum_windows(sums, spare, width, window, true);
                                for (dx, (sum, x)) in results.iter_mut().zip(sums.iter().zip(&*xs)) {
                                    *dx -= 2.0 * rate * beta * x * sum;
                                }
                            }
                        }
                        for (row, values) in results.chunks(width).enumerate() {
                            // SAFETY: a row of this task's own tile.
                            unsafe { result.write(start(2, row), strides[2], values) };
                        }
                    }
                    Ok(())
                })
            })?
        })
    }
}
