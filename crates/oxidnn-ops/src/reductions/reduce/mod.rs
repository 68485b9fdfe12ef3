//! Reductions over any axes: `y = alpha reduce(x) + beta y`, and for the extremes their indices.
//!
//! `y` has the rank of `x`, and the length 1 on each reduced axis. An index is a row-major place among the reduced axes.

mod cpu;
pub(crate) mod gpu;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use oxidnn_core::plan::{Access, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{DType, Dims, Fill, TensorDesc};
use oxidnn_core::{Result, invalid, named_enum, require};

use crate::engines::joint_walk::JointWalk;
use crate::registration::{Registered, Tensors};
use crate::{register, settings};

named_enum! {
    /// What a reduction computes.
    #[non_exhaustive]
    pub enum ReduceOp as "the reduction" {
        /// The sum.
        Sum = "sum",
        /// The product.
        Product = "product",
        /// The smallest element.
        Min = "min",
        /// The largest element.
        Max = "max",
        /// The largest magnitude.
        MaxAbs = "max_abs",
        /// The mean.
        Mean = "mean",
        /// The sum of the magnitudes.
        Norm1 = "norm1",
        /// The root of the sum of the squares.
        Norm2 = "norm2",
    }
}

named_enum! {
    /// What a NaN does to a reduction.
    #[non_exhaustive]
    pub enum NanMode as "the NaN mode" {
        /// It makes the result NaN, and an index names the first one.
        Propagate = "propagate",
        /// It is left out, as in NumPy's `nansum` and `nanmean`.
        Ignore = "ignore",
    }
}

/// How terms are combined. A minimum is the maximum of the negated terms.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Combine {
    Add,
    Multiply,
    Largest,
    /// Adds the terms that are not NaN and counts them, for their mean.
    AddAndCount,
}

impl ReduceOp {
    /// Whether the result is one of the elements, which an index can name.
    #[doc(hidden)]
    pub fn is_extreme(self) -> bool {
        matches!(self, Self::Min | Self::Max | Self::MaxAbs)
    }

    fn takes_magnitudes(self) -> bool {
        matches!(self, Self::MaxAbs | Self::Norm1)
    }

