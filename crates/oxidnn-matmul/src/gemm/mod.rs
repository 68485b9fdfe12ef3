//! Matrix products: `c = alpha a b + beta c`, for one matrix or a batch of them.
//!
//! Transposes, leading dimensions and batch strides are all just strides. There are no kernels here: a product is a
//! pointwise convolution, and runs as one.

mod as_conv;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;

use std::sync::Arc;

use oxidnn_core::device::Target;
use oxidnn_core::plan::{Access, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{DType, Dims, Fill, TensorDesc};
use oxidnn_core::{Result, require};

use oxidnn_ops::registration::{Registered, Tensors};
use oxidnn_ops::{register, settings};

const NAMES: [&str; 3] = ["a", "b", "c"];

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    /// a, b and c.
    tensors: [TensorDesc; 3],
    allow_tf32: bool,
}

/// A batch of matrices. A single one has a batch stride of 0.
#[derive(Clone, Copy)]
struct Matrices {
    name: &'static str,
    desc: TensorDesc,
    batch_stride: usize,
    /// Each as (length, stride).
    rows: (usize, usize),
    columns: (usize, usize),
}

impl Matrices {
    fn new(name: &'static str, desc: TensorDesc) -> Self {
        let axis = |back: usize| (desc.shape()[desc.rank() - back], desc.strides()[desc.rank() - back]);
        let batch_stride = if desc.rank() == 3 { desc.broadcast_strides()[0] } else { 0 };
        Self { name, desc, batch_stride, rows: axis(2), columns: axis(1) }
    }
}

fn batch(desc: &TensorDesc) -> usize {
    if desc.rank() == 3 { desc.shape()[0] } else { 1 }
}

impl Gemm {
    /// The shape of the product of `a` and `b`. A single matrix multiplies each of a batch.
    pub fn product_shape(a: &TensorDesc, b: &TensorDesc) -> Result<Vec<usize>> {
        for (name, desc) in [("a", a), ("b", b)] {
            require(
                (2..=3).contains(&desc.rank()),
                format_args!("the rank of {name}"),
                "2, or 3 for a batch",
                desc.rank(),
            )?;
        }
        let ([.., m, k], [.., depth, n]) = (a.shape(), b.shape()) else { unreachable!("the ranks were checked") };
        require(k == depth, "the rows of b", format_args!("the {k} columns of a"), depth)?;
        let count = if batch(a) == 1 { batch(b) } else { batch(a) };
        require([1, count].contains(&batch(b)), "the batch of b", format_args!("1 or that of a, {count}"), batch(b))?;
        Ok([count, *m, *n][3 - a.rank().max(b.rank())..].to_vec())
    }

    /// Checks the shapes and the types.
    pub fn new(a: &TensorDesc, b: &TensorDesc, c: &TensorDesc, allow_tf32: bool) -> Result<Self> {
        let shape = Self::product_shape(a, b)?;
        let dtype = a.dtype();
        require(c.shape() == shape, "the shape of c", Dims(&shape), Dims(c.shape()))?;
        require(dtype.is_common_float(), "the type of a", "fp32, fp16 or bf16", dtype)?;
        require(b.dtype() == dtype, "the type of b", format_args!("that of a, {dtype}"), b.dtype())?;
        require([dtype, DType::F32].contains(&c.dtype()), "the type of c", "that of a, or fp32", c.dtype())?;
        let longest = a.shape().iter().chain(b.shape()).copied().max().unwrap_or(0);
        require(longest < 1 << 30, "each length of a matrix product", "below 2^30", longest)?;
        Ok(Self { tensors: [*a, *b, *c], allow_tf32: allow_tf32 && dtype == DType::F32 })
    }

    fn matrices(&self) -> [Matrices; 3] {
        [0, 1, 2].map(|index| Matrices::new(NAMES[index], self.tensors[index]))
    }

    /// The terms of each sum.
    fn depth(&self) -> usize {
        self.matrices()[0].columns.0
    }
}

register!("gemm", Gemm, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// Whether fp32 inputs may be rounded to TF32.
        #[serde(default)]
        pub allow_tf32: bool,
    }
}

impl Registered for Gemm {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let a = tensors.required("a")?;
        let b = tensors.required("b")?;
        let c = tensors.exactly("c").map_or_else(|| TensorDesc::new(a.dtype(), &Self::product_shape(&a, &b)?), Ok)?;
        Self::new(&a, &b, &c, settings.allow_tf32)
    }

    fn settings(&self) -> Settings {
        Settings { allow_tf32: self.allow_tf32 }
    }
}

impl Op for Gemm {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "gemm_gpu", |problem, gpu| as_conv::solve(problem, &Target::Gpu(gpu.clone()))),
        Solver::cpu(1002, "gemm_cpu", |problem, cpu| as_conv::solve(problem, &Target::Cpu(*cpu))),
    ];
}

impl Problem for Gemm {
    fn operands(&self) -> Vec<Operand> {
        let [a, b, c] = &self.tensors;
        let b = Operand::new("b", b, Access::Read).filled(Fill::weights(self.depth()));
        vec![Operand::new("a", a, Access::Read), b, Operand::new("c", c, Access::Blend)]
    }

    fn scalars(&self) -> Scalars {
        Scalars::default().with("alpha", 1.0).with("beta", 0.0)
    }

    fn work(&self) -> Work {
        let bytes = self.tensors.iter().map(|desc| desc.bytes() as f64).sum();
        Work { flops: 2.0 * self.tensors[2].len() as f64 * self.depth() as f64, bytes }
    }

    /// A corner of each matrix. Each length keeps its remainder modulo 8, which selects kernels.
    fn miniature(&self) -> Option<Arc<dyn Problem>> {
        let [a, b, c] = self.tensors.map(|desc| {
            let cut = |(axis, &length): (usize, &usize)| match desc.rank() - axis {
                3 => length.min(2),
                _ => length.min(256 + length % 8),
            };
            let shape = Vec::from_iter(desc.shape().iter().enumerate().map(cut));
            TensorDesc::strided(desc.dtype(), &shape, desc.strides()).ok().map(|it| it.aligned_to(desc.alignment()))
        });
        Some(Arc::new(Self::new(&a?, &b?, &c?, self.allow_tf32).ok()?))
    }
}
