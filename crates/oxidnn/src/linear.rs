//! Linear layers.

use oxidnn_core::require;
use oxidnn_core::tensor::Dims;
use oxidnn_matmul::bias_gradient::BiasGradient;
use oxidnn_matmul::conv::Pass;
use oxidnn_matmul::linear as ops;
use oxidnn_matmul::post_ops::PostOps;

use crate::layer::one_call;
use crate::post_op::List;
use crate::{Args, Epilogue, Operation, PostOp, Result, Tensor, TensorDesc, View};

/// A linear layer, from which each pass is an [`Operation`].
///
/// `x` is `[..., inputs]` and `w` is `[outputs, inputs]`, each with any strides. A pass's two inputs share a type, fp32,
/// fp16 or bf16, and it writes that type or fp32. int8 goes forward only. e4m3 and e5m2, in any pairing, go forward or
/// into a data gradient.
///
/// ```
/// use oxidnn::{Activation, Args, Device, Linear, Plan, PlanOptions, PostOp, Tensor};
///
/// let device = Device::auto()?;
/// let x = Tensor::from_slice(&device, &[1, 2], &[1.0f32, 2.0])?;
/// let w = Tensor::from_slice(&device, &[2, 2], &[1.0f32, 1.0, 1.0, -1.0])?;
/// let layer = Linear::new(x.desc(), w.desc())?;
/// let mut y = Tensor::zeros(&device, layer.output_desc())?;
/// let mut saved = Tensor::zeros(&device, layer.output_desc())?;
///
/// let layer = layer.then(PostOp::Save(*saved.desc()))?.then(PostOp::Activation(Activation::Relu))?;
/// let plan = Plan::new(&device, &layer.forward()?, &PlanOptions::new())?;
/// plan.run(Args::new().input("x", &x).input("w", &w).output("y", &mut y).output("saved", &mut saved))?;
/// assert_eq!((y.to_vec::<f32>()?, saved.to_vec::<f32>()?), (vec![3.0, 0.0], vec![3.0, -1.0]));
/// # Ok::<(), oxidnn::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Linear {
    x: TensorDesc,
    w: TensorDesc,
    y: TensorDesc,
    has_default_output: bool,
    post_ops: List,
    allow_tf32: bool,
    constant_weights: bool,
}

impl Linear {
    /// Checks the shapes. For a gradient, `x` or `w` describes the gradient to be written.
    pub fn new(x: &TensorDesc, w: &TensorDesc) -> Result<Self> {
        let y = ops::Linear::default_output(x, w, &PostOps::NONE)?;
        let post_ops = List::default();
        Ok(Self { x: *x, w: *w, y, has_default_output: true, post_ops, allow_tf32: false, constant_weights: false })
    }

