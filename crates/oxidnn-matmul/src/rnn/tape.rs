//! What training's passes hand to each other. Both tensors have the type of `x`, and zeros in rows of padding.
//!
//! `reserve` is a matrix of *records* for each layer and direction, and then the input of each layer but the first.
//! `deltas` is one matrix for each layer and direction. Every matrix has the rows of `x`, and gates are in the order of
//! the weights, so the weight gradient is plain products of their columns.
//!
//! ```text
//!          record                                               deltas (gradients of)
//! plain    h', h                                                W x + R h
//! LSTM     the 4 gates, c, [h' before its projection], h        W x + R h, [h' after its projection]
//! GRU      the 3 gates, the new gate's R h + b, h               W x, R h
//! ```

use oxidnn_core::tensor::DType;

use super::{RnnCell, RnnOptions};

/// Columns and offsets, in elements. `sweep.cuh` has a mirror, and `persistent.cu` works them out as constants.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tape {
    /// In a record: the input of the projection.
    pub unprojected: usize,
    /// In a record: the state that the step started from.
    pub previous: usize,
    pub record_width: usize,
    /// In the deltas: the gradient of `R h`.
    pub hidden_delta: usize,
    /// In the deltas: the gradient of the projection's output.
    pub projected_delta: usize,
    pub delta_width: usize,
}

impl Tape {
    pub fn new(options: &RnnOptions) -> Self {
        let hidden = options.hidden;
        let gates = options.gate_width();
        let unprojected = if options.gates() > 1 { gates + hidden } else { gates };
        let previous = if options.projection > 0 { unprojected + hidden } else { unprojected };
        let hidden_delta = if options.cell == RnnCell::Gru { gates } else { 0 };
        let projected_delta = hidden_delta + gates;
        let record_width = previous + options.state_width();
        let delta_width = projected_delta + options.projection;
        Self { unprojected, previous, record_width, hidden_delta, projected_delta, delta_width }
    }
}

impl super::RnnProblem {
    /// The type of the gradient that a backward sweep reads. Between layers it stays fp32: it often nearly cancels against
    /// what comes from the next step, and its rounding would then be most of the result.
    pub(super) fn swept_gradient_dtype(&self) -> DType {
        if self.options.layers > 1 { DType::F32 } else { self.dtype }
    }

    /// Where the records of one direction of one layer start in `reserve`.
    pub(super) fn records_at(&self, layer: usize, direction: usize) -> usize {
        (layer * self.options.directions + direction) * self.sequences.rows() * Tape::new(&self.options).record_width
    }

    /// Where the input of a layer other than the first starts in `reserve`.
    pub(super) fn input_at(&self, layer: usize) -> usize {
        self.records_at(self.options.layers, 0) + (layer - 1) * self.sequences.rows() * self.options.output_width()
    }

    /// Where the matrix of one direction of one layer starts in `deltas`.
    pub(super) fn deltas_at(&self, layer: usize, direction: usize) -> usize {
        (layer * self.options.directions + direction) * self.sequences.rows() * Tape::new(&self.options).delta_width
    }
}
