//! Matrix products, `c = post_ops(alpha a b)`, with any batch axes, and their gradients.

#[cfg(feature = "generators")]
mod random;

use std::sync::Arc;

use oxidnn_core::device::Target;
use oxidnn_core::plan::{NanPolicy, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{DType, Dims, TensorDesc};
use oxidnn_core::{Result, named_enum, require};
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::registration::{Registered, Tensors};
use oxidnn_ops::{register, settings};

use crate::post_ops::{EightBit, PostOp, PostOps, default_output_type};
use crate::product::{Product, corners, output_shape, product_shape, transposed};

named_enum! {
    /// What is computed. A gradient is summed over the batch axes along which its tensor was broadcast.
    pub enum Pass as "the pass" {
        /// c from a and b.
        Forward = "forward",
        /// da from dc and b.
        BackwardA = "backward_a",
        /// db from a and dc.
        BackwardB = "backward_b",
    }
}

impl Pass {
    /// What the pass calls a, b and c.
    pub fn names(self) -> [&'static str; 3] {
        match self {
            Self::Forward => ["a", "b", "c"],
            Self::BackwardA => ["da", "b", "dc"],
            Self::BackwardB => ["a", "db", "dc"],
        }
    }

    /// Which of the three it writes.
    pub fn written(self) -> usize {
        (self as usize + 2) % 3
    }

    fn eight_bit(self) -> EightBit {
        if self == Self::Forward { EightBit::Any } else { EightBit::None }
    }

    fn forward() -> Self {
        Self::Forward
    }
}

/// The problem.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    pass: Pass,
    /// a, b and c, or their gradients.
    tensors: [TensorDesc; 3],
    post_ops: PostOps,
    product: Product,
}

impl Gemm {
    /// A packed c for the forward pass.
    pub fn default_output(a: &TensorDesc, b: &TensorDesc, post_ops: &PostOps) -> Result<TensorDesc> {
        let shape = output_shape(product_shape(("a", *a), ("b", *b))?, post_ops)?;
        TensorDesc::new(default_output_type(a.dtype(), !post_ops.is_empty()), &shape)
    }

    /// Checks the shapes and the types.
    pub fn new(pass: Pass, tensors: [TensorDesc; 3], post_ops: PostOps, allow_tf32: bool) -> Result<Self> {
        let [a, b, c] = tensors;
        let [a_name, b_name, c_name] = pass.names();
        require(pass == Pass::Forward || post_ops.is_empty(), "the pass with post-ops", Pass::Forward, pass)?;
        let expected = Self::default_output(&a, &b, &post_ops)?;
        require(
            c.shape() == expected.shape(),
            format_args!("the shape of {c_name}"),
            Dims(expected.shape()),
            Dims(c.shape()),
        )?;
        let factors = match pass {
            Pass::Forward => [(a_name, a), (b_name, b), (c_name, c)],
            Pass::BackwardA => [(c_name, c), (b_name, transposed(&b)?), (a_name, a)],
            Pass::BackwardB => [(a_name, transposed(&a)?), (c_name, c), (b_name, b)],
        };
        let mut product = Product::new(factors, &post_ops, pass.eight_bit())?;
        product.allow_tf32 = allow_tf32 && factors[0].1.dtype() == DType::F32;
        Ok(Self { pass, tensors, post_ops, product })
    }

    /// The post-ops, with their tensors as they were given.
    pub fn post_ops(&self) -> &PostOps {
        &self.post_ops
    }
}

register!("gemm", Gemm, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        #[serde(default = "Pass::forward")]
        pub pass: Pass,
        /// Whether fp32 inputs may be rounded to TF32.
        #[serde(default)]
        pub allow_tf32: bool,
        /// Ends the forward pass.
        #[serde(default = "Mode::none")]
        pub activation: Mode,
        /// The post-ops, if they are other than a scale, a bias, a residual and that activation.
        #[serde(default)]
        pub post_ops: Vec<PostOp>,
    }
}

impl Registered for Gemm {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let a = tensors.required("a")?;
        let b = tensors.required("b")?;
        let post_ops = PostOps::from_settings(settings.activation, &settings.post_ops, tensors)?;
        let c = tensors.optional("c").map_or_else(|| Self::default_output(&a, &b, &post_ops), Ok)?;
        Self::new(settings.pass, [a, b, c], post_ops, settings.allow_tf32)
    }

    fn settings(&self) -> Settings {
        let (activation, post_ops) = self.post_ops.settings();
        Settings { pass: self.pass, allow_tf32: self.product.allow_tf32, activation, post_ops }
    }
}

impl Op for Gemm {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "gemm_gpu", |problem, gpu| problem.product.solve(&Target::Gpu(gpu.clone()))),
        Solver::cpu(1002, "gemm_cpu", |problem, cpu| problem.product.solve(&Target::Cpu(*cpu))),
    ];
}

impl Problem for Gemm {
    fn operands(&self) -> Vec<Operand> {
        self.product.operands(self.pass.names(), &self.tensors, self.pass.written(), &self.post_ops)
    }

    fn scalars(&self) -> Scalars {
        self.product.scalars()
    }

    fn nan_policy(&self, input: &str) -> NanPolicy {
        PostOps::nan_policy(input)
    }

    fn reference_flops(&self) -> f64 {
        self.product.reference_flops()
    }

    fn work(&self) -> Work {
        self.product.work()
    }

    fn miniature(&self) -> Option<Arc<dyn Problem>> {
        let (tensors, post_ops) = corners(self.tensors, &self.post_ops).ok()?;
        Some(Arc::new(Self::new(self.pass, tensors, post_ops, self.product.allow_tf32).ok()?))
    }
}

#[cfg(feature = "reference")]
impl oxidnn_core::plan::HasReference for Gemm {
    fn reference<'a>(&'a self, inputs: &'a oxidnn_core::plan::Inputs) -> oxidnn_core::plan::Oracle<'a> {
        self.product.oracle(inputs)
    }
}