    /// What `y` and `dy` are. By default they are packed and row-major, with the type of `x`. fp8 gives bf16, and int8
    /// gives int32, or fp32 after a post-op.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.y
    }

    /// Gives `y` and `dy` other strides, or another type. A gate must have been appended first.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        require(y.shape() == self.y.shape(), "the shape of y", Dims(self.y.shape()), Dims(y.shape()))?;
        Ok(Self { y: *y, has_default_output: false, ..self })
    }

    /// Appends a post-op to the forward pass.
    pub fn then(mut self, post_op: PostOp) -> Result<Self> {
        self.post_ops.0.push(post_op);
        let y = ops::Linear::default_output(&self.x, &self.w, &self.post_ops.checked()?)?;
        Ok(if self.has_default_output { Self { y, ..self } } else { self })
    }

    /// Permits rounding fp32 inputs to TF32 where that is faster. Off by default.
    pub fn allow_tf32(self, allow_tf32: bool) -> Self {
        Self { allow_tf32, ..self }
    }

    /// Declares that `w` does not change between runs, which then take it from [`Plan::pack`](crate::Plan::pack).
    pub fn constant_weights(self, constant_weights: bool) -> Self {
        Self { constant_weights, ..self }
    }

    /// `y = post_ops(alpha x w')`. Inputs: `x`, `w`. Output: `y`. Scalars: `alpha` (1) and `beta` (0, and then `y` is
    /// not read). Each post-op names its own.
    pub fn forward(&self) -> Result<Operation> {
        self.pass(Pass::Forward, &self.post_ops)
    }

    /// `dx = alpha dy w + beta dx`. Inputs: `dy`, `w`. Output: `dx`.
    pub fn backward_data(&self) -> Result<Operation> {
        self.backward_data_then(&[])
    }

    /// The same with post-ops on `dx`, such as the gradient of the activation that made `x`.
    pub fn backward_data_then(&self, post_ops: &[PostOp]) -> Result<Operation> {
        self.post_ops.check_linear()?;
        self.pass(Pass::BackwardData, &List(post_ops.to_vec()))
    }

    /// `dw = alpha dy' x + beta dw`, summed over all leading axes. Inputs: `x`, `dy`. Output: `dw`.
    pub fn backward_weights(&self) -> Result<Operation> {
        self.post_ops.check_linear()?;
        self.pass(Pass::BackwardWeights, &List::default())
    }

    /// `db = alpha gradient + beta db`, for a bias with a value for each output. Input: `dy`. Output: `db`, which is like
    /// the declared bias, or else a vector of the type of `dy`.
    pub fn backward_bias(&self) -> Result<Operation> {
        self.post_ops.check_linear()?;
        let db = self.post_ops.bias().map_or_else(|| TensorDesc::new(self.y.dtype(), &self.w.shape()[..1]), Ok)?;
        BiasGradient::of_linear(&self.y, &db).map(Operation::new)
    }

    fn pass(&self, pass: Pass, post_ops: &List) -> Result<Operation> {
        let is_packed = self.constant_weights && pass != Pass::BackwardWeights;
        let problem =
            ops::Linear::new(pass, [self.x, self.w, self.y], post_ops.checked()?, self.allow_tf32, is_packed)?;
        post_ops.set_defaults(Operation::new(problem))
    }
}

/// Multiplies `x` by the transpose of `w`, and applies an epilogue in the same kernel.
pub fn linear_fused<'a>(x: impl Into<View<'a>>, w: impl Into<View<'a>>, epilogue: Epilogue<'a>) -> Result<Tensor> {
    let x = x.into();
    let w = w.into();
    let layer = epilogue.list().0.into_iter().try_fold(Linear::new(x.desc(), w.desc())?, Linear::then)?;
    layer.forward()?.evaluate(x.device(), epilogue.bind(Args::new().input("x", x).input("w", w)), ["y"]).map(|[y]| y)
}

one_call! {
    /// Multiplies `x` by the transpose of `w`. [`Linear`] describes the shapes and the types.
    pub fn linear(x, w) -> y {
        Linear::new(x.desc(), w.desc())?.forward()
    }

    /// The gradient of a linear layer's input.
    pub fn linear_backward_data(dy, w) -> dx {
        let shape = [&dy.desc().shape()[..dy.desc().rank().saturating_sub(1)], w.desc().shape().get(1..).unwrap_or_default()];
        Linear::new(&TensorDesc::new(dy.desc().dtype(), &shape.concat())?, w.desc())?.output(dy.desc())?.backward_data()
    }

    /// The gradient of a linear layer's weights.
    pub fn linear_backward_weights(dy, x) -> dw {
        let shape = [dy, x].map(|view| view.desc().shape().last().copied().unwrap_or(0));
        Linear::new(x.desc(), &TensorDesc::new(dy.desc().dtype(), &shape)?)?.output(dy.desc())?.backward_weights()
    }

    /// The gradient of a linear layer's bias: `dy` summed over every axis but the last.
    pub fn linear_backward_bias(dy) -> db {
        let db = TensorDesc::new(dy.desc().dtype(), &dy.desc().shape()[dy.desc().rank().saturating_sub(1)..])?;
        BiasGradient::of_linear(dy.desc(), &db).map(Operation::new)
    }
}
