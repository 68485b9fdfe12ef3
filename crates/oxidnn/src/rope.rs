//! Rotary position embedding.

use oxidnn_ops::pointwise::rope as ops;

use crate::tensor::packed_like;
use crate::{Args, Operation, Result, Tensor, TensorDesc, View};

/// Rotary position embedding, on neighbouring pairs of the last axis:
///
/// `y[2i] = x[2i] cos[2i] - x[2i+1] sin[2i]` and `y[2i+1] = x[2i+1] cos[2i+1] + x[2i] sin[2i+1]`
///
/// The tables broadcast to `x` as in NumPy. Each tensor is fp32, fp16 or bf16 with any strides; `y` has the type of `x`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rope {
    x: TensorDesc,
    cos: TensorDesc,
    sin: TensorDesc,
    y: TensorDesc,
}

impl Rope {
    /// Checks the shapes. For the gradient, `x` describes `dx`.
    pub fn new(x: &TensorDesc, cos: &TensorDesc, sin: &TensorDesc) -> Result<Self> {
        Self { x: *x, cos: *cos, sin: *sin, y: *x }.output(&packed_like(x)?)
    }

    /// What `y` and `dy` are. By default they are packed, with the layout of `x`.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.y
    }

    /// Gives `y` and `dy` other strides.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        let rope = Self { y: *y, ..self };
        rope.forward().map(|_| rope)
    }

    /// Inputs: `x`, `cos`, `sin`. Output: `y`.
    pub fn forward(&self) -> Result<Operation> {
        ops::Rope::new(false, [&self.x, &self.cos, &self.sin, &self.y]).map(Operation::new)
    }

    /// Inputs: `dy`, `cos`, `sin`. Output: `dx`.
    pub fn backward(&self) -> Result<Operation> {
        ops::Rope::new(true, [&self.y, &self.cos, &self.sin, &self.x]).map(Operation::new)
    }
}

/// Rotates the pairs of `x`. [`Rope`] has the details.
///
/// ```
/// use oxidnn::{Device, Tensor};
///
/// let device = Device::auto()?;
/// let x = Tensor::from_slice(&device, &[1, 2], &[1.0f32, 2.0])?;
/// let (cos, sin) = (Tensor::from_slice(&device, &[2], &[0.0f32; 2])?, Tensor::from_slice(&device, &[2], &[1.0f32; 2])?);
/// let y = oxidnn::rope(&x, &cos, &sin)?;
/// assert_eq!(y.to_vec::<f32>()?, [-2.0, 1.0]);
/// assert_eq!(oxidnn::rope_backward(&y, &cos, &sin)?.to_vec::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn rope<'a>(x: impl Into<View<'a>>, cos: impl Into<View<'a>>, sin: impl Into<View<'a>>) -> Result<Tensor> {
    let x = x.into();
    let cos = cos.into();
    let sin = sin.into();
    let args = Args::new().input("x", x).input("cos", cos).input("sin", sin);
    Rope::new(x.desc(), cos.desc(), sin.desc())?.forward()?.evaluate(x.device(), args, ["y"]).map(|[y]| y)
}

/// The gradient of the input of [`rope`].
pub fn rope_backward<'a>(
    dy: impl Into<View<'a>>,
    cos: impl Into<View<'a>>,
    sin: impl Into<View<'a>>,
) -> Result<Tensor> {
    let dy = dy.into();
    let cos = cos.into();
    let sin = sin.into();
    let operation = Rope::new(&packed_like(dy.desc())?, cos.desc(), sin.desc())?.output(dy.desc())?.backward()?;
    let args = Args::new().input("dy", dy).input("cos", cos).input("sin", sin);
    operation.evaluate(dy.device(), args, ["dx"]).map(|[dx]| dx)
}
