//! Concatenation along one axis, and its gradient, which splits. Each part is one copy.

#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use std::sync::LazyLock;

use oxidnn_core::gpu::Kernel;
use oxidnn_core::plan::{Access, Call, Op, Operand, Problem, Solver, Work};
use oxidnn_core::tensor::TensorDesc;
use oxidnn_core::{Result, require};

use crate::engines::map::{self, Launcher, Map, Pointwise, Port, Tile, require_like};
use crate::pointwise::tensor_op::{self, Kind, operand, require_copyable};
use crate::registration::{Direction, Registered, Tensors};
use crate::{register, settings};

const MOST_PARTS: usize = 1024;

/// The name of a part: `x0`, `x1` and so on, or `dx0` and so on.
pub fn part_name(backward: bool, index: usize) -> &'static str {
    static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| (0..MOST_PARTS).map(|i| format!("dx{i}")).collect());
    NAMES.get(index).map_or("", |name| &name[usize::from(!backward)..])
}

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cat {
    backward: bool,
    axis: usize,
    parts: Vec<TensorDesc>,
    /// y or dy.
    whole: TensorDesc,
}

impl Cat {
    /// The shape of y. The parts must agree in type, and in every length but that of `axis`.
    pub fn output_shape(parts: &[TensorDesc], axis: usize) -> Result<Vec<usize>> {
        let count = parts.len();
        require(
            (1..=MOST_PARTS).contains(&count),
            "the number of parts",
            format_args!("from 1 to {MOST_PARTS}"),
            count,
        )?;
        let mut shape = parts[0].shape().to_vec();
        let mut total = 0usize;
        require(axis < shape.len(), "the axis to join along", format_args!("below the rank, {}", shape.len()), axis)?;
        for (index, part) in parts.iter().enumerate() {
            shape[axis] = part.shape().get(axis).copied().unwrap_or(1);
            require_like(part_name(false, index), part, parts[0].dtype(), &shape)?;
            total = total.saturating_add(shape[axis]);
        }
        shape[axis] = total;
        Ok(shape)
    }

    /// Going backward, `whole` is dy and the parts are written.
    pub fn new(backward: bool, axis: usize, parts: &[TensorDesc], whole: &TensorDesc) -> Result<Self> {
        let problem = Self { backward, axis, parts: parts.to_vec(), whole: *whole };
        let shape = Self::output_shape(parts, axis)?;
        require_like(problem.whole_name(), whole, parts[0].dtype(), &shape)?;
        require_copyable("the parts", whole).map(|()| problem)
    }

    fn whole_name(&self) -> &'static str {
        if self.backward { "dy" } else { "y" }
    }

    /// Each part's name and description, and where it starts along the axis.
    fn places(&self) -> impl Iterator<Item = (&'static str, &TensorDesc, usize)> {
        self.parts.iter().enumerate().scan(0, |next, (index, part)| {
            let start = std::mem::replace(next, *next + part.shape()[self.axis]);
            Some((part_name(self.backward, index), part, start))
        })
    }
}

register!("cat", Cat, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub pass: Direction,
        /// The axis to join along.
        pub axis: usize,
    }
}

impl Registered for Cat {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let parts = Vec::from_iter((0..MOST_PARTS).map_while(|index| tensors.optional(part_name(false, index))));
        let shape = Self::output_shape(&parts, settings.axis)?;
        Self::new(settings.pass.is_backward(), settings.axis, &parts, &tensors.or_packed("y", &parts[0], &shape)?)
    }

    fn settings(&self) -> Settings {
        Settings { pass: Direction::backward_if(self.backward), axis: self.axis }
    }
}

impl Op for Cat {
    const SOLVERS: &'static [Solver<Self>] =
        &[Solver::gpu(1001, "map_gpu", map::solve_gpu), Solver::cpu(1002, "map_cpu", map::solve_cpu)];
}

impl Problem for Cat {
    fn operands(&self) -> Vec<Operand> {
        let [parts, whole] = if self.backward { [Access::Write, Access::Read] } else { [Access::Read, Access::Write] };
        let parts = self.places().map(|(name, desc, _)| operand(name, desc, parts));
        std::iter::once(operand(self.whole_name(), &self.whole, whole)).chain(parts).collect()
    }

    fn work(&self) -> Work {
        map::work(&self.operands(), self.whole.len())
    }
}

impl Pointwise for Cat {
    /// The factors that make a transform a copy.
    type Values = [f32; 3];

    fn maps(&self) -> Vec<Map> {
        let copy = |(name, desc, start): (_, &TensorDesc, usize)| {
            let whole = Port::new(self.whole_name(), &self.whole).skip(start * self.whole.strides()[self.axis]);
            let [from, to] =
                if self.backward { [whole, Port::new(name, desc)] } else { [Port::new(name, desc), whole] };
            Map::new(desc.shape(), &[from, Port::default(), Port::default()], &[to])
        };
        self.places().map(copy).collect()
    }

    fn values(&self, _: &Call) -> Result<[f32; 3]> {
        Ok([1.0, 0.0, 0.0])
    }

    fn kernel(&self, _: usize, launcher: &Launcher) -> Kernel {
        tensor_op::kernel(Kind::Transform, launcher)
    }

    fn compute(&self, _: usize, _: &[f32; 3], _: &mut Tile) {}
}
