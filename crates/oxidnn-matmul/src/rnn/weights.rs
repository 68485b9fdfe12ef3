//! The offset and the shape of each matrix and bias.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use oxidnn_core::Result;

use super::{RnnOptions, RnnWeightLayout};

/// One of the parameters of a layer's direction. Matrices are row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RnnParameter {
    /// `W`, which multiplies the input: `[gates * hidden, input width]`.
    InputMatrix,
    /// `R`, which multiplies the state: `[gates * hidden, state width]`.
    HiddenMatrix,
    /// Added to `W x`: `[gates * hidden]`.
    InputBias,
    /// Added to `R h`: `[gates * hidden]`.
    HiddenBias,
    /// An LSTM's projection: `[state width, hidden]`.
    Projection,
}

use RnnParameter::*;

/// One parameter of one direction of one layer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Placed {
    /// The operand that holds it, and the one that holds its gradient.
    pub names: [&'static str; 2],
    /// In elements.
    pub offset: usize,
    /// A matrix's two lengths, or a bias's one.
    pub shape: Vec<usize>,
    key: (usize, usize, RnnParameter),
}

impl Placed {
    pub(super) fn len(&self) -> usize {
        self.shape.iter().product()
    }
}

/// Every parameter of a network, in the order of MIOpen's buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Weights(Vec<Placed>);

impl Weights {
    /// Checks the options. MIOpen has no projections: they follow the biases.
    pub fn new(options: &RnnOptions) -> Result<Self> {
        options.validate()?;
        let mut all = Vec::new();
        let mut end = 0;
        for section in [&[InputMatrix, HiddenMatrix][..], &[InputBias, HiddenBias], &[Projection]] {
            for (layer, &parameter) in (0..options.layers).flat_map(|layer| section.iter().map(move |it| (layer, it))) {
                let Some((stem, shape)) = describe(options, layer, parameter) else { continue };
                for (direction, suffix) in ["", "_reverse"][..options.directions].iter().enumerate() {
                    let (names, offset) = match options.layout {
                        RnnWeightLayout::Miopen => (["w", "dw"], end),
                        RnnWeightLayout::PyTorch => {
                            (["", "d"].map(|prefix| intern(format!("{prefix}{stem}_l{layer}{suffix}"))), 0)
                        }
                    };
                    end += shape.iter().product::<usize>();
                    all.push(Placed { names, offset, shape: shape.clone(), key: (layer, direction, parameter) });
                }
            }
        }
        Ok(Self(all))
    }

    /// One parameter, if the network has it.
    pub fn get(&self, layer: usize, direction: usize, parameter: RnnParameter) -> Option<&Placed> {
        self.0.iter().find(|placed| placed.key == (layer, direction, parameter))
    }

    /// The elements of all parameters.
    pub fn elements(&self) -> usize {
        self.0.iter().map(Placed::len).sum()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = ((usize, usize, RnnParameter), &Placed)> {
        self.0.iter().map(|placed| (placed.key, placed))
    }
}

/// PyTorch's name and the shape, if the layer has this parameter.
fn describe(options: &RnnOptions, layer: usize, parameter: RnnParameter) -> Option<(&'static str, Vec<usize>)> {
    let rows = options.gate_width();
    match parameter {
        InputMatrix => {
            (layer > 0 || !options.skip_input).then(|| ("weight_ih", vec![rows, options.input_width(layer)]))
        }
        HiddenMatrix => Some(("weight_hh", vec![rows, options.state_width()])),
        InputBias => options.bias.then(|| ("bias_ih", vec![rows])),
        HiddenBias => options.bias.then(|| ("bias_hh", vec![rows])),
        Projection => (options.projection > 0).then(|| ("weight_hr", vec![options.projection, options.hidden])),
    }
}

/// Operands' names live for ever. The limit on layers bounds how many there are.
fn intern(name: String) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let name = names.get(name.as_str()).copied().unwrap_or_else(|| name.leak());
    names.insert(name);
    name
}
