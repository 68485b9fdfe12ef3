//! The margin losses.

use oxidnn_ops::losses::multi_margin::{MultiMargin, Setup};
use oxidnn_ops::losses::soft_margin::SoftMargin;

use crate::tensor::packed_like;
use crate::{Args, LossReduction, Operation, Result, Tensor, TensorDesc, View};

/// The soft margin loss, `log(1 + exp(-target x))`, for an `x` and a `target` of one shape and type.
#[derive(Clone, Debug)]
#[must_use]
pub struct SoftMarginLoss {
    x: TensorDesc,
    target: TensorDesc,
    y: TensorDesc,
    dx: TensorDesc,
    reduction: LossReduction,
}

impl SoftMarginLoss {
    /// Checks the shapes.
    pub fn new(x: &TensorDesc, target: &TensorDesc, reduction: LossReduction) -> Result<Self> {
        let y = TensorDesc::packed(x.dtype(), reduction.shape(x.shape()), x.layout())?;
        SoftMargin::new(x, target, &y, None, reduction)?;
        Ok(Self { x: *x, target: *target, y, dx: packed_like(x)?, reduction })
    }

    /// What `y` and `dy` are. By default they are packed like `x`, or one element if the losses are reduced.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.y
    }

    /// Gives `y` and `dy` other strides. A `dy` may have the shape of `x` whatever the reduction.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        SoftMargin::new(&self.x, &self.target, y, Some(&self.dx), self.reduction).map(|_| Self { y: *y, ..self })
    }

    /// Gives `dx` other strides. By default it is packed, with the layout of `x`.
    pub fn input_gradient(self, dx: &TensorDesc) -> Self {
        Self { dx: *dx, ..self }
    }

    /// Inputs: `x`, `target`. Output: `y`.
    pub fn forward(&self) -> Result<Operation> {
        SoftMargin::new(&self.x, &self.target, &self.y, None, self.reduction).map(Operation::new)
    }

    /// Inputs: `dy`, `x`, `target`. Output: `dx`.
    pub fn backward(&self) -> Result<Operation> {
        SoftMargin::new(&self.x, &self.target, &self.y, Some(&self.dx), self.reduction).map(Operation::new)
    }
}

/// The soft margin loss of `x`. [`SoftMarginLoss`] has the details.
///
/// ```
/// use oxidnn::{Device, LossReduction, Tensor};
///
/// let device = Device::auto()?;
/// let x = Tensor::from_slice(&device, &[2], &[200.0f32, 200.0])?;
/// let target = Tensor::from_slice(&device, &[2], &[1.0f32, -1.0])?;
/// assert_eq!(oxidnn::soft_margin_loss(&x, &target, LossReduction::Mean)?.to_vec::<f32>()?, [100.0]);
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn soft_margin_loss<'a>(
    x: impl Into<View<'a>>,
    target: impl Into<View<'a>>,
    reduction: LossReduction,
) -> Result<Tensor> {
    let x = x.into();
    let target = target.into();
    let operation = SoftMarginLoss::new(x.desc(), target.desc(), reduction)?.forward()?;
    operation.evaluate(x.device(), Args::new().input("x", x).input("target", target), ["y"]).map(|[y]| y)
}

/// The gradient of [`soft_margin_loss`].
pub fn soft_margin_loss_backward<'a>(
    dy: impl Into<View<'a>>,
    x: impl Into<View<'a>>,
    target: impl Into<View<'a>>,
    reduction: LossReduction,
) -> Result<Tensor> {
    let dy = dy.into();
    let x = x.into();
    let target = target.into();
    let loss = SoftMarginLoss::new(x.desc(), target.desc(), reduction)?.output(dy.desc())?;
    let args = Args::new().input("dy", dy).input("x", x).input("target", target);
    loss.backward()?.evaluate(x.device(), args, ["dx"]).map(|[dx]| dx)
}

