//! The soft margin loss, `log(1 + exp(-target x))`, and its gradient, `-target dy / (1 + exp(target x))`.

mod cpu;
mod gpu;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use oxidnn_core::Result;
use oxidnn_core::plan::{Access, Op, Operand, Problem, Solver, Work};
use oxidnn_core::tensor::{Fill, TensorDesc};

use crate::engines::joint_walk::JointWalk;
use crate::engines::map::check_like;
use crate::losses::LossReduction;
use crate::registration::{Direction, Registered, Tensors};
use crate::{register, settings};

/// One pass.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SoftMargin {
    x: TensorDesc,
    target: TensorDesc,
    /// Or its gradient.
    y: TensorDesc,
    dx: Option<TensorDesc>,
    reduction: LossReduction,
}

impl SoftMargin {
    /// The forward pass, or with `dx` the backward one, for which `y` describes `dy`.
    pub fn new(
        x: &TensorDesc,
        target: &TensorDesc,
        y: &TensorDesc,
        dx: Option<&TensorDesc>,
        reduction: LossReduction,
    ) -> Result<Self> {
        check_like("the target", target, x, x.shape())?;
        dx.map_or(Ok(()), |dx| check_like("dx", dx, x, x.shape()))?;
        reduction.check(y, dx.is_some(), x.dtype(), x.shape())?;
        Ok(Self { x: *x, target: *target, y: *y, dx: dx.copied(), reduction })
    }

    /// x, the target, y or dy, and dx or else x again.
    fn tensors(&self) -> [(&'static str, TensorDesc); 4] {
        [
            ("x", self.x),
            ("target", self.target),
            (if self.dx.is_some() { "dy" } else { "y" }, self.y),
            ("dx", self.dx.unwrap_or(self.x)),
        ]
    }

    fn walk(&self) -> JointWalk<4> {
        let strides = |axis| self.tensors().map(|(_, desc)| if desc.len() == 1 { 0 } else { desc.strides()[axis] });
        JointWalk::new(self.x.shape().iter().enumerate().map(|(axis, &length)| (length, strides(axis))))
    }

    /// Whether the result is one number.
    fn is_total(&self) -> bool {
        self.dx.is_none() && self.reduction != LossReduction::None
    }
}

register!("soft_margin", SoftMargin, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub pass: Direction,
        /// What becomes of the single losses.
        pub reduction: LossReduction,
    }
}

impl Registered for SoftMargin {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let x = tensors.required("x")?;
        let y = tensors.or_packed("y", &x, settings.reduction.shape(x.shape()))?;
        let dx = tensors.gradient(settings.pass, "dx", &x)?;
        Self::new(&x, &tensors.required("target")?, &y, dx.as_ref(), settings.reduction)
    }

    fn settings(&self) -> Settings {
        Settings { pass: Direction::backward_if(self.dx.is_some()), reduction: self.reduction }
    }
}

impl Op for SoftMargin {
    const SOLVERS: &'static [Solver<Self>] =
        &[Solver::gpu(1001, "soft_margin_gpu", gpu::solve), Solver::cpu(1002, "soft_margin_cpu", cpu::solve)];
}

impl Problem for SoftMargin {
    fn operands(&self) -> Vec<Operand> {
        let count = 3 + usize::from(self.dx.is_some());
        let operand = |(index, (name, desc))| match index + 1 {
            1 => Operand::new(name, &desc, Access::Read).filled(Fill::between(-8.0, 8.0)),
            number => Operand::new(name, &desc, if number == count { Access::Write } else { Access::Read }),
        };
        self.tensors().into_iter().enumerate().take(count).map(operand).collect()
    }

    fn work(&self) -> Work {
        Work { flops: 8.0 * self.x.len() as f64, bytes: self.operands().iter().map(|it| it.desc.bytes() as f64).sum() }
    }

    fn takes_any_magnitude(&self, input: &str) -> bool {
        input == "x"
    }
}
