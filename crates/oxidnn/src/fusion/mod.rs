//! Chains of ops that run as few kernels.

mod lower;
mod plan;
mod stage;

use oxidnn_core::{invalid, require};
use oxidnn_matmul::conv::Layer;

pub use self::plan::FusionPlan;
use self::stage::{ConvStage, NormPass, Stage};
use crate::tensor::packed_like;
use crate::{Activation, BatchNorm, ConvOptions, DType, Result, TensorDesc};

/// A chain of ops, each of which takes the result of the last. A [`FusionPlan`] runs it.
///
/// These become one stage, with any of the ops after the first left out:
///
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
}

impl Fusion {
    /// An empty chain for an input like `x`.
    pub fn new(x: &TensorDesc) -> Self {
        Self { x: *x, stages: Vec::new() }
    }

    /// What the chain gives so far.
    pub fn output_desc(&self) -> &TensorDesc {
        self.stages.last().map_or(&self.x, Stage::output)
    }

    /// Gives the result so far other strides, or after a convolution or a batch norm the type fp32.
    pub fn output(mut self, y: &TensorDesc) -> Result<Self> {
        let last = self.stages.pop().ok_or_else(empty_chain)?;
        self.then(last.with_output(y)?)
    }

    /// A convolution with the filter `w`, as by [`Conv`](crate::Conv). int8 gives fp32.
    pub fn conv(self, w: &TensorDesc, options: &ConvOptions) -> Result<Self> {
        let mut layer = Layer::new(self.output_desc(), w, options)?;
        if !layer.y().dtype().is_float() {
            layer = layer.with_output(&layer.y().with_dtype(DType::F32)?)?;
        }
        self.then(Stage::Conv(ConvStage {
            layer,
            bias: None,
            norm: None,
            residual: None,
            activation: Activation::Identity,
        }))
    }

    /// Adds `bias`: a vector with a value for each channel, or a tensor of the result's rank that broadcasts to it.
    pub fn bias(mut self, bias: &TensorDesc) -> Result<Self> {
        match self.stages.last_mut() {
            Some(Stage::Conv(conv @ ConvStage { bias: None, norm: None, activation: Activation::Identity, .. })) => {
                conv.bias = Some(*bias);
                self.checked()
            }
            _ => self.add("bias", bias),
        }
    }

    /// Adds `residual`, which is shaped like a [`bias`](Self::bias), and usually has the result's whole shape.
    pub fn residual(mut self, residual: &TensorDesc) -> Result<Self> {
        match self.stages.last_mut() {
            Some(Stage::Conv(conv @ ConvStage { residual: None, activation: Activation::Identity, .. })) => {
                conv.residual = Some(*residual);
            }
            Some(Stage::Norm(norm, NormPass::Training | NormPass::Inference)) if norm.takes_residual(residual) => {
                norm.layer.residual = Some(*residual);
            }
            _ => return self.add("residual", residual),
        }
        self.checked()
    }

    /// An activation. Runs can change its parameters through `activation_alpha` and the like.
    pub fn activation(mut self, activation: Activation) -> Result<Self> {
        match self.stages.last_mut() {
            Some(Stage::Conv(conv @ ConvStage { activation: Activation::Identity, .. })) => {
                conv.activation = activation
            }
            Some(Stage::Norm(norm, NormPass::Training | NormPass::Inference))
                if norm.activation == Activation::Identity =>
            {
                *norm = norm.clone().activation(activation);
            }
            _ => return self.activate(activation, None),
        }
        self.checked()
    }

    /// Multiplies by an activation's slope at `activation_x`, which was its input going forward.
    pub fn activation_backward(self, activation: Activation, x: &TensorDesc) -> Result<Self> {
        self.activate(activation, Some(*x))
    }

    /// [`BatchNorm::inference`], of the layer that `settings` makes of the default one. Its `scale` and `bias` are called
    /// `norm_scale` and `norm_bias` here.
    pub fn batch_norm_inference(mut self, settings: impl FnOnce(BatchNorm) -> BatchNorm) -> Result<Self> {
        let norm = self.norm(settings)?;
        match self.stages.last_mut() {
            Some(Stage::Conv(conv)) if conv.takes_norm() => {
                conv.residual = norm.layer.residual;
                conv.activation = norm.activation;
                conv.layer = conv.layer.with_output(norm.output_desc())?;
                conv.norm = Some(norm);
                self.checked()
            }
            _ => self.then(Stage::Norm(norm, NormPass::Inference)),
        }
    }

    /// [`BatchNorm::training`], likewise.
    pub fn batch_norm_training(self, settings: impl FnOnce(BatchNorm) -> BatchNorm) -> Result<Self> {
        let norm = self.norm(settings)?;
        self.then(Stage::Norm(norm, NormPass::Training))
    }

    /// [`BatchNorm::backward`], with the result so far as its `dy`. An activation and a residual in `settings` are part of
    /// the layer whose gradient is taken. Its `x`, `scale`, `bias`, `dscale` and `dbias` have `norm_` before their names.
    pub fn batch_norm_backward(self, x: &TensorDesc, settings: impl FnOnce(BatchNorm) -> BatchNorm) -> Result<Self> {
        let norm = settings(BatchNorm::new(x)?).output(self.output_desc())?;
        self.then(Stage::Norm(norm, NormPass::Backward))
    }

    fn norm(&self, settings: impl FnOnce(BatchNorm) -> BatchNorm) -> Result<BatchNorm> {
        let norm = settings(BatchNorm::new(self.output_desc())?);
        require(norm.layer.x == *self.output_desc(), "the batch norm's input", self.output_desc(), norm.layer.x)?;
        norm.inference().map(|_| norm)
    }

    fn add(self, name: &'static str, term: &TensorDesc) -> Result<Self> {
        let x = *self.output_desc();
        self.then(Stage::Add { name, term: *term, x, y: packed_like(&x)? })
    }

    fn activate(self, activation: Activation, argument: Option<TensorDesc>) -> Result<Self> {
        let x = *self.output_desc();
        self.then(Stage::Activation { activation, argument, x, y: packed_like(&x)? })
    }

    fn then(mut self, stage: Stage) -> Result<Self> {
        self.stages.push(stage);
        self.checked()
    }

    /// Reports a bad op when it is appended, and not when the chain is planned.
    fn checked(self) -> Result<Self> {
        self.stages.last().map(|stage| stage.lower(false)).transpose()?;
        Ok(self)
    }
}

fn empty_chain() -> crate::Error {
    invalid("the chain", "at least one op long (append one first)", "0 ops")
}