/// The multi-class margin loss of scores `x`, `[samples, classes]`, and of each sample's class in `target`, int32 or int64.
///
/// A sample of class `t` loses `weight[t] / classes` times the sum over the other classes `c` of
/// `max(0, margin - x[t] + x[c])`, or of its square. A class out of range is a fault in the [status](crate::check_status).
#[derive(Clone, Debug)]
#[must_use]
pub struct MultiMarginLoss(Setup);

impl MultiMarginLoss {
    /// Checks the shapes.
    pub fn new(x: &TensorDesc, target: &TensorDesc, reduction: LossReduction) -> Result<Self> {
        let y = TensorDesc::new(x.dtype(), reduction.shape(target.shape()))?;
        let setup = Setup { x: *x, target: *target, weight: None, y, dx: Some(packed_like(x)?), power: 1, reduction };
        MultiMargin::new(Setup { dx: None, ..setup }).map(|_| Self(setup))
    }

    /// What `y` and `dy` are: a vector with an element for each sample, or one element if the losses are reduced.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.0.y
    }

    /// Gives `y` and `dy` another stride. A `dy` may have an element for each sample whatever the reduction.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        MultiMargin::new(Setup { y: *y, ..self.0 }).map(|_| Self(Setup { y: *y, ..self.0 }))
    }

    /// Gives `dx` other strides. By default it is packed, with the layout of `x`.
    pub fn input_gradient(self, dx: &TensorDesc) -> Self {
        Self(Setup { dx: Some(*dx), ..self.0 })
    }

    /// Weighs each sample by its class, with a vector of the type of `x`.
    pub fn weight(self, weight: &TensorDesc) -> Self {
        Self(Setup { weight: Some(*weight), ..self.0 })
    }

    /// Squares each term.
    pub fn squared(self, squared: bool) -> Self {
        Self(Setup { power: 1 + usize::from(squared), ..self.0 })
    }

    /// Inputs: `x`, `target`, and `weight` if declared. Outputs: `y`, `status`. Scalar: `margin` (1).
    pub fn forward(&self) -> Result<Operation> {
        MultiMargin::new(Setup { dx: None, ..self.0 }).map(Operation::new)
    }

    /// Inputs: `dy`, and those of the forward pass. Outputs: `dx`, `status`. Scalar: `margin` (1).
    pub fn backward(&self) -> Result<Operation> {
        MultiMargin::new(self.0).map(Operation::new)
    }
}

/// The [`MultiMarginLoss`] with a margin of 1, no weights and no squares. It waits for the device, to look for faults.
///
/// ```
/// use oxidnn::{Device, LossReduction, Tensor};
///
/// let device = Device::auto()?;
/// let x = Tensor::from_slice(&device, &[1, 2], &[1.0f32, 3.0])?;
/// let loss = |class: i64| oxidnn::multi_margin_loss(&x, &Tensor::from_slice(&device, &[1], &[class])?, LossReduction::Sum);
/// assert_eq!(loss(0)?.to_vec::<f32>()?, [1.5]);
/// assert!(loss(2).is_err());
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn multi_margin_loss<'a>(
    x: impl Into<View<'a>>,
    target: impl Into<View<'a>>,
    reduction: LossReduction,
) -> Result<Tensor> {
    let x = x.into();
    let target = target.into();
    let operation = MultiMarginLoss::new(x.desc(), target.desc(), reduction)?.forward()?;
    operation.evaluate_checked(x.device(), Args::new().input("x", x).input("target", target), ["y"]).map(|[y]| y)
}

/// The gradient of [`multi_margin_loss`].
pub fn multi_margin_loss_backward<'a>(
    dy: impl Into<View<'a>>,
    x: impl Into<View<'a>>,
    target: impl Into<View<'a>>,
    reduction: LossReduction,
) -> Result<Tensor> {
    let dy = dy.into();
    let x = x.into();
    let target = target.into();
    let loss = MultiMarginLoss::new(x.desc(), target.desc(), reduction)?.output(dy.desc())?;
    let args = Args::new().input("dy", dy).input("x", x).input("target", target);
    loss.backward()?.evaluate_checked(x.device(), args, ["dx"]).map(|[dx]| dx)
}
