//! A network's settings, as users give them.

use oxidnn_core::{Result, named_enum, require};

const WIDEST: usize = 1 << 20;
const MOST_LAYERS: usize = 1024;

named_enum! {
    /// What one step of one layer computes.
    #[non_exhaustive]
    pub enum RnnCell as "the cell" {
        /// `h' = max(W x + R h + b, 0)`.
        Relu = "relu",
        /// `h' = tanh(W x + R h + b)`.
        Tanh = "tanh",
        /// Long short-term memory, without peepholes.
        Lstm = "lstm",
        /// A gated recurrent unit that resets after the recurrent product, as PyTorch's and MIOpen's do.
        Gru = "gru",
    }
}

named_enum! {
    /// How the parameters are stored, and the order of their gates.
    #[non_exhaustive]
    pub enum RnnWeightLayout as "the weight layout" {
        /// One flat tensor, `w`. An LSTM's gates are input, forget, output, new; a GRU's are update, reset, new.
        Miopen = "miopen",
        /// A tensor for each matrix and bias, under PyTorch's names, such as `weight_hh_l0_reverse`. An LSTM's gates
        /// are input, forget, new, output; a GRU's are reset, update, new.
        PyTorch = "pytorch",
    }
}

/// Which of the optional states a problem has. Going backward, each stands for its gradient.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RnnStates {
    /// `hx` and `cx`.
    pub initial: [bool; 2],
    /// `hy` and `cy`.
    pub last: [bool; 2],
}

/// A stack of recurrent layers. The default is one layer in one direction, with biases, in MIOpen's weight layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct RnnOptions {
    pub(super) cell: RnnCell,
    pub(super) input: usize,
    pub(super) hidden: usize,
    pub(super) projection: usize,
    pub(super) layers: usize,
    pub(super) directions: usize,
    pub(super) bias: bool,
    pub(super) skip_input: bool,
    pub(super) layout: RnnWeightLayout,
}

impl RnnOptions {
    /// Layers of `hidden` units, the first of which reads rows of `input` elements.
    pub fn new(cell: RnnCell, input: usize, hidden: usize) -> Self {
        let layout = RnnWeightLayout::Miopen;
        Self { cell, input, hidden, projection: 0, layers: 1, directions: 1, bias: true, skip_input: false, layout }
    }

    /// The number of layers. Each reads the output of the one before.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Gives each layer a second set of weights, which runs from a sequence's end to its start.
    pub fn bidirectional(self, bidirectional: bool) -> Self {
        Self { directions: 1 + usize::from(bidirectional), ..self }
    }

    /// Whether each layer has its two biases.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Drops the first layer's input matrix: `x` itself is added to every gate, so it must be as wide as one.
    pub fn skip_input(self, skip_input: bool) -> Self {
        Self { skip_input, ..self }
    }

    /// Multiplies an LSTM's output by one more matrix, down to `width` elements. 0 means no projection.
    pub fn projection(self, width: usize) -> Self {
        Self { projection: width, ..self }
    }

    /// How the parameters are stored.
    pub fn weight_layout(self, layout: RnnWeightLayout) -> Self {
        Self { layout, ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        for (name, value, most) in [
            ("the input width", self.input, WIDEST),
            ("the hidden size", self.hidden, WIDEST),
            ("the number of layers", self.layers, MOST_LAYERS),
        ] {
            require((1..=most).contains(&value), name, format_args!("from 1 to {most}"), value)?;
        }
        let hidden = format_args!("the hidden size, {}", self.hidden);
        require(!self.skip_input || self.input == self.hidden, "the input width in skip mode", hidden, self.input)?;
        require(self.projection == 0 || self.cell == RnnCell::Lstm, "a cell with a projection", "lstm", self.cell)?;
        require(self.projection <= self.hidden, "the projection", format_args!("at most {hidden}"), self.projection)
    }

    pub(super) fn gates(&self) -> usize {
        match self.cell {
            RnnCell::Relu | RnnCell::Tanh => 1,
            RnnCell::Lstm => 4,
            RnnCell::Gru => 3,
        }
    }

    /// The elements of all gates of one direction.
    pub(super) fn gate_width(&self) -> usize {
        self.gates() * self.hidden
    }

    /// The position of each gate, listed in PyTorch's order.
    pub(super) fn gate_order(&self) -> [usize; 4] {
        match (self.layout, self.cell) {
            (RnnWeightLayout::Miopen, RnnCell::Lstm) => [0, 1, 3, 2],
            (RnnWeightLayout::Miopen, RnnCell::Gru) => [1, 0, 2, 3],
            _ => [0, 1, 2, 3],
        }
    }

    /// The elements of `h`.
    pub(super) fn state_width(&self) -> usize {
        if self.projection > 0 { self.projection } else { self.hidden }
    }

    pub(super) fn output_width(&self) -> usize {
        self.directions * self.state_width()
    }

    pub(super) fn input_width(&self, layer: usize) -> usize {
        if layer == 0 { self.input } else { self.output_width() }
    }
}
