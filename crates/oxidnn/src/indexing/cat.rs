//! Concatenation.

use oxidnn_ops::indexing::cat::{self as ops, part_name};

use crate::layer::{Layer, layer};
use crate::{Args, Result, Tensor, TensorDesc, View};

layer! {
    /// Concatenation of 1 to 1024 parts along one axis.
    ///
    /// They share a type (fp32, fp16, bf16, int8 or uint8) and every other length, and have any strides.
    /// By default `y` has the layout of the first.
    pub struct Cat(ops::Cat);
    /// Inputs: `x0`, `x1` and so on. Output: `y`.
    fn forward;
    /// Splits. Input: `dy`. Outputs: `dx0`, `dx1` and so on.
    fn backward;
}

impl Cat {
    /// Checks the shapes. For the gradient, `parts` describe what is written.
    pub fn new(parts: &[TensorDesc], axis: usize) -> Result<Self> {
        let shape = ops::Cat::output_shape(parts, axis)?;
        let y = TensorDesc::packed(parts[0].dtype(), &shape, parts[0].layout())?;
        Ok(Self(Layer::from_forward(ops::Cat::new(false, axis, parts, &y)?)))
    }
}

/// Joins tensors along an axis. [`Cat`] has the details.
///
/// ```
/// use oxidnn::{Device, Tensor};
///
/// let device = Device::auto()?;
/// let a = Tensor::from_slice(&device, &[2, 1], &[1.0f32, 2.0])?;
/// let b = Tensor::from_slice(&device, &[2, 2], &[3.0f32, 4.0, 5.0, 6.0])?;
/// assert_eq!(oxidnn::cat([&a, &b], 1)?.to_vec::<f32>()?, [1.0, 3.0, 4.0, 2.0, 5.0, 6.0]);
/// assert!(oxidnn::cat([&a, &b], 0).is_err());
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn cat<'a>(parts: impl IntoIterator<Item = impl Into<View<'a>>>, axis: usize) -> Result<Tensor> {
    let parts: Vec<View> = parts.into_iter().map(Into::into).collect();
    let operation = Cat::new(&Vec::from_iter(parts.iter().map(|part| *part.desc())), axis)?.forward()?;
    let args = parts.iter().enumerate().fold(Args::new(), |args, (i, &part)| args.input(part_name(false, i), part));
    operation.evaluate(parts[0].device(), args, ["y"]).map(|[y]| y)
}
