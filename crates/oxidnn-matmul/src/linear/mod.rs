//! Linear layers, `y = post_ops(alpha x w')`, and their gradients. x has any leading axes, and w is `[outputs, inputs]`.

#[cfg(feature = "generators")]
mod random;

use std::sync::Arc;

use oxidnn_core::device::Target;
use oxidnn_core::plan::{NanPolicy, Op, Operand, Problem, Scalars, Solver, Work};
use oxidnn_core::tensor::{DType, Dims, TensorDesc};
use oxidnn_core::{Result, require};
use oxidnn_ops::engines::activation::Mode;
use oxidnn_ops::registration::{Registered, Tensors};
use oxidnn_ops::{register, settings};

use crate::conv::Pass;
use crate::post_ops::{PostOp, PostOps, default_output_type};
use crate::product::{Product, corners, output_shape, transposed, with_rank};

/// One pass of a layer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Linear {
    pass: Pass,
    /// x, w and y, or their gradients.
    tensors: [TensorDesc; 3],
    /// They follow the sums of this pass, so those of a data gradient act on dx.
    post_ops: PostOps,
    product: Product,
}

/// The shape of the forward pass's sums.
fn sums_shape(x: &TensorDesc, w: &TensorDesc) -> Result<Vec<usize>> {
    require(w.rank() == 2, "the rank of w", "2 (outputs, inputs)", w.rank())?;
    let inputs = w.shape()[1];
    let expected = format_args!("one that ends with the {inputs} inputs of w");
    require(x.shape().last() == Some(&inputs), "the shape of x", expected, Dims(x.shape()))?;
    Ok([&x.shape()[..x.rank() - 1], &w.shape()[..1]].concat())
}

impl Linear {
    /// A packed y for a forward pass with these post-ops.
    pub fn default_output(x: &TensorDesc, w: &TensorDesc, post_ops: &PostOps) -> Result<TensorDesc> {
        let shape = output_shape(sums_shape(x, w)?, post_ops)?;
        TensorDesc::new(default_output_type(x.dtype(), !post_ops.is_empty()), &shape)
    }

    /// Checks the shapes and the types.
    pub fn new(
        pass: Pass,
        tensors: [TensorDesc; 3],
        post_ops: PostOps,
        allow_tf32: bool,
        packed_weights: bool,
    ) -> Result<Self> {
        let [x, w, y] = tensors;
        let [x_name, w_name, y_name] = pass.names();
        let is_forward = pass == Pass::Forward;
        let is_plain = post_ops.is_empty() && !packed_weights;
        require(
            pass != Pass::BackwardWeights || is_plain,
            "the pass with post-ops or packed weights",
            "one that reads w",
            pass,
        )?;
        require(is_forward || post_ops.gate().is_none(), "the pass with a gate", Pass::Forward, pass)?;
        let shape = output_shape(sums_shape(&x, &w)?, &post_ops)?;
        require(y.shape() == shape, format_args!("the shape of {y_name}"), Dims(&shape), Dims(y.shape()))?;

        let [rows_of_x, rows_of_y] = [with_rank(&x, 2)?, with_rank(&y, 2)?];
        let factors = match pass {
            Pass::Forward => [(x_name, rows_of_x), (w_name, transposed(&w)?), (y_name, rows_of_y)],
            Pass::BackwardData => [(y_name, rows_of_y), (w_name, w), (x_name, rows_of_x)],
            Pass::BackwardWeights => [(y_name, transposed(&y)?), (x_name, rows_of_x), (w_name, w)],
        };
        let mut product = Product::new(factors, &post_ops, pass.eight_bit())?;
        product.allow_tf32 = allow_tf32 && factors[0].1.dtype() == DType::F32;
        product.packs_b = packed_weights;
        Ok(Self { pass, tensors, post_ops, product })
    }

    /// The post-ops, with their tensors as they were given.
    pub fn post_ops(&self) -> &PostOps {
        &self.post_ops
    }
}

register!("linear", Linear, random::random);

settings! {
    /// What selects a kernel, besides the tensors.
    pub struct Settings {
        /// What is computed.
        pub pass: Pass,
        /// Whether fp32 inputs may be rounded to TF32.
        #[serde(default)]
        pub allow_tf32: bool,
        /// Ends the pass.
        #[serde(default = "Mode::none")]
        pub activation: Mode,
        /// The post-ops, if they are other than a scale, a bias, a residual and that activation.
        #[serde(default)]
        pub post_ops: Vec<PostOp>,
        /// Whether runs take w from `Plan::pack`.
        #[serde(default)]
        pub packed_weights: bool,
    }
}

impl Registered for Linear {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let x = tensors.required("x")?;
        let w = tensors.required("w")?;
        let post_ops = PostOps::from_settings(settings.activation, &settings.post_ops, tensors)?;
        let y = tensors.optional("y").map_or_else(|| Self::default_output(&x, &w, &post_ops), Ok)?;
        Self::new(settings.pass, [x, w, y], post_ops, settings.allow_tf32, settings.packed_weights)
    }

    fn settings(&self) -> Settings {
        let (activation, post_ops) = self.post_ops.settings();
        let Product { allow_tf32, packs_b: packed_weights, .. } = self.product;
        Settings { pass: self.pass, allow_tf32, activation, post_ops, packed_weights }
    }
}

impl Op for Linear {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "linear_gpu", |problem, gpu| problem.product.solve(&Target::Gpu(gpu.clone()))),
        Solver::cpu(1002, "linear_cpu", |problem, cpu| problem.product.solve(&Target::Cpu(*cpu))),
    ];
}

impl Problem for Linear {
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
        let Product { allow_tf32, packs_b, .. } = self.product;
        Some(Arc::new(Self::new(self.pass, tensors, post_ops, allow_tf32, packs_b).ok()?))
    }
}

#[cfg(feature = "reference")]
impl oxidnn_core::plan::HasReference for Linear {
    fn reference<'a>(&'a self, inputs: &'a oxidnn_core::plan::Inputs) -> oxidnn_core::plan::Oracle<'a> {
        self.product.oracle(inputs)
    }
}
