//! Rotary position embedding.

use oxidnn_ops::pointwise::rope as ops;
use oxidnn_ops::registration::Direction::Forward;

use crate::layer::{Layer, layer, one_call};
use crate::tensor::packed_like;
use crate::{Result, TensorDesc};

layer! {
    /// Rotary position embedding, on neighbouring pairs of the last axis:
    ///
    /// `y[2i] = x[2i] cos[2i] - x[2i+1] sin[2i]` and `y[2i+1] = x[2i+1] cos[2i+1] + x[2i] sin[2i+1]`
    ///
    /// The tables broadcast to `x` as in NumPy. Each tensor is fp32, fp16 or bf16 with any strides; `y` has the type of `x`.
    pub struct Rope(ops::Rope);
    /// Inputs: `x`, `cos`, `sin`. Output: `y`.
    fn forward;
    /// Inputs: `dy`, `cos`, `sin`. Output: `dx`.
    fn backward;
}

impl Rope {
    /// Checks the shapes. For the gradient, `x` describes `dx`.
    pub fn new(x: &TensorDesc, cos: &TensorDesc, sin: &TensorDesc) -> Result<Self> {
        Layer::new(ops::Settings { pass: Forward }, &[("x", x), ("cos", cos), ("sin", sin)]).map(Self)
    }
}

one_call! {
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
    pub fn rope(x, cos, sin) -> y {
        Rope::new(x.desc(), cos.desc(), sin.desc())?.forward()
    }

    /// The gradient of the input of [`rope`].
    pub fn rope_backward(dy, cos, sin) -> dx {
        Rope::new(&packed_like(dy.desc())?, cos.desc(), sin.desc())?.output(dy.desc())?.backward()
    }
}
