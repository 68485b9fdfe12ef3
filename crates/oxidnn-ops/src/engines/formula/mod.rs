//! Ops that are a formula around one activation: each output element depends on one element of each input.
//!
//! The op's settings implement [`Formula`], and [`Elementwise`] is then its problem. The operands, the scalars, the
//! work, the solvers, the reference's indexing and the random layouts all follow from the formula's [`Signature`].

#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;
mod slice;

use std::fmt::Debug;
use std::hash::Hash;

use oxidnn_core::Result;
use oxidnn_core::gpu::{Kernel, SourceFile};
#[cfg(feature = "reference")]
use oxidnn_core::plan::Expected;
use oxidnn_core::plan::{Access, Call, NanPolicy, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::Fill;
use serde::Serialize;
use serde::de::DeserializeOwned;

#[cfg(feature = "generators")]
pub use self::random::random_case;
pub use self::slice::Slice;
use super::activation::{Function, Mode};
use super::map::{self, Launcher, Map, Pointwise, Tile};
use crate::registration::{Registered, Tensors};

/// What an op of this engine imports.
pub(crate) mod prelude {
    #[cfg(feature = "reference")]
    pub use oxidnn_core::plan::Expected;
    pub use oxidnn_core::{Result, dispatch, gpu::SourceFile, source_file};

    pub use super::{Elementwise, Formula, Signature, Slice};
    pub use crate::engines::activation::{self, Function, Mode};
    pub(crate) use crate::engines::map::{self, Tile};
    pub use crate::registration::{Direction, Tensors};
    pub use crate::{register, settings};
    #[cfg(feature = "generators")]
    pub use {super::random_case, crate::random::pick, fastrand::Rng, oxidnn_core::plan::Case};
}

/// A formula's activation, whose parameters are the op's scalars, and its inputs and outputs, which have one shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    activation: Mode,
    inputs: Vec<Slice>,
    outputs: Vec<Slice>,
}

impl Signature {
    /// A tensor that is both an input and an output is updated in place.
    pub fn new(activation: Mode, inputs: &[Slice], outputs: &[Slice]) -> Self {
        Self { activation, inputs: inputs.to_vec(), outputs: outputs.to_vec() }
    }
}

/// The settings of an op, and its maths. The activation's argument is the tensor `x`.
pub trait Formula: Clone + Debug + Eq + Hash + Send + Sync + Serialize + DeserializeOwned + 'static {
    /// The source and the entry point of a kernel for map.cuh, which is compiled with `ACTIVATION` set to the mode.
    const KERNEL: (&'static SourceFile, &'static str);

    /// Every solver.
    const SOLVERS: &'static [Solver<Elementwise<Self>>] =
        &[Solver::gpu(1001, "map_gpu", map::solve_gpu), Solver::cpu(1002, "map_cpu", map::solve_cpu)];

    /// Names and checks the tensors, and infers those that are not given.
    fn signature(&self, tensors: &Tensors) -> Result<Signature>;

    /// The formula on a CPU, in place: value i of the tile starts as input i, and ends up in output i.
    fn compute(&self, activation: Function, tile: &mut Tile);

    /// The definition of "correct": an element of the output with this index, from that element of each input.
    #[cfg(feature = "reference")]
    fn reference(&self, activation: Function, inputs: &[f64], output: usize) -> Expected;
}

/// The problem of a [`Formula`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Elementwise<F> {
    formula: F,
    signature: Signature,
}

impl<F> Elementwise<F> {
    /// The settings.
    pub fn formula(&self) -> &F {
        &self.formula
    }
}

impl<F: Formula> Registered for Elementwise<F> {
    type Settings = F;

    fn build(formula: &F, tensors: &Tensors) -> Result<Self> {
        Ok(Self { signature: formula.signature(tensors)?, formula: formula.clone() })
    }

    fn settings(&self) -> F {
        self.formula.clone()
    }
}

impl<F: Formula> Op for Elementwise<F> {
    const SOLVERS: &'static [Solver<Self>] = F::SOLVERS;
}

impl<F: Formula> Problem for Elementwise<F> {
    fn operands(&self) -> Vec<Operand> {
        let Signature { inputs, outputs, .. } = &self.signature;
        let mut operands: Vec<Operand> = Vec::new();
        for slice in inputs.iter().chain(outputs) {
            if operands.iter().any(|operand| operand.name == slice.name) {
                continue;
            }
            let is_among = |slices: &[Slice]| slices.iter().any(|other| other.name == slice.name);
            let access = match (is_among(inputs), is_among(outputs)) {
                (true, true) => Access::Update,
                (true, false) => Access::Read,
                (false, _) => Access::Write,
            };
            // Arguments wide enough to reach each piece of an activation.
            let fill = if slice.name == "x" { Fill::between(-4.0, 4.0) } else { Fill::UNIT };
            operands.push(Operand::new(slice.name, &slice.tensor, access).filled(fill));
        }
        operands
    }

    fn scalars(&self) -> Scalars {
        self.signature.activation.declare(Scalars::default())
    }

    fn work(&self) -> Work {
        map::work(&self.operands(), self.signature.inputs[0].tensor.len())
    }

    /// At an infinity, some slopes take their limit, where the plain formula gives NaN.
    fn nan_policy(&self, input: &str) -> NanPolicy {
        let is_gradient = self.signature.inputs.iter().any(|slice| slice.name == "dy");
        if input == "x" && is_gradient { NanPolicy::Infinities } else { NanPolicy::None }
    }
}

impl<F: Formula> Pointwise for Elementwise<F> {
    type Values = [f32; 3];

    fn maps(&self) -> Vec<Map> {
        let Signature { inputs, outputs, .. } = &self.signature;
        let ports = |slices: &[Slice]| Vec::from_iter(slices.iter().map(Slice::port));
        vec![Map::new(&outputs[0].shape(), &ports(inputs), &ports(outputs))]
    }

    fn values(&self, call: &Call) -> Result<[f32; 3]> {
        Ok(self.signature.activation.with(call.scalars).parameters)
    }

    fn kernel(&self, _: usize, launcher: &Launcher) -> Kernel {
        let (source, entry) = F::KERNEL;
        launcher.kernel::<Self::Values>(source, entry).number("ACTIVATION", self.signature.activation as usize)
    }

    fn compute(&self, _: usize, &parameters: &[f32; 3], tile: &mut Tile) {
        self.formula.compute(Function { mode: self.signature.activation, parameters }, tile);
    }
}
