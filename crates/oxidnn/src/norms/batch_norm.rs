//! Batch normalisation.

use oxidnn_ops::norms::batch_norm::{self as ops, Layer, Pass, Running, Statistics};
use oxidnn_ops::registration::Registered;

use crate::{Activation, Args, DType, Operation, Result, Tensor, TensorDesc, View, ViewMut};

/// A batch-norm layer, from which each pass is an [`Operation`].
///
/// ```text
/// y = activation(scale (x - mean) / sqrt(variance + epsilon) + bias + residual)
/// ```
///
/// `x` is `[batch, channels]` with up to three spatial axes after them, in fp32, fp16 or bf16, with any strides. The
/// scale, the bias and the statistics are packed, and by default they are fp32 vectors with a value for each channel.
/// A run can change the scalars `epsilon` and `momentum` wherever a pass uses them.
///
/// ```
/// use oxidnn::{Activation, Args, BatchNorm, Device, Plan, PlanOptions, Tensor};
///
/// let device = Device::auto()?;
/// let vector = |value: f32| Tensor::from_slice(&device, &[1], &[value]);
/// let x = Tensor::from_slice(&device, &[2, 1], &[1.0f32, 5.0])?;
/// let (scale, bias) = (vector(3.0)?, vector(1.0)?);
///
/// let norm = BatchNorm::new(x.desc())?.epsilon(0.0).activation(Activation::Relu).saved_statistics(false);
/// let plan = Plan::new(&device, &norm.training()?, &PlanOptions::new())?;
/// let mut y = Tensor::zeros(&device, norm.output_desc())?;
/// plan.run(Args::new().input("x", &x).input("scale", &scale).input("bias", &bias).output("y", &mut y))?;
/// assert_eq!(y.to_vec::<f32>()?, [0.0, 4.0]);
/// # Ok::<(), oxidnn::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct BatchNorm {
    pub(crate) layer: Layer,
    activation: Activation,
    epsilon: f64,
    momentum: f64,
    saves: bool,
    running: RunningStatistics,
    pub(crate) inverse: bool,
}

/// What training does to a layer's running statistics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RunningStatistics {
    /// It takes none.
    #[default]
    Ignore,
    /// It updates the outputs `running_mean` and `running_variance`.
    Update,
    /// It takes those two as inputs, and writes `next_running_mean` and `next_running_variance`.
    WriteNext,
}

impl BatchNorm {
    /// A layer with statistics for each channel, and epsilon 1e-5.
    pub fn new(x: &TensorDesc) -> Result<Self> {
        let layer = Layer::new(x)?;
        let activation = Activation::Identity;
        let running = RunningStatistics::Ignore;
        Ok(Self { layer, activation, epsilon: 1e-5, momentum: 0.1, saves: true, running, inverse: false })
    }

    /// Keeps statistics for each position of each channel, over the batch alone. Every parameter is then
    /// `[1, channels, spatial...]`, packed in the layout of `x`.
    pub fn per_activation(mut self, per_activation: bool) -> Self {
        self.layer.per_activation = per_activation;
        self
    }

    /// Is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The batch's weight in the running statistics: `running = (1 - momentum) running + momentum batch`, with the
    /// unbiased variance. The default is 0.1.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// What training does to the running statistics.
    pub fn running_statistics(self, running: RunningStatistics) -> Self {
        Self { running, ..self }
    }

    /// Whether training writes `saved_mean` and `saved_inv_std` and the backward pass reads them, as they do by default.
    /// Otherwise the backward pass measures `x` again.
    pub fn saved_statistics(self, saves: bool) -> Self {
        Self { saves, ..self }
    }

    /// Makes inference take `running_inv_std`, which is `1 / sqrt(variance + epsilon)`, in place of `running_variance`.
    pub fn inverse_deviation(self, inverse: bool) -> Self {
        Self { inverse, ..self }
    }

    /// The type of the scale, the bias and their gradients, and that of the statistics. Each is fp32 or that of `x`.
    pub fn parameter_types(mut self, scale: DType, statistics: DType) -> Self {
        self.layer.scale_type = scale;
        self.layer.statistics_type = statistics;
        self
    }

