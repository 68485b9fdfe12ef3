//! The gradient of a bias: `db[k] = alpha (the sum of dy over every axis but the channels') + beta db[k]`.

#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use oxidnn_core::plan::{Access, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{DType, Dims, TensorDesc};
use oxidnn_core::{Result, require};

use oxidnn_ops::reductions::reduce::{self, Reduce};
use oxidnn_ops::registration::{Registered, Tensors};
use oxidnn_ops::{register, settings};

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BiasGradient {
    dy: TensorDesc,
    db: TensorDesc,
    is_linear: bool,
    /// One channel of dy.
    plane: TensorDesc,
    sum: Reduce,
}

fn channel_axis(dy: &TensorDesc, is_linear: bool) -> Result<usize> {
    if is_linear {
        return require(dy.rank() >= 1, "the rank of dy", "at least 1", dy.rank()).map(|()| dy.rank() - 1);
    }
    let ranks = "3, 4 or 5 (batch, channels, spatial axes)";
    require((3..=5).contains(&dy.rank()), "the rank of dy", ranks, dy.rank()).map(|()| 1)
}

impl BiasGradient {
    /// `db` is a vector with an element for each channel. Channels are the second axis.
    pub fn new(dy: &TensorDesc, db: &TensorDesc) -> Result<Self> {
        Self::checked(dy, db, false)
    }

    /// The same for a linear layer, whose channels are the last axis.
    pub fn of_linear(dy: &TensorDesc, db: &TensorDesc) -> Result<Self> {
        Self::checked(dy, db, true)
    }

    fn checked(dy: &TensorDesc, db: &TensorDesc, is_linear: bool) -> Result<Self> {
        let axis = channel_axis(dy, is_linear)?;
        require(db.shape() == [dy.shape()[axis]], "the shape of db", dy.shape()[axis], Dims(db.shape()))?;
        require(dy.dtype().is_common_float(), "the type of dy", "fp32, fp16 or bf16", dy.dtype())?;
        require([dy.dtype(), DType::F32].contains(&db.dtype()), "the type of db", "that of dy, or fp32", db.dtype())?;
        let mut shape = dy.shape().to_vec();
        shape[axis] = 1;
        let on_channels =
            |value, other| Vec::from_iter((0..dy.rank()).map(|index| if index == axis { value } else { other }));
        let sums = TensorDesc::strided(db.dtype(), &on_channels(db.len(), 1), &on_channels(db.strides()[0], 0))?;
        let plane = TensorDesc::strided(dy.dtype(), &shape, dy.strides())?;
        Ok(Self { dy: *dy, db: *db, is_linear, plane, sum: Reduce::sum(*dy, sums, ["dy", "db"]) })
    }
}

register!("bias_gradient", BiasGradient, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// Whether the channels are the last axis, as a linear layer's are.
        #[serde(default)]
        pub is_linear: bool,
    }
}

impl Registered for BiasGradient {
    type Settings = Settings;

    fn build(&Settings { is_linear }: &Settings, tensors: &Tensors) -> Result<Self> {
        let dy = tensors.required("dy")?;
        let channels = dy.shape()[channel_axis(&dy, is_linear)?];
        Self::checked(&dy, &tensors.or_packed("db", &dy, &[channels])?, is_linear)
    }

    fn settings(&self) -> Settings {
        Settings { is_linear: self.is_linear }
    }
}

impl Op for BiasGradient {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "sum_gpu", |problem, gpu| reduce::solve_on_gpu(&problem.sum, gpu)),
        Solver::cpu(1002, "sum_cpu", |problem, cpu| reduce::solve_on_cpu(&problem.sum, cpu)),
    ];
}

impl Problem for BiasGradient {
    fn operands(&self) -> Vec<Operand> {
        vec![Operand::new("dy", &self.dy, Access::Read), Operand::new("db", &self.db, Access::Blend)]
    }

    fn scalars(&self) -> Scalars {
        Scalars::default().with("alpha", 1.0).with("beta", 0.0)
    }

    fn work(&self) -> Work {
        Work { flops: self.dy.len() as f64, bytes: (self.dy.bytes() + self.db.bytes()) as f64 }
    }
}
