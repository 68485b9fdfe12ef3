//! Convolution.

pub use oxidnn_core::plan::Family as SolverFamily;
use oxidnn_matmul::bias_gradient::BiasGradient;
pub use oxidnn_matmul::conv::ConvOptions;
use oxidnn_matmul::conv::{ConvProblem, Layer, Pass};
use oxidnn_matmul::conv_formats::ConvFormats;
#[doc(hidden)]
pub use oxidnn_matmul::conv_formats::{Cast, Format, VectorLayout};
use oxidnn_matmul::post_ops::default_output_type;
use oxidnn_ops::prologue::{self, Prologue};

use crate::layer::one_call;
use crate::post_op::{List, usual};
use crate::tensor::packed_like;
use crate::{Activation, Args, Epilogue, Operation, PostOp, Result, Tensor, TensorDesc, View};

/// A convolution layer over one to three spatial axes, from which each pass is an [`Operation`].
///
/// `x` is `[batch, channels, spatial...]` and `w` is `[filters, channels / groups, taps...]`, each with any strides. As
/// in every framework, the filter is not flipped. A pass's two inputs share a type, fp32, fp16 or bf16, and it writes
/// that type or fp32. int8 goes forward only, into int32, int8 or a float. e4m3 and e5m2, in any pairing, go
/// forward or into a data gradient, and write any float.
#[derive(Clone, Debug)]
#[must_use]
pub struct Conv {
    layer: Layer,
    /// The input's scale and bias, and the activation that follows those.
    input_terms: [Option<TensorDesc>; 2],
    input_activation: Activation,
    /// The scale, the bias and the residual.
    terms: [Option<TensorDesc>; 3],
    activation: Activation,
    /// What follows those four.
    further: Vec<PostOp>,
    constant_weights: bool,
    formats: [Format; 3],
}

impl Conv {
    /// Checks the shapes. For a gradient, `x` or `w` describes the gradient to be written.
    pub fn new(x: &TensorDesc, w: &TensorDesc, options: &ConvOptions) -> Result<Self> {
        let layer = Layer::new(x, w, options)?;
        Ok(Self {
            layer,
            input_terms: [None; 2],
            input_activation: Activation::Identity,
            terms: [None; 3],
            activation: Activation::Identity,
            further: Vec::new(),
            constant_weights: false,
            formats: Default::default(),
        })
    }

    /// What `y` and `dy` are. By default they are packed, with the layout and the type of `x`, or int32 for int8 and bf16 for fp8.
    pub fn output_desc(&self) -> &TensorDesc {
        self.layer.y()
    }

    /// Gives `y` and `dy` other strides, or another type.
    pub fn output(self, y: &TensorDesc) -> Result<Self> {
        Ok(Self { layer: self.layer.with_output(y)?, ..self })
    }

    /// Multiplies `x` by a vector with a value for each channel, as the forward pass loads it.
    ///
    /// With the next two methods this makes the *prologue*, which is a norm in inference and an activation:
    /// `input_activation(input_scale x + input_bias)`. Its result is rounded to the type of `x`, and padded after that.
    pub fn input_scale(mut self, scale: &TensorDesc) -> Self {
        self.input_terms[0] = Some(*scale);
        self
    }

    /// Then adds such a vector to `x`.
    pub fn input_bias(mut self, bias: &TensorDesc) -> Self {
        self.input_terms[1] = Some(*bias);
        self
    }

    /// Then applies an activation to `x`.
    pub fn input_activation(self, input_activation: Activation) -> Self {
        Self { input_activation, ..self }
    }

    /// Multiplies the forward sums by a tensor: a vector with a value for each channel, or one that broadcasts to `y`.
    pub fn scale(mut self, scale: &TensorDesc) -> Self {
        self.terms[0] = Some(*scale);
        self
    }

    /// Adds a tensor to the forward sums, shaped like [`scale`](Self::scale).
    pub fn bias(mut self, bias: &TensorDesc) -> Self {
        self.terms[1] = Some(*bias);
        self
    }