    /// Adds a tensor with the shape and the type of `x`, before the activation.
    pub fn residual(mut self, residual: &TensorDesc) -> Self {
        self.layer.residual = Some(*residual);
        self
    }

    /// Ends with an activation.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.layer.activation = activation.mode();
        Self { activation, ..self }
    }

    /// What `y` and `dy` are. By default they are packed, with the layout and the type of `x`.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.layer.y
    }

    /// Gives `y` and `dy` other strides, or the type fp32, which `dx` then has too.
    pub fn output(mut self, y: &TensorDesc) -> Result<Self> {
        (self.layer.y, self.layer.dx) = (*y, self.layer.dx.with_dtype(y.dtype())?);
        Ok(self)
    }

    /// Gives `dx` and `dresidual` other strides. By default they are packed, with the layout of `x`.
    pub fn input_gradient(mut self, dx: &TensorDesc) -> Self {
        self.layer.dx = *dx;
        self
    }

    /// Normalises with the batch's own statistics.
    ///
    /// Inputs: `x`, `scale`, `bias`, and `residual` if declared. Outputs: `y`, and the saved and running statistics.
    pub fn training(&self) -> Result<Operation> {
        self.pass(self.training_pass())
    }

    /// Likewise, but it takes the batch's mean and biased variance as the fp32 inputs `batch_mean` and `batch_variance`, and so
    /// reads `x` only once. The layer that writes `x` gives those by [`PostOp::Mean`](crate::PostOp::Mean) and
    /// [`PostOp::Variance`](crate::PostOp::Variance).
    pub fn training_with_statistics(&self) -> Result<Operation> {
        self.operation(ops::BatchNorm::new(self.layer, self.training_pass())?.with_batch_statistics()?)
    }

    pub(crate) fn training_pass(&self) -> Pass {
        let running = match self.running {
            RunningStatistics::Ignore => None,
            RunningStatistics::Update => Some(Running::InPlace),
            RunningStatistics::WriteNext => Some(Running::Apart),
        };
        Pass::Training { saves: self.saves, running }
    }

    /// Normalises with the running statistics.
    ///
    /// Inputs: `x`, `scale`, `bias`, `running_mean`, `running_variance`, and `residual` if declared. Output: `y`.
    pub fn inference(&self) -> Result<Operation> {
        self.pass(Pass::Inference { inverse: self.inverse })
    }

    /// The gradients of [`training`](Self::training).
    ///
    /// Inputs: `dy`, `x`, `scale` and the saved statistics; with an activation, whose argument is worked out again, also
    /// `bias` and `residual`. Outputs: `dx`, `dscale`, `dbias`, and `dresidual` if there is a residual.
    pub fn backward(&self) -> Result<Operation> {
        self.pass(self.backward_pass())
    }

    pub(crate) fn backward_pass(&self) -> Pass {
        Pass::Backward(if self.saves { Statistics::Saved } else { Statistics::Batch })
    }

    /// The gradients of [`inference`](Self::inference): as [`backward`](Self::backward), with the running statistics
    /// in place of the saved ones.
    pub fn inference_backward(&self) -> Result<Operation> {
        self.pass(Pass::Backward(if self.inverse { Statistics::RunningInverse } else { Statistics::Running }))
    }

    fn pass(&self, pass: Pass) -> Result<Operation> {
        self.operation(ops::BatchNorm::new(self.layer, pass)?)
    }

    fn operation(&self, problem: ops::BatchNorm) -> Result<Operation> {
        let mut operation = Operation::new(problem);
        for (name, value) in [("epsilon", self.epsilon), ("momentum", self.momentum)] {
            if operation.scalars.get(name).is_some() {
                operation.scalars.set(name, value)?;
            }
        }
        ops::BatchNorm::check_scalars(&operation.scalars)?;
        self.activation.set_defaults(&mut operation.scalars).map(|()| operation)
    }

    /// The layer that a one-call function's arguments describe.
    fn fitting(x: &View, scale: &View, statistics: DType) -> Result<Self> {
        let per_activation = scale.desc().rank() > 1;
        Ok(Self::new(x.desc())?.per_activation(per_activation).parameter_types(scale.desc().dtype(), statistics))
    }
}

