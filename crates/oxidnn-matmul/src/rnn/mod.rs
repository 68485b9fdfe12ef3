//! Recurrent layers: ReLU and tanh RNN, LSTM and GRU.
//!
//! An [`RnnProblem`] is one pass of a network over a batch of [`Sequences`]. Each pass is a plain function of its
//! operands: training's forward pass writes `reserve`, the data gradient reads that and writes `deltas`, and the weight
//! gradient reads both. `tape.rs` lays those two out, the same for every solver and device.
//!
//! All solvers share one `schedule`. The products over all steps at once are pointwise convolutions, and a solver
//! supplies only the *sweep*: one layer's recurrence through time.

mod cpu;
mod gpu;
mod options;
mod problem;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;
mod registration;
mod schedule;
mod sequences;
mod sweep;
mod tape;
mod task;
#[cfg(test)]
mod tests;
mod weights;

use oxidnn_core::plan::{Op, Solver};

pub use options::{RnnCell, RnnOptions, RnnStates, RnnWeightLayout};
pub use problem::{RnnPass, RnnProblem};
pub use registration::{OP, Settings};
pub use sequences::{SequenceLayout, Sequences};
pub use weights::{RnnParameter, Weights};

impl Op for RnnProblem {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "rnn_persistent", gpu::persistent::solve),
        Solver::gpu(1002, "rnn_steps", gpu::steps::solve),
        Solver::cpu(1003, "rnn_cpu", cpu::solve),
    ];
}
