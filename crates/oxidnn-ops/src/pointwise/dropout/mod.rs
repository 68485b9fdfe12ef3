//! Dropout: `y = x / (1 - rate)` where the mask keeps an element, and zero elsewhere. The gradient is the same of dy.
//!
//! Element i of the mask, counted in row-major order, depends on the generator and on i alone: not on strides, threads
//! or the device.

mod apply;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;
#[cfg(test)]
mod tests;
pub mod xorwow;
mod xorwow_cpu;
mod xorwow_gpu;

use oxidnn_core::plan::{Access, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{DType, Fill, TensorDesc};
use oxidnn_core::{Result, named_enum, require};

use crate::engines::map::{self, require_broadcast, require_float, require_like};
use crate::engines::philox::Rate;
use crate::registration::{Direction, Registered, Tensors};
use crate::{register, settings};

named_enum! {
    /// What a pass does with the operand `mask`.
    pub enum Mask as "the mask" {
        /// There is none: the generator draws it.
        Absent = "none",
        /// The generator draws it, and the pass writes it.
        Stored = "stored",
        /// The pass reads it, and needs no generator.
        Given = "given",
    }
}

/// Where the draws come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Generator {
    /// By the scalars `seed` and `offset`.
    Philox {
        /// Whether the operand `counter` holds two numbers that are added to them.
        counter: bool,
    },
    /// By the operand `states`.
    Xorwow {
        /// How many it holds.
        states: usize,
        /// Whether a run writes them back.
        advance: bool,
    },
}

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Dropout {
    backward: bool,
    /// x or dy.
    from: TensorDesc,
    /// y or dx. Without one, `from` is overwritten.
    to: Option<TensorDesc>,
    /// The mask, whether or not it is an operand: packed bytes, in a shape that broadcasts to the tensors'.
    noise: TensorDesc,
    mask: Mask,
    /// `None` if the mask is given.
    generator: Option<Generator>,
}

impl Dropout {
    /// `tensors` are x and y, or dy and dx. The noise shape broadcasts to theirs.
    pub fn new(
        backward: bool,
        (from, to): (&TensorDesc, Option<&TensorDesc>),
        noise_shape: &[usize],
        mask: Mask,
        generator: Generator,
    ) -> Result<Self> {
        let noise = TensorDesc::new(DType::U8, noise_shape)?;
        let generator = (mask != Mask::Given).then_some(generator);
        let problem = Self { backward, from: *from, to: to.copied(), noise, mask, generator };
        require_float(problem.names()[0], from)?;
        to.iter().try_for_each(|to| require_like(problem.names()[1], to, from.dtype(), from.shape()))?;
        require_broadcast("the noise", noise_shape, from.shape())?;
        require(!backward || mask != Mask::Stored, "the gradient's mask", "none or given", mask)?;
        if let Some(Generator::Xorwow { states, .. }) = generator {
            xorwow::states_desc(states)?;
        }
        // An empty tensor uses no draws, whatever the noise shape.
        Ok(Self { noise: if from.is_empty() { TensorDesc::new(DType::U8, from.shape())? } else { noise }, ..problem })
    }

    /// What is read and what is written.
    fn names(&self) -> [&'static str; 2] {
        let [from, to] = if self.backward { ["dy", "dx"] } else { ["x", "y"] };
        [from, if self.to.is_some() { to } else { from }]
    }

    /// The tensor that is written.
    fn result(&self) -> &TensorDesc {
        self.to.as_ref().unwrap_or(&self.from)
    }

    /// Whether some elements share a draw.
    fn broadcasts(&self) -> bool {
        self.noise.len() != self.from.len()
    }

    fn rate(scalars: &Scalars) -> Result<Rate> {
        Rate::new(scalars.float("rate"))
    }
}

register!("dropout", Dropout, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub pass: Direction,
        /// What the pass does with the tensor `mask`.
        pub mask: Mask,
        /// The mask's shape, if it is not that of the tensors.
        pub noise_shape: Option<Vec<usize>>,
        /// Whether the result overwrites `x`, or going backward `dy`.
        #[serde(default)]
        pub in_place: bool,
        /// Whether a run writes the tensor `states` back. Without that tensor, the generator is Philox.
        #[serde(default)]
        pub advance: bool,
    }
}

impl Registered for Dropout {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let backward = settings.pass.is_backward();
        let [from, to] = if backward { ["y", "x"] } else { ["x", "y"] };
        let from = tensors.required(from)?;
        let to = (!settings.in_place).then(|| tensors.or_like(to, &from)).transpose()?;
        let generator = match tensors.exactly("states") {
            Some(states) => Generator::Xorwow { states: states.len() / 6, advance: settings.advance },
            None => Generator::Philox { counter: tensors.has("counter") },
        };
        let noise_shape = settings.noise_shape.as_deref().unwrap_or(from.shape());
        Self::new(backward, (&from, to.as_ref()), noise_shape, settings.mask, generator)
    }

    fn settings(&self) -> Settings {
        Settings {
            pass: Direction::backward_if(self.backward),
            mask: self.mask,
            noise_shape: (self.noise.shape() != self.from.shape()).then(|| self.noise.shape().to_vec()),
            in_place: self.to.is_none(),
            advance: matches!(self.generator, Some(Generator::Xorwow { advance: true, .. })),
        }
    }

    fn check_scalars(scalars: &Scalars) -> Result<()> {
        Self::rate(scalars).map(drop)
    }
}

impl Op for Dropout {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "map_gpu", apply::solve_gpu),
        Solver::cpu(1002, "map_cpu", apply::solve_cpu),
        Solver::gpu(1003, "xorwow_gpu", xorwow_gpu::solve),
        Solver::cpu(1004, "xorwow_cpu", xorwow_cpu::solve),
    ];
}

impl Problem for Dropout {
    fn operands(&self) -> Vec<Operand> {
        let [from, to] = self.names();
        let read_or_update = |updates| if updates { Access::Update } else { Access::Read };
        let mut operands = vec![Operand::new(from, &self.from, read_or_update(self.to.is_none()))];
        operands.extend(self.to.map(|desc| Operand::new(to, &desc, Access::Write)));
        let access = if self.mask == Mask::Given { Access::Read } else { Access::Write };
        let mask = Operand::new("mask", &self.noise, access).filled(Fill::integers(0, 1));
        operands.extend((self.mask != Mask::Absent).then_some(mask));
        let source = match self.generator {
            Some(Generator::Philox { counter: true }) => Some(("counter", TensorDesc::new(DType::U64, &[2]), false)),
            Some(Generator::Xorwow { states, advance }) => Some(("states", xorwow::states_desc(states), advance)),
            _ => None,
        };
        if let Some((name, Ok(desc), advance)) = source {
            operands.push(Operand::new(name, &desc, read_or_update(advance)).filled(Fill::between(0.0, 4e9)));
        }
        operands
    }

    fn scalars(&self) -> Scalars {
        let scalars = Scalars::default().with("rate", 0.5);
        match self.generator {
            Some(Generator::Philox { .. }) => scalars.with("seed", 0u64).with("offset", 0u64),
            _ => scalars,
        }
    }

    fn work(&self) -> Work {
        map::work(&self.operands(), self.from.len())
    }
}
