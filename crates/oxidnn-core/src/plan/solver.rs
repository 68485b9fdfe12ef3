//! Solvers, and the solutions that they offer.

use std::fmt::Display;

use super::{Call, Program};
use crate::Result;
use crate::cost::Cost;
use crate::cpu::CpuInfo;
use crate::device::{Address, Target};
use crate::gpu::{Feature, GpuInfo, Kernel, MatrixShape};
use crate::tensor::DType;

/// Why a solver does not take a problem. Declining is normal, and cheap.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Decline {
    /// The solver is for the other kind of device.
    #[error("runs only on a {0}")]
    Device(&'static str),
    /// The GPU lacks a feature that the solver needs.
    #[error("needs {need}, which {architecture} lacks")]
    Feature {
        /// The first that is missing.
        need: Feature,
        /// The name of the GPU's architecture.
        architecture: String,
    },
    /// The GPU lacks the matrix instruction that the solver needs.
    #[error("needs an {shape} matrix instruction for {input}, which {architecture} lacks")]
    MatrixInstruction {
        /// Its shape.
        shape: MatrixShape,
        /// The type of its inputs.
        input: DType,
        /// The name of the GPU's architecture.
        architecture: String,
    },
    /// The solver has no kernel for an element type.
    #[error("needs {need}, got {have}")]
    DType {
        /// What would do.
        need: &'static str,
        /// What there is.
        have: DType,
    },
    /// A size does not divide into the solver's tiles.
    #[error("{what} must be a multiple of {multiple}, got {got}")]
    NotMultiple {
        /// The size's name.
        what: &'static str,
        /// What it must be a multiple of.
        multiple: usize,
        /// The size.
        got: usize,
    },
    /// A size is beyond the solver.
    #[error("{what} must be at most {most}, got {got}")]
    TooLarge {
        /// The size's name.
        what: &'static str,
        /// The limit.
        most: usize,
        /// The size.
        got: usize,
    },
    /// The solver's results differ from a direct computation's, and the user has not asked for that.
    #[error("is opt-in: name it as the solver, or allow it with {0}")]
    OptIn(&'static str),
    /// Any other condition on a value of the problem. [`Decline::require`] and [`Decline::needs`] make it.
    #[error("needs {need}, got {got}")]
    Unsupported {
        /// What would do.
        need: &'static str,
        /// What the problem has.
        got: String,
    },
    /// A condition that no one value breaks, such as the lack of an operand.
    #[error("needs {0}")]
    Needs(&'static str),
}

impl Decline {
    /// A decline that reads "needs `need`, got `got`".
    pub fn needs(need: &'static str, got: impl Display) -> Self {
        Self::Unsupported { need, got: got.to_string() }
    }

    /// Declines with [`needs`](Self::needs) unless `holds`. Nothing is formatted when it does.
    ///
    /// ```
    /// # use oxidnn_core::plan::Decline;
    /// let (height, width) = (5, 3);
    /// let decline = Decline::require(height == width, "a square filter", format_args!("{height}x{width}"));
    /// assert_eq!(decline.unwrap_err().to_string(), "needs a square filter, got 5x3");
    /// ```
    pub fn require(holds: bool, need: &'static str, got: impl Display) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::needs(need, got)) }
    }

    /// Declines unless `holds`. Prefer [`require`](Self::require) wherever there is a value to name.
    pub fn unless(holds: bool, need: &'static str) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::Needs(need)) }
    }

    /// Declines unless `gpu` has all these features.
    pub fn unless_features(gpu: &GpuInfo, features: &[Feature]) -> Result<(), Self> {
        match features.iter().find(|&&feature| !gpu.has(feature)) {
            Some(&need) => Err(Self::Feature { need, architecture: gpu.architecture.name.clone() }),
            None => Ok(()),
        }
    }

    /// Declines unless `gpu` has a matrix instruction of this shape, for inputs of this type.
    pub fn unless_instruction(gpu: &GpuInfo, shape: MatrixShape, input: DType) -> Result<(), Self> {
        match gpu.matrix_instruction(shape, input) {
            Some(_) => Ok(()),
            None => Err(Self::MatrixInstruction { shape, input, architecture: gpu.architecture.name.clone() }),
        }
    }

    /// Declines unless `got` is a multiple of `multiple`.
    pub fn unless_multiple(what: &'static str, got: usize, multiple: usize) -> Result<(), Self> {
        if got.is_multiple_of(multiple) { Ok(()) } else { Err(Self::NotMultiple { what, multiple, got }) }
    }

    /// Declines unless `got` is at most `most`.
    pub fn unless_at_most(what: &'static str, got: usize, most: usize) -> Result<(), Self> {
        if got <= most { Ok(()) } else { Err(Self::TooLarge { what, most, got }) }
    }
}

/// A solver's answer: one solution for each configuration that suits the problem.
pub type Solutions = Result<Vec<Box<dyn Solution>>, Decline>;

/// Accepts a problem with these solutions.
pub fn boxed<S: Solution + 'static>(solutions: impl IntoIterator<Item = S>) -> Solutions {
    Ok(solutions.into_iter().map(|solution| Box::new(solution) as _).collect())
}

/// The kind of algorithm that a solver is, as MIOpen and cuDNN sort them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// Loops over each output's window.
    Direct,
    /// A matrix product whose operands are gathered as they are loaded.
    ImplicitGemm,
    /// Winograd's minimal filtering.
    Winograd,
}

