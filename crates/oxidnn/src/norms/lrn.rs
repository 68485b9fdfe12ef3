//! Local response normalisation.

use oxidnn_ops::norms::lrn as ops;
use oxidnn_ops::registration::Direction::Forward;

use crate::layer::{Layer, layer, one_call};
use crate::{LrnMode, Result, TensorDesc};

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

layer! {
    /// Local response normalisation: `y = x (k + alpha mean(x^2))^-beta`.
    ///
    /// The mean is over a window that reaches `(size - 1) / 2` back and the rest forward, with zeros beyond the edges. All
    /// tensors share a shape and a type, fp32, fp16 or bf16, and have any strides.
    pub struct Lrn(ops::Lrn);
    /// Input: `x`. Output: `y`.
    fn forward;
    /// Inputs: `dy`, `x`. Output: `dx`.
    fn backward;
    fn input_gradient;
}

impl Lrn {
    /// Checks the shape and the window.
    pub fn new(x: &TensorDesc, options: &LrnOptions) -> Result<Self> {
        let LrnOptions { mode, size, alpha, beta, k } = *options;
        let mut layer = Layer::new(ops::Settings { pass: Forward, mode, size }, &[("x", x)])?;
        for (name, value) in [("alpha", alpha), ("beta", beta), ("k", k)] {
            layer.scalars.set(name, value)?;
        }
        Ok(Self(layer))
    }
}

one_call! {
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
    pub fn lrn(x; options: &LrnOptions) -> y {
        Lrn::new(x.desc(), options)?.forward()
    }

    /// The gradient of [`lrn`].
    pub fn lrn_backward(dy, x; options: &LrnOptions) -> dx {
        Lrn::new(x.desc(), options)?.output(dy.desc())?.backward()
    }
}
