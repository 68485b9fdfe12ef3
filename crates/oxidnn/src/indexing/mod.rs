//! Joining and indexing.

mod cat;
mod getitem;

pub use self::cat::*;
pub use self::getitem::*;
