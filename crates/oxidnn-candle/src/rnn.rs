//! Recurrent layers. As in candle-nn, each is one layer in one direction, and a sequence is `[batch, steps, features]`.

use candle::{Error, Result, Tensor, bail};
pub use candle_nn::rnn::*;
use candle_nn::{Init, VarBuilder};
use oxidnn::{Rnn, RnnCell, RnnOptions, RnnWeightLayout, SequenceLayout, Sequences};

use crate::bridge::{Tensors, describe};

/// What both kinds of layer hold.
#[derive(Clone, Debug)]
struct Cell {
    options: RnnOptions,
    hidden: usize,
    /// For the input and for the state.
    weights: [Tensor; 2],
    biases: Option<[Tensor; 2]>,
}

impl Cell {
    /// Loads the parameters under PyTorch's names, which end with `suffix`.
    fn load(
        cell: RnnCell,
        [input, hidden]: [usize; 2],
        weights: [Init; 2],
        biases: [Option<Init>; 2],
        suffix: &str,
        vb: VarBuilder,
    ) -> Result<Self> {
        let rows = hidden * if cell == RnnCell::Lstm { 4 } else { 3 };
        let weight = |name, columns, init| vb.get_with_hints((rows, columns), &format!("weight_{name}_{suffix}"), init);
        let bias = |name, init| match init {
            Some(init) => vb.get_with_hints(rows, &format!("bias_{name}_{suffix}"), init),
            None => Tensor::zeros(rows, vb.dtype(), vb.device()),
        };
        let has_bias = biases.iter().any(Option::is_some);
        Ok(Self {
            options: RnnOptions::new(cell, input, hidden).bias(has_bias).weight_layout(RnnWeightLayout::PyTorch),
            hidden,
            weights: [weight("ih", input, weights[0])?, weight("hh", hidden, weights[1])?],
            biases: if has_bias { Some([bias("ih", biases[0])?, bias("hh", biases[1])?]) } else { None },
        })
    }

    fn zeros(&self, batch: usize) -> Result<Tensor> {
        Tensor::zeros((batch, self.hidden), self.weights[0].dtype(), self.weights[0].device())
    }

    /// The hidden state after every step, that after the last, and the last cell state if there is a first one.
    fn run(&self, x: &Tensor, h: &Tensor, c: Option<&Tensor>) -> Result<(Tensor, Tensor, Option<Tensor>)> {
        let (batch, steps, _) = x.dims3()?;
        if steps == 0 {
            bail!("a sequence must have at least one step, got the shape {:?}", x.dims());
        }
        let as_state = |state: &Tensor| state.unsqueeze(0);
        let inputs = Tensors::default()
            .with("weight_ih_l0", &self.weights[0])
            .with("weight_hh_l0", &self.weights[1])
            .with("bias_ih_l0", self.biases.as_ref().map(|biases| &biases[0]))
            .with("bias_hh_l0", self.biases.as_ref().map(|biases| &biases[1]))
            .with("x", x)
            .with("hx", &as_state(h)?)
            .with("cx", c.map(as_state).transpose()?.as_ref());

        let dtype = describe(x)?.dtype();
        let sequences = Sequences::uniform(SequenceLayout::BatchMajor, steps, batch);
        let layer = sequences.and_then(|sequences| Rnn::new(dtype, &sequences, &self.options)).map_err(Error::wrap)?;
        let layer = layer.initial_state(true, c.is_some()).final_state(false, c.is_some());
        let mut outputs = inputs.launch(if inputs.tracks_any() { layer.training() } else { layer.inference() })?;
        let y = outputs.take("y")?;
        let cy = c.map(|_| outputs.take("cy")).transpose()?;
        let saved = inputs.with_outputs(outputs);

        // A node of candle's graph has one result, so each has its own backward pass, and candle adds up their gradients.
        let y = saved.clone().record(y, backward(layer.clone(), c.map(|_| "dcy")))?;
        let cy = cy.map(|cy| saved.record(cy, backward(layer, Some("dy")))?.squeeze(0)).transpose()?;
        let hy = y.narrow(1, steps - 1, 1)?.squeeze(1)?.contiguous()?;
        Ok((y, hy, cy))
    }
}

/// The backward pass for one result. The `other` result's gradient, if there is one, is taken to be zero.
fn backward(layer: Rnn, other: Option<&'static str>) -> impl Fn(Tensors) -> Result<Tensors> {
    move |mut known| {
        if let Some(name) = other {
            let x = known.get("x")?;
            let zeros = Tensor::zeros(layer.desc(name).map_err(Error::wrap)?.shape(), x.dtype(), x.device())?;
            known = known.with(name, &zeros);
        }
        let known = known.run(layer.backward_data())?;
        let trains = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"].iter().any(|name| known.tracks(name));
        if trains { known.run(layer.backward_weights()) } else { Ok(known) }
    }
}

