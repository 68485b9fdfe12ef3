//! Ops that select and join elements.

pub mod cat;
pub mod getitem;
