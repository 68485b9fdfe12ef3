//! Pooling: the maximum or the mean of a window that moves over one to three spatial axes, and its gradient.
//!
//! A [`Pooling`] checks the shapes once, and a [`PoolProblem`] is one pass of it. The gradient of a maximum goes to the
//! element that the forward pass named in `indices`. Each element of `dx` is summed by one thread, so nothing is
//! added atomically, and an index that names no element of its window sends its gradient nowhere.

mod axis;
mod cpu;
mod gpu;
mod options;
mod problem;
#[cfg(feature = "generators")]
mod random;
#[cfg(feature = "reference")]
mod reference;
mod registration;

pub use axis::Window;
pub use options::{IndexMode, PoolMode, PoolOptions};
pub use problem::{PoolProblem, Pooling};
pub use registration::{OP, Settings};