/// A long short-term memory layer.
///
/// [`RNN::seq`] returns every step's cell state, which only a call for each step can give.
/// [`forward_sequence`](Self::forward_sequence) takes all steps in one call.
#[derive(Clone, Debug)]
pub struct LSTM {
    cell: Cell,
    config: LSTMConfig,
}

impl LSTM {
    /// As [`candle_nn::LSTM::new`]. There too, the direction only chooses the parameters' names.
    pub fn new(in_dim: usize, hidden_dim: usize, config: LSTMConfig, vb: VarBuilder) -> Result<Self> {
        let suffix = match config.direction {
            Direction::Forward => format!("l{}", config.layer_idx),
            Direction::Backward => format!("l{}_reverse", config.layer_idx),
        };
        let weights = [config.w_ih_init, config.w_hh_init];
        let biases = [config.b_ih_init, config.b_hh_init];
        Ok(Self { cell: Cell::load(RnnCell::Lstm, [in_dim, hidden_dim], weights, biases, &suffix, vb)?, config })
    }

    /// What it was made with.
    pub fn config(&self) -> &LSTMConfig {
        &self.config
    }

    /// The hidden state after every step, as `[batch, steps, hidden]`, and the whole state after the last.
    pub fn forward_sequence(&self, input: &Tensor, state: &LSTMState) -> Result<(Tensor, LSTMState)> {
        let (y, h, Some(c)) = self.cell.run(input, &state.h, Some(&state.c))? else {
            bail!("the cell state is missing")
        };
        Ok((y, LSTMState { h, c }))
    }
}

impl RNN for LSTM {
    type State = LSTMState;

    fn zero_state(&self, batch_dim: usize) -> Result<LSTMState> {
        self.cell.zeros(batch_dim).map(|zeros| LSTMState::new(zeros.clone(), zeros))
    }

    fn step(&self, input: &Tensor, state: &LSTMState) -> Result<LSTMState> {
        Ok(self.forward_sequence(&input.unsqueeze(1)?, state)?.1)
    }

    fn states_to_tensor(&self, states: &[LSTMState]) -> Result<Tensor> {
        Tensor::stack(&Vec::from_iter(states.iter().map(LSTMState::h)), 1)
    }
}

/// As [`candle_nn::lstm`].
pub fn lstm(in_dim: usize, hidden_dim: usize, config: LSTMConfig, vb: VarBuilder) -> Result<LSTM> {
    LSTM::new(in_dim, hidden_dim, config, vb)
}

/// A layer of gated recurrent units. [`RNN::seq`] takes all steps in one call.
#[derive(Clone, Debug)]
pub struct GRU {
    cell: Cell,
    config: GRUConfig,
}

impl GRU {
    /// As [`candle_nn::GRU::new`].
    pub fn new(in_dim: usize, hidden_dim: usize, config: GRUConfig, vb: VarBuilder) -> Result<Self> {
        let weights = [config.w_ih_init, config.w_hh_init];
        let biases = [config.b_ih_init, config.b_hh_init];
        Ok(Self { cell: Cell::load(RnnCell::Gru, [in_dim, hidden_dim], weights, biases, "l0", vb)?, config })
    }

    /// What it was made with.
    pub fn config(&self) -> &GRUConfig {
        &self.config
    }

    /// The state after every step, as `[batch, steps, hidden]`, and that after the last.
    pub fn forward_sequence(&self, input: &Tensor, state: &GRUState) -> Result<(Tensor, GRUState)> {
        let (y, h, _) = self.cell.run(input, &state.h, None)?;
        Ok((y, GRUState { h }))
    }
}

impl RNN for GRU {
    type State = GRUState;

    fn zero_state(&self, batch_dim: usize) -> Result<GRUState> {
        self.cell.zeros(batch_dim).map(|h| GRUState { h })
    }

    fn step(&self, input: &Tensor, state: &GRUState) -> Result<GRUState> {
        Ok(self.forward_sequence(&input.unsqueeze(1)?, state)?.1)
    }

    fn seq_init(&self, input: &Tensor, init_state: &GRUState) -> Result<Vec<GRUState>> {
        let (_, steps, _) = input.dims3()?;
        if steps == 0 {
            return Ok(Vec::new());
        }
        // Callers may rely on each state being contiguous, as candle's are.
        let by_step = self.forward_sequence(input, init_state)?.0.transpose(0, 1)?.contiguous()?;
        (0..steps).map(|step| by_step.get(step).map(|h| GRUState { h })).collect()
    }

    /// As in candle-nn, this is `[batch, steps * hidden]`.
    fn states_to_tensor(&self, states: &[GRUState]) -> Result<Tensor> {
        Tensor::cat(&Vec::from_iter(states.iter().map(GRUState::h)), 1)
    }
}

/// As [`candle_nn::gru`].
pub fn gru(in_dim: usize, hidden_dim: usize, config: GRUConfig, vb: VarBuilder) -> Result<GRU> {
    GRU::new(in_dim, hidden_dim, config, vb)
}
