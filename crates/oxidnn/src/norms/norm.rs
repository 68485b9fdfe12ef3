//! Layer, RMS and group normalisation.

use oxidnn_ops::norms::layer_norm::{Kind, NormLayer, NormProblem, Pass};
use oxidnn_ops::post_ops::{MOST_INPUTS_AFTER_NORM, PostOps};
use oxidnn_ops::registration::Registered;

use crate::post_op::List;
use crate::tensor::packed_like;
use crate::{Activation, Args, Operation, PostOp, Result, Tensor, TensorDesc, View};

/// `y = activation((x + residual - mean) rstd weight + bias)`, where `rstd = 1 / sqrt(variance + epsilon)` and the
/// variance is the biased one.
///
/// Each tensor is fp32, fp16 or bf16, with any strides. The statistics are fp32.
///
/// ```
/// use oxidnn::{Args, Device, Norm, Plan, PlanOptions, Tensor};
///
/// let device = Device::auto()?;
/// let x = Tensor::from_slice(&device, &[2, 2], &[1.0f32, 3.0, 10.0, 2.0])?;
/// let weight = Tensor::from_slice(&device, &[2], &[1.0f32, 10.0])?;
/// let norm = Norm::layer(x.desc(), 1)?.weight(weight.desc()).epsilon(0.0);
/// let plan = Plan::new(&device, &norm.training()?, &PlanOptions::new())?;
///
/// let mut y = Tensor::zeros(&device, norm.output_desc())?;
/// let mut mean = Tensor::zeros(&device, norm.statistics_desc())?;
/// let mut rstd = Tensor::zeros(&device, norm.statistics_desc())?;
/// let args = Args::new().input("x", &x).input("weight", &weight);
/// plan.run(args.output("y", &mut y).output("mean", &mut mean).output("rstd", &mut rstd))?;
/// assert_eq!(mean.to_vec::<f32>()?, [2.0, 6.0]);
/// assert_eq!(y.to_vec::<f32>()?, [-1.0, 10.0, 1.0, -10.0]);
/// # Ok::<(), oxidnn::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Norm {
    pub(crate) layer: NormLayer,
    y: TensorDesc,
    dx: TensorDesc,
    statistics: TensorDesc,
    activation: Activation,
    epsilon: f64,
    /// There is room for those with an input, an activation and a save.
    post_ops: [Option<PostOp>; MOST_INPUTS_AFTER_NORM + 2],
}

impl Norm {
    /// Layer norm over `first_axis` and all later axes. The weight and the bias have the shape of those axes.
    pub fn layer(x: &TensorDesc, first_axis: usize) -> Result<Self> {
        Self::new(Kind::Layer(first_axis), x)
    }

    /// RMS norm, which is layer norm with the mean taken to be zero.
    pub fn rms(x: &TensorDesc, first_axis: usize) -> Result<Self> {
        Self::new(Kind::Rms(first_axis), x)
    }

    /// Group norm of `[batch, channels, ...]`, with a weight and a bias for each channel. A group for each channel
    /// makes it instance norm.
    pub fn group(x: &TensorDesc, groups: usize) -> Result<Self> {
        Self::new(Kind::Group(groups), x)
    }

    fn new(kind: Kind, x: &TensorDesc) -> Result<Self> {
        let layer = NormLayer::new(kind, x)?;
        let y = packed_like(x)?;
        let statistics = layer.statistics()?;
        Ok(Self { layer, y, dx: y, statistics, activation: Activation::Identity, epsilon: 1e-5, post_ops: [None; _] })
    }

    /// Declares the input `weight`.
    pub fn weight(mut self, weight: &TensorDesc) -> Self {
        self.layer.weight = Some(*weight);
        self
    }

    /// Declares the input `bias`.
    pub fn bias(mut self, bias: &TensorDesc) -> Self {
        self.layer.bias = Some(*bias);
        self
    }

    /// Declares the input `residual`, which has the shape of `x`.
    pub fn residual(mut self, residual: &TensorDesc) -> Self {
        self.layer.residual = Some(*residual);
        self
    }

