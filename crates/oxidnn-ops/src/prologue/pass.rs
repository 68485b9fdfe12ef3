//! A prologue as a step of its own.

use oxidnn_core::device::Target;
use oxidnn_core::gpu::{Kernel, SourceFile};
use oxidnn_core::plan::{Access, Call, Op, Operand, Problem, Scalars, Solutions, Solver, Work};
use oxidnn_core::tensor::TensorDesc;
use oxidnn_core::{Result, dispatch, source_file};

use super::{Prologue, TENSORS};
use crate::engines::activation::{self, Function};
use crate::engines::map::{self, Launcher, Map, Pointwise, Port, Tile};

static SOURCE: SourceFile = source_file!("pass.cu", activation::SOURCE, map::SOURCE);

/// Reads the tensor `x`, and writes what the prologue makes of it to the tensor [`RESULT`](Self::RESULT).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ProloguePass {
    prologue: Prologue,
    /// The prologue's vectors, with an axis of length 1 for each of the spatial ones.
    broadcast: [Option<TensorDesc>; 2],
    x: TensorDesc,
    result: TensorDesc,
}

impl ProloguePass {
    /// The name of what it writes.
    pub const RESULT: &str = "x_after_prologue";

    /// The prologue must have been checked against `x`.
    pub fn new(prologue: Prologue, x: &TensorDesc) -> Result<Self> {
        let along_channels = |vector: TensorDesc| {
            let spatial = std::iter::repeat_n((1, 0), x.rank() - 2);
            let (shape, strides): (Vec<_>, Vec<_>) = vector.axes().chain(spatial).unzip();
            TensorDesc::strided(vector.dtype(), &shape, &strides).map(|it| it.aligned_to(vector.alignment()))
        };
        let [scale, bias] = prologue.vectors.map(|vector| vector.map(along_channels).transpose());
        let result = TensorDesc::packed(x.dtype(), x.shape(), x.layout())?;
        Ok(Self { prologue, broadcast: [scale?, bias?], x: *x, result })
    }

    /// What it writes, which is packed.
    pub fn result(&self) -> &TensorDesc {
        &self.result
    }

    /// Its solutions.
    pub fn solve(&self, target: &Target) -> Solutions {
        map::solve(self, target)
    }
}

impl Op for ProloguePass {
    const SOLVERS: &'static [Solver<Self>] =
        &[Solver::gpu(1001, "map_gpu", map::solve_gpu), Solver::cpu(1002, "map_cpu", map::solve_cpu)];
}

impl Problem for ProloguePass {
    fn operands(&self) -> Vec<Operand> {
        let own = [Operand::new("x", &self.x, Access::Read), Operand::new(Self::RESULT, &self.result, Access::Write)];
        own.into_iter().chain(self.prologue.operands()).collect()
    }

    fn scalars(&self) -> Scalars {
        self.prologue.declare(Scalars::default())
    }

    fn work(&self) -> Work {
        map::work(&self.operands(), 2 * self.x.len())
    }
}

#[cfg(feature = "reference")]
impl oxidnn_core::plan::HasReference for ProloguePass {
    fn reference<'a>(&'a self, inputs: &'a oxidnn_core::plan::Inputs) -> oxidnn_core::plan::Oracle<'a> {
        use oxidnn_core::plan::Expected;

        let function = self.prologue.function(&inputs.scalars);
        let x = inputs.tensor("x");
        let [scale, bias] = TENSORS.map(|name| inputs.get(name));
        Box::new(move |_, at| {
            let scaled = x.at(at) * scale.map_or(1.0, |scale| scale.at(&at[1..2]));
            let value = scaled + bias.map_or(0.0, |bias| bias.at(&at[1..2]));
            function.expect(Expected { value, slack: Expected::ROUNDOFF * (scaled.abs() + value.abs()) })
        })
    }
}

impl Pointwise for ProloguePass {
    type Values = [f32; 3];

    fn maps(&self) -> Vec<Map> {
        let [scale, bias] = [0, 1].map(|index| Port::optional(TENSORS[index], self.broadcast[index].as_ref()));
        vec![Map::new(
            self.x.shape(),
            &[Port::new("x", &self.x), scale, bias],
            &[Port::new(Self::RESULT, &self.result)],
        )]
    }

    fn values(&self, call: &Call) -> Result<[f32; 3]> {
        Ok(self.prologue.function(call.scalars).parameters)
    }

    fn kernel(&self, _: usize, launcher: &Launcher) -> Kernel {
        launcher
            .kernel::<Self::Values>(&SOURCE, "prologue_elements")
            .flag("HAS_SCALE", self.broadcast[0].is_some())
            .flag("HAS_BIAS", self.broadcast[1].is_some())
            .text("ACTIVATION", self.prologue.activation.name())
    }

    fn compute(&self, _: usize, &parameters: &[f32; 3], Tile { isa, values: [x, scale, bias, ..], .. }: &mut Tile) {
        dispatch!(*isa, |_simd| {
            if self.broadcast[0].is_some() {
                x.iter_mut().zip(scale.iter()).for_each(|(x, scale)| *x *= scale);
            }
            if self.broadcast[1].is_some() {
                oxidnn_cpu::sums::add(x, bias);
            }
            Function { mode: self.prologue.activation, parameters }.apply(x);
        })
    }
}
