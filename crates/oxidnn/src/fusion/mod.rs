//! Chains of ops that run as few kernels.

mod lower;
mod plan;
mod stage;

use oxidnn_core::plan::Scalars;
use oxidnn_core::{invalid, require};
use oxidnn_matmul::conv::Layer;
use oxidnn_matmul::fusion::Stage as Fused;
use oxidnn_matmul::linear::Linear;
use oxidnn_matmul::post_ops::PostOps;
use oxidnn_ops::norms::batch_norm::Pass;

pub use self::plan::FusionPlan;
use self::stage::Stage;
use crate::{Activation, BatchNorm, ConvOptions, DType, Norm, PostOp, Result, TensorDesc};

/// A chain of ops, each of which takes the result of the last. A [`FusionPlan`] runs it.
///
/// These become one stage, with any of the ops after the first left out:
///
/// - a convolution, a linear layer or a [`Norm`], and as many [`PostOp`]s as its list holds;
/// - convolution, bias, batch norm in inference, residual, activation, which run in the convolution's kernel;
/// - batch norm in training or in inference, residual, activation;
/// - the gradient of such a batch norm.
///
/// Any other chain runs as a sequence of stages, whose results have the type and the layout of their inputs.
///
/// The chain reads `x` and writes `y`. Each method names its own arguments. Where a name would occur again, it becomes
/// `NAME.2`, then `NAME.3`, and so on.
///
/// ```
/// use oxidnn::{Activation, Args, ConvOptions, Device, Fusion, FusionPlan, PlanOptions, Tensor};
///
/// let device = Device::auto()?;
/// let x = Tensor::from_slice(&device, &[1, 1, 4], &[1.0f32, 2.0, 3.0, 4.0])?;
/// let w = Tensor::from_slice(&device, &[1, 1, 2], &[1.0f32, 10.0])?;
/// let bias = Tensor::from_slice(&device, &[1], &[-30.0f32])?;
///
/// let chain = Fusion::new(x.desc()).conv(w.desc(), &ConvOptions::new())?.bias(bias.desc())?.activation(Activation::Relu)?;
/// let constants = Args::new().input("w", &w).input("bias", &bias);
/// let plan = FusionPlan::with_constants(&device, &chain, constants, &PlanOptions::new())?;
/// assert!(plan.is_fused());
///
/// let y = plan.evaluate(Args::new().input("x", &x))?;
/// assert_eq!(y.to_vec::<f32>()?, [0.0, 2.0, 13.0]);
/// # Ok::<(), oxidnn::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Fusion {
    x: TensorDesc,
    stages: Vec<Stage>,
    /// The axis that indexes a vector such as a bias, which the last product or norm chose.
    channel_axis: usize,
}

impl Fusion {
    /// An empty chain for an input like `x`.
    pub fn new(x: &TensorDesc) -> Self {
        Self { x: *x, stages: Vec::new(), channel_axis: 1 }
    }

    /// What the chain gives so far.
    pub fn output_desc(&self) -> &TensorDesc {
        self.stages.last().map_or(&self.x, Stage::output)
    }

    /// Gives the result so far other strides, or after a product or a norm any type that it can write.
    pub fn output(mut self, y: &TensorDesc) -> Result<Self> {
        let last = self.stages.pop().ok_or_else(empty_chain)?;
        self.push(last.with_output(y)?)
    }

    /// A convolution with the filter `w`, as by [`Conv`](crate::Conv). int8 gives fp32.
    pub fn conv(self, w: &TensorDesc, options: &ConvOptions) -> Result<Self> {
        let mut layer = Layer::new(self.output_desc(), w, options)?;
        if !layer.y().dtype().is_float() {
            layer = layer.with_output(&layer.y().with_dtype(DType::F32)?)?;
        }
        self.start(Fused::Conv(layer, PostOps::NONE), Scalars::default())
    }

    /// A linear layer with the weights `w`, as by [`Linear`](crate::Linear). int8 gives fp32.
    pub fn linear(self, w: &TensorDesc) -> Result<Self> {
        let x = *self.output_desc();
        let y = Linear::default_output(&x, w, &PostOps::NONE)?;
        let y = if y.dtype().is_float() { y } else { y.with_dtype(DType::F32)? };
        self.start(Fused::Linear([x, *w, y], PostOps::NONE), Scalars::default())
    }

    /// Appends a post-op, with its tensor under its usual name. A residual has no `residual_scale` here.
    ///
    /// It joins the last stage if that can take it. If not, a scale, a bias, a residual, an activation or its gradient
    /// becomes a stage of its own, and any other is an error that says why.
    pub fn then(self, post_op: PostOp) -> Result<Self> {
        let (op, tensor) = post_op.parts()?;
        let mut defaults = Scalars::default();
        if let Some(activation) = post_op.activation() {
            defaults = activation.mode().declare(defaults);
            activation.set_defaults(&mut defaults)?;
        }
        self.join(defaults, |last| last.then(op, tensor)).or_else(|refusal| {
            let alone = Stage::alone(post_op, *self.output_desc(), self.channel_axis)?.ok_or(refusal)?;
            self.push(alone)
        })
    }

