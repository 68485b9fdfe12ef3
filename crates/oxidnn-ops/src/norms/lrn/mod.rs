//! Local response normalisation, and its gradient. With `A` the window's full size, which does not shrink at the edges:
//!
//! ```text
//! s  = k + alpha / A * (the sum of x^2 over the window)
//! y  = x s^-beta
//! dx = dy s^-beta - 2 alpha beta / A * x * (the sum of dy x s^(-beta - 1) over the elements whose window holds this one)
//! ```
//!
//! The window reaches `(size - 1) / 2` back and the rest forward. The gradient works `s` out again, so nothing is saved.

mod cpu;
mod gpu;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use std::ops::Range;

use oxidnn_core::plan::{Access, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{Fill, TensorDesc};
use oxidnn_core::{Result, named_enum, require};

use crate::engines::map::check_like;
use crate::registration::{Direction, Registered, Tensors};
use crate::{register, settings};

named_enum! {
    /// Which axes the window of a local response normalisation spans.
    #[non_exhaustive]
    pub enum LrnMode as "the LRN mode" {
        /// A square in the last two axes.
        WithinChannel = "within",
        /// A run of channels.
        CrossChannel = "cross",
    }
}

/// One pass.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lrn {
    x: TensorDesc,
    /// y, or dx.
    result: TensorDesc,
    dy: Option<TensorDesc>,
    mode: LrnMode,
    size: usize,
}

impl Lrn {
    /// The forward pass into `result`, or with `dy` the backward one.
    fn new(x: &TensorDesc, dy: Option<&TensorDesc>, result: &TensorDesc, mode: LrnMode, size: usize) -> Result<Self> {
        let least = if mode == LrnMode::WithinChannel { 4 } else { 2 };
        require(
            x.rank() >= least,
            format_args!("the rank of x in {mode} mode"),
            format_args!("at least {least}"),
            x.rank(),
        )?;
        require((1..1 << 15).contains(&size), "the window's size", "at least 1 and below 2^15", size)?;
        let longest = x.shape()[1..].iter().copied().max().unwrap_or(0);
        require(longest < 1 << 30, "each length of x but the first", "below 2^30", longest)?;
        check_like(if dy.is_some() { "dx" } else { "y" }, result, x, x.shape())?;
        dy.map_or(Ok(()), |dy| check_like("dy", dy, x, x.shape()))?;
        Ok(Self { x: *x, result: *result, dy: dy.copied(), mode, size })
    }

    /// The axes that the window spans.
    fn axes(&self) -> Range<usize> {
        if self.mode == LrnMode::CrossChannel { 1..2 } else { self.x.rank() - 2..self.x.rank() }
    }

    /// The names of x, dy and the result.
    fn names(&self) -> [&'static str; 3] {
        ["x", "dy", if self.dy.is_some() { "dx" } else { "y" }]
    }

    /// An axis's length, and its strides in those three.
    fn axis(&self, axis: usize) -> (usize, [usize; 3]) {
        (
            self.x.shape()[axis],
            [&self.x, self.dy.as_ref().unwrap_or(&self.x), &self.result].map(|desc| desc.strides()[axis]),
        )
    }

    fn area(&self) -> usize {
        self.size.pow(self.axes().len() as u32)
    }

    /// k, alpha / A and beta.
    fn constants(&self, scalars: &Scalars) -> [f32; 3] {
        [scalars.float("k"), scalars.float("alpha") / self.area() as f64, scalars.float("beta")].map(|it| it as f32)
    }

    /// The largest |log2 s| at which the powers of s stay well within the range of f32. Beyond it, solvers work in f64.
    fn largest_logarithm(scalars: &Scalars) -> f32 {
        90.0 / (1.0 + scalars.float("beta").abs() as f32)
    }

    /// Calls `visit` with each element from `back` before `at` to the window's size after that.
    fn for_each_near(&self, at: &[usize], back: usize, visit: &mut dyn FnMut(&[usize])) {
        let mut near = [0; 8];
        let [first, last] = [self.axes().start, self.axes().end - 1];
        near[..at.len()].copy_from_slice(at);
        let range = |axis: usize| at[axis].saturating_sub(back)..self.x.shape()[axis].min(at[axis] + self.size - back);
        for row in if first == last { 0..1 } else { range(first) } {
            for column in range(last) {
                (near[first], near[last]) = (row, column);
                visit(&near[..at.len()]);
            }
        }
    }
}

register!("lrn", Lrn, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub pass: Direction,
        /// Which axes the window spans.
        pub mode: LrnMode,
        /// The window's length on each of them.
        pub size: usize,
    }
}

impl Registered for Lrn {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let x = tensors.required("x")?;
        let y = tensors.or_like("y", &x)?;
        match tensors.gradient(settings.pass, "dx", &x)? {
            Some(dx) => Self::new(&x, Some(&y), &dx, settings.mode, settings.size),
            None => Self::new(&x, None, &y, settings.mode, settings.size),
        }
    }

    fn settings(&self) -> Settings {
        Settings { pass: Direction::backward_if(self.dy.is_some()), mode: self.mode, size: self.size }
    }
}

impl Op for Lrn {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "lrn_strips", gpu::solve_in_strips),
        Solver::gpu(1002, "lrn_windows", gpu::solve),
        Solver::cpu(1003, "lrn_cpu", cpu::solve),
    ];
}

impl Problem for Lrn {
    fn operands(&self) -> Vec<Operand> {
        let x = Operand::new("x", &self.x, Access::Read).filled(Fill::between(-4.0, 4.0));
        let dy = self.dy.map(|dy| Operand::new("dy", &dy, Access::Read));
        [x, Operand::new(self.names()[2], &self.result, Access::Write)].into_iter().chain(dy).collect()
    }

    fn scalars(&self) -> Scalars {
        Scalars::default().with("alpha", 0.001).with("beta", 0.75).with("k", 1.0)
    }

    fn work(&self) -> Work {
        let passes = 1 + usize::from(self.dy.is_some());
        Work {
            flops: self.x.len() as f64 * (passes * (2 * self.area() + 4)) as f64,
            bytes: ((1 + passes) * self.x.bytes()) as f64,
        }
    }

    fn takes_any_magnitude(&self, input: &str) -> bool {
        input == "x"
    }
}
