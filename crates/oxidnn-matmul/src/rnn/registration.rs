//! Recurrent layers by their settings and named tensors.

use oxidnn_core::Result;
use oxidnn_ops::registration::{Registered, Tensors};
use oxidnn_ops::{register, settings};

use super::{RnnCell, RnnOptions, RnnPass, RnnProblem, RnnStates, RnnWeightLayout, SequenceLayout, Sequences};

register!("rnn", RnnProblem, super::random::random);

settings! {
    /// What selects a kernel. Every tensor's shape follows from this, so tensors give only their type and their presence.
    pub struct Settings {
        /// What is computed.
        pub pass: RnnPass,
        /// What one step of one layer computes.
        pub cell: RnnCell,
        /// The width of `x`.
        pub input: usize,
        /// The units of a layer.
        pub hidden: usize,
        /// The width that an LSTM's output is projected to, or 0.
        pub projection: usize,
        /// The number of layers.
        pub layers: usize,
        /// Whether each layer also runs in reverse.
        pub bidirectional: bool,
        /// Whether each layer has biases.
        pub bias: bool,
        /// Whether the first layer has no input matrix.
        #[serde(default)]
        pub skip_input: bool,
        /// How the parameters are stored.
        pub weight_layout: RnnWeightLayout,
        /// Whether runs take the scalars `dropout` and `seed`.
        #[serde(default)]
        pub dropout: bool,
        /// The order of the rows of `x` and `y`.
        pub layout: SequenceLayout,
        /// The most steps of a sequence.
        pub steps: usize,
        /// The number of sequences.
        pub batch: usize,
        /// Each sequence's steps, if they differ.
        pub lengths: Option<Vec<usize>>,
        /// Each step's sequences, in place of the three settings above.
        pub batch_sizes: Option<Vec<usize>>,
    }
}

impl Registered for RnnProblem {
    type Settings = Settings;

    fn build(settings: &Settings, tensors: &Tensors) -> Result<Self> {
        let options = RnnOptions::new(settings.cell, settings.input, settings.hidden)
            .projection(settings.projection)
            .layers(settings.layers)
            .bidirectional(settings.bidirectional)
            .bias(settings.bias)
            .skip_input(settings.skip_input)
            .weight_layout(settings.weight_layout);
        let sequences = match (&settings.batch_sizes, &settings.lengths) {
            (Some(sizes), _) => Sequences::from_batch_sizes(settings.layout, sizes)?,
            (None, Some(lengths)) => Sequences::new(settings.layout, settings.steps, lengths)?,
            (None, None) => Sequences::uniform(settings.layout, settings.steps, settings.batch)?,
        };
        let [hx, cx, hy, cy] = ["hx", "cx", "hy", "cy"].map(|name| tensors.has(name));
        let states = RnnStates { initial: [hx, cx], last: [hy, cy] };
        Self::new(&options, &sequences, tensors.required("x")?.dtype(), states, settings.dropout, settings.pass)
    }

    fn settings(&self) -> Settings {
        let Self { options, sequences, .. } = self;
        Settings {
            pass: self.pass,
            cell: options.cell,
            input: options.input,
            hidden: options.hidden,
            projection: options.projection,
            layers: options.layers,
            bidirectional: options.directions == 2,
            bias: options.bias,
            skip_input: options.skip_input,
            weight_layout: options.layout,
            dropout: self.dropout,
            layout: sequences.layout(),
            steps: sequences.steps(),
            batch: sequences.batch(),
            lengths: (!sequences.table().is_empty()).then(|| sequences.lengths()),
            batch_sizes: None,
        }
    }
}
