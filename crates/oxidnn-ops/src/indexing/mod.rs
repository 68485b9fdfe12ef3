//! Ops that select, join and resample elements.

pub mod cat;
pub mod getitem;
pub mod pad;
pub mod resize;

use crate::registration::Registration;

/// The ops of this family.
pub const OPS: &[Registration] = &[cat::OP, getitem::OP, pad::OP, resize::OP];
