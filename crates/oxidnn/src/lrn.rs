//! Local response normalisation.

use oxidnn_ops::norms::lrn as ops;

use crate::tensor::packed_like;
use crate::{Args, LrnMode, Operation, Result, Tensor, TensorDesc, View};

/// The window and the constants of an [`Lrn`]. The constants are the defaults of the scalars `alpha`, `beta` and `k`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct LrnOptions {
    mode: LrnMode,
    size: usize,
    alpha: f64,
    beta: f64,
    k: f64,
}

impl LrnOptions {
    /// A window of `size` channels, or of `size` by `size` pixels.
    pub fn new(mode: LrnMode, size: usize) -> Self {
        Self { mode, size, alpha: 1e-4, beta: 0.75, k: 1.0 }
    }

    /// Multiplies the mean of the squares. The default is 1e-4.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// The exponent. The default is 0.75.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// Is added before the power is taken. The default is 1.
    pub fn k(self, k: f64) -> Self {
        Self { k, ..self }
    }
}

/// Local response normalisation: `y = x (k + alpha mean(x^2))^-beta`.
///
/// The mean is over a window that reaches `(size - 1) / 2` back and the rest forward, with zeros beyond the edges. All
/// tensors share a shape and a type, fp32, fp16 or bf16, and have any strides.
#[derive(Clone, Debug)]
#[must_use]
pub struct Lrn {
    x: TensorDesc,
    y: TensorDesc,
    dx: TensorDesc,
    options: LrnOptions,
}

impl Lrn {
    /// Checks the shape and the window.
    pub fn new(x: &TensorDesc, options: &LrnOptions) -> Result<Self> {
        let y = packed_like(x)?;
        Self { x: *x, y, dx: y, options: *options }.output(&y)
    }

    /// What `y` and `dy` are. By default they are packed, with the layout of `x`.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.y
    }

    /// Gives `y` and `dy` other strides.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        let lrn = Self { y: *y, ..self };
        lrn.forward().map(|_| lrn)
    }

    /// Gives `dx` other strides. By default it is packed, with the layout of `x`.
    pub fn input_gradient(self, dx: &TensorDesc) -> Self {
        Self { dx: *dx, ..self }
    }

    /// Input: `x`. Output: `y`.
    pub fn forward(&self) -> Result<Operation> {
        self.pass(None, &self.y)
    }

    /// Inputs: `dy`, `x`. Output: `dx`.
    pub fn backward(&self) -> Result<Operation> {
        self.pass(Some(&self.y), &self.dx)
    }

    fn pass(&self, dy: Option<&TensorDesc>, result: &TensorDesc) -> Result<Operation> {
        let LrnOptions { mode, size, alpha, beta, k } = self.options;
        let mut operation = Operation::new(ops::Lrn::new(&self.x, dy, result, mode, size)?);
        for (name, value) in [("alpha", alpha), ("beta", beta), ("k", k)] {
            operation.scalars.set(name, value)?;
        }
        Ok(operation)
    }
}

/// Normalises `x`. [`Lrn`] has the details.
///
/// ```
/// use oxidnn::{Device, LrnMode, LrnOptions, Tensor};
///
/// let x = Tensor::from_slice(&Device::auto()?, &[1, 2], &[3.0f32, 4.0])?;
/// let options = LrnOptions::new(LrnMode::CrossChannel, 3).alpha(3.0).beta(0.5).k(0.0);
/// let y = oxidnn::lrn(&x, &options)?.to_vec::<f32>()?;
/// assert!((y[0] - 0.6).abs() < 1e-6 && (y[1] - 0.8).abs() < 1e-6);
/// // The length of `y` is 1 whatever `x` is, so its gradient vanishes.
/// assert!(oxidnn::lrn_backward(&x, &x, &options)?.to_vec::<f32>()?.iter().all(|dx| dx.abs() < 1e-6));
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn lrn<'a>(x: impl Into<View<'a>>, options: &LrnOptions) -> Result<Tensor> {
    let x = x.into();
    Lrn::new(x.desc(), options)?.forward()?.evaluate(x.device(), Args::new().input("x", x), ["y"]).map(|[y]| y)
}

/// The gradient of [`lrn`].
pub fn lrn_backward<'a>(dy: impl Into<View<'a>>, x: impl Into<View<'a>>, options: &LrnOptions) -> Result<Tensor> {
    let dy = dy.into();
    let x = x.into();
    let operation = Lrn::new(x.desc(), options)?.output(dy.desc())?.backward()?;
    operation.evaluate(x.device(), Args::new().input("dy", dy).input("x", x), ["dx"]).map(|[dx]| dx)
}
