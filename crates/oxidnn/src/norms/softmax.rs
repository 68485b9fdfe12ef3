//! Softmax and log-softmax.

use std::ops::Range;

use oxidnn_ops::norms::softmax::{Settings, SoftmaxProblem};
use oxidnn_ops::registration::Direction::Forward;

use crate::layer::{Layer, layer, one_call};
use crate::tensor::packed_like;
use crate::{Operation, Result, TensorDesc};

layer! {
    /// `y = exp(x) / sum(exp(x))` or its logarithm, with the sum over one axis or several neighbouring ones.
    ///
    /// Each tensor is fp32, fp16 or bf16, with any strides. The largest element is taken off first, so nothing overflows, and
    /// an element of minus infinity has probability zero.
    ///
    /// ```
    /// # let device = oxidnn::Device::auto()?;
    /// let logits = oxidnn::Tensor::from_slice(&device, &[1, 3], &[1000.0f32, f32::NEG_INFINITY, 1000.0])?;
    /// assert_eq!(oxidnn::softmax(&logits, 1)?.to_vec::<f32>()?, [0.5, 0.0, 0.5]);
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub struct Softmax(SoftmaxProblem);
    /// `y = alpha softmax(x) + beta y`. Input: `x`. Output: `y`. Scalars: `alpha` (1), `beta` (0, and then `y` is not read).
    fn forward;
    /// `dx = alpha gradient + beta dx`. Inputs: `dy`, `y`. Output: `dx`, which is like `x`.
    fn backward;
}

impl Softmax {
    /// Over one axis of `x`.
    pub fn new(x: &TensorDesc, axis: usize) -> Result<Self> {
        Self::over(x, axis..axis.saturating_add(1))
    }

    /// Over several together. MIOpen's instance mode is `1..rank`.
    pub fn over(x: &TensorDesc, axes: Range<usize>) -> Result<Self> {
        Layer::new(Settings { pass: Forward, axes, log: false }, &[("x", x)]).map(Self)
    }

    /// Makes it log-softmax.
    pub fn log(mut self, log: bool) -> Self {
        self.0.settings.log = log;
        self
    }
}

one_call! {
    /// The [`Softmax`] of `x` over an axis.
    pub fn softmax(x; axis: usize) -> y {
        Softmax::new(x.desc(), axis)?.forward()
    }

    /// The logarithm of [`softmax`], accurate where that would round to zero.
    pub fn log_softmax(x; axis: usize) -> y {
        Softmax::new(x.desc(), axis)?.log(true).forward()
    }

    /// The gradient of the input of the [`softmax`] that gave `y`.
    pub fn softmax_backward(dy, y; axis: usize) -> dx {
        gradient(dy.desc(), y.desc(), axis, false)
    }

    /// The gradient of the input of the [`log_softmax`] that gave `y`.
    pub fn log_softmax_backward(dy, y; axis: usize) -> dx {
        gradient(dy.desc(), y.desc(), axis, true)
    }
}

/// Unlike [`Softmax::backward`], this lets `dy` and `y` differ in their strides.
fn gradient(dy: &TensorDesc, y: &TensorDesc, axis: usize, log: bool) -> Result<Operation> {
    SoftmaxProblem::backward(dy, y, &packed_like(y)?, axis..axis.saturating_add(1), log).map(Operation::new)
}
