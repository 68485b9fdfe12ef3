//! What the ops share: activation functions, random numbers, and ways to walk tensors on both kinds of device.

pub mod activation;
#[cfg(feature = "map")]
pub mod cast;
#[cfg(feature = "pointwise")]
pub mod formula;
pub(crate) mod joint_walk;
#[cfg(feature = "map")]
pub(crate) mod map;
pub mod philox;
#[cfg(feature = "indexing")]
pub(crate) mod resample;
#[cfg(feature = "rows")]
pub(crate) mod rows;
