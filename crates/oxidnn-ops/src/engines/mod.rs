//! What the ops share: ways to walk tensors, on both kinds of device, that know no formula.

pub(crate) mod joint_walk;
pub(crate) mod map;
pub mod philox;
pub(crate) mod rows;
