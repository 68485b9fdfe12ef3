//! PReLU.

use oxidnn_ops::pointwise::prelu as ops;

use crate::tensor::packed_like;
use crate::{Args, Operation, Result, Tensor, TensorDesc, View};

/// PReLU: `y = x` if that is positive, and else `weight x`.
///
/// `weight` is a vector with one element, or one for each channel (the second axis). It and `x` are each fp32, fp16 or
/// bf16, with any strides.
#[derive(Clone, Debug)]
#[must_use]
pub struct Prelu {
    x: TensorDesc,
    weight: TensorDesc,
    y: TensorDesc,
    dx: TensorDesc,
    dweight: TensorDesc,
}

impl Prelu {
    /// Checks the shapes.
    pub fn new(x: &TensorDesc, weight: &TensorDesc) -> Result<Self> {
        let y = packed_like(x)?;
        Self { x: *x, weight: *weight, y, dx: y, dweight: packed_like(weight)? }.output(&y)
    }

    /// What `y` and `dy` are. By default they are packed, with the layout of `x`.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.y
    }

    /// Gives `y` and `dy` other strides.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        let prelu = Self { y: *y, ..self };
        prelu.forward().map(|_| prelu)
    }

    /// Gives `dx` other strides. By default it is packed, with the layout of `x`.
    pub fn input_gradient(self, dx: &TensorDesc) -> Self {
        Self { dx: *dx, ..self }
    }

    /// Gives `dweight` another stride. By default it is packed.
    pub fn weight_gradient(self, dweight: &TensorDesc) -> Self {
        Self { dweight: *dweight, ..self }
    }

    /// Inputs: `x`, `weight`. Output: `y`.
    pub fn forward(&self) -> Result<Operation> {
        ops::Prelu::new(&self.x, &self.weight, &self.y, None).map(Operation::new)
    }

    /// Inputs: `dy`, `x`, `weight`. Outputs: `dx`, `dweight`.
    pub fn backward(&self) -> Result<Operation> {
        ops::Prelu::new(&self.x, &self.weight, &self.y, Some([&self.dx, &self.dweight])).map(Operation::new)
    }
}

/// Multiplies the negative elements of `x` by their channel's weight. [`Prelu`] has the details.
///
/// ```
/// use oxidnn::{Device, Tensor};
///
/// let device = Device::auto()?;
/// let x = Tensor::from_slice(&device, &[2, 2], &[-2.0f32, 3.0, -4.0, -1.0])?;
/// let weight = Tensor::from_slice(&device, &[2], &[0.5f32, 0.25])?;
/// assert_eq!(oxidnn::prelu(&x, &weight)?.to_vec::<f32>()?, [-1.0, 3.0, -2.0, -0.25]);
/// let (_dx, dweight) = oxidnn::prelu_backward(&x, &x, &weight)?;
/// assert_eq!(dweight.to_vec::<f32>()?, [20.0, 1.0]);
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn prelu<'a>(x: impl Into<View<'a>>, weight: impl Into<View<'a>>) -> Result<Tensor> {
    let x = x.into();
    let weight = weight.into();
    let args = Args::new().input("x", x).input("weight", weight);
    Prelu::new(x.desc(), weight.desc())?.forward()?.evaluate(x.device(), args, ["y"]).map(|[y]| y)
}

/// The gradients of `x` and of `weight`.
pub fn prelu_backward<'a>(
    dy: impl Into<View<'a>>,
    x: impl Into<View<'a>>,
    weight: impl Into<View<'a>>,
) -> Result<(Tensor, Tensor)> {
    let dy = dy.into();
    let x = x.into();
    let weight = weight.into();
    let operation = Prelu::new(x.desc(), weight.desc())?.output(dy.desc())?.backward()?;
    let args = Args::new().input("dy", dy).input("x", x).input("weight", weight);
    operation.evaluate(dy.device(), args, ["dx", "dweight"]).map(Into::into)
}
