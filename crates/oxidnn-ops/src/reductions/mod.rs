//! Ops that reduce some axes to one element.

#[cfg(feature = "reductions")]
pub mod kthvalue;
pub mod reduce;

use crate::registration::Registration;

/// The ops of this family.
#[cfg(feature = "reductions")]
pub const OPS: &[Registration] = &[reduce::OP, kthvalue::OP];