    /// What stands for an ignored NaN, once magnitudes are taken and signs changed.
    fn neutral(self) -> f64 {
        match self {
            Self::Product => 1.0,
            Self::Min | Self::Max => f64::NEG_INFINITY,
            _ => 0.0,
        }
    }
}

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reduce {
    x: TensorDesc,
    y: Option<TensorDesc>,
    indices: Option<TensorDesc>,
    op: ReduceOp,
    nans: NanMode,
    /// What a run calls x and y.
    names: [&'static str; 2],
}

/// The shape that is left of `x` once `axes` are reduced.
pub fn reduced_shape(x: &TensorDesc, axes: &[usize]) -> Result<Vec<usize>> {
    let mut shape = x.shape().to_vec();
    for (i, &axis) in axes.iter().enumerate() {
        require(axis < x.rank(), "a reduced axis", format_args!("below the rank, {}", x.rank()), axis)?;
        require(!axes[..i].contains(&axis), "the reduced axes", "distinct", format_args!("{axes:?}"))?;
        shape[axis] = 1;
    }
    Ok(shape)
}

/// Checks a tensor of indices that each name one of `count` elements.
pub(crate) fn check_indices(indices: &TensorDesc, shape: &[usize], count: usize) -> Result<()> {
    require(indices.shape() == shape, "the shape of the indices", Dims(shape), Dims(indices.shape()))?;
    let is_wide = matches!(indices.dtype(), DType::I32 | DType::U32 | DType::I64 | DType::U64);
    require(is_wide, "the type of the indices", "an integer of 32 or 64 bits", indices.dtype())?;
    require(count <= i32::MAX as usize, "the elements that an index points into", "fewer than 2^31", count)
}

impl Reduce {
    /// An extreme may leave out `y` if it has `indices`.
    pub fn new(
        x: &TensorDesc,
        y: Option<&TensorDesc>,
        indices: Option<&TensorDesc>,
        op: ReduceOp,
        nans: NanMode,
    ) -> Result<Self> {
        require(x.dtype().is_float() && !x.dtype().is_fp8(), "the type of x", "fp32, fp16, bf16 or fp64", x.dtype())?;
        let shape =
            y.or(indices).ok_or_else(|| invalid("a reduction's outputs", "y, indices or both", "neither"))?.shape();
        let fits =
            shape.len() == x.rank() && shape.iter().zip(x.shape()).all(|(&ours, &full)| ours == full || ours == 1);
        let expected = format_args!("{} with any of its lengths set to 1", Dims(x.shape()));
        require(fits, "the shape of a reduction's result", expected, Dims(shape))?;
        if let Some(dtype) = y.map(TensorDesc::dtype) {
            let fits = dtype == x.dtype() || dtype == DType::F32 && x.dtype().is_common_float();
            require(fits, "the type of y", "that of x, or fp32 for a 16-bit x", dtype)?;
        }
        let problem = Self { x: *x, y: y.copied(), indices: indices.copied(), op, nans, names: ["x", "y"] };
        let count = problem.terms().len();
        require(count > 0 || !op.is_extreme(), format_args!("the elements of a {op}"), "at least one", count)?;
        let can_count = problem.combine() != Combine::AddAndCount || count <= u32::MAX as usize;
        require(can_count, "the elements of a mean that ignores NaN", "fewer than 2^32", count)?;
        if let Some(indices) = indices {
            require(op.is_extreme(), "a reduction with indices", "min, max or max_abs", op)?;
            check_indices(indices, shape, count)?;
        }
        Ok(problem)
    }

    /// A sum that is a part of another op, which has its own names for x and y.
    pub fn sum(x: TensorDesc, y: TensorDesc, names: [&'static str; 2]) -> Self {
        Self { x, y: Some(y), indices: None, op: ReduceOp::Sum, nans: NanMode::Propagate, names }
    }

    fn combine(&self) -> Combine {
        match self.op {
            ReduceOp::Product => Combine::Multiply,
            ReduceOp::Mean if self.nans == NanMode::Ignore => Combine::AddAndCount,
            op if op.is_extreme() => Combine::Largest,
            _ => Combine::Add,
        }
    }

    /// What multiplies the combination of `count` terms.
    fn factor(&self, count: usize) -> f64 {
        match (self.op, self.combine()) {
            (ReduceOp::Min, _) => -1.0,
            (ReduceOp::Mean, Combine::Add) => 1.0 / count as f64,
            _ => 1.0,
        }
    }

    /// y, or else the indices.
    fn result(&self) -> TensorDesc {
        self.y.or(self.indices).unwrap_or(self.x)
    }

    /// The results, with their places in x, y and the indices.
    fn results(&self) -> JointWalk<3> {
        let tensors = [self.x, self.result(), self.indices.unwrap_or(self.result())];
        JointWalk::new(
            tensors[1].shape().iter().enumerate().map(|(axis, &it)| (it, tensors.map(|desc| desc.strides()[axis]))),
        )
    }

    /// The terms of one result. An index counts them, so then they come in row-major order.
    fn terms(&self) -> JointWalk<1> {
        let reduced = self.x.axes().enumerate().filter(|&(axis, _)| self.result().shape()[axis] == 1);
        let axes = Vec::from_iter(reduced.map(|(_, (length, stride))| (length, [stride])));
        if self.indices.is_some() { JointWalk::in_order(axes) } else { JointWalk::new(axes) }
    }

    /// Whether neighbouring results have their terms closer together than the terms of one result are.
    fn runs_across(&self) -> bool {
        let (results, [result_stride, ..]) = self.results().run();
        let (terms, [term_stride]) = self.terms().run();
        results > 1 && (terms == 1 || result_stride < term_stride)
    }
}

pub use cpu::solve as solve_on_cpu;
pub use gpu::solve as solve_on_gpu;

register!("reduce", Reduce, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub op: ReduceOp,
        /// The reduced axes.
        pub axes: Vec<usize>,
        /// What a NaN does.
        pub nans: NanMode,
        /// Whether an extreme leaves out `y`, and writes only `indices`.
        #[serde(default)]
        pub indices_only: bool,
    }
}

impl Registered for Reduce {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let x = tensors.required("x")?;
        let shape = reduced_shape(&x, &settings.axes)?;
        let y = (!settings.indices_only).then(|| tensors.or_packed("y", &x, &shape)).transpose()?;
        let problem = Self::new(&x, y.as_ref(), tensors.exactly("indices").as_ref(), settings.op, settings.nans)?;
        let result = problem.result();
        require(result.shape() == shape, "the shape of a reduction's result", Dims(&shape), Dims(result.shape()))?;
        Ok(problem)
    }

    fn settings(&self) -> Settings {
        let axes = (0..self.x.rank()).filter(|&axis| self.result().shape()[axis] == 1).collect();
        Settings { op: self.op, axes, nans: self.nans, indices_only: self.y.is_none() }
    }
}

impl Op for Reduce {
    const SOLVERS: &'static [Solver<Self>] =
        &[Solver::gpu(1001, "reduce_gpu", gpu::solve), Solver::cpu(1002, "reduce_cpu", cpu::solve)];
}

impl Problem for Reduce {
    fn operands(&self) -> Vec<Operand> {
        // A product stays of order one only if its factors are this close to it.
        let spread = 0.5 / (self.terms().len().max(1) as f32).sqrt();
        let fill = if self.op == ReduceOp::Product { Fill::between(-1.0 - spread, spread - 1.0) } else { Fill::UNIT };
        let y = self.y.map(|y| Operand::new("y", &y, Access::Blend));
        let indices = self.indices.map(|indices| Operand::new("indices", &indices, Access::Write));
        std::iter::once(Operand::new("x", &self.x, Access::Read).filled(fill)).chain(y).chain(indices).collect()
    }

    fn scalars(&self) -> Scalars {
        if self.y.is_some() { Scalars::default().with("alpha", 1.0).with("beta", 0.0) } else { Scalars::default() }
    }

    fn work(&self) -> Work {
        Work { flops: self.x.len() as f64, bytes: self.operands().iter().map(|it| it.desc.bytes() as f64).sum() }
    }
}
