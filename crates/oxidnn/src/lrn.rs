//! Local response normalisation.

use oxidnn_ops::lrn as ops;

use crate::{Args, LrnMode, Operation, Result, Tensor, TensorDesc, View};

/// Local response normalisation: `y = x (k + alpha mean(x^2))^-beta`.
///
/// The mean is over a window that reaches `(size - 1) / 2` back and the rest forward, with zeros beyond the edges. `k`,
/// `alpha` and `beta` are scalars of each run, whose defaults are set here.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Lrn {
    mode: LrnMode,
    size: usize,
    scalars: [(&'static str, f64); 3],
}

impl Lrn {
    /// A window of `size` channels, or of `size` by `size` pixels.
    pub fn new(mode: LrnMode, size: usize, alpha: f64, beta: f64, k: f64) -> Self {
        Self { mode, size, scalars: [("alpha", alpha), ("beta", beta), ("k", k)] }
    }

    /// Input: `x`. Output: `y`, of the same shape and type.
    pub fn forward(&self, x: &TensorDesc, y: &TensorDesc) -> Result<Operation> {
        self.pass(x, None, y)
    }

    /// Inputs: `dy`, `x`. Output: `dx`.
    pub fn backward(&self, dy: &TensorDesc, x: &TensorDesc, dx: &TensorDesc) -> Result<Operation> {
        self.pass(x, Some(dy), dx)
    }

    fn pass(&self, x: &TensorDesc, dy: Option<&TensorDesc>, result: &TensorDesc) -> Result<Operation> {
        let mut operation = Operation::new(ops::Lrn::new(x, dy, result, self.mode, self.size)?);
        self.scalars.iter().try_for_each(|&(name, value)| operation.scalars.set(name, value)).map(|()| operation)
    }
}

/// Normalises `x`.
///
/// ```
/// use oxidnn::{Device, Lrn, LrnMode, Tensor};
///
/// let x = Tensor::from_slice(&Device::auto()?, &[1, 2], &[3.0f32, 4.0])?;
/// let y = oxidnn::lrn(&x, &Lrn::new(LrnMode::CrossChannel, 3, 3.0, 0.5, 0.0))?.to_vec::<f32>()?;
/// assert!((y[0] - 0.6).abs() < 1e-6 && (y[1] - 0.8).abs() < 1e-6);
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn lrn<'a>(x: impl Into<View<'a>>, layer: &Lrn) -> Result<Tensor> {
    let x = x.into();
    let y = TensorDesc::packed(x.desc().dtype(), x.desc().shape(), x.desc().layout())?;
    layer.forward(x.desc(), &y)?.evaluate(x.device(), Args::new().input("x", x), ["y"]).map(|[y]| y)
}

/// The gradient of [`lrn`].
pub fn lrn_backward<'a>(dy: impl Into<View<'a>>, x: impl Into<View<'a>>, layer: &Lrn) -> Result<Tensor> {
    let (dy, x) = (dy.into(), x.into());
    let dx = TensorDesc::packed(x.desc().dtype(), x.desc().shape(), x.desc().layout())?;
    let args = Args::new().input("dy", dy).input("x", x);
    layer.backward(dy.desc(), x.desc(), &dx)?.evaluate(x.device(), args, ["dx"]).map(|[dx]| dx)
}
