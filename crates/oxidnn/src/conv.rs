//! Convolution.

pub use oxidnn_core::plan::Family as SolverFamily;
use oxidnn_core::require;
use oxidnn_matmul::bias_gradient::BiasGradient;
pub use oxidnn_matmul::conv::ConvOptions;
use oxidnn_matmul::conv::{self as ops, ConvProblem, Layer, Pass};
use oxidnn_ops::engines::activation::Mode;

use crate::layer::one_call;
use crate::tensor::packed_like;
use crate::{Activation, Args, Operation, Result, Tensor, TensorDesc, View};

/// A convolution layer over one to three spatial axes, from which each pass is an [`Operation`].
///
/// `x` is `[batch, channels, spatial...]` and `w` is `[filters, channels / groups, taps...]`, each with any strides. As
/// in every framework, the filter is not flipped. A pass's two inputs share a type, fp32, fp16 or bf16, and it writes
/// that type or fp32. int8 goes forward only, into int32 or fp32.
#[derive(Clone, Debug)]
#[must_use]
pub struct Conv {
    layer: Layer,
    epilogue: ops::Epilogue,
    activation: Activation,
    constant_weights: bool,
}

impl Conv {
    /// Checks the shapes. For a gradient, `x` or `w` describes the gradient to be written.
    pub fn new(x: &TensorDesc, w: &TensorDesc, options: &ConvOptions) -> Result<Self> {
        let layer = Layer::new(x, w, options)?;
        Ok(Self { layer, epilogue: ops::Epilogue::NONE, activation: Activation::Identity, constant_weights: false })
    }

    /// What `y` and `dy` are. By default they are packed, with the layout and the type of `x`, or int32 for int8.
    pub fn output_desc(&self) -> &TensorDesc {
        self.layer.y()
    }

    /// Gives `y` and `dy` other strides, or another type.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        Ok(Self { layer: self.layer.with_output(y)?, ..self })
    }

    /// Multiplies the forward sums by a tensor: a vector with a value for each channel, or one that broadcasts to `y`.
    pub fn scale(mut self, scale: &TensorDesc) -> Self {
        self.epilogue.scale = Some(*scale);
        self
    }

    /// Adds a tensor to the forward sums, shaped like [`scale`](Self::scale).
    pub fn bias(mut self, bias: &TensorDesc) -> Self {
        self.epilogue.bias = Some(*bias);
        self
    }

    /// Adds one more, usually of the whole shape of `y`.
    pub fn residual(mut self, residual: &TensorDesc) -> Self {
        self.epilogue.residual = Some(*residual);
        self
    }

    /// Ends the forward pass with an activation.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.epilogue.activation = activation.mode();
        Self { activation, ..self }
    }

    /// Declares that `w` does not change between runs, which then take it from [`Plan::pack`](crate::Plan::pack).
    pub fn constant_weights(self, constant_weights: bool) -> Self {
        Self { constant_weights, ..self }
    }

    /// `y = activation(alpha scale conv(x, w) + bias + residual_scale residual + beta y)`
    ///
    /// Inputs: `x`, `w`, and `scale`, `bias` and `residual` if declared. Output: `y`. Scalars: `alpha` (1), `beta` (0,
    /// and then `y` is not read) and `residual_scale` (1). An int32 `y` is the plain sum, and takes none of these.
    pub fn forward(&self) -> Result<Operation> {
        let mut operation =
            Operation::new(ConvProblem::new(self.layer, Pass::Forward, self.epilogue, self.constant_weights)?);
        self.activation.set_defaults(&mut operation.scalars).map(|()| operation)
    }

    /// `dx = alpha gradient + beta dx`. Inputs: `dy`, `w`. Output: `dx`.
    pub fn backward_data(&self) -> Result<Operation> {
        self.check_linear()?;
        ConvProblem::new(self.layer, Pass::BackwardData, ops::Epilogue::NONE, self.constant_weights).map(Operation::new)
    }

    /// `dw = alpha gradient + beta dw`. Inputs: `x`, `dy`. Output: `dw`.
    pub fn backward_weights(&self) -> Result<Operation> {
        self.check_linear()?;
        ConvProblem::new(self.layer, Pass::BackwardWeights, ops::Epilogue::NONE, false).map(Operation::new)
    }

    /// `db = alpha gradient + beta db`, for a bias with a value for each channel. Input: `dy`. Output: `db`, which is
    /// like the declared bias, or else a vector of the type of `dy`.
    pub fn backward_bias(&self) -> Result<Operation> {
        self.check_linear()?;
        let dy = self.layer.y();
        let db = self.epilogue.bias.map_or_else(|| TensorDesc::new(dy.dtype(), &dy.shape()[1..2]), Ok)?;
        BiasGradient::new(dy, &db).map(Operation::new)
    }

    /// A bias or a residual leaves the gradients as they are, but a scale or an activation would not.
    fn check_linear(&self) -> Result<()> {
        const LAYER: &str = "a layer whose gradient is taken";
        const EXPECTED: &str = "without a scale or an activation (apply their gradients to dy first)";
        require(self.epilogue.scale.is_none(), LAYER, EXPECTED, "a scale")?;
        require(self.epilogue.activation == Mode::Identity, LAYER, EXPECTED, self.epilogue.activation)
    }
}

