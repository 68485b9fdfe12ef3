//! Scaled dot-product attention, `y = dropout(softmax(scale q k^T + bias)) v`, and its gradients.
//!
//! No solver stores the score matrix. The forward pass keeps a running maximum and sum for each query, and the backward
//! pass computes the weights again from their log-sum-exp.
//!
//! A position (query, key) is **hidden** if it is outside the window or the sample's lengths, if its mask is zero, or if
//! its bias is minus infinity. A hidden position has no term in any sum, so what its query, key or value holds is never
//! multiplied by zero.

mod arguments;
mod cpu;
mod gpu;
mod problem;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;
mod window;

use oxidnn_core::plan::{Op, Solver};
use oxidnn_ops::register;

pub use problem::{Attention, MAX_HEAD_SIZE, Settings, Sizes};
pub use window::Diagonal;

register!("attention", Attention, random::random);

impl Op for Attention {
    const SOLVERS: &'static [Solver<Self>] = &[
        Solver::cpu(1001, "attention_cpu", cpu::solve),
        Solver::gpu(1002, "attention_portable", gpu::portable::solve),
        Solver::gpu(1003, "attention_wave", gpu::wave::solve),
        Solver::gpu(1004, "attention_sm90", gpu::sm90::solve),
        Solver::gpu(1005, "attention_widened", gpu::widened::solve),
    ];
}
