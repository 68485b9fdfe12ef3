//! Recurrent layers.

use oxidnn_core::plan::Problem;
use oxidnn_core::{invalid, require};
pub use oxidnn_matmul::rnn::{RnnCell, RnnOptions, RnnParameter, RnnWeightLayout, SequenceLayout, Sequences};
use oxidnn_matmul::rnn::{RnnPass, RnnProblem, RnnStates, Weights};

use crate::layer::one_call;
use crate::{DType, Operation, Result, TensorDesc};

/// A stack of recurrent layers over one batch of sequences, from which each pass is an [`Operation`].
///
/// Every tensor is packed and row-major, and has one type: fp32, fp16 or bf16. Sums and the cell state are fp32.
///
/// | Tensor, and its gradient | Shape |
/// | --- | --- |
/// | `x`, `dx` | [`Sequences::shape`] of the input width |
/// | `y`, `dy` | The same of the directions times the state width, forward half first |
/// | `w`, `dw` | Flat. In PyTorch's layout: `weight_ih_l0`, `dweight_ih_l0` and so on |
/// | `hx`, `hy`, `dhx`, `dhy` | `[layers * directions, batch, state width]` |
/// | `cx`, `cy`, `dcx`, `dcy` | `[layers * directions, batch, hidden]` |
/// | `reserve`, `deltas` | Flat and opaque: they pass from one of training's passes to the next |
///
/// The state width is the projection's, or else the hidden size. Padding is never read, and is written as zeros.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rnn {
    options: RnnOptions,
    weights: Weights,
    sequences: Sequences,
    dtype: DType,
    states: RnnStates,
    dropout: Option<f64>,
}

impl Rnn {
    /// Checks the sizes. There are no states at first: every sequence starts from zeros, and only `y` comes back.
    pub fn new(dtype: DType, sequences: &Sequences, options: &RnnOptions) -> Result<Self> {
        let weights = Weights::new(options)?;
        let sequences = sequences.clone();
        let states = RnnStates::default();
        let rnn = Self { options: *options, weights, sequences, dtype, states, dropout: None };
        rnn.problem(RnnPass::BackwardData).map(|_| rnn)
    }

    /// Whether the forward passes read `hx`, and an LSTM's `cx`. The data gradient then writes `dhx` and `dcx`.
    pub fn initial_state(mut self, h: bool, c: bool) -> Self {
        self.states.initial = [h, c];
        self
    }

    /// Whether the forward passes write `hy`, and an LSTM's `cy`. The data gradient then reads `dhy` and `dcy`.
    pub fn final_state(mut self, h: bool, c: bool) -> Self {
        self.states.last = [h, c];
        self
    }

    /// Drops this share of the input of every layer but the first, in training. [`training`](Self::training) and
    /// [`backward_data`](Self::backward_data) then take the integer `seed` (0): give both the same, and each step of
    /// training another.
    pub fn dropout(self, rate: f64) -> Result<Self> {
        require((0.0..=1.0).contains(&rate), "the dropout rate", "from 0 to 1", rate)?;
        Ok(Self { dropout: Some(rate), ..self })
    }

    /// The description of any tensor of any pass.
    pub fn desc(&self, name: &str) -> Result<TensorDesc> {
        let problems = RnnPass::ALL.iter().map(|&pass| self.problem(pass)).collect::<Result<Vec<_>>>()?;
        let operand = problems.iter().flat_map(Problem::operands).find(|operand| operand.name == name);
        operand.map(|operand| operand.desc).ok_or_else(|| invalid("the tensor", "one that this network has", name))
    }

    /// Where a parameter is stored, if the layer has it: the name of the tensor that holds it, and the description and the
    /// offset that [`Tensor::view`](crate::Tensor::view) takes. Direction 1 is the reverse one. Its gradient is in the same place.
    ///
    /// Each gate has `hidden` consecutive rows, in the order of the [`RnnWeightLayout`].
    pub fn parameter(
        &self,
        layer: usize,
        direction: usize,
        parameter: RnnParameter,
    ) -> Option<(&'static str, TensorDesc, usize)> {
        let placed = self.weights.get(layer, direction, parameter)?;
        let desc = TensorDesc::new(self.dtype, &placed.shape).ok()?.aligned_to(placed.offset * self.dtype.size());
        Some((placed.names[0], desc, placed.offset))
    }

    /// Inputs: `x`, `w` and the initial states. Outputs: `y` and the final states.
    pub fn inference(&self) -> Result<Operation> {
        self.operation(RnnPass::Inference)
    }

    /// Training's forward pass: [`inference`](Self::inference) with dropout, and one more output, `reserve`.
    pub fn training(&self) -> Result<Operation> {
        self.operation(RnnPass::Training)
    }

    /// Inputs: `dy`, `w`, `reserve` and the final states' gradients. Outputs: `dx`, `deltas` and the initial states'
    /// gradients.
    pub fn backward_data(&self) -> Result<Operation> {
        self.operation(RnnPass::BackwardData)
    }

    /// Inputs: `x`, `reserve` and `deltas`. Output: `dw`, which is overwritten.
    pub fn backward_weights(&self) -> Result<Operation> {
        self.operation(RnnPass::BackwardWeights)
    }

    fn problem(&self, pass: RnnPass) -> Result<RnnProblem> {
        RnnProblem::new(&self.options, &self.sequences, self.dtype, self.states, self.dropout.is_some(), pass)
    }

    fn operation(&self, pass: RnnPass) -> Result<Operation> {
        let mut operation = Operation::new(self.problem(pass)?);
        if let Some(rate) = self.dropout.filter(|_| operation.scalars.get("dropout").is_some()) {
            operation.scalars.set("dropout", rate)?;
        }
        Ok(operation)
    }
}

one_call! {
    /// Runs a network from zero states, with its weights in one flat tensor, and returns `y`.
    ///
    /// ```
    /// use oxidnn::{Device, RnnCell, RnnOptions, SequenceLayout, Sequences, Tensor};
    ///
    /// let device = Device::auto()?;
    /// // h' = max(x + 10 h, 0), over two sequences of which the first has one step and then padding.
    /// let options = RnnOptions::new(RnnCell::Relu, 1, 1).bias(false);
    /// let w = Tensor::from_slice(&device, &[2], &[1.0f32, 10.0])?;
    /// let sequences = Sequences::new(SequenceLayout::BatchMajor, 2, &[1, 2])?;
    /// let x = Tensor::from_slice(&device, &[2, 2, 1], &[1.0, f32::NAN, 2.0, 3.0])?;
    /// assert_eq!(oxidnn::rnn(&x, &w, &sequences, &options)?.to_vec::<f32>()?, [1.0, 0.0, 2.0, 23.0]);
    /// # Ok::<(), oxidnn::Error>(())
    /// ```
    pub fn rnn(x, w; sequences: &Sequences, options: &RnnOptions) -> y {
        Rnn::new(x.desc().dtype(), sequences, options)?.inference()
    }
}
