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

use std::sync::OnceLock;

use fastrand::Rng;
use oxidnn_core::plan::{Access, Case, Expected, Inputs, Op, Operand, Oracle, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{DType, Dims, Fill, TensorDesc};
use oxidnn_core::{Result, require};

use crate::engines::map::check_like;
use crate::losses::LossReduction;
use crate::random::{FLOATS, one_in, pick, view};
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

register!("multi_margin", MultiMargin, random);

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

    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let setup = &self.0;
        let [x, target] = ["x", "target"].map(|it| inputs.tensor(it));
        let [weight, dy] = ["weight", "dy"].map(|it| inputs.get(it));
        let samples = target.desc().len();
        let classes = x.desc().shape()[1];
        let margin = DType::F32.round(inputs.scalars.float("margin"));
        let class_of = move |sample| {
            Some(target.at(&[sample])).filter(|class| (0.0..classes as f64).contains(class)).map(|it| it as usize)
        };
        // One class's part in a sample's loss, or in its gradient.
        let term = move |sample: usize, right: usize, class: usize| {
            let [score, right_score] = [class, right].map(|class| x.get(x.desc().offset(&[sample, class])));
            let excess = score - right_score + margin;
            let doubt = 2.0 * Expected::ROUNDOFF * (margin.abs() + (score - right_score).abs());
            let hinge = |excess: f64| match (dy.is_some(), setup.power) {
                _ if excess <= 0.0 || excess.is_nan() || class == right => 0.0,
                (false, power) => excess.powi(power as i32),
                (true, 1) => 1.0,
                (true, _) => 2.0 * excess,
            };
            // An excess of exactly zero is exact in fp32 too.
            Expected {
                value: hinge(excess),
                slack: if excess == 0.0 { 0.0 } else { hinge(excess + doubt) - hinge(excess - doubt) },
            }
        };
        let times = |it: Expected, factor: f64| Expected {
            value: it.value * factor,
            slack: (it.slack + 8.0 * Expected::ROUNDOFF * it.value.abs()) * factor.abs(),
        };
        let factor = move |sample: usize, right| {
            weight.map_or(1.0, |it| it.at(&[right])) * dy.map_or(1.0, |dy| dy.get(sample * setup.y_stride()))
                / classes as f64
        };
        let out_of_range = Expected::exactly(if dy.is_some() { 0.0 } else { f64::NAN });
        let rows = Vec::from_iter((0..samples).map(|_| OnceLock::new()));
        let mean = setup.reduction.factor(samples);
        Box::new(move |name, at| {
            let row = |sample: usize| {
                let whole =
                    |right| times(add_up((0..classes).map(|class| term(sample, right, class))), factor(sample, right));
                *rows[sample].get_or_init(|| class_of(sample).map_or(out_of_range, whole))
            };
            match name {
                "status" => status::expect(
                    inputs,
                    status::OUT_OF_RANGE * i32::from((0..samples).any(|it| class_of(it).is_none())),
                ),
                "y" if setup.is_total() => times(add_up((0..samples).map(row)), mean),
                "y" => row(at[0]),
                _ => match class_of(at[0]) {
                    Some(right) if right != at[1] => times(term(at[0], right, at[1]), factor(at[0], right) * mean),
                    _ => times(row(at[0]), -mean),
                },
            }
        })
    }
}

fn add_up(terms: impl ExactSizeIterator<Item = Expected>) -> Expected {
    let count = terms.len();
    let [value, squares, slack] =
        terms.fold([0.0; 3], |[a, b, c], it| [a + it.value, b + it.value * it.value, c + it.slack]);
    Expected { value, slack: slack + Expected::sum(value, squares, count).slack }
}

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let shape = [pick(rng, &[0, 1, 5, 5, 41, 41, 300]), pick(rng, &[1, 2, 2, 7, 40, 1024])];
    let dtype = pick(rng, &FLOATS);
    let reduction = pick(rng, LossReduction::ALL);
    let packed = rng.bool();
    let backward = rng.bool();
    let target_type = pick(rng, &[DType::I32, DType::I64]);
    let power = rng.usize(1..=2);
    let weighted = !one_in(rng, 3);
    let mut tensor =
        |dtype, shape, is_input| if packed { TensorDesc::new(dtype, shape) } else { view(rng, dtype, shape, is_input) };
    let setup = Setup {
        x: tensor(dtype, &shape, true)?,
        target: tensor(target_type, &shape[..1], true)?,
        weight: Some(tensor(dtype, &shape[1..], true)?).filter(|_| weighted),
        y: tensor(dtype, reduction.shape(&shape[..1]), backward)?,
        dx: Some(tensor(dtype, &shape, false)?).filter(|_| backward),
        power,
        reduction,
    };
    // Small integers of either sign include targets that are out of range.
    let mut case =
        Case { exact: shape[1] == 2 && reduction != LossReduction::Mean, ..Case::new(MultiMargin::new(setup)?) };
    case.scalars.set("margin", pick(rng, &[1.0, 0.25]))?;
    Ok(case)
}

#[test]
fn every_cpu_solution_matches_the_reference() {
    oxidnn_check::check_every_cpu_solution(random, 150);
}
