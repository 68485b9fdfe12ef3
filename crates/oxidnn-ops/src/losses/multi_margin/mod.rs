//! The multi-class margin loss, and its gradient. For a sample whose target is the class `t` of `C`:
//!
//! ```text
//! loss = weight[t] / C * (the sum over c != t of max(0, margin - x[t] + x[c]) ^ power)
//! ```
//!
//! A target that is out of range is reported in the status, and that sample's loss and gradient are zero. As in PyTorch,
//! a hinge that is NaN counts as zero.

mod cpu;
mod gpu;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use oxidnn_core::plan::{Access, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{Dims, Fill, TensorDesc};
use oxidnn_core::{Result, require};

use crate::engines::map::check_like;
use crate::losses::LossReduction;
use crate::registration::{Direction, Registered, Tensors};
use crate::status::{self, Integers};
use crate::{register, settings};

/// One pass, before it is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Setup {
    /// The scores: `[samples, classes]`.
    pub x: TensorDesc,
    /// Each sample's class.
    pub target: TensorDesc,
    /// A factor for each class.
    pub weight: Option<TensorDesc>,
    /// The loss, or with `dx` its gradient.
    pub y: TensorDesc,
    /// Makes this the backward pass.
    pub dx: Option<TensorDesc>,
    /// 1 or 2.
    pub power: usize,
    /// What becomes of the samples' losses.
    pub reduction: LossReduction,
}

/// One pass.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MultiMargin(Setup);

impl MultiMargin {
    /// Checks the shapes and the types.
    pub fn new(setup: Setup) -> Result<Self> {
        let Setup { x, target, weight, y, dx, power, reduction } = &setup;
        require(x.rank() == 2, "the rank of x", "2 (samples, classes)", x.rank())?;
        let (samples, classes) = x.shape().split_at(1);
        require((1..1 << 30).contains(&classes[0]), "the number of classes", "at least 1 and below 2^30", classes[0])?;
        require(target.shape() == samples, "the shape of the target", Dims(samples), Dims(target.shape()))?;
        require((1..=2).contains(power), "the power", "1 or 2", power)?;
        Integers::check("the target", target)?;
        check_like("dx", dx.as_ref().unwrap_or(x), x, x.shape())?;
        weight.map_or(Ok(()), |weight| check_like("the weight", &weight, x, classes))?;
        reduction.check(y, dx.is_some(), x.dtype(), samples).map(|()| Self(setup))
    }
}

impl Setup {
    fn y_name(&self) -> &'static str {
        if self.dx.is_some() { "dy" } else { "y" }
    }

    /// Zero if one element serves all samples.
    fn y_stride(&self) -> usize {
        if self.y.len() == 1 { 0 } else { self.y.strides()[0] }
    }

    /// Whether the result is one number.
    fn is_total(&self) -> bool {
        self.dx.is_none() && self.reduction != LossReduction::None
    }

    /// What multiplies every term.
    fn factor(&self) -> f64 {
        self.reduction.factor(self.target.len()) / self.x.shape()[1] as f64
    }
}

register!("multi_margin", MultiMargin, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub pass: Direction,
        /// 1 or 2.
        pub power: usize,
        /// What becomes of the single losses.
        pub reduction: LossReduction,
    }
}

impl Registered for MultiMargin {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let &Settings { pass, power, reduction } = settings;
        let x = tensors.required("x")?;
        let target = tensors.required("target")?;
        let y = tensors.or_packed("y", &x, reduction.shape(target.shape()))?;
        let dx = tensors.gradient(pass, "dx", &x)?;
        Self::new(Setup { x, target, weight: tensors.exactly("weight"), y, dx, power, reduction })
    }

    fn settings(&self) -> Settings {
        let Setup { dx, power, reduction, .. } = self.0;
        Settings { pass: Direction::backward_if(dx.is_some()), power, reduction }
    }
}

impl Op for MultiMargin {
    const SOLVERS: &'static [Solver<Self>] =
        &[Solver::gpu(1001, "multi_margin_gpu", gpu::solve), Solver::cpu(1002, "multi_margin_cpu", cpu::solve)];
}

impl Problem for MultiMargin {
    fn operands(&self) -> Vec<Operand> {
        let Setup { x, target, weight, y, dx, .. } = &self.0;
        let operands = [
            Some(Operand::new("x", x, Access::Read)),
            Some(Operand::new("target", target, Access::Read).filled(Fill::integers(0, x.shape()[1] as i32 - 1))),
            weight.map(|weight| Operand::new("weight", &weight, Access::Read)),
            Some(Operand::new(self.0.y_name(), y, if dx.is_some() { Access::Read } else { Access::Write })),
            dx.map(|dx| Operand::new("dx", &dx, Access::Write)),
            Some(status::operand()),
        ];
        operands.into_iter().flatten().collect()
    }

    fn scalars(&self) -> Scalars {
        Scalars::default().with("margin", 1.0)
    }

    fn work(&self) -> Work {
        Work {
            flops: 3.0 * self.0.x.len() as f64,
            bytes: self.operands().iter().map(|it| it.desc.bytes() as f64).sum(),
        }
    }

    /// But for a total whose weights may differ in sign, since its parts can then overflow although it does not.
    fn takes_any_magnitude(&self, input: &str) -> bool {
        input == "x" && !(self.0.is_total() && self.0.weight.is_some())
    }
}
