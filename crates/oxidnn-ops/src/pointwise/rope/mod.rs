//! Rotary position embedding, on neighbouring pairs of the last axis:
//! `y[2i] = x[2i] cos[2i] - x[2i+1] sin[2i]` and `y[2i+1] = x[2i+1] cos[2i+1] + x[2i] sin[2i+1]`.

#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::{Access, Call, Op, Operand, Problem, Solver, Work};
use oxidnn_core::tensor::{Dims, TensorDesc};
use oxidnn_core::{Result, dispatch, require, source_file};

use crate::engines::map::{self, Launcher, Map, Pointwise, Port, Tile, require_broadcast, require_float, require_like};
use crate::registration::{Direction, Registered, Tensors};
use crate::{register, settings};

static SOURCE: SourceFile = source_file!("rotate.cu", map::SOURCE);

/// The problem. The gradient is the transposed rotation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rope {
    backward: bool,
    /// x, cos, sin and y, or dy, cos, sin and dx.
    tensors: [TensorDesc; 4],
}

impl Rope {
    fn names(&self) -> [&'static str; 4] {
        if self.backward { ["dy", "cos", "sin", "dx"] } else { ["x", "cos", "sin", "y"] }
    }
}

register!("rope", Rope, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub pass: Direction,
    }
}

impl Registered for Rope {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let x = tensors.required("x")?;
        let cos = tensors.required("cos")?;
        let sin = tensors.required("sin")?;
        let y = tensors.or_like("y", &x)?;
        let [from, to] = if settings.pass.is_backward() { [y, x] } else { [x, y] };
        let problem = Self { backward: settings.pass.is_backward(), tensors: [from, cos, sin, to] };
        let names = problem.names();
        let pairs = from.shape().last().is_some_and(|length| length.is_multiple_of(2));
        require(pairs, format_args!("the shape of {}", names[0]), "one whose last length is even", Dims(from.shape()))?;
        for (name, desc) in names.into_iter().zip(&problem.tensors) {
            require_float(name, desc)?;
            require_broadcast(name, desc.shape(), from.shape())?;
        }
        require_like(names[3], &to, from.dtype(), from.shape())?;
        Ok(problem)
    }

    fn settings(&self) -> Settings {
        Settings { pass: Direction::backward_if(self.backward) }
    }
}

impl Op for Rope {
    const SOLVERS: &'static [Solver<Self>] =
        &[Solver::gpu(1001, "map_gpu", map::solve_gpu), Solver::cpu(1002, "map_cpu", map::solve_cpu)];
}

impl Problem for Rope {
    fn operands(&self) -> Vec<Operand> {
        let access = |i| if i < 3 { Access::Read } else { Access::Write };
        (0..4).map(|i| Operand::new(self.names()[i], &self.tensors[i], access(i))).collect()
    }

    fn work(&self) -> Work {
        map::work(&self.operands(), 3 * self.tensors[0].len())
    }
}

impl Pointwise for Rope {
    /// Not zero for the gradient.
    type Values = u64;

    fn maps(&self) -> Vec<Map> {
        let ports = self.operands().iter().map(|it| Port::new(it.name, &it.desc)).collect::<Vec<_>>();
        vec![Map::in_groups(2, self.tensors[0].shape(), &ports[..3], &ports[3..])]
    }

    fn values(&self, _: &Call) -> Result<u64> {
        Ok(self.backward.into())
    }

    fn kernel(&self, _: usize, launcher: &Launcher) -> Kernel {
        launcher.kernel::<Self::Values>(&SOURCE, "rotate_pairs")
    }

    fn compute(&self, _: usize, _: &u64, Tile { isa, values: [x, cos, sin, ..], .. }: &mut Tile) {
        let pairs = x.as_chunks_mut().0.iter_mut().zip(cos.as_chunks::<2>().0).zip(sin.as_chunks::<2>().0);
        let backward = self.backward;
        dispatch!(*isa, |_simd| for (([even, odd], cos), sin) in pairs {
            let turn = if backward { [sin[1], -sin[0]] } else { [-sin[0], sin[1]] };
            (*even, *odd) = (*even * cos[0] + *odd * turn[0], *odd * cos[1] + *even * turn[1]);
        })
    }
}
