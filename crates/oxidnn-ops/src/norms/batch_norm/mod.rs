//! Batch normalisation, with a residual and an activation in both directions.
//!
//! ```text
//! y = activation(scale (x - mean) inv_std + bias + residual)      inv_std = 1 / sqrt(variance + epsilon)
//! ```
//!
//! A *feature* is what has a mean of its own: a channel, or one position of a channel. Every solver makes up to three
//! *sweeps* over a feature's values: one to measure them, one to sum their gradients, and one to write the result.
//!
//! Values are summed as distances from a *centre*, the median of three of them. That keeps the variance accurate in f32
//! however large the mean is, with a single sweep. If the sums show that the squares left the range of f32, or that the
//! centre is an outlier, the feature is measured again in f64.

mod cpu;
mod gpu;
mod problem;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;
mod registration;
#[cfg(test)]
mod tests;

use oxidnn_core::plan::{Op, Solver};

pub use problem::{BatchNorm, Layer, Pass, Running, Statistics};
pub use registration::{OP, PassName, Settings};

impl Op for BatchNorm {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::gpu(1001, "resident_sm80", gpu::solve_resident),
        Solver::gpu(1002, "streamed_portable", gpu::solve_portable),
        Solver::cpu(1003, "sweeps_cpu", cpu::solve),
        Solver::cpu(1004, "inference_cpu", cpu::inference::solve),
    ];
}
