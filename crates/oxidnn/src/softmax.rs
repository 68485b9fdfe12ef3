//! Softmax and log-softmax.

use std::ops::Range;

use oxidnn_ops::norms::softmax::SoftmaxProblem;

use crate::tensor::packed_like;
use crate::{Args, Operation, Result, Tensor, TensorDesc, View};

/// `y = exp(x) / sum(exp(x))` or its logarithm, with the sum over one axis or several neighbouring ones.
///
/// Tensors are fp32, fp16 or bf16, with any strides. The largest element is taken off first, so nothing overflows, and
/// an element of minus infinity has probability zero.
///
/// ```
/// # let device = oxidnn::Device::auto()?;
/// let logits = oxidnn::Tensor::from_slice(&device, &[1, 3], &[1000.0f32, f32::NEG_INFINITY, 1000.0])?;
/// assert_eq!(oxidnn::softmax(&logits, 1)?.to_vec::<f32>()?, [0.5, 0.0, 0.5]);
/// # Ok::<(), oxidnn::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Softmax {
    x: TensorDesc,
    y: TensorDesc,
    axes: Range<usize>,
    log: bool,
}

impl Softmax {
    /// Over one axis of `x`.
    pub fn new(x: &TensorDesc, axis: usize) -> Result<Self> {
        Self::over(x, axis..axis.saturating_add(1))
    }

    /// Over several together. MIOpen's instance mode is `1..rank`.
    pub fn over(x: &TensorDesc, axes: Range<usize>) -> Result<Self> {
        Self { x: *x, y: *x, axes, log: false }.output(&packed_like(x)?)
    }

    /// Makes it log-softmax.
    pub fn log(self, log: bool) -> Self {
        Self { log, ..self }
    }

    /// Gives `y` and `dy` other strides or another type. By default they are packed, and otherwise like `x`.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        SoftmaxProblem::forward(&self.x, y, self.axes.clone(), self.log).map(|_| Self { y: *y, ..self })
    }

    /// The description of `y` and `dy`.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.y
    }

    /// `y = alpha softmax(x) + beta y`. Input: `x`. Output: `y`. Scalars: `alpha` (1), `beta` (0, and then `y` is not read).
    pub fn forward(&self) -> Result<Operation> {
        SoftmaxProblem::forward(&self.x, &self.y, self.axes.clone(), self.log).map(Operation::new)
    }

    /// `dx = alpha gradient + beta dx`. Inputs: `dy`, `y`. Output: `dx`, which is like `x`.
    pub fn backward(&self) -> Result<Operation> {
        SoftmaxProblem::backward(&self.y, &self.y, &self.x, self.axes.clone(), self.log).map(Operation::new)
    }
}

fn forward(x: View, axis: usize, log: bool) -> Result<Tensor> {
    let operation = Softmax::new(x.desc(), axis)?.log(log).forward()?;
    operation.evaluate(x.device(), Args::new().input("x", x), ["y"]).map(|[y]| y)
}

fn backward(dy: View, y: View, axis: usize, log: bool) -> Result<Tensor> {
    let Softmax { y: dx, axes, .. } = Softmax::new(y.desc(), axis)?;
    let operation = Operation::new(SoftmaxProblem::backward(dy.desc(), y.desc(), &dx, axes, log)?);
    operation.evaluate(dy.device(), Args::new().input("dy", dy).input("y", y), ["dx"]).map(|[dx]| dx)
}

/// The [`Softmax`] of `x` over an axis.
pub fn softmax<'a>(x: impl Into<View<'a>>, axis: usize) -> Result<Tensor> {
    forward(x.into(), axis, false)
}

/// The logarithm of [`softmax`], accurate where that would round to zero.
pub fn log_softmax<'a>(x: impl Into<View<'a>>, axis: usize) -> Result<Tensor> {
    forward(x.into(), axis, true)
}

/// The gradient of the input of the [`softmax`] that gave `y`.
pub fn softmax_backward<'a>(dy: impl Into<View<'a>>, y: impl Into<View<'a>>, axis: usize) -> Result<Tensor> {
    backward(dy.into(), y.into(), axis, false)
}

/// The gradient of the input of the [`log_softmax`] that gave `y`.
pub fn log_softmax_backward<'a>(dy: impl Into<View<'a>>, y: impl Into<View<'a>>, axis: usize) -> Result<Tensor> {
    backward(dy.into(), y.into(), axis, true)
}
