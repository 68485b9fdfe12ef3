//! PReLU: `y = x` if that is positive and else `weight x`, with one weight or one for each channel.

mod backward_cpu;
mod backward_gpu;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::{Access, Call, Decline, Op, Operand, Problem, Solver, Work};
use oxidnn_core::tensor::{Dims, TensorDesc};
use oxidnn_core::{Result, dispatch, require, source_file};
use oxidnn_cpu::math::select;

use crate::engines::map::{self, Launcher, Map, Pointwise, Port, Tile, require_float, require_like};
use crate::registration::{Direction, Registered, Tensors};
use crate::{register, settings};

static SOURCE: SourceFile = source_file!("prelu.cu", map::SOURCE);

/// The gradient's input that numbers the weights.
const CHANNEL: usize = 3;

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Prelu {
    x: TensorDesc,
    weight: TensorDesc,
    /// Or dy.
    y: TensorDesc,
    /// dx and dweight.
    gradients: Option<[TensorDesc; 2]>,
    /// The weights as they broadcast to x, and the same packed.
    spread: [TensorDesc; 2],
}

impl Prelu {
    /// The weights are a vector. With `gradients`, which are dx and dweight, `y` is dy.
    fn new(x: &TensorDesc, weight: &TensorDesc, y: &TensorDesc, gradients: Option<[&TensorDesc; 2]>) -> Result<Self> {
        require_float("x", x)?;
        require_float("weight", weight)?;
        let channels = x.shape().get(1).copied().unwrap_or(1);
        let fits = weight.rank() == 1 && [1, channels].contains(&weight.len());
        require(fits, "the shape of weight", format_args!("1 or the channels, {channels}"), Dims(weight.shape()))?;
        require_like(if gradients.is_some() { "dy" } else { "y" }, y, x.dtype(), x.shape())?;
        if let Some([dx, dweight]) = gradients {
            require_like("dx", dx, x.dtype(), x.shape())?;
            require_like("dweight", dweight, weight.dtype(), weight.shape())?;
        }
        let shape = Vec::from_iter((1..x.rank()).map(|axis| if axis == 1 { weight.len() } else { 1 }));
        let spread = |stride| TensorDesc::strided(weight.dtype(), &shape, &vec![stride; shape.len()]);
        let spread = [spread(weight.strides()[0])?.aligned_to(weight.alignment()), spread(1)?];
        Ok(Self { x: *x, weight: *weight, y: *y, gradients: gradients.map(|both| both.map(|it| *it)), spread })
    }

    fn require_forward(&self) -> Result<(), Decline> {
        Decline::unless(self.gradients.is_none(), "the forward pass")
    }

    /// The map from dy, x, the weight and its number to dx; and dweight.
    fn gradient_map(&self) -> Result<(Map, TensorDesc), Decline> {
        let [dx, dweight] = self.gradients.ok_or(Decline::Needs("the backward pass"))?;
        let [weight, numbers] = &self.spread;
        let inputs =
            [Port::new("dy", &self.y), Port::new("x", &self.x), Port::new("weight", weight), Port::position(numbers)];
        Ok((Map::new(self.x.shape(), &inputs, &[Port::new("dx", &dx)]), dweight))
    }
}

register!("prelu", Prelu, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub pass: Direction,
    }
}

impl Registered for Prelu {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let x = tensors.required("x")?;
        let weight = tensors.required("weight")?;
        let dx = tensors.gradient(settings.pass, "dx", &x)?;
        let dweight = tensors.gradient(settings.pass, "dweight", &weight)?;
        Self::new(&x, &weight, &tensors.or_like("y", &x)?, dx.as_ref().zip(dweight.as_ref()).map(Into::into))
    }

    fn settings(&self) -> Settings {
        Settings { pass: Direction::backward_if(self.gradients.is_some()) }
    }
}

impl Op for Prelu {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "map_gpu", |problem, gpu| {
            problem.require_forward().and_then(|()| map::solve_gpu(problem, gpu))
        }),
        Solver::cpu(1002, "map_cpu", |problem, cpu| {
            problem.require_forward().and_then(|()| map::solve_cpu(problem, cpu))
        }),
        Solver::gpu(1003, "gradients_gpu", backward_gpu::solve),
        Solver::cpu(1004, "gradients_cpu", backward_cpu::solve),
    ];
}

impl Problem for Prelu {
    fn operands(&self) -> Vec<Operand> {
        let mut operands =
            vec![Operand::new("x", &self.x, Access::Read), Operand::new("weight", &self.weight, Access::Read)];
        match &self.gradients {
            None => operands.push(Operand::new("y", &self.y, Access::Write)),
            Some([dx, dweight]) => operands.extend([
                Operand::new("dy", &self.y, Access::Read),
                Operand::new("dx", dx, Access::Write),
                Operand::new("dweight", dweight, Access::Write),
            ]),
        }
        operands
    }

    fn work(&self) -> Work {
        map::work(&self.operands(), self.x.len() * if self.gradients.is_some() { 3 } else { 1 })
    }
}

impl Pointwise for Prelu {
    type Values = ();

    fn maps(&self) -> Vec<Map> {
        let inputs = [Port::new("x", &self.x), Port::new("weight", &self.spread[0])];
        vec![Map::new(self.x.shape(), &inputs, &[Port::new("y", &self.y)])]
    }

    fn values(&self, _: &Call) -> Result<()> {
        Ok(())
    }

    fn kernel(&self, _: usize, launcher: &Launcher) -> Kernel {
        launcher.kernel::<()>(&SOURCE, "prelu")
    }

    fn compute(&self, _: usize, (): &(), Tile { isa, values: [x, weight, ..], .. }: &mut Tile) {
        dispatch!(*isa, |_simd| for (x, &weight) in x.iter_mut().zip(weight.iter()) {
            *x = select(*x > 0.0, *x, *x * weight);
        })
    }
}