    /// Adds one more, usually of the whole shape of `y`.
    pub fn residual(mut self, residual: &TensorDesc) -> Self {
        self.terms[2] = Some(*residual);
        self
    }

    /// Applies an activation after those three.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Appends a post-op to the forward pass, after all that the four methods above declare.
    pub fn then(mut self, post_op: PostOp) -> Result<Self> {
        self.further.push(post_op);
        self.post_ops().checked().map(|_| self)
    }

    fn post_ops(&self) -> List {
        let mut list = usual(self.terms, self.activation);
        list.0.extend(&self.further);
        list
    }

    /// Declares that `w` does not change between runs, which then take it from [`Plan::pack`](crate::Plan::pack).
    pub fn constant_weights(self, constant_weights: bool) -> Self {
        Self { constant_weights, ..self }
    }

    /// MIOpen's vector layouts and cast types of x, w and y, for the C interface.
    #[doc(hidden)]
    pub fn formats(self, formats: [Format; 3]) -> Self {
        Self { formats, ..self }
    }

    fn pass(&self, pass: Pass, post_ops: &List) -> Result<Operation> {
        let is_packed = self.constant_weights && pass != Pass::BackwardWeights;
        let problem = ConvProblem::new(self.layer, pass, post_ops.checked()?, is_packed)?;
        let prologue = Prologue { vectors: self.input_terms, activation: self.input_activation.mode() };
        let mut operation = Operation::from_case(ConvFormats::case(problem.with_prologue(prologue)?, self.formats)?);
        self.input_activation.set_defaults_of(prologue::PARAMETERS, &mut operation.scalars)?;
        post_ops.set_defaults(operation)
    }

    /// `y = activation(alpha scale conv(x, w) + bias + residual_scale residual + beta y)`
    ///
    /// Inputs: `x`, `w`, and `scale`, `bias`, `residual`, `input_scale` and `input_bias` if declared. Output: `y`. Scalars: `alpha` (1), `beta` (0,
    /// and then `y` is not read) and `residual_scale` (1). An int32 `y` is the plain sum, and takes none of these.
    pub fn forward(&self) -> Result<Operation> {
        self.pass(Pass::Forward, &self.post_ops())
    }

    /// `dx = alpha gradient + beta dx`. Inputs: `dy`, `w`. Output: `dx`.
    pub fn backward_data(&self) -> Result<Operation> {
        self.backward_data_then(&[])
    }

    /// The same with post-ops on `dx`, such as the gradient of the activation that made `x`, and then a [`PostOp::Sum`].
    pub fn backward_data_then(&self, post_ops: &[PostOp]) -> Result<Operation> {
        self.post_ops().check_linear()?;
        self.pass(Pass::BackwardData, &List(post_ops.to_vec()))
    }

    /// `dw = alpha gradient + beta dw`. Inputs: `x`, `dy`. Output: `dw`.
    pub fn backward_weights(&self) -> Result<Operation> {
        self.post_ops().check_linear()?;
        self.pass(Pass::BackwardWeights, &List::default())
    }

    /// `db = alpha gradient + beta db`, for a bias with a value for each channel. Input: `dy`. Output: `db`, which is
    /// like the declared bias, or else a vector of the type of `dy`.
    pub fn backward_bias(&self) -> Result<Operation> {
        self.post_ops().check_linear()?;
        let dy = self.layer.y();
        let db = self.post_ops().bias().map_or_else(|| TensorDesc::new(dy.dtype(), &dy.shape()[1..2]), Ok)?;
        BiasGradient::new(dy, &db).map(Operation::new)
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
    let layer = Conv { further: epilogue.list().0, ..Conv::new(x.desc(), w.desc(), options)? };
    let y = layer.output_desc().with_dtype(default_output_type(x.desc().dtype(), !layer.further.is_empty()))?;
    let layer = layer.output(&y)?;
    let args = epilogue.bind(Args::new().input("x", x).input("w", w));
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
