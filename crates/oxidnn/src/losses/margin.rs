//! The margin losses.

use oxidnn_ops::losses::{multi_margin, soft_margin};
use oxidnn_ops::registration::Direction::Forward;

use crate::layer::{Layer, layer, one_call};
use crate::{Args, LossReduction, Result, Tensor, TensorDesc, View};

layer! {
    /// The soft margin loss, `log(1 + exp(-target x))`, for an `x` and a `target` of one shape and type.
    ///
    /// `y` is like `x`, or one element if the losses are reduced. A `dy` may have the shape of `x` whatever the reduction.
    pub struct SoftMarginLoss(soft_margin::SoftMargin);
    /// Inputs: `x`, `target`. Output: `y`.
    fn forward;
    /// Inputs: `dy`, `x`, `target`. Output: `dx`.
    fn backward;
    fn input_gradient;
}

impl SoftMarginLoss {
    /// Checks the shapes.
    pub fn new(x: &TensorDesc, target: &TensorDesc, reduction: LossReduction) -> Result<Self> {
        Layer::new(soft_margin::Settings { pass: Forward, reduction }, &[("x", x), ("target", target)]).map(Self)
    }
}

one_call! {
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
    pub fn soft_margin_loss(x, target; reduction: LossReduction) -> y {
        SoftMarginLoss::new(x.desc(), target.desc(), reduction)?.forward()
    }

    /// The gradient of [`soft_margin_loss`].
    pub fn soft_margin_loss_backward(dy, x, target; reduction: LossReduction) -> dx {
        SoftMarginLoss::new(x.desc(), target.desc(), reduction)?.output(dy.desc())?.backward()
    }
}

layer! {
    /// The multi-class margin loss of scores `x`, `[samples, classes]`, and of each sample's class in `target`, int32 or int64.
    ///
    /// A sample of class `t` loses `weight[t] / classes` times the sum over the other classes `c` of
    /// `max(0, margin - x[t] + x[c])`, or of its square. A class out of range is a fault in the [status](crate::check_status).
    ///
    /// `y` has an element for each sample, or one if the losses are reduced. A `dy` may have one for each in any case.
    pub struct MultiMarginLoss(multi_margin::MultiMargin);
    /// Inputs: `x`, `target`, and `weight` if declared. Outputs: `y`, `status`. Scalar: `margin` (1).
    fn forward;
    /// Inputs: `dy`, and those of the forward pass. Outputs: `dx`, `status`. Scalar: `margin` (1).
    fn backward;
    fn input_gradient;
}

impl MultiMarginLoss {
    /// Checks the shapes.
    pub fn new(x: &TensorDesc, target: &TensorDesc, reduction: LossReduction) -> Result<Self> {
        let settings = multi_margin::Settings { pass: Forward, power: 1, reduction };
        Layer::new(settings, &[("x", x), ("target", target)]).map(Self)
    }

    /// Weighs each sample by its class, with a vector of the type of `x`.
    pub fn weight(self, weight: &TensorDesc) -> Self {
        Self(self.0.with("weight", weight))
    }

    /// Squares each term.
    pub fn squared(mut self, squared: bool) -> Self {
        self.0.settings.power = 1 + usize::from(squared);
        self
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