    /// Ends with an activation.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.layer.activation = activation.mode();
        Self { activation, ..self }
    }

    /// Appends a post-op to the forward pass, in the same kernel and after all that the methods above declare.
    ///
    /// A norm takes three scales, biases or residuals in all, one activation and a [`PostOp::Save`]. Since it has a bias
    /// and a residual of its own, theirs are called `bias.2`, `bias.3` and `residual.2`. A vector has a value for each
    /// channel of a group norm, and else for each index of the last axis.
    pub fn then(mut self, post_op: PostOp) -> Result<Self> {
        let mut list = self.post_ops();
        list.0.push(post_op);
        list.0.retain(|op| *op != PostOp::Activation(Activation::Identity));
        list.after(PostOps::AFTER_NORM)?;
        self.post_ops = std::array::from_fn(|index| list.0.get(index).copied());
        self.forward().map(|_| self)
    }

    pub(crate) fn post_ops(&self) -> List {
        List(self.post_ops.into_iter().flatten().collect())
    }

    /// Sets the default of the scalar `epsilon`, which is otherwise 1e-5.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Gives `y` and `dy` other strides or another type. By default they are packed, and otherwise like `x`.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        let changed = Self { y: *y, ..self };
        changed.forward().map(|_| changed)
    }

    /// The description of `y` and `dy`.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.y
    }

    /// Gives `dx` other strides. By default it is packed, with the layout of `x`.
    pub fn input_gradient(self, dx: &TensorDesc) -> Self {
        Self { dx: *dx, ..self }
    }

    /// The description of `mean` and `rstd`: the axes before the normalised ones, or `[batch, groups]`.
    pub fn statistics_desc(&self) -> &TensorDesc {
        &self.statistics
    }

    /// Inputs: `x`, and `residual`, `weight` and `bias` if declared. Output: `y`. Scalar: `epsilon`.
    pub fn forward(&self) -> Result<Operation> {
        self.operation(Pass::Forward { y: self.y, saves_statistics: false })
    }

    /// As [`forward`](Self::forward), and also writes `rstd` and, unless it is an RMS norm, `mean`.
    pub fn training(&self) -> Result<Operation> {
        self.operation(Pass::Forward { y: self.y, saves_statistics: true })
    }

    /// Inputs: `dy`, `x`, the saved statistics, `residual` and `weight` if declared, and a declared `bias` if there is
    /// an activation. Outputs: `dx`, which is the residual's gradient too, and a packed `dweight` and `dbias` for
    /// those that are declared. Of the post-ops, only biases, residuals and a save may have been appended.
    pub fn backward(&self) -> Result<Operation> {
        self.post_ops().check_linear()?;
        Self { post_ops: [None; _], ..*self }.operation(Pass::Backward { dy: self.y, dx: self.dx })
    }

    fn operation(&self, pass: Pass) -> Result<Operation> {
        let post_ops = self.post_ops();
        let problem = NormProblem::with_post_ops(self.layer, pass, post_ops.after(PostOps::AFTER_NORM)?)?;
        let mut operation = post_ops.set_defaults(Operation::new(problem))?;
        if let Pass::Forward { .. } = pass {
            operation.scalars.set("eps", self.epsilon)?;
        }
        NormProblem::check_scalars(&operation.scalars)?;
        self.activation.set_defaults(&mut operation.scalars).map(|()| operation)
    }
}

fn evaluate(kind: Kind, x: View, weight: Option<View>, bias: Option<View>, epsilon: f64) -> Result<Tensor> {
    let mut norm = Norm::new(kind, x.desc())?.epsilon(epsilon);
    [norm.layer.weight, norm.layer.bias] = [weight, bias].map(|view| view.map(|view| *view.desc()));
    let args = Args::new().input("x", x).optional("weight", weight).optional("bias", bias);
    norm.forward()?.evaluate(x.device(), args, ["y"]).map(|[y]| y)
}

/// The first of the trailing axes of `x` that `weight` covers.
fn first_axis(x: &View, weight: &View) -> usize {
    x.desc().rank().saturating_sub(weight.desc().rank())
}

/// [Layer norm](Norm::layer) over as many trailing axes as `weight` has.
pub fn layer_norm<'a>(
    x: impl Into<View<'a>>,
    weight: impl Into<View<'a>>,
    bias: impl Into<View<'a>>,
    epsilon: f64,
) -> Result<Tensor> {
    let x = x.into();
    let weight = weight.into();
    evaluate(Kind::Layer(first_axis(&x, &weight)), x, Some(weight), Some(bias.into()), epsilon)
}

/// [RMS norm](Norm::rms) over as many trailing axes as `weight` has.
pub fn rms_norm<'a>(x: impl Into<View<'a>>, weight: impl Into<View<'a>>, epsilon: f64) -> Result<Tensor> {
    let x = x.into();
    let weight = weight.into();
    evaluate(Kind::Rms(first_axis(&x, &weight)), x, Some(weight), None, epsilon)
}

/// [Group norm](Norm::group).
pub fn group_norm<'a>(
    x: impl Into<View<'a>>,
    weight: impl Into<View<'a>>,
    bias: impl Into<View<'a>>,
    groups: usize,
    epsilon: f64,
) -> Result<Tensor> {
    evaluate(Kind::Group(groups), x.into(), Some(weight.into()), Some(bias.into()), epsilon)
}