/// Batch norm in training. Returns `y`, and the mean and the inverse deviation that [`batch_norm_backward`] takes.
///
/// `running` is the running mean and variance to update, and the momentum. [`BatchNorm`] describes the shapes.
pub fn batch_norm_training<'a>(
    x: impl Into<View<'a>>,
    scale: impl Into<View<'a>>,
    bias: impl Into<View<'a>>,
    running: Option<(ViewMut<'a>, ViewMut<'a>, f64)>,
    epsilon: f64,
) -> Result<(Tensor, Tensor, Tensor)> {
    let x = x.into();
    let scale = scale.into();
    let statistics = running.as_ref().map_or(DType::F32, |(mean, ..)| mean.0.desc.dtype());
    let mut layer = BatchNorm::fitting(&x, &scale, statistics)?.epsilon(epsilon);
    let mut args = Args::new().input("x", x).input("scale", scale).input("bias", bias);
    if let Some((mean, variance, momentum)) = running {
        layer = layer.running_statistics(RunningStatistics::Update).momentum(momentum);
        args = args.output("running_mean", mean).output("running_variance", variance);
    }
    layer.training()?.evaluate(x.device(), args, ["y", "saved_mean", "saved_inv_std"]).map(Into::into)
}

/// Batch norm with a given mean and variance.
pub fn batch_norm_inference<'a>(
    x: impl Into<View<'a>>,
    scale: impl Into<View<'a>>,
    bias: impl Into<View<'a>>,
    mean: impl Into<View<'a>>,
    variance: impl Into<View<'a>>,
    epsilon: f64,
) -> Result<Tensor> {
    let x = x.into();
    let scale = scale.into();
    let mean = mean.into();
    let operation = BatchNorm::fitting(&x, &scale, mean.desc().dtype())?.epsilon(epsilon).inference()?;
    let args = Args::new().input("x", x).input("scale", scale).input("bias", bias);
    let args = args.input("running_mean", mean).input("running_variance", variance);
    operation.evaluate(x.device(), args, ["y"]).map(|[y]| y)
}

/// The gradients of [`batch_norm_training`]'s input, scale and bias, given the statistics that it returned.
///
/// ```
/// use oxidnn::{Device, Tensor};
///
/// let device = Device::auto()?;
/// let vector = |value: f32| Tensor::from_slice(&device, &[1], &[value]);
/// let (scale, bias, mut mean, mut variance) = (vector(3.0)?, vector(1.0)?, vector(1.0)?, vector(2.0)?);
/// let x = Tensor::from_slice(&device, &[2, 1], &[1.0f32, 5.0])?;
///
/// let running = Some(((&mut mean).into(), (&mut variance).into(), 0.5));
/// let (y, saved_mean, saved_inv_std) = oxidnn::batch_norm_training(&x, &scale, &bias, running, 0.0)?;
/// assert_eq!(y.to_vec::<f32>()?, [-2.0, 4.0]);
/// assert_eq!([mean.to_vec::<f32>()?, variance.to_vec()?], [[2.0], [5.0]]);
///
/// let (_dx, dscale, dbias) = oxidnn::batch_norm_backward(&y, &x, &scale, &saved_mean, &saved_inv_std)?;
/// assert_eq!([dscale.to_vec::<f32>()?, dbias.to_vec()?], [[6.0], [2.0]]);
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn batch_norm_backward<'a>(
    dy: impl Into<View<'a>>,
    x: impl Into<View<'a>>,
    scale: impl Into<View<'a>>,
    saved_mean: impl Into<View<'a>>,
    saved_inv_std: impl Into<View<'a>>,
) -> Result<(Tensor, Tensor, Tensor)> {
    let dy = dy.into();
    let x = x.into();
    let scale = scale.into();
    let mean = saved_mean.into();
    let operation = BatchNorm::fitting(&x, &scale, mean.desc().dtype())?.output(dy.desc())?.backward()?;
    let args = Args::new().input("dy", dy).input("x", x).input("scale", scale);
    let args = args.input("saved_mean", mean).input("saved_inv_std", saved_inv_std);
    operation.evaluate(x.device(), args, ["dx", "dscale", "dbias"]).map(Into::into)
}
