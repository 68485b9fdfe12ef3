//! What the parsers of all base commands share: flags and their values, jobs, and MIOpenDriver's output.

mod base;
pub mod files;
mod flags;
mod job;
pub(crate) mod logged;
mod output;
pub(crate) mod releases;
mod table;
mod tensors;

pub use base::Base;
pub(crate) use base::{EdgeCases, Syntax};
pub use flags::Switches;
pub(crate) use flags::{Flags, is_mixed, takes_value};
pub use job::{Job, Lines, Settings, Step, Timing};
pub use output::general;

pub use crate::flag::Flag;
pub(crate) use crate::flag::{NCHW, float, integer, placement, text};