/// What [`conv_fused`] does to each sum before it stores it: `activation(scale sum + bias + residual)`.
///
/// Each tensor is a vector with a value for each channel, or broadcasts to the result.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Epilogue<'a> {
    scale: Option<View<'a>>,
    bias: Option<View<'a>>,
    residual: Option<View<'a>>,
    activation: Activation,
}

impl<'a> Epilogue<'a> {
    /// One that does nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies by a tensor.
    pub fn scale(self, scale: impl Into<View<'a>>) -> Self {
        Self { scale: Some(scale.into()), ..self }
    }

    /// Adds a tensor.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Adds one more.
    pub fn residual(self, residual: impl Into<View<'a>>) -> Self {
        Self { residual: Some(residual.into()), ..self }
    }

    /// Ends with an activation.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }
}

/// Convolves `x` with `w`. [`Conv`] describes the shapes and the types.
pub fn conv<'a>(x: impl Into<View<'a>>, w: impl Into<View<'a>>, options: &ConvOptions) -> Result<Tensor> {
    conv_fused(x, w, options, Epilogue::new())
}

/// Convolves `x` with `w`, and applies an epilogue in the same kernel. After an epilogue, int8 gives fp32.
pub fn conv_fused<'a>(
    x: impl Into<View<'a>>,
    w: impl Into<View<'a>>,
    options: &ConvOptions,
    epilogue: Epilogue<'a>,
) -> Result<Tensor> {
    let x = x.into();
    let w = w.into();
    let Epilogue { scale, bias, residual, activation } = epilogue;
    let mut layer = Conv::new(x.desc(), w.desc(), options)?.activation(activation);
    [layer.epilogue.scale, layer.epilogue.bias, layer.epilogue.residual] =
        [scale, bias, residual].map(|view| view.map(|view| *view.desc()));
    if !x.desc().dtype().is_float() && layer.epilogue != ops::Epilogue::NONE {
        layer.layer = layer.layer.with_output(&layer.output_desc().with_dtype(crate::DType::F32)?)?;
    }
    let args = Args::new()
        .input("x", x)
        .input("w", w)
        .optional("scale", scale)
        .optional("bias", bias)
        .optional("residual", residual);
    layer.forward()?.evaluate(x.device(), args, ["y"]).map(|[y]| y)
}

one_call! {
    /// The gradient of a convolution's input, which was like `x`.
    pub fn conv_backward_data(dy, w; x: &TensorDesc, options: &ConvOptions) -> dx {
        Conv::new(&packed_like(x)?, w.desc(), options)?.output(dy.desc())?.backward_data()
    }

    /// The gradient of a convolution's filter, which was like `w`.
    pub fn conv_backward_weights(dy, x; w: &TensorDesc, options: &ConvOptions) -> dw {
        Conv::new(x.desc(), &packed_like(w)?, options)?.output(dy.desc())?.backward_weights()
    }

    /// The gradient of a convolution's bias: `dy` summed over every axis but the channels.
    pub fn conv_backward_bias(dy) -> db {
        let db = TensorDesc::new(dy.desc().dtype(), dy.desc().shape().get(1..2).unwrap_or_default())?;
        BiasGradient::new(dy.desc(), &db).map(Operation::new)
    }
}

/// The kind of algorithm that a convolution solver is, by its [number](crate::Solution::solver_id), if there is one.
pub fn conv_solver_family(solver_id: u32) -> Option<SolverFamily> {
    <ConvProblem as oxidnn_core::plan::Op>::SOLVERS.iter().find(|solver| solver.id() == solver_id)?.family()
}