    /// Adds `bias`: a vector with a value for each channel, or a tensor of the result's rank that broadcasts to it.
    pub fn bias(self, bias: &TensorDesc) -> Result<Self> {
        self.then(PostOp::Bias(*bias))
    }

    /// Adds `residual`, which is shaped like a [`bias`](Self::bias), and usually has the result's whole shape.
    pub fn residual(self, residual: &TensorDesc) -> Result<Self> {
        self.then(PostOp::Residual(*residual))
    }

    /// An activation. Runs can change its parameters through `activation_alpha` and the like.
    pub fn activation(self, activation: Activation) -> Result<Self> {
        self.then(PostOp::Activation(activation))
    }

    /// Multiplies by an activation's slope at `activation_x`, which was its input going forward.
    pub fn activation_backward(self, activation: Activation, x: &TensorDesc) -> Result<Self> {
        self.then(PostOp::ActivationGradient(activation, *x))
    }

    /// [`BatchNorm::inference`], of the layer that `settings` makes of the default one. Its `scale` and `bias` are called
    /// `norm_scale` and `norm_bias` here.
    pub fn batch_norm_inference(self, settings: impl FnOnce(BatchNorm) -> BatchNorm) -> Result<Self> {
        let norm = self.batch_norm(settings)?;
        let defaults = norm.inference()?.scalars;
        self.join(defaults, |last| last.then_batch_norm(&norm.layer, norm.inverse))
            .or_else(|_| self.start(Fused::BatchNorm(norm.layer, Pass::Inference { inverse: norm.inverse }), defaults))
    }

    /// [`BatchNorm::training`], likewise.
    pub fn batch_norm_training(self, settings: impl FnOnce(BatchNorm) -> BatchNorm) -> Result<Self> {
        let norm = self.batch_norm(settings)?;
        self.start(Fused::BatchNorm(norm.layer, norm.training_pass()), norm.training()?.scalars)
    }

    /// [`BatchNorm::backward`], with the result so far as its `dy`. An activation and a residual in `settings` are part of
    /// the layer whose gradient is taken. Its `x`, `scale`, `bias`, `dscale` and `dbias` have `norm_` before their names.
    pub fn batch_norm_backward(self, x: &TensorDesc, settings: impl FnOnce(BatchNorm) -> BatchNorm) -> Result<Self> {
        let norm = settings(BatchNorm::new(x)?).output(self.output_desc())?;
        self.start(Fused::BatchNorm(norm.layer, norm.backward_pass()), norm.backward()?.scalars)
    }

    /// [`Norm::forward`], of the layer that `make` gives for the result so far. Its `weight` and `bias` are called
    /// `norm_scale` and `norm_bias` here.
    pub fn norm(self, make: impl FnOnce(&TensorDesc) -> Result<Norm>) -> Result<Self> {
        let norm = make(self.output_desc())?;
        self.start_norm(&norm, false)
    }

    /// [`Norm::training`], likewise.
    pub fn norm_training(self, make: impl FnOnce(&TensorDesc) -> Result<Norm>) -> Result<Self> {
        let norm = make(self.output_desc())?;
        self.start_norm(&norm, true)
    }

    fn start_norm(self, norm: &Norm, saves_statistics: bool) -> Result<Self> {
        require(norm.layer.x == *self.output_desc(), "the norm's input", self.output_desc(), norm.layer.x)?;
        let post_ops = norm.post_ops().after(PostOps::AFTER_NORM)?;
        let stage = Fused::Norm { layer: norm.layer, y: *norm.output_desc(), saves_statistics, post_ops };
        self.start(stage, norm.forward()?.scalars)
    }

    fn batch_norm(&self, settings: impl FnOnce(BatchNorm) -> BatchNorm) -> Result<BatchNorm> {
        let norm = settings(BatchNorm::new(self.output_desc())?);
        require(norm.layer.x == *self.output_desc(), "the batch norm's input", self.output_desc(), norm.layer.x)?;
        Ok(norm)
    }

    /// The chain with its last stage extended, or why that cannot be.
    fn join(&self, defaults: Scalars, extend: impl FnOnce(Fused) -> Result<Fused>) -> Result<Self> {
        let mut chain = self.clone();
        let Some(Stage::Fused(last, earlier)) = chain.stages.last_mut() else {
            return Err(invalid(
                "what this post-op follows",
                "a product or a norm that takes it",
                "a stage without one",
            ));
        };
        *last = extend(last.clone())?;
        earlier.push(defaults);
        Ok(chain)
    }

    fn start(self, stage: Fused, defaults: Scalars) -> Result<Self> {
        Self { channel_axis: stage.channel_axis(), ..self }.push(Stage::Fused(stage, vec![defaults]))
    }

    /// Reports a bad op when it is appended, and not when the chain is planned.
    fn push(mut self, stage: Stage) -> Result<Self> {
        stage.lower(false)?;
        self.stages.push(stage);
        Ok(self)
    }
}

fn empty_chain() -> crate::Error {
    invalid("the chain", "at least one op long (append one first)", "0 ops")
}
