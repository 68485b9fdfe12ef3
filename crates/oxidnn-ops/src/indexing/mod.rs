//! Ops that select and join elements.

pub mod cat;
pub mod getitem;

use crate::registration::Registration;

/// The ops of this family.
pub const OPS: &[Registration] = &[cat::OP, getitem::OP];
