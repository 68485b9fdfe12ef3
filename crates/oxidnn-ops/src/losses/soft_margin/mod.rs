//! The soft margin loss, `log(1 + exp(-target x))`, and its gradient, `-target dy / (1 + exp(target x))`.

mod cpu;
mod gpu;

use fastrand::Rng;
use oxidnn_core::Result;
use oxidnn_core::plan::{Access, Case, Expected, Inputs, Op, Operand, Oracle, Problem, Solver, Work};
use oxidnn_core::tensor::{Fill, TensorDesc};

use crate::engines::joint_walk::JointWalk;
use crate::engines::map::check_like;
use crate::losses::LossReduction;
use crate::random::{FLOATS, one_in, pick, view};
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

register!("soft_margin", SoftMargin, random);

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

    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let [x, target] = ["x", "target"].map(|name| inputs.tensor(name));
        let dy = inputs.get("dy");
        let walk = self.walk();
        let factor = self.reduction.factor(self.x.len());
        // A rounding of the margin moves its exponential by that much times the margin. That shows only where the
        // exponential is most of the result.
        let near = |value: f64, margin: f64| Expected {
            value,
            slack: Expected::ROUNDOFF * (16.0 + 4.0 * margin.clamp(0.0, 1e3)) * value.abs(),
        };
        let loss = move |margin: f64| near((-margin).max(0.0) + (-margin.abs()).exp().ln_1p(), margin);
        Box::new(move |_, at| {
            if self.is_total() {
                let losses =
                    (0..walk.len()).map(|index| walk.offsets(index)).map(|at| loss(x.get(at[0]) * target.get(at[1])));
                let [sum, squares, slack] =
                    losses.fold([0.0; 3], |[a, b, c], it| [a + it.value, b + it.value * it.value, c + it.slack]);
                return Expected {
                    value: factor * sum,
                    slack: factor * (slack + Expected::sum(sum, squares, walk.len()).slack),
                };
            }
            let margin = x.at(at) * target.at(at);
            dy.map_or_else(
                || loss(margin),
                |dy| near(-target.at(at) * factor * dy.at(at) / (1.0 + margin.exp()), margin),
            )
        })
    }
}

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let mut shape = Vec::from_iter((0..rng.usize(1..=3)).map(|_| pick(rng, &[1, 3, 8, 40])));
    shape[0] *= if one_in(rng, 15) { 0 } else { pick(rng, &[1, 5]) };
    let dtype = pick(rng, &FLOATS);
    let reduction = pick(rng, LossReduction::ALL);
    let packed = rng.bool();
    let backward = rng.bool();
    let y_shape = if backward && one_in(rng, 4) { &shape } else { reduction.shape(&shape) };
    let mut tensor =
        |shape, is_input| if packed { TensorDesc::new(dtype, shape) } else { view(rng, dtype, shape, is_input) };
    let x = tensor(&shape, true)?;
    let target = tensor(&shape, true)?;
    let y = tensor(y_shape, backward)?;
    let dx = tensor(&shape, false)?;
    Ok(Case::new(SoftMargin::new(&x, &target, &y, backward.then_some(&dx), reduction)?))
}

#[test]
fn every_cpu_solution_matches_the_reference() {
    oxidnn_check::check_every_cpu_solution(random, 100);
}
