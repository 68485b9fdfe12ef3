//! The k-th smallest element along an axis, and the index of the first element of that value. NaN counts as the largest.

mod cpu;
mod gpu;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use oxidnn_core::plan::{Access, Op, Operand, Problem, Solver, Work};
use oxidnn_core::tensor::{DType, Dims, TensorDesc};
use oxidnn_core::{Result, require};

use crate::engines::joint_walk::JointWalk;
use crate::reductions::reduce::{check_indices, reduced_shape};
use crate::registration::{Registered, Tensors};
use crate::{register, settings};

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KthValue {
    x: TensorDesc,
    y: TensorDesc,
    indices: TensorDesc,
    axis: usize,
    k: usize,
}

impl KthValue {
    /// `k` counts from 1. `y` and `indices` have the shape of `x`, with the length 1 on `axis`.
    pub fn new(x: &TensorDesc, y: &TensorDesc, indices: &TensorDesc, axis: usize, k: usize) -> Result<Self> {
        let shape = reduced_shape(x, &[axis])?;
        let length = x.shape()[axis];
        require((1..=length).contains(&k), "k", format_args!("from 1 to the axis's length, {length}"), k)?;
        require(x.dtype().is_common_float(), "the type of x", "fp32, fp16 or bf16", x.dtype())?;
        require(y.dtype() == x.dtype(), "the type of y", format_args!("that of x, {}", x.dtype()), y.dtype())?;
        require(y.shape() == shape, "the shape of y", Dims(&shape), Dims(y.shape()))?;
        check_indices(indices, &shape, length)?;
        Ok(Self { x: *x, y: *y, indices: *indices, axis, k })
    }

    /// Where each row starts in x, and where its results go.
    fn rows(&self) -> JointWalk<3> {
        let strides = |axis| [&self.x, &self.y, &self.indices].map(|desc| desc.strides()[axis]);
        JointWalk::new(self.y.shape().iter().enumerate().map(|(axis, &length)| (length, strides(axis))))
    }

    /// The length and the stride of a row.
    fn row(&self) -> (usize, usize) {
        (self.x.shape()[self.axis], self.x.strides()[self.axis])
    }
}

register!("kthvalue", KthValue, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// The axis to select along.
        pub axis: usize,
        /// Which element, counted from 1.
        pub k: usize,
    }
}

impl Registered for KthValue {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let x = tensors.required("x")?;
        let y = tensors.or_packed("y", &x, &reduced_shape(&x, &[settings.axis])?)?;
        let indices = tensors.exactly("indices").map_or_else(|| y.with_dtype(DType::I64), Ok)?;
        Self::new(&x, &y, &indices, settings.axis, settings.k)
    }

    fn settings(&self) -> Settings {
        Settings { axis: self.axis, k: self.k }
    }
}

impl Op for KthValue {
    const SOLVERS: &'static [Solver<Self>] =
        &[Solver::gpu(1001, "select_gpu", gpu::solve), Solver::cpu(1002, "select_cpu", cpu::solve)];
}

impl Problem for KthValue {
    fn operands(&self) -> Vec<Operand> {
        let outputs =
            [("y", &self.y), ("indices", &self.indices)].map(|(name, it)| Operand::new(name, it, Access::Write));
        std::iter::once(Operand::new("x", &self.x, Access::Read)).chain(outputs).collect()
    }

    fn work(&self) -> Work {
        Work { flops: self.x.len() as f64, bytes: (self.x.bytes() + self.y.bytes() + self.indices.bytes()) as f64 }
    }
}
