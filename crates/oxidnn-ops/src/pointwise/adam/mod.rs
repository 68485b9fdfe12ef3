//! One step of Adam, in its three forms.

#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;
mod update;

use oxidnn_core::plan::{Access, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{DType, Dims, Fill, TensorDesc};
use oxidnn_core::{Result, invalid, named_enum, require};

use crate::engines::map::{self, require_float, require_like};
use crate::registration::{Registered, Tensors};
use crate::{register, settings};

named_enum! {
    /// Each is named after its base command.
    pub enum Form as "the optimiser" {
        /// Weight decay is added to the gradient.
        Adam = "adam",
        /// Weight decay shrinks the parameter before the update.
        AdamW = "adamw",
        /// It does so after the update, and epsilon is added to the uncorrected root.
        Transformers = "transformersadamw",
    }
}

/// The tensors of the parameter's shape. The first four are always there.
pub const TENSORS: [&str; 6] = ["param", "exp_avg", "exp_avg_sq", "grad", "max_exp_avg_sq", "param_copy"];
/// The tensors of one element, each optional.
pub const NUMBERS: [&str; 3] = ["grad_scale", "found_inf", "step"];

settings! {
    /// What a step does, whatever its tensors.
    #[derive(Copy)]
    pub struct Rule {
        /// Where weight decay and epsilon go.
        pub form: Form,
        /// Whether to go up the gradient.
        pub maximize: bool,
        /// Whether to make up for the moments starting at zero.
        pub correct_bias: bool,
    }
}

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Adam {
    rule: Rule,
    param: TensorDesc,
    tensors: [Option<TensorDesc>; 6],
    numbers: [Option<TensorDesc>; 3],
}

impl Adam {
    /// The tensors are in the order of [`TENSORS`] and [`NUMBERS`].
    pub fn new(rule: Rule, tensors: [Option<TensorDesc>; 6], numbers: [Option<TensorDesc>; 3]) -> Result<Self> {
        let [Some(param), Some(_), Some(_), Some(_), ..] = tensors else {
            let missing = TENSORS[tensors.iter().take_while(|desc| desc.is_some()).count()];
            return Err(invalid(format_args!("the tensor {missing}"), "given", "nothing"));
        };
        for (name, desc) in TENSORS.into_iter().zip(tensors).filter_map(|(name, desc)| Some((name, desc?))) {
            require_float(name, &desc)?;
            require_like(name, &desc, desc.dtype(), param.shape())?;
        }
        for (name, desc) in NUMBERS.into_iter().zip(numbers).filter_map(|(name, desc)| Some((name, desc?))) {
            require(desc.len() == 1, format_args!("the shape of {name}"), "that of one element", Dims(desc.shape()))?;
            let fits =
                [DType::F32, DType::I32].contains(&desc.dtype()) || (name == "found_inf" && desc.dtype() == DType::U8);
            require(fits, format_args!("the type of {name}"), "fp32 or int32 (or uint8, for found_inf)", desc.dtype())?;
        }
        Ok(Self { rule, param, tensors, numbers })
    }
}

register!("adam", Adam, random::random);

impl Registered for Adam {
    type Settings = Rule;

    fn build(settings: &Rule, tensors: &Tensors) -> Result<Self> {
        Self::new(*settings, TENSORS.map(|name| tensors.exactly(name)), NUMBERS.map(|name| tensors.exactly(name)))
    }

    fn settings(&self) -> Rule {
        self.rule
    }

    fn check_scalars(scalars: &Scalars) -> Result<()> {
        for name in ["beta1", "beta2"] {
            require((0.0..1.0).contains(&scalars.float(name)), name, "at least 0 and below 1", scalars.float(name))?;
        }
        for name in ["lr", "eps", "weight_decay"] {
            let value = scalars.float(name);
            require(value >= 0.0 && value.is_finite(), name, "finite and at least 0", value)?;
        }
        require(scalars.get("step") != Some(0.0), "step", "at least 1", 0)
    }
}

impl Op for Adam {
    const SOLVERS: &'static [Solver<Self>] =
        &[Solver::gpu(1001, "map_gpu", map::solve_gpu), Solver::cpu(1002, "map_cpu", map::solve_cpu)];
}

impl Problem for Adam {
    fn operands(&self) -> Vec<Operand> {
        let operand = |(name, desc): (&'static str, Option<TensorDesc>)| {
            let (access, fill) = match name {
                "grad" => (Access::Read, Fill::UNIT),
                "exp_avg_sq" | "max_exp_avg_sq" => (Access::Update, Fill::between(0.01, 1.0)),
                "param_copy" => (Access::Write, Fill::UNIT),
                "grad_scale" => (Access::Read, Fill::integers(1, 9)),
                "found_inf" => (Access::Read, Fill::integers(0, 1)),
                "step" => (Access::Update, Fill::integers(0, 20)),
                _ => (Access::Update, Fill::UNIT),
            };
            Some(Operand::new(name, &desc?, access).filled(fill))
        };
        TENSORS.into_iter().zip(self.tensors).chain(NUMBERS.into_iter().zip(self.numbers)).filter_map(operand).collect()
    }

    fn scalars(&self) -> Scalars {
        let scalars = Scalars::default().with("lr", 0.001).with("beta1", 0.9).with("beta2", 0.999).with("eps", 1e-8);
        let scalars = scalars.with("weight_decay", 0.0);
        if self.numbers[2].is_some() { scalars } else { scalars.with("step", 1u64) }
    }

    fn work(&self) -> Work {
        map::work(&self.operands(), 12 * self.param.len())
    }
}
