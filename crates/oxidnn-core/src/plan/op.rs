//! What an op tells the core about a problem.

use std::any::Any;
use std::fmt::Debug;
use std::hash::{Hash, Hasher};

use super::{Candidates, Scalars, Solutions, Solver};
use crate::device::Target;
use crate::tensor::{Fill, TensorDesc};
use crate::{Result, require};

/// What a run does with a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Reads it.
    Read,
    /// Reads it in the form that [`Plan::pack`](super::Plan::pack) makes ahead of time.
    Packed,
    /// Takes what it needs of it from the packed operand, into which packing folded it.
    Folded,
    /// Writes every element, and reads none.
    Write,
    /// Writes every element, and reads it first unless the scalar `beta` is zero.
    Blend,
    /// Reads it and writes it.
    Update,
}

/// One tensor of a problem.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// What callers, solvers and references know it by.
    pub name: &'static str,
    /// Its type, shape and strides.
    pub desc: TensorDesc,
    /// Whether it is read or written.
    pub access: Access,
    /// Data that is valid for it, for tuning and checks.
    pub fill: Fill,
    /// Whether checks must keep to that data, rather than try constant, positive and sparse data too.
    pub has_fixed_fill: bool,
}

impl Operand {
    /// A tensor that is filled with values of order one, or with small integers if its type holds no others.
    pub fn new(name: &'static str, desc: &TensorDesc, access: Access) -> Self {
        let fill = if desc.dtype().is_float() { Fill::UNIT } else { Fill::integers(-128, 127) };
        Self { name, desc: *desc, access, fill, has_fixed_fill: false }
    }

    /// Sets the data for tuning and checks.
    pub fn filled(self, fill: Fill) -> Self {
        Self { fill, ..self }
    }

    /// Declares that its fill is a precondition, as weights that damp errors are for a recurrence.
    pub fn with_fixed_fill(self) -> Self {
        Self { has_fixed_fill: true, ..self }
    }

    /// Whether a run writes it.
    pub fn is_output(&self) -> bool {
        !matches!(self.access, Access::Read | Access::Packed | Access::Folded)
    }

    /// Whether a run with these scalars reads it.
    pub fn is_read(&self, scalars: &Scalars) -> bool {
        self.access != Access::Write && (self.access != Access::Blend || scalars.float_or("beta", 0.0) != 0.0)
    }

    /// The memory that `operands` take, gaps included.
    pub fn total_bytes(operands: &[Self]) -> usize {
        operands.iter().map(|operand| operand.desc.span_bytes()).fold(0, usize::saturating_add)
    }

    pub(super) fn validate(&self) -> Result<()> {
        let sound = !self.is_output() || !self.desc.may_overlap_itself();
        require(sound, format_args!("the output {}", self.name), "free of overlap with itself", self.desc)
    }
}

/// The least that a run must do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Multiplications and additions.
    pub flops: f64,
    /// Bytes read and written.
    pub bytes: f64,
}

/// How far a solver may depart from the reference where an input is not finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NanPolicy {
    /// Not at all.
    None,
    /// An infinity cancels, or meets a zero, in some orders of evaluation. So NaN may stand for a number, or the reverse.
    Infinities,
    /// As for `Infinities`, and a NaN may spread too, since the input meets the zeros of padding.
    Padding,
}

/// A validated problem, which holds only what selects a kernel. Planning, filling, verifying, timing and the bindings
/// are all written against this.
pub trait Problem: Any + Debug + Send + Sync + HasReference + private::Solvable {
    /// The tensors.
    fn operands(&self) -> Vec<Operand>;

    /// The scalar run arguments, with their defaults.
    fn scalars(&self) -> Scalars {
        Scalars::default()
    }

    /// The arithmetic and the traffic.
    fn work(&self) -> Work;

    /// What the reference would take for all outputs if its elements shared no work. Checks size their samples by it.
    fn reference_flops(&self) -> f64 {
        self.work().flops
    }

    /// Whether the user has allowed the solutions that are [opt-in](super::Solution::opt_in).
    fn opts_in(&self) -> bool {
        false
    }

    /// What solvers may make of NaN and infinities in the operand `input`. docs/numerics.md lists each exception.
    fn nan_policy(&self, _input: &str) -> NanPolicy {
        NanPolicy::None
    }

    /// Whether results must be right for any finite values in the operand `input`, even where their squares overflow or
    /// underflow fp32. A norm's must be, since its results are of order one whatever the scale of its input.
    fn takes_any_magnitude(&self, _input: &str) -> bool {
        false
    }

    /// A much smaller problem that takes the same kernels, for the self-check of an untried GPU. Without one, the check
    /// runs on copies of this problem's tensors.
    fn miniature(&self) -> Option<std::sync::Arc<dyn Problem>> {
        None
    }

    /// Whether the op has intermediate tensors, so that no solver can do without a workspace.
    fn always_needs_workspace(&self) -> bool {
        false
    }

    /// The host memory that a plan holds for lists in the problem other than its operands, such as sequences' lengths.
    /// Nothing else in a plan may grow with the problem.
    fn list_bytes(&self) -> usize {
        0
    }
}

/// A problem's reference, which its op implements in a module of its own.
#[cfg(feature = "reference")]
pub trait HasReference {
    /// The definition of "correct", in f64. It may prepare whatever its outputs share.
    fn reference<'a>(&'a self, inputs: &'a super::Inputs) -> super::Oracle<'a>;

    /// The reference on a GPU, for ops whose large problems would take the host too long.
    fn gpu_reference(&self) -> Option<Box<dyn super::GpuReference>> {
        None
    }
}

/// Without the feature `reference`, no op compiles one.
#[cfg(not(feature = "reference"))]
pub trait HasReference {}

#[cfg(not(feature = "reference"))]
impl<P: Op> HasReference for P {}

/// A problem type and its solvers.
pub trait Op: Problem + Clone + Eq + Hash {
    /// Every solver. Listing one here is what gets it chosen, explained and tested.
    const SOLVERS: &'static [Solver<Self>];

    /// Asks one of them. An op overrides this to put the same steps around whatever any of its solvers offers.
    fn solve_with(&self, solver: &Solver<Self>, target: &Target) -> Solutions {
        solver.solve(self, target)
    }
}

impl PartialEq for dyn Problem {
    fn eq(&self, other: &Self) -> bool {
        self.equals(other)
    }
}

impl Eq for dyn Problem {}

impl Hash for dyn Problem {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.hash_into(state);
    }
}

pub(super) mod private {
    use super::*;

    /// Lets a `dyn Problem` reach its typed solvers, and be a key.
    pub trait Solvable {
        /// Whether `other` is the same problem, of the same op.
        fn equals(&self, other: &dyn Any) -> bool;

        /// As [`Hash::hash`].
        fn hash_into(&self, state: &mut dyn Hasher);

        /// Asks every solver.
        fn candidates(&self, target: &Target) -> Candidates;
    }

    impl<P: Op> Solvable for P {
        fn equals(&self, other: &dyn Any) -> bool {
            other.downcast_ref() == Some(self)
        }

        fn hash_into(&self, mut state: &mut dyn Hasher) {
            self.hash(&mut state);
        }

        fn candidates(&self, target: &Target) -> Candidates {
            Candidates::from_solvers(self, P::SOLVERS, target)
        }
    }
}
