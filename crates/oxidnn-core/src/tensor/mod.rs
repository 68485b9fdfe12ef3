//! Element types, tensor descriptions, and the one way to walk their strides.

mod desc;
mod dtype;
mod fill;
mod host;
mod per_axis;
mod walk;

pub use desc::{Dims, Layout, MAX_RANK, TensorDesc, VECTOR_BYTES};
pub use dtype::{DType, Element, Number};
pub use fill::{Fill, Filler};
pub use host::HostView;
pub use per_axis::PerAxis;
pub use walk::Walk;
