//! Gated linear units.

use oxidnn_ops::pointwise::glu as ops;

use crate::tensor::packed_like;
use crate::{Activation, Args, Operation, Result, Tensor, TensorDesc, View};

/// A gated linear unit: `y = a gate(b)`, where `a` and `b` are the first and the second half of `x` along one axis.
///
/// The gate is [`Activation::Sigmoid`] for the classic GLU, [`Activation::Silu`] for SwiGLU and [`Activation::Gelu`] for
/// GeGLU. All tensors share a type, fp32, fp16 or bf16, and have any strides.
#[derive(Clone, Debug)]
#[must_use]
pub struct Glu {
    x: TensorDesc,
    y: TensorDesc,
    dx: TensorDesc,
    axis: usize,
    gate: Activation,
}

impl Glu {
    /// The axis must have an even length.
    pub fn new(x: &TensorDesc, axis: usize, gate: Activation) -> Result<Self> {
        let y = TensorDesc::packed(x.dtype(), &ops::Glu::output_shape(x, axis)?, x.layout())?;
        Ok(Self { x: *x, y, dx: packed_like(x)?, axis, gate })
    }

    /// What `y` and `dy` are. By default they are packed, with the layout of `x`.
    pub fn output_desc(&self) -> &TensorDesc {
        &self.y
    }

    /// Gives `y` and `dy` other strides.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        let glu = Self { y: *y, ..self };
        glu.forward().map(|_| glu)
    }

    /// Gives `dx` other strides. By default it is packed, with the layout of `x`.
    pub fn input_gradient(self, dx: &TensorDesc) -> Self {
        Self { dx: *dx, ..self }
    }

    /// Input: `x`. Output: `y`.
    pub fn forward(&self) -> Result<Operation> {
        self.operation(None)
    }

    /// Inputs: `dy`, `x`. Output: `dx`.
    pub fn backward(&self) -> Result<Operation> {
        self.operation(Some(&self.dx))
    }

    fn operation(&self, dx: Option<&TensorDesc>) -> Result<Operation> {
        let mut operation = Operation::new(ops::Glu::new(self.gate.mode(), self.axis, &self.x, &self.y, dx)?);
        self.gate.set_defaults(&mut operation.scalars).map(|()| operation)
    }
}

/// The first half of `x` along `axis`, times the gate of the second. [`Glu`] has the details.
///
/// ```
/// use oxidnn::{Activation, Device, Tensor};
///
/// let x = Tensor::from_slice(&Device::auto()?, &[1, 4], &[1.0f32, 2.0, -3.0, 4.0])?;
/// let y = oxidnn::glu(&x, 1, Activation::Relu)?;
/// assert_eq!(y.to_vec::<f32>()?, [0.0, 8.0]);
/// assert_eq!(oxidnn::glu_backward(&y, &x, 1, Activation::Relu)?.to_vec::<f32>()?, [0.0, 32.0, 0.0, 16.0]);
/// assert!(oxidnn::glu(&x, 0, Activation::Relu).is_err());
/// # Ok::<(), oxidnn::Error>(())
/// ```
pub fn glu<'a>(x: impl Into<View<'a>>, axis: usize, gate: Activation) -> Result<Tensor> {
    let x = x.into();
    Glu::new(x.desc(), axis, gate)?.forward()?.evaluate(x.device(), Args::new().input("x", x), ["y"]).map(|[y]| y)
}

/// The gradient of a gated linear unit's input `x`.
pub fn glu_backward<'a>(
    dy: impl Into<View<'a>>,
    x: impl Into<View<'a>>,
    axis: usize,
    gate: Activation,
) -> Result<Tensor> {
    let dy = dy.into();
    let x = x.into();
    let operation = Glu::new(x.desc(), axis, gate)?.output(dy.desc())?.backward()?;
    operation.evaluate(dy.device(), Args::new().input("dy", dy).input("x", x), ["dx"]).map(|[dx]| dx)
}
