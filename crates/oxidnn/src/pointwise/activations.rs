//! Activations as ops of their own, gated linear units and PReLU.

use oxidnn_ops::engines::formula::Elementwise;
use oxidnn_ops::pointwise as ops;
use oxidnn_ops::registration::Direction::{self, Backward, Forward};
use oxidnn_ops::registration::Registered;

use crate::layer::{Layer, layer, one_call};
use crate::{Activation, Args, Operation, Result, TensorDesc, ViewMut};

impl Activation {
    /// `y = f(x)`. Input: `x`. Output: `y`. They share a shape and a type, fp32, fp16 or bf16, and have any strides.
    pub fn forward(self, x: &TensorDesc, y: &TensorDesc) -> Result<Operation> {
        self.operation(Forward, false, &[("x", x), ("y", y)])
    }

    /// `x = f(x)`. Output: `x`.
    pub fn forward_in_place(self, x: &TensorDesc) -> Result<Operation> {
        self.operation(Forward, true, &[("x", x)])
    }

    /// `dx = dy f'(x)`. Inputs: `dy`, `x`. Output: `dx`.
    pub fn backward(self, dy: &TensorDesc, x: &TensorDesc, dx: &TensorDesc) -> Result<Operation> {
        self.operation(Backward, false, &[("dy", dy), ("x", x), ("dx", dx)])
    }

    /// `dy = dy f'(x)`. Input: `x`. Output: `dy`.
    pub fn backward_in_place(self, dy: &TensorDesc, x: &TensorDesc) -> Result<Operation> {
        self.operation(Backward, true, &[("dy", dy), ("x", x)])
    }

    fn operation(self, pass: Direction, in_place: bool, tensors: &[(&str, &TensorDesc)]) -> Result<Operation> {
        let settings = ops::activation::Activate { pass, mode: self.mode(), in_place };
        let tensors = tensors.iter().map(|&(name, desc)| (name, *desc)).collect();
        let mut operation = Operation::new(Elementwise::build(&settings, &tensors)?);
        self.set_defaults(&mut operation.scalars)?;
        Ok(operation)
    }
}

one_call! {
    /// Applies an activation to each element.
    ///
    /// ```
    /// use oxidnn::{Activation, Device, Tensor};
    ///
    /// let mut x = Tensor::from_slice(&Device::auto()?, &[3], &[-2.0f32, 0.0, 3.0])?;
    /// let leaky = Activation::LeakyRelu(0.25);
    /// assert_eq!(oxidnn::activate(&x, leaky)?.to_vec::<f32>()?, [-0.5, 0.0, 3.0]);
    /// assert_eq!(oxidnn::activate_backward(&x, &x, leaky)?.to_vec::<f32>()?, [-0.5, 0.0, 3.0]);
    /// oxidnn::activate_in_place(&mut x, Activation::Abs)?;
    /// assert_eq!(x.to_vec::<f32>()?, [2.0, 0.0, 3.0]);
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub fn activate(x; activation: Activation) -> y {
        activation.operation(Forward, false, &[("x", x.desc())])
    }

    /// The gradient of an activation's input `x`.
    pub fn activate_backward(dy, x; activation: Activation) -> dx {
        activation.operation(Backward, false, &[("dy", dy.desc()), ("x", x.desc())])
    }
}

/// Replaces each element by its activation.
pub fn activate_in_place<'a>(x: impl Into<ViewMut<'a>>, activation: Activation) -> Result<()> {
    let x = x.into();
    activation.forward_in_place(x.desc())?.evaluate(x.device(), Args::new().output("x", x), []).map(|[]| ())
}

layer! {
    /// A gated linear unit: `y = a gate(b)`, where `a` and `b` are the first and the second half of `x` along one axis.
    ///
    /// The gate is [`Activation::Sigmoid`] for the classic GLU, [`Activation::Silu`] for SwiGLU and [`Activation::Gelu`] for
    /// GeGLU. All tensors share a type, fp32, fp16 or bf16, and have any strides.
    pub struct Glu(Elementwise<ops::glu::Glu>);
    /// Input: `x`. Output: `y`.
    fn forward;
    /// Inputs: `dy`, `x`. Output: `dx`.
    fn backward;
    fn input_gradient;
}

impl Glu {
    /// The axis must have an even length.
    pub fn new(x: &TensorDesc, axis: usize, gate: Activation) -> Result<Self> {
        let settings = ops::glu::Glu { pass: Forward, axis, gate: gate.mode() };
        Layer::new(settings, &[("x", x)])?.with_parameters(gate).map(Self)
    }
}

one_call! {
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
    pub fn glu(x; axis: usize, gate: Activation) -> y {
        Glu::new(x.desc(), axis, gate)?.forward()
    }

    /// The gradient of a gated linear unit's input `x`.
    pub fn glu_backward(dy, x; axis: usize, gate: Activation) -> dx {
        Glu::new(x.desc(), axis, gate)?.output(dy.desc())?.backward()
    }
}

layer! {
    /// PReLU: `y = x` if that is positive, and else `weight x`.
    ///
    /// `weight` is a vector with one element, or one for each channel (the second axis). It and `x` are each fp32, fp16 or
    /// bf16, with any strides.
    pub struct Prelu(ops::prelu::Prelu);
    /// Inputs: `x`, `weight`. Output: `y`.
    fn forward;
    /// Inputs: `dy`, `x`, `weight`. Outputs: `dx`, `dweight`.
    fn backward;
    fn input_gradient;
}

impl Prelu {
    /// Checks the shapes.
    pub fn new(x: &TensorDesc, weight: &TensorDesc) -> Result<Self> {
        Layer::new(ops::prelu::Settings { pass: Forward }, &[("x", x), ("weight", weight)]).map(Self)
    }

    /// Gives `dweight` another stride. By default it is packed.
    pub fn weight_gradient(self, dweight: &TensorDesc) -> Self {
        Self(self.0.with("dweight", dweight))
    }
}

one_call! {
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
    pub fn prelu(x, weight) -> y {
        Prelu::new(x.desc(), weight.desc())?.forward()
    }

    /// The gradients of `x` and of `weight`.
    pub fn prelu_backward(dy, x, weight) -> (dx, dweight) {
        Prelu::new(x.desc(), weight.desc())?.output(dy.desc())?.backward()
    }
}
