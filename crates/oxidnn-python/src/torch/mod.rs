//! The hot path of `oxidnn.torch`: what runs when PyTorch's dispatcher calls one of our kernels.
//!
//! Python describes each op once for each [signature](signature), as a [recipe](recipe). Every later call like it is
//! replayed here and runs no Python code. Nothing links PyTorch: tensors and streams come through DLPack's C exchange
//! interface, and the rest from the functions in [`host`].

mod host;
mod kernel;
mod packed;
mod recipe;
mod scope;
mod signature;

pub use host::{Untraced, attach};
pub use kernel::Kernel;
pub use packed::{PackedWeights, Parameter};
pub use recipe::Recipe;
pub use scope::Scope;
