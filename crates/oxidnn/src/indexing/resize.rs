//! Resizing.

use oxidnn_ops::indexing::resize as ops;
pub use oxidnn_ops::indexing::resize::ResizeMode;

use crate::layer::{Layer, layer, one_call};
use crate::tensor::packed_like;
use crate::{PerAxis, Result, TensorDesc};

layer! {
    /// Resizing of one to three spatial axes, as by PyTorch's `interpolate` with a `size` and without antialiasing.
    ///
    /// `x` is `[batch, channels, spatial...]`, and every spatial length is from 1 to 2^23. The tensors share a type, fp32,
    /// fp16 or bf16, and have any strides.
    pub struct Resize(ops::Resize);
    /// Input: `x`. Output: `y`.
    fn forward;
    /// Input: `dy`. Output: `dx`.
    fn backward;
}

impl Resize {
    /// `size` has the spatial lengths of `y`. For the gradient, `x` describes `dx`.
    pub fn new(x: &TensorDesc, size: impl Into<PerAxis>, mode: ResizeMode) -> Result<Self> {
        Layer::new(ops::Settings::new(x.rank(), &size.into(), mode)?, &[("x", x)]).map(Self)
    }
}

one_call! {
    /// Resizes the spatial axes of `x` to `size`. [`Resize`] has the details.
    ///
    /// ```
    /// use oxidnn::{Device, ResizeMode, Tensor};
    ///
    /// let x = Tensor::from_slice(&Device::auto()?, &[1, 1, 2], &[0.0f32, 4.0])?;
    /// assert_eq!(oxidnn::resize(&x, 4, ResizeMode::Nearest)?.to_vec::<f32>()?, [0.0, 0.0, 4.0, 4.0]);
    /// let y = oxidnn::resize(&x, 4, ResizeMode::Linear)?;
    /// assert_eq!(y.to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
    /// assert_eq!(oxidnn::resize_backward(&y, x.desc(), ResizeMode::Linear)?.to_vec::<f32>()?, [1.5, 6.5]);
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub fn resize(x; size: impl Into<PerAxis>, mode: ResizeMode) -> y {
        Resize::new(x.desc(), size, mode)?.forward()
    }

    /// The gradient of a resizing's input, which was like `x`.
    pub fn resize_backward(dy; x: &TensorDesc, mode: ResizeMode) -> dx {
        let size = dy.desc().shape().get(2..).unwrap_or_default();
        Resize::new(&packed_like(x)?, size, mode)?.output(dy.desc())?.backward()
    }
}
