//! Ops in which each axis maps its output coordinate to at most two input coordinates: padding and resizing.
//!
//! An element of `y` is a weighted sum over the product of its axes' *taps*. The gradient is the transpose of that, and
//! is gathered in the same way: each element of `dx` asks its axes which outputs have read it. So it needs no atomics.
//!
//! An op's settings implement [`Resampling`], and [`Resample`] is then its problem.

mod axis;
mod cpu;
mod gpu;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use std::fmt::Debug;
use std::hash::Hash;

use oxidnn_core::Result;
use oxidnn_core::plan::{Access, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::TensorDesc;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::axis::{AxisMap, Rule};
#[cfg(feature = "generators")]
pub use self::random::random_case;
use super::map;
use crate::registration::{Direction, Registered, Tensors};

/// The settings of an op, and its maths.
pub trait Resampling: Clone + Debug + Eq + Hash + Send + Sync + Serialize + DeserializeOwned + 'static {
    /// What is computed.
    fn pass(&self) -> Direction;

    /// Checks the settings against `x`, and gives the maps of its last axes. The other axes are copied.
    fn maps(&self, x: &TensorDesc) -> Result<Vec<AxisMap>>;

    /// Whether an output without taps takes the scalar `value`.
    fn fills(&self) -> bool {
        false
    }

    /// The definition of "correct": the input coordinates that the output `at` reads on one of those last axes, whose
    /// input has this length, and their weights.
    #[cfg(feature = "reference")]
    fn reference(&self, axis: usize, length: usize, at: usize) -> Vec<(usize, f64)>;
}

/// The problem of a [`Resampling`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Resample<R> {
    settings: R,
    maps: Vec<AxisMap>,
    /// Or dx.
    x: TensorDesc,
    /// Or dy.
    y: TensorDesc,
}

/// One pass as the solvers see it: each element of the result is gathered from the source.
#[derive(Clone)]
struct Gather {
    pass: Direction,
    source: Operand,
    result: Operand,
    /// In the result's memory order, fastest first. Copied axes that continue each other are merged.
    axes: Vec<Axis>,
}

#[derive(Clone, Copy)]
struct Axis {
    map: AxisMap,
    source_length: usize,
    source_stride: usize,
    result_length: usize,
    result_stride: usize,
}

impl Axis {
    /// Stands in for an axis that the tensors lack.
    const UNIT: Self = Self::copied(1, 0, 0);

    const fn copied(length: usize, source_stride: usize, result_stride: usize) -> Self {
        Self { map: AxisMap::copy(length), source_length: length, source_stride, result_length: length, result_stride }
    }

    fn is_copied(&self) -> bool {
        self.map.rule == Rule::Copy
    }

    /// Whether both are copied, and this one steps over the whole of `inner` in both tensors.
    fn continues(&self, inner: &Self) -> bool {
        let whole = [inner.source_stride, inner.result_stride].map(|stride| stride * inner.result_length);
        self.is_copied() && inner.is_copied() && whole == [self.source_stride, self.result_stride]
    }
}

impl<R: Resampling> Resample<R> {
    /// What is read, and what is written.
    fn source_and_result(&self) -> [Operand; 2] {
        match self.settings.pass() {
            Direction::Forward => [Operand::new("x", &self.x, Access::Read), Operand::new("y", &self.y, Access::Write)],
            Direction::Backward => {
                [Operand::new("dy", &self.y, Access::Read), Operand::new("dx", &self.x, Access::Write)]
            }
        }
    }

    /// The first axis that has a map.
    fn first_mapped(&self) -> usize {
        self.x.rank() - self.maps.len()
    }

    fn gather(&self) -> Gather {
        let [source, result] = self.source_and_result();
        let mut axes: Vec<Axis> = Vec::new();
        for &index in result.desc.memory_order()[..self.x.rank()].iter().rev() {
            let source_length = source.desc.shape()[index];
            let result_length = result.desc.shape()[index];
            let mut axis = Axis::copied(result_length, source.desc.strides()[index], result.desc.strides()[index]);
            // Every rule copies an axis whose length stays the same.
            if source_length != result_length {
                axis.map = self.maps[index - self.first_mapped()];
                axis.source_length = source_length;
            }
            match axes.last_mut() {
                _ if axis.is_copied() && result_length == 1 => {}
                Some(inner) if axis.continues(inner) => {
                    *inner =
                        Axis::copied(inner.result_length * result_length, inner.source_stride, inner.result_stride);
                }
                _ => axes.push(axis),
            }
        }
        if axes.is_empty() {
            axes.push(Axis::UNIT);
        }
        Gather { pass: self.settings.pass(), source, result, axes }
    }
}

/// What an element without taps becomes, rounded to f32 as the kernels take it.
fn fill_value(scalars: &Scalars) -> f32 {
    scalars.float_or("value", 0.0) as f32
}

impl<R: Resampling> Registered for Resample<R> {
    type Settings = R;

    fn build(settings: &R, tensors: &Tensors) -> Result<Self> {
        let x = tensors.required("x")?;
        let maps = settings.maps(&x)?;
        let mut shape = x.shape()[..x.rank() - maps.len()].to_vec();
        shape.extend(maps.iter().map(|map| map.output));
        let y = tensors.or_packed("y", &x, &shape)?;
        map::check_like(if settings.pass().is_backward() { "dy" } else { "y" }, &y, &x, &shape)?;
        Ok(Self { settings: settings.clone(), maps, x, y })
    }

    fn settings(&self) -> R {
        self.settings.clone()
    }
}

impl<R: Resampling> Op for Resample<R> {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "resample_gpu", |problem, _| gpu::solve(problem.gather())),
        Solver::cpu(1002, "resample_cpu", |problem, cpu| cpu::solve(problem.gather(), cpu)),
    ];
}

impl<R: Resampling> Problem for Resample<R> {
    fn operands(&self) -> Vec<Operand> {
        self.source_and_result().into()
    }

    fn scalars(&self) -> Scalars {
        let fills = self.settings.fills() && !self.settings.pass().is_backward();
        if fills { Scalars::default().with("value", 0.0) } else { Scalars::default() }
    }

    fn work(&self) -> Work {
        let blended_axes = self.maps.iter().filter(|map| map.rule.is_linear()).count();
        map::work(&self.operands(), self.y.len() << blended_axes)
    }
}