/// One algorithm for the problem type `P`. Solving compiles nothing and makes no device call.
pub struct Solver<P> {
    pub(super) name: &'static str,
    pub(super) id: u32,
    family: Option<Family>,
    solve: Solve<P>,
}

enum Solve<P> {
    Cpu(fn(&P, &CpuInfo) -> Solutions),
    Gpu(fn(&P, &GpuInfo) -> Solutions),
}

impl<P> Solver<P> {
    /// A solver for CPUs. Users store its name and id, so neither ever changes. Ids start at 1001, above MIOpen's.
    pub const fn cpu(id: u32, name: &'static str, solve: fn(&P, &CpuInfo) -> Solutions) -> Self {
        Self { name, id, family: None, solve: Solve::Cpu(solve) }
    }

    /// A solver for GPUs, likewise.
    pub const fn gpu(id: u32, name: &'static str, solve: fn(&P, &GpuInfo) -> Solutions) -> Self {
        Self { name, id, family: None, solve: Solve::Gpu(solve) }
    }

    /// Declares its family. Every convolution solver does, since the C interface reports it.
    pub const fn in_family(self, family: Family) -> Self {
        Self { family: Some(family), ..self }
    }

    /// Its number.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Its family, if it declared one.
    pub fn family(&self) -> Option<Family> {
        self.family
    }

    /// Its solutions for `problem`, or its reason to decline.
    pub fn solve(&self, problem: &P, target: &Target) -> Solutions {
        match (&self.solve, target) {
            (Solve::Cpu(solve), Target::Cpu(cpu)) => solve(problem, cpu),
            (Solve::Gpu(solve), Target::Gpu(gpu)) => solve(problem, gpu),
            (Solve::Cpu(_), _) => Err(Decline::Device("CPU")),
            (Solve::Gpu(_), _) => Err(Decline::Device("GPU")),
        }
    }
}

/// The form in which a solution wants the problem's [packed](super::Access::Packed) operand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packing {
    /// Equal for solutions that can share packed data.
    pub format: String,
    /// The size.
    pub bytes: usize,
}

/// One way to run one problem.
pub trait Solution: Send + Sync {
    /// Tells this apart from the solver's other solutions. It has no spaces.
    fn config(&self) -> String;

    /// The counts of a run's work, from which the target's cost table estimates its time.
    fn cost(&self) -> Cost;

    /// The scratch bytes that a run needs.
    fn workspace(&self) -> usize {
        0
    }

    /// The error that the method itself may add to any element, as a share of the largest magnitude in the output.
    /// Methods that add up the same products as the reference have none.
    fn method_error(&self) -> f64 {
        0.0
    }

    /// The option by which users allow this solution, if it is not to run by default. Unless the problem
    /// [opts in](super::Problem::opts_in), such a solution runs only when it is asked for by name.
    fn opt_in(&self) -> Option<&'static str> {
        None
    }

    /// Every GPU kernel that a run may launch.
    fn kernels(&self) -> Vec<&Kernel> {
        Vec::new()
    }

    /// Itself, if it is a [`Program`]. That is how tuning reaches its children.
    fn as_program(&self) -> Option<&Program> {
        None
    }

    /// How the packed operand is laid out, or `None` to take it as it is.
    fn packing(&self) -> Option<Packing> {
        None
    }

    /// Writes the form that [`packing`](Self::packing) names. The call holds the operand to pack, and any that
    /// are [folded](super::Access::Folded) into it.
    ///
    /// # Safety
    /// Those operands must be valid, and `to` writable for the packing's size and aligned to 64 bytes.
    unsafe fn pack(&self, _call: &Call, _to: Address) -> Result<()> {
        Ok(())
    }

    /// Runs, or queues the run. On a GPU it must not allocate or synchronise, so that graphs can capture it.
    ///
    /// # Safety
    /// The call must hold every operand of the problem as described, on the device that it was solved for, and the
    /// workspace. Outputs and the workspace must overlap nothing, and all must stay valid until the work is done.
    unsafe fn run(&self, call: &Call) -> Result<()>;
}
