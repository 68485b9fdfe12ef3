//! The k-th smallest element along an axis, and where the first element of that value lies. NaN counts as the largest.

mod cpu;
mod gpu;

use fastrand::Rng;
use oxidnn_core::plan::{Access, Case, Expected, Inputs, Op, Operand, Oracle, Problem, Solver, Work};
use oxidnn_core::tensor::{DType, Dims, TensorDesc};
use oxidnn_core::{Result, require};

use crate::engines::joint_walk::JointWalk;
use crate::random::{FLOATS, pick, view};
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

register!("kthvalue", KthValue, random);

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

    fn reference<'a>(&'a self, inputs: &'a Inputs) -> Oracle<'a> {
        let x = inputs.tensor("x");
        let (length, stride) = self.row();
        let order = |a: &f64, b: &f64| a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
        Box::new(move |name, at| {
            let first = self.x.offset(at);
            let row = Vec::from_iter((0..length).map(|i| x.get(first + i * stride)));
            let value = *row.clone().select_nth_unstable_by(self.k - 1, order).1;
            let index = row.iter().take_while(|element| order(element, &value).is_ne()).count();
            Expected::exactly(if name == "y" { value } else { index as f64 })
        })
    }
}

/// Draws a random problem.
pub fn random(rng: &mut Rng) -> Result<Case> {
    let mut shape = Vec::from_iter((0..rng.usize(1..=3)).map(|_| pick(rng, &[1, 2, 3, 5])));
    let axis = rng.usize(..shape.len());
    let dtype = pick(rng, &FLOATS);
    shape[axis] = pick(rng, &[1, 2, 13, 100, 1000, 4096]);
    let x = if rng.bool() { TensorDesc::new(dtype, &shape)? } else { view(rng, dtype, &shape, true)? };
    let reduced = reduced_shape(&x, &[axis])?;
    let index_type = pick(rng, &[DType::I32, DType::I64]);
    let y = view(rng, dtype, &reduced, false)?;
    let indices = view(rng, index_type, &reduced, false)?;
    Ok(Case { exact: rng.bool(), ..Case::new(KthValue::new(&x, &y, &indices, axis, rng.usize(1..=shape[axis]))?) })
}

#[test]
fn every_cpu_solution_matches_the_reference() {
    oxidnn_check::check_every_cpu_solution(random, 100);
}
