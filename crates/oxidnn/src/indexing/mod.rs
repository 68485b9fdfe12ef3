//! Joining, indexing, padding and resizing.

mod cat;
mod getitem;
mod pad;
mod resize;

pub use self::cat::*;
pub use self::getitem::*;
pub use self::pad::*;
pub use self::resize::*;
