//! What the ops share: activation functions, random numbers, and ways to walk tensors on both kinds of device.

pub mod activation;
pub mod formula;
pub(crate) mod joint_walk;
pub(crate) mod map;
pub mod philox;
pub(crate) mod rows;
